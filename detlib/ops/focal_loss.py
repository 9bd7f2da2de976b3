"""Sigmoid focal loss, with no one-hot target."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from detlib.ops.dispatch import use_kernel


def focal_loss(logits: Tensor, labels: Tensor, alpha: float, gamma: float) -> Tensor:
    """The float32 sum over `logits` [..., C], which have no background channel.

    `labels` [...] count from 1; 0 is background and -1 is ignored.
    """
    logits, labels = logits.reshape(-1, logits.size(-1)), labels.reshape(-1)
    if use_kernel(logits, "focal_loss"):
        return torch.ops.detlib.focal_loss(logits, labels, alpha, gamma)
    logits, labels = logits.float(), labels[:, None]
    own = (labels - 1).clamp(min=0)
    losses = (1 - alpha) * _error(logits, gamma)
    hit = torch.where(
        labels > 0, alpha * _error(-logits.gather(1, own), gamma), losses.gather(1, own)
    )
    return torch.where(labels >= 0, losses.scatter(1, own, hit).sum(1, keepdim=True), 0.0).sum()


def _error(wrong: Tensor, gamma: float) -> Tensor:
    """p^gamma * -log(1 - p), where p is the probability of the wrong answer, from its logit."""
    return torch.exp(gamma * F.logsigmoid(wrong)) * F.softplus(wrong)


@torch.library.custom_op("detlib::focal_loss", mutates_args=())
def _kernel(logits: Tensor, labels: Tensor, alpha: float, gamma: float) -> Tensor:
    from detlib.ops.kernels import focal_loss as kernels

    return kernels.run(logits, labels, None, alpha, gamma)


@torch.library.custom_op("detlib::focal_loss_backward", mutates_args=())
def _backward_kernel(
    logits: Tensor, labels: Tensor, grad: Tensor, alpha: float, gamma: float
) -> Tensor:
    from detlib.ops.kernels import focal_loss as kernels

    return kernels.run(logits, labels, grad, alpha, gamma)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.settings = inputs[2:]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _backward_kernel(*ctx.saved_tensors, grad, *ctx.settings), None, None, None


_kernel.register_fake(lambda logits, *_: logits.new_empty((), dtype=torch.float32))
_backward_kernel.register_fake(lambda logits, *_: logits.new_empty(logits.shape))
_kernel.register_autograd(_backward, setup_context=_save)
