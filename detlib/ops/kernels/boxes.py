"""Box geometry shared by the kernels. A box is a tuple of its four coordinates."""

import triton
import triton.language as tl

# With fused multiply-adds an IoU would differ in its last bit from torch's, and from itself
# between two kernels; thresholds and ties depend on that bit.
EXACT = {"enable_fp_fusion": False}


@triton.jit
def load_box(boxes: tl.tensor, index: tl.tensor, mask: tl.tensor) -> tl.tuple:
    first = boxes + index * 4
    return (
        tl.load(first, mask, 0.0),
        tl.load(first + 1, mask, 0.0),
        tl.load(first + 2, mask, 0.0),
        tl.load(first + 3, mask, 0.0),
    )


@triton.jit
def iou(a: tl.tuple, b: tl.tuple, EXTRA: tl.constexpr = 1.0) -> tl.tensor:
    """`EXTRA` is 1 for inclusive boxes, and 0 for continuous ones."""
    width = tl.maximum(tl.minimum(a[2], b[2]) - tl.maximum(a[0], b[0]) + EXTRA, 0.0)
    height = tl.maximum(tl.minimum(a[3], b[3]) - tl.maximum(a[1], b[1]) + EXTRA, 0.0)
    overlap = width * height
    areas = (a[2] - a[0] + EXTRA) * (a[3] - a[1] + EXTRA) + (b[2] - b[0] + EXTRA) * (
        b[3] - b[1] + EXTRA
    )
    # Most overlaps are 0, and exact division can take its slow path for a zero.
    return tl.where(
        overlap > 0, tl.div_rn(tl.where(overlap > 0, overlap, 1.0), areas - overlap), 0.0
    )
