"""Operations on BoxLists, for a user's own code."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from detlib import ops
from detlib.errors import DetlibError
from detlib.structures.bounding_box import BoxList
from detlib.structures.keypoint import Keypoints
from detlib.structures.segmentation_mask import SegmentationMask


def boxlist_iou(boxlist1: BoxList, boxlist2: BoxList) -> Tensor:
    if boxlist1.size != boxlist2.size:
        raise DetlibError(f"{boxlist1} and {boxlist2} are on images of different sizes.")
    return ops.box_iou(boxlist1.convert("xyxy").bbox, boxlist2.convert("xyxy").bbox)


def boxlist_nms(
    boxlist: BoxList, nms_thresh: float, max_proposals: int = -1, score_field: str = "scores"
) -> BoxList:
    """The survivors in their given order; with `max_proposals`, the best so many."""
    order = boxlist.get_field(score_field).argsort(descending=True, stable=True)
    boxes, limit = (
        boxlist.convert("xyxy").bbox[order],
        max_proposals if max_proposals > 0 else len(order),
    )
    kept = ops.batched_nms(boxes[None], (order >= 0)[None], nms_thresh, limit)[0]
    return boxlist[order[kept[kept >= 0]].sort()[0]]


def remove_small_boxes(boxlist: BoxList, min_size: float) -> BoxList:
    return boxlist[(boxlist.convert("xywh").bbox[:, 2:] >= min_size).all(1)]


def cat_boxlist(bboxes: Sequence[BoxList]) -> BoxList:
    first = bboxes[0]
    if any(
        (b.size, b.mode, set(b.fields())) != (first.size, first.mode, set(first.fields()))
        for b in bboxes
    ):
        raise DetlibError(
            f"BoxLists must have one size, mode and set of fields to be joined: {bboxes}."
        )
    joined = BoxList(torch.cat([boxes.bbox for boxes in bboxes]), first.size, first.mode)
    joined.image_fields = dict(first.image_fields)
    for field in first.fields():
        joined.add_field(field, _cat([boxes.get_field(field) for boxes in bboxes]))
    return joined.following(first.conventions)


def _cat(parts: list[Any]) -> Any:
    first = parts[0]
    if isinstance(first, SegmentationMask):
        outlines = [edges for part in parts for edges in part.outlines()]
        return SegmentationMask.from_outlines(outlines, first.size)
    if isinstance(first, Keypoints):
        joined = type(first)(torch.cat([part.keypoints for part in parts]), first.size, first.names)
        joined.extra_fields = {
            k: torch.cat([p.get_field(k) for p in parts]) for k in first.extra_fields
        }
        return joined
    return (
        [item for part in parts for item in part] if isinstance(first, list) else torch.cat(parts)
    )
