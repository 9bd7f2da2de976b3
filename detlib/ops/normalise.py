"""From uint8 images to a network's input."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from detlib.ops.dispatch import use_kernel


def pixel_affine(
    mean: Sequence[float], std: Sequence[float], bgr255: bool
) -> tuple[Tensor, Tensor]:
    """The `scale` and `shift` of `normalise`. Unless `bgr255`, the statistics are from 0 to 1."""
    centre, spread = torch.tensor(mean).view(3, 1, 1), torch.tensor(std).view(3, 1, 1)
    return 1 / spread / (1 if bgr255 else 255), -centre / spread


def normalise(
    pixels: Tensor,
    sizes: Tensor,
    scale: Tensor,
    shift: Tensor,
    bgr: bool,
    shape: list[int],
    dtype: torch.dtype,
) -> Tensor:
    """[B, 3, H, W] times `scale` plus `shift`, both [3, 1, 1], after any reversal to BGR.

    The result has the height and width `shape`, and is zero outside each image's `sizes` [B, 2].
    """
    if use_kernel(pixels, "normalise"):
        return torch.ops.detlib.normalise(pixels, sizes, scale, shift, bgr, shape, dtype)
    height, width = pixels.size(2), pixels.size(3)
    # With rows of pixels side by side, each pass runs over long stretches of memory.
    x = (pixels.flip(1) if bgr else pixels).permute(0, 2, 3, 1).flatten(2).float()
    x = x.mul_(scale.flatten().repeat(width)).add_(shift.flatten().repeat(width)).to(dtype)
    rows = torch.arange(height, device=x.device) < sizes[:, :1]
    columns = torch.arange(3 * width, device=x.device) < 3 * sizes[:, 1:]
    x = x.mul_(rows[:, :, None].to(dtype)).mul_(columns[:, None].to(dtype))
    if shape[0] > height or shape[1] > width:
        x = F.pad(x, [0, 3 * (shape[1] - width), 0, shape[0] - height])
    return x.view(-1, shape[0], shape[1], 3).permute(0, 3, 1, 2)


def _empty(pixels: Tensor, *rest: Any) -> Tensor:
    shape, dtype = rest[-2:]
    return pixels.new_empty(pixels.size(0), *shape, 3, dtype=dtype).permute(0, 3, 1, 2)


@torch.library.custom_op("detlib::normalise", mutates_args=())
def _kernel(
    pixels: Tensor,
    sizes: Tensor,
    scale: Tensor,
    shift: Tensor,
    bgr: bool,
    shape: list[int],
    dtype: torch.dtype,
) -> Tensor:
    from detlib.ops.kernels import pointwise

    output = _empty(pixels, shape, dtype)
    pointwise.normalise(output, pixels, sizes, scale, shift, bgr)
    return output


_kernel.register_fake(_empty)
