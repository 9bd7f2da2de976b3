"""Channels-last ROIAlign, one launch for each pyramid level.

The backward pass uses no atomics. Pooling is linear and separable, so a tile of the feature
gradient is a sum, over the boxes that touch it, of a (cells x bins) weight matrix times that
box's (bins x channels) gradient. Each tile is summed in float32 registers and written once,
which also makes the result repeatable.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from detlib.ops.kernels.boxes import load_box
from detlib.ops.kernels.launch import launch

_TILE = 8
_FORWARD_BINS = 16


@triton.jit
def _span(first: tl.tensor, last: tl.tensor, scale: float, ALIGNED: tl.constexpr) -> tl.tuple:
    """Along one axis of a box: its start and its length, in cells."""
    shift = 0.5 if ALIGNED else 0.0
    start = first * scale - shift
    return start, tl.maximum(last * scale - shift - start, 0.0 if ALIGNED else 1.0)


@triton.jit
def _axis(
    first: tl.tensor,
    last: tl.tensor,
    scale: float,
    SIZE: tl.constexpr,
    RATIO: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tuple:
    """Along one axis of a box: its start in cells, a bin's length, and samples for each bin."""
    start, length = _span(first, last, scale, ALIGNED)
    step = tl.div_rn(length, SIZE * 1.0)
    samples = tl.full([], RATIO, tl.int32) if RATIO > 0 else tl.ceil(step).to(tl.int32)
    return start, step, samples


@triton.jit
def _sample(axis: tl.tuple, bins: tl.tensor, sample: int, length: int) -> tl.tuple:
    """A sample's position on the map, and its share of the bin: none if it is off the map."""
    start, step, samples = axis
    position = start + bins * step + (sample + 0.5) * step / samples
    on_map = (position >= -1.0) & (position <= length)
    clamped = tl.minimum(tl.maximum(position, 0.0), length - 1.0)
    return tl.where(on_map, clamped, 0.0), tl.where(on_map, 1.0 / samples, 0.0)


