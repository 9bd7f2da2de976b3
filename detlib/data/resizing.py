"""The size that an image gets, and its pixels at that size."""

import torch
from torch import Tensor
from torch.nn import functional as F


def resized_shape(
    height: int, width: int, min_size: int, max_size: int, sizing: str = "short side"
) -> tuple[int, int]:
    """The shorter side becomes `min_size`, or less if the longer would pass `max_size`.

    `sizing` is that of the `Conventions`. Each keeps its library's order of operations, on which
    the last pixel depends.
    """
    short, long = min(height, width), max(height, width)
    if sizing == "down":
        scale = min(min_size / short, max_size / long)
        short, long = int(short * scale), int(long * scale)
    elif sizing == "nearest":
        stretched = min_size / short * long
        shrink = min(1.0, max_size / stretched)
        short, long = int(min_size * shrink + 0.5), int(stretched * shrink + 0.5)
    else:
        if long / short * min_size > max_size:
            min_size = max(1, round(max_size * short / long))
        short, long = min_size, int(min_size * long / short)
    return (max(1, short), max(1, long)) if height <= width else (max(1, long), max(1, short))


def resized_sides(sides: Tensor, min_size: int, max_size: int, sizing: str) -> Tensor:
    """`resized_shape` for a float64 tensor, so that no example fixes a branch of an export."""
    short, long = sides.min(), sides.max()
    least, most = torch.full_like(short, min_size), torch.full_like(short, max_size)
    if sizing == "down":
        resized = sides * torch.minimum(least / short, most / long)
    elif sizing == "nearest":
        stretched = least / short * sides
        resized = stretched * (most / stretched.max()).clamp(max=1.0) + 0.5
    else:
        resized = torch.round(most * short / long).clamp(1, min_size) * sides / short
    return resized.floor().long().clamp(min=1)


def resize(image: Tensor, shape: tuple[int, int], antialias: bool = True) -> Tensor:
    """Bilinear. Antialiased, it is within one grey level of Pillow's and several times faster."""
    if image.shape[1:] == shape:
        return image
    batch = image.permute(1, 2, 0).contiguous()[None].permute(0, 3, 1, 2)
    return F.interpolate(batch, shape, mode="bilinear", antialias=antialias)[0]
