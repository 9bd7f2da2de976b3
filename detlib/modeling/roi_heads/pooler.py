"""Pooling features for ROIs."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from detlib import ops
from detlib.config import Config
from detlib.errors import DetlibError
from detlib.structures import Rois


def flat_rois(boxes: Tensor, valid: Tensor, size: int | None = None) -> tuple[Rois, Tensor]:
    """The valid ones of [B, N] boxes as one list (see `ops.valid_rows`), and their flat indices."""
    rows = ops.valid_rows(valid.flatten(), size)
    images = torch.div(rows, valid.size(1), rounding_mode="trunc")
    return Rois(pick(boxes, rows), images, pick(valid, rows)), rows


def pick(values: Tensor, rows: Tensor) -> Tensor:
    """The entries of [B, N, ...] `values` that go with `flat_rois`."""
    return values.flatten(0, 1).index_select(0, rows)


def unflatten(values: Tensor, rows: Tensor, valid: Tensor) -> Tensor:
    """The inverse of `pick`: [B, N, ...], zero where not `valid`."""
    rest = list(values.shape[1:])
    keep = pick(valid, rows).view([-1] + [1 for _ in rest])
    return ops.scatter_rows(values * keep, rows, valid.numel()).view(list(valid.shape) + rest)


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

    @classmethod
    def from_config(cls, head: Config) -> "Pooler":
        return cls(head.POOLER_RESOLUTION, head.POOLER_SCALES, head.POOLER_SAMPLING_RATIO)

    def forward(self, features: list[Tensor], rois: Rois) -> Tensor:
        boxes, images, valid = rois
        return ops.roi_align(
            features, boxes, images, valid, self.scales, self.size, self.sampling_ratio
        )
