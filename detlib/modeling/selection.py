"""From scored candidates to final detections."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from detlib import ops
from detlib.structures import Detections


class Candidates(NamedTuple):
    """Boxes with a class each, not yet filtered. Padding scores 0."""

    boxes: Tensor  # [B, N, 4]
    scores: Tensor  # [B, N]
    labels: Tensor  # [B, N]
    finite: Tensor  # []
    fields: dict[str, Tensor] | None = None  # [B, N, ...]: a user's own


def all_finite(x: Tensor) -> Tensor:
    return x.sum(dtype=torch.float32).abs() < float("inf")


class DetectionSelector(nn.Module):
    """Thresholds candidates, runs NMS within each class, and keeps the best `limit`.

    Equal scores keep their order, so the limit is never exceeded and the result is repeatable.
    """

    stage = "post-processing"  # The benchmark charges its time to this.

    def __init__(self, score_threshold: float, nms_threshold: float, limit: int) -> None:
        super().__init__()
        self.score_threshold, self.nms_threshold, self.limit = score_threshold, nms_threshold, limit
        self.most_candidates = 0  # Above 0, only so many of the best are looked at.

    def forward(self, candidates: Candidates) -> Detections:
        if self.most_candidates > 0 and candidates.scores.size(1) > self.most_candidates:
            scores, order = candidates.scores.topk(self.most_candidates, dim=1)
        else:
            scores, order = candidates.scores.sort(stable=True, dim=1, descending=True)
        boxes, labels = ops.take(candidates.boxes, order), ops.take(candidates.labels, order)
        passing = scores > self.score_threshold
        kept = ops.batched_nms(boxes, passing, self.nms_threshold, self.limit, labels)
        valid, kept = kept >= 0, kept.clamp(min=0)
        fields = candidates.fields
        if fields is not None:
            fields = {name: _kept(x, order, kept, valid) for name, x in fields.items()}
        return Detections(
            torch.where(valid[..., None], ops.take(boxes, kept), 0.0),
            torch.where(valid, ops.take(scores, kept), 0.0),
            torch.where(valid, ops.take(labels, kept), 0),
            valid,
            candidates.finite,
            None,
            None,
            fields,
        )


def _kept(values: Tensor, order: Tensor, kept: Tensor, valid: Tensor) -> Tensor:
    """The entries of a [B, N, ...] field that go with the detections; zero in the padding."""
    flat = values.reshape(values.size(0), values.size(1), -1)
    rows = ops.take(flat, ops.take(order, kept)).masked_fill(~valid[..., None], 0)
    return rows.view(list(kept.shape) + list(values.shape[2:]))
