"""Focal loss in one reading of the logits, and its gradient in another."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from detlib.ops.kernels.launch import launch

_BLOCK = 2048


@triton.jit(do_not_specialize=["anchors"])
def _focal(
    out: tl.tensor,
    logits: tl.tensor,
    labels: tl.tensor,
    grad: tl.tensor,
    anchors: int,
    alpha: float,
    gamma: float,
    CLASSES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Without `grad`, each block's sum; with it, each logit's gradient."""
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    present = index < anchors.to(tl.int64) * CLASSES  # type: ignore[attr-defined]
    label = tl.load(labels + index // CLASSES, present, -1)
    sign = tl.where(label == index % CLASSES + 1, -1.0, 1.0)
    wrong = sign * tl.load(logits + index, present, 0.0).to(tl.float32)
    small = tl.exp(-tl.abs(wrong))
    log_one_plus = tl.where(small < 1e-3, small - 0.5 * small * small, tl.log(1 + small))
    error, log_p = tl.maximum(wrong, 0.0) + log_one_plus, tl.minimum(wrong, 0.0) - log_one_plus
    weight = tl.where(sign < 0, alpha, 1 - alpha) * tl.exp(gamma * log_p)
    if grad is None:
        tl.store(out + tl.program_id(0), tl.sum(tl.where(label >= 0, weight * error, 0.0)))
    else:
        slope = weight * (gamma * tl.exp(-error) * error + tl.exp(log_p))
        tl.store(out + index, tl.where(label >= 0, tl.load(grad) * sign * slope, 0.0), present)


def run(logits: Tensor, labels: Tensor, grad: Tensor | None, alpha: float, gamma: float) -> Tensor:
    blocks = triton.cdiv(logits.numel(), _BLOCK)
    out = (
        logits.new_empty(blocks, dtype=torch.float32)
        if grad is None
        else logits.new_empty(logits.shape)
    )
    tensors = logits.contiguous(), labels.contiguous(), grad
    launch(
        _focal,
        (blocks,),
        out,
        *tensors,
        len(labels),
        alpha,
        gamma,
        CLASSES=logits.size(1),
        BLOCK=_BLOCK,
    )
    return out.sum() if grad is None else out
