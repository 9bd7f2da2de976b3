"""Mask targets: rasterising object outlines inside boxes.

An outline is a run of edges, rows of x0, y0, x1, y1, last. `last` is 1 on the final edge of each
piece. A pixel is inside a piece when an odd number of the piece's edges cross its column above
it, and inside the object when it is inside any piece. Polygons and bitmaps, holes included,
both reduce to this form (see `structures.segmentation_mask`).

Crossings are placed as pycocotools places them, so that targets equal upstream's: vertices snap
to a grid five times finer than the pixels, and an edge is a digital line on that grid.
"""

import torch
from torch import Tensor

from detlib.ops.dispatch import use_kernel


def rasterize(edges: Tensor, ranges: Tensor, boxes: Tensor, height: int, width: int) -> Tensor:
    """Draw outline `edges[ranges[i, 0] : ranges[i, 1]]` as seen through `boxes[i]`.

    A box spans x1 to x2, with no +1. Returns [N, height, width] booleans.
    """
    boxes = boxes.float()
    extent = (boxes[:, 2:] - boxes[:, :2]).clamp(min=1e-3).double()
    zoom = torch.stack([width / extent[:, 0], height / extent[:, 1]], 1).float()
    windows = torch.cat([boxes[:, :2], zoom], 1)
    if use_kernel(boxes, "rasterize"):
        return torch.ops.detlib.rasterize(edges, ranges, windows, height, width)
    masks = torch.zeros([boxes.size(0), height, width], dtype=torch.bool, device=boxes.device)
    if boxes.size(0) > 0:
        longest = int((ranges[:, 1] - ranges[:, 0]).max())
        step = max(1, 8_000_000 // max(1, max(longest, height) * width))  # It bounds the memory.
        for start in range(0, boxes.size(0), step):
            end = start + step
            masks[start:end] = _reference(
                edges, ranges[start:end], windows[start:end], height, width
            )
    return masks


def _reference(edges: Tensor, ranges: Tensor, windows: Tensor, height: int, width: int) -> Tensor:
    counts = ranges[:, 1] - ranges[:, 0]
    owner = torch.repeat_interleave(counts)
    first = ranges[:, 0] - (counts.cumsum(0) - counts)
    edges = edges[first[owner] + torch.arange(owner.size(0), device=owner.device)]
    last = edges[:, 4].long()
    piece = last.cumsum(0) - last

    window = windows[owner][:, None]
    points = (edges[:, :4].reshape(-1, 2, 2) - window[..., :2]) * window[..., 2:]
    points = torch.trunc(points * 5 + 0.5)
    centres = torch.arange(width, device=edges.device) * 5 + 2
    left, right = points[..., 0].amin(1, keepdim=True), points[..., 0].amax(1, keepdim=True)
    crossings = torch.nonzero((left <= centres) & (centres < right))
    edge, column = crossings[:, 0], crossings[:, 1]
    row = torch.ceil((_crossing_heights(points[edge].double(), centres[column].double()) - 2) / 5)

    toggles = torch.zeros(
        [int(last.sum()), height + 1, width], dtype=torch.int32, device=edges.device
    )
    toggles.index_put_(
        (piece[edge], row.clamp(0, height).long(), column), toggles.new_ones([1]), accumulate=True
    )
    inside = toggles[:, :height].cumsum(1, dtype=torch.int32) & 1
    masks = inside.new_zeros([ranges.size(0), height, width])
    return masks.index_add_(0, owner[last > 0], inside) > 0


def _crossing_heights(points: Tensor, x: Tensor) -> Tensor:
    """The upper of the two fine rows at which each digital line steps between x and x + 1."""
    x0, y0 = points[:, 0, 0], points[:, 0, 1]
    dx, dy = points[:, 1, 0] - x0, points[:, 1, 1] - y0
    falling = dx * dy > 0
    shallow = torch.floor(y0 + (x + 1 - falling.long() - x0) * dy / dx + 0.5)
    midway = y0 + (x + 0.5 - x0) * dy / dx
    steep = torch.where(falling, torch.ceil(midway) - 1, torch.floor(midway))
    return torch.where(dx.abs() >= dy.abs(), shallow, steep)


@torch.library.custom_op("detlib::rasterize", mutates_args=())
def _kernel(edges: Tensor, ranges: Tensor, windows: Tensor, height: int, width: int) -> Tensor:
    from detlib.ops.kernels import rasterize as kernels

    return kernels.run(edges, ranges, windows, height, width)


@_kernel.register_fake
def _(edges: Tensor, ranges: Tensor, windows: Tensor, height: int, width: int) -> Tensor:
    return windows.new_empty(windows.size(0), height, width, dtype=torch.bool)
