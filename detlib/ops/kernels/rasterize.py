"""Rasterising outlines, one program for each box. `ops.rasterize` describes the rule."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from detlib.ops.kernels.boxes import EXACT, load_box
from detlib.ops.kernels.launch import launch

_TILE = 32


@triton.jit
def _snap(value: tl.tensor, origin: tl.tensor, zoom: tl.tensor) -> tl.tensor:
    fine = (value - origin) * zoom * 5 + 0.5
    return tl.where(fine < 0, tl.ceil(fine), tl.floor(fine))


@triton.jit
def _rasterize(
    masks: tl.tensor,
    edges: tl.tensor,
    ranges: tl.tensor,
    windows: tl.tensor,
    height: int,
    width: int,
    TILE: tl.constexpr,
) -> None:
    box = tl.program_id(0).to(tl.int64)
    row = tl.program_id(1) * TILE + tl.arange(0, TILE)[:, None]
    column = tl.program_id(2) * TILE + tl.arange(0, TILE)[None, :]
    y, x = (row * 5 + 2).to(tl.float32), (column * 5 + 2).to(tl.float32)
    left, top, zoom_x, zoom_y = load_box(windows, box, box >= 0)

    inside = tl.zeros([TILE, TILE], tl.int1)
    odd = tl.zeros([TILE, TILE], tl.int1)
    edge, end = tl.load(ranges + box * 2), tl.load(ranges + box * 2 + 1)
    while edge < end:
        values = edges + edge * 5
        xa, ya = _snap(tl.load(values), left, zoom_x), _snap(tl.load(values + 1), top, zoom_y)
        xb, yb = _snap(tl.load(values + 2), left, zoom_x), _snap(tl.load(values + 3), top, zoom_y)
        x0, y0 = tl.minimum(xa, xb), tl.where(xa < xb, ya, yb)
        dx, dy = tl.abs(xb - xa), tl.where(xa < xb, yb - ya, ya - yb)

        # "The crossing is at or above y", multiplied out so that it is exact in whole numbers.
        falling = dy > 0
        shallow = 2 * (x - x0 + tl.where(falling, 0.0, 1.0)) * dy < (2 * (y - y0) + 1) * dx
        midway, below = (2 * (x - x0) + 1) * dy, 2 * (y - y0 + 1) * dx
        steep = tl.where(falling, midway <= below, midway < below)
        odd ^= (x0 <= x) & (x < x0 + dx) & tl.where(dx >= tl.abs(dy), shallow, steep)

        if tl.load(values + 4) != 0:  # The piece ends here.
            inside |= odd
            odd = tl.zeros([TILE, TILE], tl.int1)
        edge += 1
    tl.store(
        masks + (box * height + row) * width + column, inside, (row < height) & (column < width)
    )


def run(edges: Tensor, ranges: Tensor, windows: Tensor, height: int, width: int) -> Tensor:
    masks = windows.new_empty(windows.size(0), height, width, dtype=torch.bool)
    launch(
        _rasterize,
        (windows.size(0), triton.cdiv(height, _TILE), triton.cdiv(width, _TILE)),
        masks,
        edges.contiguous(),
        ranges.contiguous(),
        windows.contiguous(),
        height,
        width,
        TILE=_TILE,
        **EXACT,
    )
    return masks
