"""Between [B, N] slots and one list of ROIs."""

import torch
from torch import Tensor

from detlib import ops
from detlib.structures import Rois, RoiTargets, Targets


def flat_rois(boxes: Tensor, valid: Tensor, size: int | None = None) -> tuple[Rois, Tensor]:
    """The valid ones of [B, N] boxes as one list (see `ops.valid_rows`), and their flat indices."""
    rows = ops.valid_rows(valid.flatten(), size)
    images = torch.div(rows, valid.size(1), rounding_mode="trunc")
    return Rois(pick(boxes, rows), images, pick(valid, rows)), rows


def pick(values: Tensor, rows: Tensor) -> Tensor:
    """The entries of [B, N, ...] `values` that go with `flat_rois`."""
    return ops.pick_rows(values.flatten(0, 1), rows)


def unflatten(values: Tensor, rows: Tensor, valid: Tensor) -> Tensor:
    """The inverse of `pick`: [B, N, ...], zero where not `valid`."""
    rest = list(values.shape[1:])
    keep = pick(valid, rows).view([-1] + [1 for _ in rest])
    return ops.scatter_rows(values * keep, rows, valid.numel()).reshape(list(valid.shape) + rest)


def targets_of(rois: Rois, objects: Tensor, targets: Targets) -> RoiTargets:
    """`objects` [N] holds each ROI's slot among the objects of its image."""
    rows = rois.images * targets.boxes.size(1) + objects
    fields = {name: _of_objects(values, rows) for name, values in targets.fields.items()}
    for name, values in targets.image_fields.items():
        fields[name] = values.index_select(0, rois.images)
    return RoiTargets(
        _of_objects(targets.boxes, rows),
        _of_objects(targets.labels, rows),
        targets.edges,
        _of_objects(targets.edge_ranges, rows) * rois.valid[:, None],
        _of_objects(targets.keypoints, rows),
        fields,
    )


def _of_objects(values: Tensor, rows: Tensor) -> Tensor:
    return values.flatten(0, 1).index_select(0, rows)
