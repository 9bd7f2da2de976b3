"""Convolution with its bias, residual and ReLU in one pass."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from detlib.ops.dispatch import use_kernel


def conv_relu(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    residual: Tensor | None,
    stride: int,
    padding: int,
    dilation: int,
    groups: int,
) -> Tensor:
    """relu(conv2d(x, weight, bias) + residual). All tensors have one dtype."""
    if use_kernel(x):
        return torch.ops.detlib.conv_relu(
            x, weight, bias, residual, stride, padding, dilation, groups
        )
    return _reference(x, weight, bias, residual, stride, padding, dilation, groups)


def _reference(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    residual: Tensor | None,
    stride: int,
    padding: int,
    dilation: int,
    groups: int,
) -> Tensor:
    y = F.conv2d(x, weight, bias, stride, padding, dilation, groups)
    if residual is not None:
        y = y.add_(residual)
    return y.relu_()


# cuDNN is the kernel. Other devices run the reference under the same backward formula.
_kernel = torch.library.custom_op("detlib::conv_relu", _reference, mutates_args=())
_kernel.register_fake(_reference)


@_kernel.register_kernel("cuda")
def _cudnn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    residual: Tensor | None,
    stride: int,
    padding: int,
    dilation: int,
    groups: int,
) -> Tensor:
    x, weight = _channels_last(x), _channels_last(weight)
    layout = [stride] * 2, [padding] * 2, [dilation] * 2, groups
    if residual is None:
        return torch.cudnn_convolution_relu(x, weight, bias, *layout)
    return torch.cudnn_convolution_add_relu(x, weight, _channels_last(residual), 1, bias, *layout)


def _channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


@torch.library.custom_op("detlib::relu_and_bias_backward", mutates_args=())
def _relu_and_bias_backward(grad: Tensor, output: Tensor) -> tuple[Tensor, Tensor]:
    """Both gradients from one reading of the maps."""
    from detlib.ops.kernels import pointwise

    passed = torch.empty_like(output, memory_format=torch.channels_last)
    return passed, pointwise.relu_backward(passed, grad, output)


@_relu_and_bias_backward.register_fake
def _(grad: Tensor, output: Tensor) -> tuple[Tensor, Tensor]:
    passed = torch.empty_like(output, memory_format=torch.channels_last)
    return passed, grad.new_empty(grad.size(1), dtype=torch.float32)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, _, _, *ctx.layout = inputs
    ctx.save_for_backward(x, weight, output)


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    x, weight, output = ctx.saved_tensors
    stride, padding, dilation, groups = ctx.layout
    if ctx.needs_input_grad[2]:
        grad, bias_grad = _relu_and_bias_backward(grad, output)
    else:
        grad, bias_grad = torch.ops.aten.threshold_backward(_channels_last(grad), output, 0), None
    x_grad, weight_grad, _ = torch.ops.aten.convolution_backward(
        grad,
        x,
        weight,
        [weight.size(0)],
        [stride] * 2,
        [padding] * 2,
        [dilation] * 2,
        False,
        [0, 0],
        groups,
        [*ctx.needs_input_grad[:2], False],
    )
    residual_grad = grad if ctx.needs_input_grad[3] else None
    return x_grad, weight_grad, bias_grad, residual_grad, None, None, None, None


_kernel.register_autograd(_backward, setup_context=_save)
