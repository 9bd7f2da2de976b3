"""Scaling and casting a convolution's weight in one launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from detlib.ops.kernels.launch import launch

_BLOCK = 1024


@triton.jit
def _fold(
    folded: tl.tensor,
    shift: tl.tensor,
    weight: tl.tensor,
    gamma: tl.tensor,
    beta: tl.tensor,
    mean: tl.tensor,
    variance: tl.tensor,
    fan_in: int,
    BLOCK: tl.constexpr,
) -> None:
    channel = tl.program_id(0)
    scale = tl.div_rn(tl.load(gamma + channel), tl.sqrt_rn(tl.load(variance + channel)))
    index = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(weight + channel * fan_in + index, index < fan_in).to(tl.float32)
    tl.store(folded + channel * fan_in + index, values * scale, index < fan_in)
    if tl.program_id(1) == 0:
        tl.store(shift + channel, tl.load(beta + channel) - tl.load(mean + channel) * scale)


def run(folded: Tensor, shift: Tensor, weight: Tensor, *norm: Tensor) -> None:
    weight = weight.contiguous(memory_format=torch.channels_last)
    fan_in = weight.numel() // weight.size(0)
    grid = (weight.size(0), triton.cdiv(fan_in, _BLOCK))
    launch(_fold, grid, folded, shift, weight, *norm, fan_in, BLOCK=_BLOCK)
