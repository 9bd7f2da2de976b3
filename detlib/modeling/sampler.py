"""Choosing the anchors or proposals that a step trains on."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from detlib import ops
from detlib.config import Config
from detlib.structures import Targets


class Samples(NamedTuple):
    """[B, S] slots: positives first, then negatives, then padding."""

    chosen: Tensor  # They are indices among the candidates.
    boxes: Tensor  # [B, S, 4]
    objects: Tensor  # It is the matched object's slot in the targets, or 0 unless positive.
    positive: Tensor
    valid: Tensor
    sizes: Tensor | None = None  # [B, 2]: the images' heights and widths, for the ROI heads


class Matcher(nn.Module):
    """Matches [B, N, 4] candidates to objects by IoU, as `ops.match_boxes` describes."""

    stage = "targets"

    def __init__(
        self, high: float, low: float, low_quality: bool, continuous: bool = False
    ) -> None:
        super().__init__()
        self.high, self.low, self.low_quality = high, low, low_quality
        self.continuous = continuous

    def forward(self, boxes: Tensor, targets: Targets) -> Tensor:
        return ops.match_boxes(
            boxes,
            targets.boxes,
            targets.valid,
            self.high,
            self.low,
            self.low_quality,
            self.continuous,
        )


class Sampler(nn.Module):
    """Matches candidates to objects by IoU, then draws a balanced random sample."""

    stage = "targets"

    def __init__(
        self, high: float, low: float, low_quality: bool, size: int, positive_fraction: float
    ) -> None:
        super().__init__()
        self.matcher = Matcher(high, low, low_quality)
        self.size, self.positive_fraction = size, positive_fraction

    @classmethod
    def from_config(cls, section: Config, low_quality: bool) -> "Sampler":
        return cls(
            section.FG_IOU_THRESHOLD,
            section.BG_IOU_THRESHOLD,
            low_quality,
            section.BATCH_SIZE_PER_IMAGE,
            section.POSITIVE_FRACTION,
        )

    def most_positives(self, samples: Samples) -> int:
        """The bound on positives in one image."""
        return min(int(self.size * self.positive_fraction), samples.valid.size(1))

    def forward(self, boxes: Tensor, usable: Tensor, targets: Targets) -> Samples:
        """`boxes` is [B, N, 4]. Boxes that are not `usable` are matched but never drawn."""
        matches = self.matcher(boxes, targets)
        index, positive, valid = ops.sample_balanced(
            (matches >= 0) & usable, (matches == -1) & usable, self.size, self.positive_fraction
        )
        objects = torch.where(positive, ops.take(matches, index), 0)
        return Samples(index, ops.take(boxes, index), objects, positive, valid)
