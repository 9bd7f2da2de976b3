"""The model's way in: raw or normalised images to padded network input."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from detlib import ops
from detlib.modeling.layers import Float32Buffers
from detlib.structures import Images
from detlib.structures.image_list import round_up


class PixelAffine(Float32Buffers):
    scale: Tensor
    shift: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float], bgr255: bool) -> None:
        super().__init__()
        self.bgr = bgr255
        scale, shift = ops.pixel_affine(mean, std, bgr255)
        self.register_buffer("scale", scale, persistent=False)
        self.register_buffer("shift", shift, persistent=False)

    def forward(self, rgb: Tensor) -> Tensor:
        return (rgb.flip(1) if self.bgr else rgb) * self.scale + self.shift


class Normalizer(nn.Module):
    """Normalises uint8 RGB, pads, and casts to the dtype that the network runs in."""

    like_weights: Tensor
    stage = "backbone"
    constant_buffers = True

    def __init__(
        self, mean: Sequence[float], std: Sequence[float], bgr255: bool, size_divisibility: int
    ) -> None:
        super().__init__()
        self.affine = PixelAffine(mean, std, bgr255)
        self.size_divisibility = size_divisibility
        self.register_buffer("like_weights", torch.zeros(1, 1), persistent=False)

    def forward(self, images: Images) -> Tensor:
        # A product with no rows does no work, and has the dtype that the weights, autocast or
        # any other mechanism give to real ones.
        dtype = F.linear(self.like_weights[:0], self.like_weights).dtype
        x = images.pixels
        multiple, affine = self.size_divisibility, self.affine
        shape = [round_up(x.size(2), multiple), round_up(x.size(3), multiple)]
        if not x.is_floating_point():
            return ops.normalise(
                x, images.sizes, affine.scale, affine.shift, affine.bgr, shape, dtype
            )
        x, below, right = x.to(dtype), shape[0] - x.size(2), shape[1] - x.size(3)
        if right > 0 or below > 0:
            x = F.pad(x, [0, right, 0, below])
        return x.contiguous(memory_format=torch.channels_last)
