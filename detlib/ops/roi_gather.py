"""ROIAlign as a weighted gather over channels-last maps, for devices with no Triton kernel.

Each bin is a sum of a few cells, its taps. `F.embedding_bag` sums whole rows of channels in
float32, so both directions are one call for each level.
"""

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from detlib.ops.pyramid import Pooling

_MOST_SAMPLES = 4096  # No box inside the largest image needs more.
Samples = tuple[int, int]  # In each bin: down, then across.


def forward(features: Sequence[Tensor], pooling: Pooling) -> Tensor:
    """The result is channels-last."""
    tables = [feature.permute(0, 2, 3, 1).reshape(-1, feature.size(1)) for feature in features]
    shapes, size = [feature.shape for feature in features], pooling.size
    dtype, channels = tables[0].dtype, tables[0].size(1)
    if pooling.sampling_ratio > 0 and (len(tables) == 1 or not pooling.boxes.is_cpu):
        # Joining the levels spares a wait for the device.
        cells, weights = _taps(shapes, pooling, (pooling.sampling_ratio,) * 2)
        pooled = _bag(
            tables[0] if len(tables) == 1 else torch.cat(tables), cells, weights.to(dtype)
        )
    else:
        pooled = tables[0].new_empty(len(pooling.boxes), size * size, channels)
        firsts = [0, *itertools.accumulate(map(len, tables))]
        for rows, cells, weights in _groups(shapes, pooling):
            levels = pooling.levels[rows].clamp(min=0)
            for level in levels.unique().tolist():
                own = torch.nonzero(levels == level)[:, 0]
                part = _bag(tables[level], cells[own] - firsts[level], weights[own].to(dtype))
                pooled.index_copy_(0, rows[own], part)
    return pooled.view(-1, size, size, channels).permute(0, 3, 1, 2)


def backward(
    shapes: Sequence[Sequence[int]], poolings: Sequence[Pooling], grads: Sequence[Tensor]
) -> list[Tensor]:
    """With the taps sorted by cell, each cell is a bag of bins, and is written once."""
    channels, device = shapes[0][1], grads[0].device
    all_cells, all_weights, all_bins, first_bin = [], [], [], 0
    for pooling in poolings:
        per_box = pooling.size**2
        for members, cells, weights in _groups(shapes, pooling):
            bins = members[:, None] * per_box + torch.arange(per_box, device=device) + first_bin
            all_cells.append(cells.flatten())
            all_weights.append(weights.flatten())
            all_bins.append(bins.int()[..., None].expand_as(cells).flatten())
        first_bin += len(pooling.boxes) * per_box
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


def _groups(
    shapes: Sequence[Sequence[int]], pooling: Pooling
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """The rows of the boxes that have as many taps as each other, and their `_taps`."""
    boxes, images, levels, scales, size, ratio, aligned = pooling
    if ratio > 0:
        yield torch.arange(len(boxes), device=boxes.device), *_taps(shapes, pooling, (ratio, ratio))
        return
    _, lengths = _in_cells(pooling, boxes.new_tensor(scales)[levels.clamp(min=0)])
    samples = (lengths / size).ceil().long().clamp(1, _MOST_SAMPLES)
    kinds = samples[:, 1] * (_MOST_SAMPLES + 1) + samples[:, 0]
    for kind in kinds.unique().tolist():
        rows = torch.nonzero(kinds == kind)[:, 0]
        part = Pooling(boxes[rows], images[rows], levels[rows], scales, size, ratio, aligned)
        yield rows, *_taps(shapes, part, divmod(kind, _MOST_SAMPLES + 1))


def _in_cells(pooling: Pooling, scale: Tensor) -> tuple[Tensor, Tensor]:
    """Each box's start and length on its level, both [N, 2]."""
    boxes = torch.where(pooling.levels[:, None] >= 0, pooling.boxes, 0.0).nan_to_num()
    boxes = boxes * scale[:, None] - (0.5 if pooling.aligned else 0.0)
    return boxes[:, :2], (boxes[:, 2:] - boxes[:, :2]).clamp(min=0 if pooling.aligned else 1)


def _taps(
    shapes: Sequence[Sequence[int]], pooling: Pooling, samples: Samples
) -> tuple[Tensor, Tensor]:
    """[N, bins, taps] cells, numbered through all levels, and their weights."""
    boxes, images, levels, scales, size = pooling[:5]
    scale, height, width = (boxes.new_zeros(len(boxes)) for _ in range(3))
    start, first = torch.zeros_like(images), 0
    for level, (batch, _, rows, columns) in enumerate(shapes):
        own = levels.clamp(min=0) == level
        for values, value in ((scale, scales[level]), (height, rows), (width, columns)):
            values.masked_fill_(own, value)
        start = torch.where(own, first + images * (rows * columns), start)
        first += batch * rows * columns
    corners, lengths = _in_cells(pooling, scale)
    used = levels >= 0
    if pooling.sampling_ratio == 0:  # A box with no extent has no samples.
        used &= (lengths > 0).all(1)
    y, down = _along_axis(corners[:, 1], lengths[:, 1], height, pooling, samples[0])
    x, across = _along_axis(corners[:, 0], lengths[:, 0], width, pooling, samples[1])
    y = y * width.int()[:, None, None] + start.int()[:, None, None]
    down = down * used[:, None, None]
    # Written out in full, the last axis is long enough for the sums to be vectorised.
    tall, wide = y.size(2), x.size(2)
    cells = y.repeat_interleave(wide, 2).repeat(1, 1, size)
    cells += x.repeat(1, 1, tall).flatten(1)[:, None]
    weights = down.repeat_interleave(wide, 2).repeat(1, 1, size)
    weights *= across.repeat(1, 1, tall).flatten(1)[:, None]
    return cells.view(-1, size * size, tall * wide), weights.view(-1, size * size, tall * wide)


def _along_axis(
    first: Tensor, extent: Tensor, length: Tensor, pooling: Pooling, samples: int
) -> tuple[Tensor, Tensor]:
    """[N, size, taps]: the cells on both sides of a bin's samples, and their shares."""
    first, length = first[:, None, None], length[:, None, None]
    step = extent[:, None, None] / pooling.size
    bins = torch.arange(pooling.size, device=first.device)[:, None]
    within = (torch.arange(samples, device=first.device) + 0.5) * step / samples
    position = first + bins * step + within
    share = ((position >= -1) & (position <= length)) / samples
    position = torch.minimum(position.nan_to_num().clamp(min=0), length - 1)
    below = position.floor()
    cells = torch.cat([below, below + 1], 2)
    weights = torch.cat([(1 - position + below) * share, (position - below) * share], 2)
    if pooling.sampling_ratio == 0:  # Such samples are at most a cell apart, and share their cells.
        offsets = (cells - below[..., :1]).long().clamp(max=samples)
        weights = torch.zeros_like(cells[..., : samples + 1]).scatter_add_(2, offsets, weights)
        cells = below[..., :1] + torch.arange(samples + 1, device=first.device)
    return torch.minimum(cells, length - 1).int(), weights