@triton.jit(do_not_specialize=["level", "height", "width"])
def _forward(
    pooled: tl.tensor,
    feature: tl.tensor,
    boxes: tl.tensor,
    images: tl.tensor,
    levels: tl.tensor,
    level: int,
    scale: float,
    height: int,
    width: int,
    CHANNELS: tl.constexpr,
    SIZE: tl.constexpr,
    RATIO: tl.constexpr,
    ALIGNED: tl.constexpr,
    BINS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    roi = tl.program_id(0).to(tl.int64)
    own_level = tl.load(levels + roi)
    if tl.maximum(own_level, 0) == level:  # The first level also zeroes the padding.
        bins = tl.program_id(1) * BINS + tl.arange(0, BINS)[:, None]
        channel = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)[None, :]
        mask = (bins < SIZE * SIZE) & (channel < CHANNELS)
        total = tl.zeros([BINS, BLOCK], tl.float32)
        if own_level >= 0:
            x1, y1, x2, y2 = load_box(boxes, roi, own_level >= 0)
            across, down = (
                _axis(x1, x2, scale, SIZE, RATIO, ALIGNED),
                _axis(y1, y2, scale, SIZE, RATIO, ALIGNED),
            )
            cells = feature + tl.load(images + roi) * height * width * CHANNELS + channel
            sample = 0
            while sample < down[2] * across[2]:
                y, share_y = _sample(down, bins // SIZE, sample // across[2], height)
                x, share_x = _sample(across, bins % SIZE, sample % across[2], width)
                for corner in tl.static_range(4):
                    row, column = y.to(tl.int32) + corner // 2, x.to(tl.int32) + corner % 2
                    weight = (1 - tl.abs(y - row)) * (1 - tl.abs(x - column)) * share_y * share_x
                    cell = tl.minimum(row, height - 1) * width + tl.minimum(column, width - 1)
                    total += weight * tl.load(cells + cell * CHANNELS, mask, 0.0).to(tl.float32)
                sample += 1
        tl.store(pooled + (roi * SIZE * SIZE + bins) * CHANNELS + channel, total, mask)


@triton.jit
def _weights(axis: tl.tuple, cells: tl.tensor, bins: tl.tensor, length: int) -> tl.tensor:
    """[cells, bins]: how much each bin reads from each cell, along one axis."""
    total = tl.zeros([cells.shape[0], bins.shape[0]], tl.float32)
    sample = 0
    while sample < axis[2]:
        position, share = _sample(axis, bins[None, :], sample, length)
        total += share * tl.maximum(1 - tl.abs(position - cells[:, None]), 0.0)
        sample += 1
    return total


@triton.jit
def _touches(
    first: tl.tensor,
    last: tl.tensor,
    scale: float,
    tile_start: tl.tensor,
    TILE: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tensor:
    """Whether boxes can read a tile, along one axis. A sample reaches one cell to each side."""
    start, length = _span(first, last, scale, ALIGNED)
    return (start <= tile_start + TILE) & (start + length >= tile_start - 1)


@triton.jit
def _add_boxes(
    total: tl.tensor,
    pooling: tl.tuple,
    tile: tl.tuple,
    CHANNELS: tl.constexpr,
    SIZE: tl.constexpr,
    RATIO: tl.constexpr,
    ALIGNED: tl.constexpr,
    PRECISION: tl.constexpr,
    TILE: tl.constexpr,
    BINS: tl.constexpr,
    SCAN: tl.constexpr,
) -> tl.tensor:
    """`total`, plus what the boxes of one pooling give to this tile."""
    grad, sorted_boxes, order, starts = pooling
    top, left, channel, group, scale, height, width = tile
    rows, columns = top + tl.arange(0, TILE), left + tl.arange(0, TILE)
    start = tl.load(starts + group)
    end = tl.load(starts + group + 1)
    while start < end:
        index = start + tl.arange(0, SCAN)
        lefts, tops, rights, bottoms = load_box(sorted_boxes, index, index < end)
        near = _touches(lefts, rights, scale, left, TILE, ALIGNED) & _touches(
            tops, bottoms, scale, top, TILE, ALIGNED
        )
        pending = tl.where(near & (index < end), index, end)
        current = tl.min(pending)
        while current < end:
            x1, y1, x2, y2 = load_box(sorted_boxes, current, current < end)
            across, down = (
                _axis(x1, x2, scale, SIZE, RATIO, ALIGNED),
                _axis(y1, y2, scale, SIZE, RATIO, ALIGNED),
            )
            roi_grad = grad + tl.load(order + current) * (SIZE * SIZE * CHANNELS) + channel
            for first_bin in range(0, SIZE * SIZE, BINS):
                bins = first_bin + tl.arange(0, BINS)
                weights = (
                    _weights(down, rows, bins // SIZE, height)[:, None, :]
                    * _weights(across, columns, bins % SIZE, width)[None, :, :]
                )
                mask = (bins[:, None] < SIZE * SIZE) & (channel < CHANNELS)
                values = tl.load(roi_grad + bins[:, None] * CHANNELS, mask, 0.0)
                matrix = tl.reshape(weights, [TILE * TILE, BINS]).to(values.dtype)
                total = tl.dot(matrix, values, total, input_precision=PRECISION)
            pending = tl.where(pending == current, end, pending)
            current = tl.min(pending)
        start += SCAN
    return total


@triton.jit(do_not_specialize=["level", "num_levels", "height", "width"])
def _backward(
    gradient: tl.tensor,
    grad: tl.tensor,
    sorted_boxes: tl.tensor,
    order: tl.tensor,
    starts: tl.tensor,
    other_grad: tl.tensor,
    other_boxes: tl.tensor,
    other_order: tl.tensor,
    other_starts: tl.tensor,
    level: int,
    num_levels: int,
    scale: float,
    height: int,
    width: int,
    CHANNELS: tl.constexpr,
    SIZE: tl.constexpr,
    RATIO: tl.constexpr,
    OTHER_SIZE: tl.constexpr,
    OTHER_RATIO: tl.constexpr,
    ALIGNED: tl.constexpr,
    PRECISION: tl.constexpr,
    TILE: tl.constexpr,
    BINS: tl.constexpr,
    SCAN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    tiles_across = tl.cdiv(width, TILE)
    top, left = tl.program_id(0) // tiles_across * TILE, tl.program_id(0) % tiles_across * TILE
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    image = tl.program_id(2).to(tl.int64)
    tile = (top, left, channel, image * num_levels + level, scale, height, width)

    total = tl.zeros([TILE * TILE, BLOCK], tl.float32)
    first = (grad, sorted_boxes, order, starts)
    total = _add_boxes(
        total, first, tile, CHANNELS, SIZE, RATIO, ALIGNED, PRECISION, TILE, BINS, SCAN
    )
    if other_grad is not None:
        other = (other_grad, other_boxes, other_order, other_starts)
        total = _add_boxes(
            total,
            other,
            tile,
            CHANNELS,
            OTHER_SIZE,
            OTHER_RATIO,
            ALIGNED,
            PRECISION,
            TILE,
            BINS,
            SCAN,
        )

    cell = tl.arange(0, TILE * TILE)[:, None]
    row, column = top + cell // TILE, left + cell % TILE
    tl.store(
        gradient + ((image * height + row) * width + column) * CHANNELS + channel,
        total,
        (row < height) & (column < width) & (channel < CHANNELS),
    )


def _channel_block(channels: int) -> int:
    return min(128, max(16, triton.next_power_of_2(channels)))


def forward(
    pooled: Tensor,
    features: list[Tensor],
    boxes: Tensor,
    images: Tensor,
    levels: Tensor,
    scales: list[float],
    sampling_ratio: int,
    aligned: bool,
) -> None:
    count, channels, size, _ = pooled.shape
    block = _channel_block(channels)
    for level, (feature, scale) in enumerate(zip(features, scales, strict=True)):
        launch(
            _forward,
            (count, triton.cdiv(size * size, _FORWARD_BINS), triton.cdiv(channels, block)),
            pooled,
            feature.contiguous(memory_format=torch.channels_last),
            boxes.contiguous(),
            images.long().contiguous(),
            levels.contiguous(),
            level,
            scale,
            *feature.shape[2:],
            CHANNELS=channels,
            SIZE=size,
            RATIO=sampling_ratio,
            ALIGNED=aligned,
            BINS=_FORWARD_BINS,
            BLOCK=block,
        )


def backward(
    gradients: list[Tensor],
    poolings: list[tuple[Tensor, Tensor, Tensor, Tensor, int]],
    scales: list[float],
    aligned: bool,
) -> None:
    """There are one or two `poolings`: a gradient, boxes, images, levels and a sampling ratio."""
    batch, channels = gradients[0].shape[:2]
    groups = torch.arange(batch * len(scales) + 1, device=gradients[0].device)
    inputs: list[Tensor | None] = []
    for grad, boxes, images, levels, _ in poolings:
        # Sorted by image and level, a tile's candidates are one run. Padding sorts to the front.
        keys, order = torch.where(levels < 0, -1, images * len(scales) + levels).sort(stable=True)
        inputs += [grad.contiguous(memory_format=torch.channels_last), boxes.index_select(0, order)]
        inputs += [order, torch.searchsorted(keys, groups, out_int32=True)]
    inputs += [None] * (8 - len(inputs))
    block = _channel_block(channels)
    tf32 = torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]
    for level, (gradient, scale) in enumerate(zip(gradients, scales, strict=True)):
        height, width = gradient.shape[2:]
        tiles = triton.cdiv(height, _TILE) * triton.cdiv(width, _TILE)
        launch(
            _backward,
            (tiles, triton.cdiv(channels, block), batch),
            gradient,
            *inputs,
            level,
            len(scales),
            scale,
            height,
            width,
            CHANNELS=channels,
            SIZE=poolings[0][0].size(2),
            RATIO=poolings[0][4],
            OTHER_SIZE=poolings[-1][0].size(2),
            OTHER_RATIO=poolings[-1][4],
            ALIGNED=aligned,
            # It only affects float32, where three TF32 products give float32's accuracy.
            PRECISION="tf32" if tf32 else "tf32x3",
            TILE=_TILE,
            BINS=64,
            SCAN=128,
            BLOCK=block,
            num_stages=1,
        )
