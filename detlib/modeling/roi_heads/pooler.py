"""Pooling features for ROIs."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from detlib import ops
from detlib.config import Config
from detlib.structures import Rois


def flat_rois(boxes: Tensor, valid: Tensor, size: int | None = None) -> tuple[Rois, Tensor]:
    """The valid ones of [B, N] boxes as one list (see `ops.valid_rows`), and their flat indices."""
    rows = ops.valid_rows(valid.flatten(), size)
    images = torch.div(rows, valid.size(1), rounding_mode="trunc")
    return Rois(pick(boxes, rows), images, pick(valid, rows)), rows


def pick(values: Tensor, rows: Tensor) -> Tensor:
    """The entries of [B, N, ...] `values` that go with `flat_rois`."""
    return values.flatten(0, 1).index_select(0, rows)


class Pooler(nn.Module):
    """ROIAlign from the pyramid level that suits each box: [N, C, size, size]."""

    def __init__(self, size: int, scales: Sequence[float], sampling_ratio: int) -> None:
        super().__init__()
        self.size, self.scales, self.sampling_ratio = size, list(scales), sampling_ratio

    @classmethod
    def from_config(cls, head: Config) -> "Pooler":
        return cls(head.POOLER_RESOLUTION, head.POOLER_SCALES, head.POOLER_SAMPLING_RATIO)

    def forward(self, features: list[Tensor], rois: Rois) -> Tensor:
        boxes, images, valid = rois
        return ops.roi_align(
            features, boxes, images, valid, self.scales, self.size, self.sampling_ratio
        )
