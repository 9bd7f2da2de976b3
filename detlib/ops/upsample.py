"""What follows a convolution in a feature pyramid: its bias, and the level above."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from detlib.ops.dispatch import use_kernel, use_tuned


def add_upsampled(x: Tensor, bias: Tensor | None, coarse: Tensor | None) -> Tensor:
    """`x` [B, C, H, W] plus `bias` [C], plus `coarse` at twice its size (nearest), in one pass.

    `F.interpolate` would write the enlarged map out first, and in float32 under CUDA autocast.
    """
    if bias is None and coarse is None:
        return x
    # The operator's backward pass is also the quicker one on a CPU.
    if use_kernel(x, "add_upsampled") or (use_tuned(x) and x.is_cpu and x.requires_grad):
        return torch.ops.detlib.add_upsampled(x, bias, coarse)
    return _reference(x, bias, coarse)


def _reference(x: Tensor, bias: Tensor | None, coarse: Tensor | None) -> Tensor:
    if coarse is None:
        return x if bias is None else x + bias.to(x.dtype)[:, None, None]
    batch, channels, height, width = coarse.shape
    coarse = coarse.permute(0, 2, 3, 1)
    if bias is not None:
        coarse = coarse + bias.to(x.dtype)
    total = (
        x.permute(0, 2, 3, 1).reshape(batch, height, 2, width, 2, channels)
        + coarse[:, :, None, :, None]
    )
    return total.reshape(batch, height * 2, width * 2, channels).permute(0, 3, 1, 2)


def _empty(x: Tensor, *_: Tensor | None) -> Tensor:
    return torch.empty_like(x, memory_format=torch.channels_last)


@torch.library.custom_op("detlib::add_upsampled", mutates_args=())
def _kernel(x: Tensor, bias: Tensor | None, coarse: Tensor | None) -> Tensor:
    if coarse is not None and x.shape[2:] != (2 * coarse.size(2), 2 * coarse.size(3)):
        raise ValueError(f"{list(x.shape)} is not twice the size of {list(coarse.shape)}")
    if not use_kernel(x, "add_upsampled"):
        return _reference(x, bias, coarse)
    from detlib.ops.kernels import pointwise

    total = _empty(x)
    pointwise.add_upsampled(total, x, bias, coarse)
    return total


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.has_coarse = inputs[2] is not None


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    pooled = F.avg_pool2d(grad, 2, divisor_override=1) if ctx.has_coarse else grad
    bias_grad = pooled.sum((0, 2, 3), dtype=torch.float32) if ctx.needs_input_grad[1] else None
    return grad, bias_grad, pooled if ctx.has_coarse else None


_kernel.register_fake(_empty)
_kernel.register_autograd(_backward, setup_context=_save)
