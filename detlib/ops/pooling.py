"""The max pool of a ResNet's stem."""

import torch
from torch import Tensor
from torch.nn import functional as F

from detlib.ops.dispatch import use_kernel


def max_pool(x: Tensor, bias: Tensor | None = None) -> Tensor:
    """3 x 3, stride 2, padding 1. A `bias` is then added, with a ReLU, as if they had come first.

    On CUDA torch always writes an int64 index beside each value, four times the output's bytes
    in 16 bits. A frozen stem has no use for them.
    """
    is_trained = x.requires_grad or (bias is not None and bias.requires_grad)
    if use_kernel(x, "max_pool") and not is_trained:
        return torch.ops.detlib.max_pool(x, bias)
    pooled = F.max_pool2d(x, 3, 2, 1)
    return pooled if bias is None else F.relu(pooled + bias.to(x.dtype)[:, None, None])


def _empty(x: Tensor, *_: object) -> Tensor:
    shape = (*x.shape[:2], (x.size(2) + 1) // 2, (x.size(3) + 1) // 2)
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=torch.channels_last)


@torch.library.custom_op("detlib::max_pool", mutates_args=())
def _kernel(x: Tensor, bias: Tensor | None) -> Tensor:
    from detlib.ops.kernels import pointwise

    pooled = _empty(x)
    pointwise.max_pool(pooled, x, bias)
    return pooled


_kernel.register_fake(_empty)
