"""NMS as one program for each row: no N x N mask, and it stops at the limit."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from detlib.ops.kernels.boxes import EXACT, iou, load_box
from detlib.ops.kernels.launch import launch


@triton.jit
def _suppresses(
    boxes: tl.tensor,
    labels: tl.tensor,
    earlier: tl.tensor,
    earlier_mask: tl.tensor,
    later: tl.tensor,
    later_mask: tl.tensor,
    threshold: float,
) -> tl.tensor:
    """[i, j]: whether box `earlier[i]`, if kept, removes box `later[j]`."""
    earlier, earlier_mask = earlier[:, None], earlier_mask[:, None]
    later, later_mask = later[None, :], later_mask[None, :]
    overlap = iou(load_box(boxes, earlier, earlier_mask), load_box(boxes, later, later_mask))
    result = (overlap > threshold) & earlier_mask & (earlier < later)
    if labels is not None:
        same = tl.load(labels + earlier, earlier_mask, 0) == tl.load(labels + later, later_mask, 0)
        result = result & same
    return result


@triton.jit(do_not_specialize=["count", "limit"])
def _nms(
    kept: tl.tensor,
    boxes: tl.tensor,
    valid: tl.tensor,
    labels: tl.tensor,
    count: int,
    limit: int,
    threshold: float,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    kept += row * limit
    boxes += row * count * 4
    valid += row * count
    if labels is not None:
        labels += row * count
    lane = tl.arange(0, BLOCK)

    # Padding mostly trails, so find where it begins.
    end = 0
    start = 0
    while start < count:
        wide = start + tl.arange(0, 2048)
        end = tl.maximum(end, tl.max(tl.where(tl.load(valid + wide, wide < count, 0), wide + 1, 0)))
        start += 2048

    num_kept = 0
    start = 0
    while (start < end) & (num_kept < limit):
        index = start + lane
        present = tl.load(valid + index, index < end, 0) != 0

        removed = tl.zeros([BLOCK, BLOCK], tl.int1)
        done = 0
        while done < num_kept:
            filled = done + lane < num_kept
            earlier = tl.load(kept + done + lane, filled, 0).to(tl.int32)
            removed |= _suppresses(boxes, labels, earlier, filled, index, present, threshold)
            done += BLOCK
        alive = present & (tl.max(removed.to(tl.int32), 0) == 0)

        # Within the block, iterate to the greedy answer. Each round settles at least one more
        # box, and real data settles in a few.
        pairs = _suppresses(boxes, labels, index, alive, index, alive, threshold)
        keep = alive
        changed = 1
        while changed > 0:
            update = alive & (tl.max((pairs & keep[:, None]).to(tl.int32), 0) == 0)
            changed = tl.max((update != keep).to(tl.int32))
            keep = update

        slot = num_kept + tl.cumsum(keep.to(tl.int32), 0) - 1
        tl.store(kept + slot, index, keep & (slot < limit))
        tl.debug_barrier()  # The next block reads these stores from other threads.
        num_kept += tl.sum(keep.to(tl.int32))
        start += BLOCK


def run(
    boxes: Tensor, valid: Tensor, threshold: float, limit: int, labels: Tensor | None
) -> Tensor:
    rows, count = valid.shape
    kept = torch.full((rows, limit), -1, dtype=torch.int64, device=boxes.device)
    launch(
        _nms,
        (rows,),
        kept,
        boxes.contiguous(),
        valid.contiguous(),
        None if labels is None else labels.contiguous(),
        count,
        limit,
        threshold,
        BLOCK=64,
        num_warps=16,
        **EXACT,
    )
    return kept
