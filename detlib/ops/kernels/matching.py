"""IoU matching without an IoU matrix: each block of boxes walks over its image's objects."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from detlib.ops.kernels.boxes import EXACT, iou, load_box
from detlib.ops.kernels.launch import launch

_BLOCK = 512


@triton.jit(do_not_specialize=["count", "slots", "image_stride"])
def _match(
    matches: tl.tensor,
    object_best: tl.tensor,
    boxes: tl.tensor,
    objects: tl.tensor,
    valid: tl.tensor,
    ends: tl.tensor,
    count: int,
    slots: int,
    image_stride: int,
    high: float,
    low: float,
    EXTRA: tl.constexpr,
    FIND_BEST: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """With FIND_BEST, fill `object_best`, each object's best IoU; else write the matches."""
    image = tl.program_id(1).to(tl.int64)
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    present = index < count
    box = load_box(boxes + image * image_stride, index, present)

    best = tl.full([BLOCK], -1.0, tl.float32)
    match = tl.zeros([BLOCK], tl.int32)
    rescued = tl.zeros([BLOCK], tl.int1)
    end = tl.load(ends + image)
    current = 0
    while current < end:
        slot = image * slots + current
        real = tl.load(valid + slot) != 0
        overlap = tl.where(present & real, iou(load_box(objects, slot, real), box, EXTRA), -1.0)
        if FIND_BEST:
            block_best = tl.max(overlap)
            if block_best > 0:
                tl.atomic_max(object_best + slot, block_best, sem="relaxed")
        else:
            match = tl.where(overlap > best, current, match)
            best = tl.maximum(best, overlap)
            rescued |= (overlap > 0) & (overlap == tl.load(object_best + slot))
        current += 1
    if not FIND_BEST:
        result = tl.where((best >= high) | rescued, match, tl.where(best < low, -1, -2))
        tl.store(matches + image * count + index, result, present)


def run(
    boxes: Tensor,
    objects: Tensor,
    valid: Tensor,
    high: float,
    low: float,
    low_quality: bool,
    extra: float,
) -> Tensor:
    (batch, count, _), slots = boxes.shape, valid.size(1)
    if not boxes[0].is_contiguous():  # Anchors stay one copy, expanded over the batch.
        boxes = boxes.contiguous()
    matches = boxes.new_empty(batch, count, dtype=torch.int64)
    object_best = boxes.new_zeros(batch, slots)  # Left at zero, it rescues nothing.
    ends = (valid * torch.arange(1, slots + 1, device=valid.device)).amax(1)
    for find_best in (True, False) if low_quality else (False,):
        launch(
            _match,
            (triton.cdiv(count, _BLOCK), batch),
            matches,
            object_best,
            boxes,
            objects.contiguous(),
            valid.contiguous(),
            ends,
            count,
            slots,
            boxes.stride(0),
            high,
            low,
            EXTRA=extra,
            FIND_BEST=find_best,
            BLOCK=_BLOCK,
            **EXACT,
        )
    return matches
