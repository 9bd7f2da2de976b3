"""ROIAlign as a weighted gather over channels-last maps, for devices with no Triton kernel.

Each bin is a sum of a few cells, its taps. `F.embedding_bag` sums whole rows of channels in
float32, so both directions are one call for each level.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from detlib.ops.pyramid import Pooling


def forward(features: Sequence[Tensor], pooling: Pooling) -> Tensor:
    """The result is channels-last."""
    tables = [feature.permute(0, 2, 3, 1).reshape(-1, feature.size(1)) for feature in features]
    shapes, size = [feature.shape for feature in features], pooling.size
    cells, weights = _taps(shapes, pooling)
    weights = weights.to(tables[0].dtype)
    if len(tables) == 1 or not cells.is_cpu:  # Joining the levels spares a wait for the device.
        table = tables[0] if len(tables) == 1 else torch.cat(tables)
        pooled = _bag(table, cells, weights)
    else:
        pooled, first = tables[0].new_empty(len(cells), size * size, tables[0].size(1)), 0
        for level, table in enumerate(tables):
            rows = torch.nonzero(pooling.levels.clamp(min=0) == level)[:, 0]
            pooled.index_copy_(0, rows, _bag(table, cells[rows] - first, weights[rows]))
            first += len(table)
    return pooled.view(-1, size, size, tables[0].size(1)).permute(0, 3, 1, 2)


def backward(
    shapes: Sequence[Sequence[int]], poolings: Sequence[Pooling], grads: Sequence[Tensor]
) -> list[Tensor]:
    """With the taps sorted by cell, each cell is a bag of bins, and is written once."""
    channels, device = shapes[0][1], grads[0].device
    all_cells, all_weights, all_bins, first_bin = [], [], [], 0
    for pooling in poolings:
        cells, weights = _taps(shapes, pooling)
        bins = torch.arange(cells.shape[:2].numel(), dtype=torch.int32, device=device) + first_bin
        all_cells.append(cells.flatten())
        all_weights.append(weights.flatten())
        all_bins.append(bins[:, None].expand(-1, cells.size(2)).flatten())
        first_bin += len(bins)
    cells, order = torch.cat(all_cells).sort(stable=True)
    counts = [batch * height * width for batch, _, height, width in shapes]
    starts = torch.searchsorted(
        cells, torch.arange(sum(counts), dtype=torch.int32, device=device), out_int32=True
    )
    rows = [grad.permute(0, 2, 3, 1).reshape(-1, channels) for grad in grads]
    table = rows[0] if len(rows) == 1 else torch.cat(rows)
    weights = torch.cat(all_weights).index_select(0, order).to(table.dtype)
    bins = torch.cat(all_bins).index_select(0, order)
    total = F.embedding_bag(bins, table, starts, mode="sum", per_sample_weights=weights)
    return [
        part.view(batch, height, width, channels).permute(0, 3, 1, 2)
        for part, (batch, _, height, width) in zip(total.split(counts), shapes, strict=True)
    ]


def _bag(table: Tensor, cells: Tensor, weights: Tensor) -> Tensor:
    sums = F.embedding_bag(
        cells.flatten(0, 1), table, mode="sum", per_sample_weights=weights.flatten(0, 1)
    )
    return sums.view(*cells.shape[:2], table.size(1))


def _taps(shapes: Sequence[Sequence[int]], pooling: Pooling) -> tuple[Tensor, Tensor]:
    """[N, bins, taps] cells, numbered through all levels, and their weights."""
    boxes, images, levels, scales, size, ratio = pooling
    scale, height, width = (boxes.new_zeros(len(boxes)) for _ in range(3))
    start, first = torch.zeros_like(images), 0
    for level, (batch, _, rows, columns) in enumerate(shapes):
        own = levels.clamp(min=0) == level
        for values, value in ((scale, scales[level]), (height, rows), (width, columns)):
            values.masked_fill_(own, value)
        start = torch.where(own, first + images * (rows * columns), start)
        first += batch * rows * columns
    boxes = torch.where(levels[:, None] >= 0, boxes, 0.0).nan_to_num() * scale[:, None]
    y, down = _along_axis(boxes[:, 1], boxes[:, 3], height, size, ratio)
    x, across = _along_axis(boxes[:, 0], boxes[:, 2], width, size, ratio)
    y = y * width.int()[:, None, None] + start.int()[:, None, None]
    down = down * (levels >= 0)[:, None, None]
    # Written out in full, the last axis is long enough for the sums to be vectorised.
    taps = 2 * ratio
    cells = (
        y.repeat_interleave(taps, 2).repeat(1, 1, size) + x.repeat(1, 1, taps).flatten(1)[:, None]
    )
    weights = down.repeat_interleave(taps, 2).repeat(1, 1, size)
    weights *= across.repeat(1, 1, taps).flatten(1)[:, None]
    return cells.view(-1, size * size, taps * taps), weights.view(-1, size * size, taps * taps)


def _along_axis(
    first: Tensor, last: Tensor, length: Tensor, size: int, ratio: int
) -> tuple[Tensor, Tensor]:
    """[N, size, 2 * ratio]: the cells on both sides of a bin's samples, and their shares."""
    first, length = first[:, None, None], length[:, None, None]
    step = (last[:, None, None] - first).clamp(min=1) / size
    bins = torch.arange(size, device=first.device)[:, None]
    position = first + bins * step + (torch.arange(ratio, device=first.device) + 0.5) * step / ratio
    share = ((position >= -1) & (position <= length)) / ratio
    position = torch.minimum(position.nan_to_num().clamp(min=0), length - 1)
    below = position.floor()
    cells = torch.cat([below, torch.minimum(below + 1, length - 1)], 2)
    return cells.int(), torch.cat([(1 - position + below) * share, (position - below) * share], 2)
