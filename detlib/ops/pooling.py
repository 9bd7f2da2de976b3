"""The max pool of a ResNet's stem."""

import torch
from torch import Tensor
from torch.nn import functional as F

from detlib.ops.dispatch import use_kernel


def max_pool(x: Tensor) -> Tensor:
    """3 x 3, stride 2, padding 1.

    On CUDA torch always writes an int64 index beside each value, four times the output's bytes
    in 16 bits. A frozen stem has no use for them.
    """
    if use_kernel(x, "max_pool") and not x.requires_grad:
        return torch.ops.detlib.max_pool(x)
    return F.max_pool2d(x, 3, 2, 1)


def _empty(x: Tensor) -> Tensor:
    shape = (*x.shape[:2], (x.size(2) + 1) // 2, (x.size(3) + 1) // 2)
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=torch.channels_last)


@torch.library.custom_op("detlib::max_pool", mutates_args=())
def _kernel(x: Tensor) -> Tensor:
    from detlib.ops.kernels import pointwise

    pooled = _empty(x)
    pointwise.max_pool(pooled, x)
    return pooled


_kernel.register_fake(_empty)
