"""Convolution with its bias, residual and ReLU in one pass."""

import logging
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from detlib.ops import cpu_conv, unfolded, winograd
from detlib.ops.dispatch import use_kernel, use_tuned
from detlib.ops.relu import relu_and_bias_backward

logger = logging.getLogger(__name__)

# The kinds of convolution that cuDNN has refused to fuse.
_without_engine: set[tuple[Any, ...]] = set()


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
    if _is_fused(x):
        return torch.ops.detlib.conv_relu(
            x, weight, bias, residual, stride, padding, dilation, groups
        )
    return _reference(x, weight, bias, residual, stride, padding, dilation, groups)


def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: int,
    padding: int,
    dilation: int,
    groups: int,
) -> Tensor:
    """`F.conv2d`, by the quickest way that the device has."""
    if use_tuned(x) and x.is_cpu:
        return torch.ops.detlib.cpu_conv(x, weight, bias, None, stride, padding, dilation, groups)
    return F.conv2d(x, weight, bias, stride, padding, dilation, groups)


def conv_relu_twice(
    x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor, layout: tuple[int, int, int, int]
) -> tuple[Tensor, Tensor]:
    """`conv_relu`'s result for each of two users, so that the ReLU's backward pass adds theirs.

    Autograd would add them in a pass of its own. TorchScript cannot call this.
    """
    if torch.is_grad_enabled() and use_kernel(x, "conv_relu"):
        return _Twice.apply(x, weight, bias, residual, *layout)
    y = conv_relu(x, weight, bias, residual, *layout)
    return y, y


def _is_fused(x: Tensor) -> bool:
    return use_kernel(x, "conv_relu") or (use_tuned(x) and x.is_cpu)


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


def _plain(x: Tensor, weight: Tensor, bias: Tensor | None, _: None, *layout: int) -> Tensor:
    return F.conv2d(x, weight, bias, *layout)


def _onednn(
    x: Tensor, weight: Tensor, bias: Any, residual: Any, *layout: int, relu: bool
) -> Tensor:
    if cpu_conv.can_run(x):
        return cpu_conv.convolve(x, weight, bias, residual, layout, relu)
    return (_reference if relu else _plain)(x, weight, bias, residual, *layout)


# cuDNN and oneDNN are the kernels. Other devices run the reference under the same backward formula.
_SCHEMA = (
    "(Tensor x, Tensor weight, Tensor? bias, Tensor? residual, int stride, int padding, "
    "int dilation, int groups) -> Tensor"
)
_kernel = torch.library.custom_op("detlib::conv_relu", _reference, mutates_args=(), schema=_SCHEMA)
_kernel.register_fake(_reference)
_kernel.register_kernel("cpu", lambda *arguments: _onednn(*arguments, relu=True))
_cpu_conv = torch.library.custom_op("detlib::cpu_conv", _plain, mutates_args=(), schema=_SCHEMA)
_cpu_conv.register_fake(_plain)
_cpu_conv.register_kernel("cpu", lambda *arguments: _onednn(*arguments, relu=False))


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
    residual = None if residual is None else _channels_last(residual)
    layout = [stride] * 2, [padding] * 2, [dilation] * 2, groups
    case = (x.device, x.dtype, weight.shape, stride, padding, dilation, residual is None)
    # cuDNN's fused engines want channels in eights, and are very slow on a stem's three.
    if x.size(1) % 8 == 0 and case not in _without_engine:
        try:
            if residual is None:
                return torch.cudnn_convolution_relu(x, weight, bias, *layout)
            return torch.cudnn_convolution_add_relu(x, weight, residual, 1, bias, *layout)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            # If the inputs are at fault, and not cuDNN, then the reference raises too.
            output = _reference(x, weight, bias, residual, stride, padding, dilation, groups)
            if not _without_engine:
                logger.warning(
                    "cuDNN cannot fuse a convolution of shape %s (%s). Such layers run unfused.",
                    list(weight.shape),
                    str(error).strip().partition("\n")[0],
                )
            _without_engine.add(case)
            return output
    return _reference(x, weight, bias, residual, stride, padding, dilation, groups)


_kernel.register_kernel("cuda", _cudnn)


def _channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor | None) -> None:
    x, weight, _, _, *ctx.layout = inputs
    ctx.has_kernel = use_kernel(x, "conv_relu")
    ctx.save_for_backward(x, weight, output)


def _backward(ctx: Any, grad: Tensor, other_grad: Tensor | None = None) -> tuple[Any, ...]:
    x, weight, output = ctx.saved_tensors
    wants_x, wants_weight, wants_bias, wants_residual = ctx.needs_input_grad[:4]
    grad, bias_grad = _channels_last(grad), None
    if ctx.has_kernel and (wants_bias or other_grad is not None):
        grad, bias_grad = relu_and_bias_backward(grad, output, other_grad, wants_bias)
    elif output is not None:
        grad = torch.ops.aten.threshold_backward(grad, output, 0)
    stride, padding, dilation, groups = ctx.layout
    if x.is_cpu and winograd.suits(x, weight, tuple(ctx.layout)):
        x_grad = winograd.input_gradient(grad, weight) if wants_x else None
        weight_grad = winograd.weight_gradient(grad, x) if wants_weight else None
        bias_grad = grad.sum((0, 2, 3)) if wants_bias else None
    else:
        geometry = [stride] * 2, [padding] * 2, [dilation] * 2, False, [0, 0], groups
        unfolds = wants_weight and x.is_cpu and unfolded.suits(x, weight, tuple(ctx.layout))
        if unfolds and wants_bias and bias_grad is None:  # oneDNN gives it only with the weight's.
            bias_grad = grad.sum((0, 2, 3))
        wanted = [wants_x, wants_weight and not unfolds, wants_bias and bias_grad is None]
        x_grad, weight_grad, summed = torch.ops.aten.convolution_backward(
            grad, x, weight, [weight.size(0)], *geometry, wanted
        )
        if unfolds:
            weight_grad = unfolded.weight_gradient(grad, x, weight.size(2), stride)
        bias_grad = summed if wanted[2] else bias_grad
    bias_grad, residual_grad = bias_grad if wants_bias else None, grad if wants_residual else None
    return x_grad, weight_grad, bias_grad, residual_grad, None, None, None, None


_kernel.register_autograd(_backward, setup_context=_save)
_cpu_conv.register_autograd(
    _backward, setup_context=lambda ctx, inputs, output: _save(ctx, inputs, None)
)


class _Twice(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        output = _kernel(*inputs)
        _save(ctx, inputs, output)
        return output, output.detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Any, ...]:
        return _backward(ctx, *grads)
