"""Assigning anchors and proposals to objects by IoU."""

import torch
from torch import Tensor

from detlib.ops.boxes import box_iou, to_continuous
from detlib.ops.dispatch import use_kernel


def match_boxes(
    boxes: Tensor,
    objects: Tensor,
    valid: Tensor,
    high: float,
    low: float,
    low_quality: bool,
    continuous: bool = False,
) -> Tensor:
    """Match `boxes` [B, N, 4] to `objects` [B, G, 4], of which `valid` [B, G] are real.

    Returns [B, N]: the index of a box's best object (the first, on a tie) if their IoU is at
    least `high`; -1, background, if it is under `low`; -2, ignored, in between. With
    `low_quality`, a box that is some object's best overlap also keeps its own best object.

    `continuous` rounds the IoU as continuous boxes do. Its last bit decides the ties among anchors.
    """
    extra = 1.0
    if continuous:
        shared = boxes.size(0) > 1 and boxes.stride(0) == 0  # Anchors are one copy for all images.
        boxes = to_continuous(boxes[:1] if shared else boxes).expand(boxes.size(0), -1, -1)
        objects, extra = to_continuous(objects), 0.0
    if use_kernel(boxes, "match_boxes"):
        return torch.ops.detlib.match_boxes(
            boxes.float(), objects.float(), valid, high, low, low_quality, extra
        )
    return torch.stack(
        [
            _reference(boxes[image], objects[image], valid[image], high, low, low_quality, extra)
            for image in range(boxes.size(0))
        ]
    )


def _reference(
    boxes: Tensor,
    objects: Tensor,
    valid: Tensor,
    high: float,
    low: float,
    low_quality: bool,
    extra: float,
) -> Tensor:
    best = torch.full([boxes.size(0)], -1.0, dtype=torch.float32, device=boxes.device)
    match = torch.zeros_like(best, dtype=torch.int64)
    rescued = torch.zeros_like(best, dtype=torch.bool)
    real = torch.nonzero(valid)[:, 0]
    step = max(1, 1_000_000 // max(1, boxes.size(0)))  # It bounds the IoU matrix.
    for start in range(0, real.size(0), step):
        chunk = real[start : start + step]
        iou = box_iou(objects[chunk], boxes, extra)
        chunk_best, chunk_match = iou.max(0)
        match = torch.where(chunk_best > best, chunk[chunk_match], match)
        best = torch.maximum(best, chunk_best)
        if low_quality:
            rescued = rescued | ((iou == iou.amax(1, keepdim=True)) & (iou > 0)).any(0)
    matched = (best >= high) | rescued
    return torch.where(matched, match, torch.where(best < low, -1, -2))


@torch.library.custom_op("detlib::match_boxes", mutates_args=())
def _kernel(
    boxes: Tensor,
    objects: Tensor,
    valid: Tensor,
    high: float,
    low: float,
    low_quality: bool,
    extra: float,
) -> Tensor:
    from detlib.ops.kernels import matching

    return matching.run(boxes, objects, valid, high, low, low_quality, extra)


@_kernel.register_fake
def _(boxes: Tensor, *_: object) -> Tensor:
    return boxes.new_empty(boxes.shape[:2], dtype=torch.int64)
