"""From scored candidates to final detections."""

import torch
from torch import Tensor

from detlib import ops
from detlib.structures import Detections


def all_finite(x: Tensor) -> Tensor:
    return torch.isfinite(x.sum(dtype=torch.float32))


def select_detections(
    boxes: Tensor,
    scores: Tensor,
    labels: Tensor,
    finite: Tensor,
    score_threshold: float,
    nms_threshold: float,
    limit: int,
) -> Detections:
    """Threshold [B, N] candidates, run NMS within each class, and keep the best `limit`.

    Equal scores keep their order, so the limit is never exceeded and the result is repeatable.
    """
    scores, order = scores.sort(stable=True, dim=1, descending=True)
    boxes, labels = ops.take(boxes, order), ops.take(labels, order)
    kept = ops.batched_nms(boxes, scores > score_threshold, nms_threshold, limit, labels)
    valid, kept = kept >= 0, kept.clamp(min=0)
    return Detections(
        torch.where(valid[..., None], ops.take(boxes, kept), 0.0),
        torch.where(valid, ops.take(scores, kept), 0.0),
        torch.where(valid, ops.take(labels, kept), 0),
        valid,
        finite,
        None,
    )
