"""Folding a frozen batch norm into the convolution before it."""

from typing import Any

import torch
from torch import Tensor

from detlib.ops.dispatch import use_kernel


def norm_affine(norm: list[Tensor]) -> tuple[Tensor, Tensor]:
    """The scale and shift of a frozen norm given as weight, bias, mean and variance."""
    scale = norm[0] * norm[3].rsqrt()
    return scale, norm[1] - norm[2] * scale


def fold_norm(weight: Tensor, norm: list[Tensor], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The weight and bias of convolution plus `norm`, worked out in float32 and cast to `dtype`."""
    if use_kernel(weight, "fold_norm"):
        return torch.ops.detlib.fold_norm(weight, norm[0], norm[1], norm[2], norm[3], dtype)
    scale, shift = norm_affine(norm)
    return (weight.float() * scale[:, None, None, None]).to(dtype), shift.to(dtype)


def _empty_folded(weight: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    dtype = rest[-1]
    folded = torch.empty_like(weight, dtype=dtype, memory_format=torch.channels_last)
    return folded, weight.new_empty(weight.size(0), dtype=dtype)


@torch.library.custom_op("detlib::fold_norm", mutates_args=())
def _kernel(
    weight: Tensor, gamma: Tensor, beta: Tensor, mean: Tensor, variance: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    from detlib.ops.kernels import fold

    folded, shift = _empty_folded(weight, dtype)
    fold.run(folded, shift, weight, gamma, beta, mean, variance)
    return folded, shift


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.dtype = inputs[0].dtype
    ctx.save_for_backward(*inputs[1:5])
    ctx.mark_non_differentiable(output[1])  # This spares the convolution its bias gradient.
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad: Tensor, _: None) -> tuple[Any, ...]:
    return _kernel(grad, *ctx.saved_tensors, ctx.dtype)[0], None, None, None, None, None


_kernel.register_fake(_empty_folded)
_kernel.register_autograd(_backward, setup_context=_save)
