"""Convolution with its bias, residual and ReLU in one pass."""

import logging
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from detlib.ops.dispatch import use_kernel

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
    if use_kernel(x, "conv_relu"):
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
