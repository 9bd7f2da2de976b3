"""The backward pass of a ReLU, with the work of its neighbours, in one reading of the maps."""

import torch
from torch import Tensor


def _empty(grad: Tensor, output: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    passed = torch.empty_like(output, memory_format=torch.channels_last)
    return passed, grad.new_empty(grad.size(1), dtype=torch.float32)


@torch.library.custom_op("detlib::relu_and_bias_backward", mutates_args=())
def relu_and_bias_backward(
    grad: Tensor, output: Tensor, other_grad: Tensor | None, with_sums: bool
) -> tuple[Tensor, Tensor]:
    """`grad` plus `other_grad` where `output` is positive and, `with_sums`, each channel's sum."""
    from detlib.ops.kernels import pointwise

    passed, unused = _empty(grad, output)
    sums = pointwise.relu_backward(passed, grad, output, other_grad, with_sums)
    return passed, unused if sums is None else sums


relu_and_bias_backward.register_fake(_empty)
