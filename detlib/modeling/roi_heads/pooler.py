"""Pooling features for ROIs."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from detlib import ops
from detlib.config import Config
from detlib.errors import DetlibError
from detlib.structures import Rois


class Pooler(nn.Module):
    """ROIAlign from the pyramid level that suits each box: [N, C, size, size]."""

    def __init__(
        self, output_size: int | Sequence[int], scales: Sequence[float], sampling_ratio: int
    ) -> None:
        super().__init__()
        sides = {output_size} if isinstance(output_size, int) else set(output_size)
        if len(sides) != 1:
            raise DetlibError(f"A Pooler's output is square, not {output_size}.")
        self.size, self.sampling_ratio = sides.pop(), sampling_ratio
        self.scales = [float(scale) for scale in scales]
        self.continuous = self.aligned = False  # `RoiHeads` sets these by the model's conventions.
        self.gradient_scale = 1.0

    @classmethod
    def from_config(cls, head: Config) -> "Pooler":
        return cls(head.POOLER_RESOLUTION, head.POOLER_SCALES, head.POOLER_SAMPLING_RATIO)

    def forward(self, features: list[Tensor], rois: Rois) -> Tensor:
        boxes, images, valid = rois
        pooled = ops.roi_align(
            features,
            boxes,
            images,
            valid,
            self.scales,
            self.size,
            self.sampling_ratio,
            self.continuous,
            self.aligned,
        )
        if self.gradient_scale != 1.0 and self.training:  # The values stay as they are.
            pooled = torch.lerp(pooled.detach(), pooled, self.gradient_scale)
        return pooled
