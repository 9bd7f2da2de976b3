"""Memory-bound passes over channels-last maps. A program takes a block of pixels and channels."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from detlib.ops.kernels.launch import launch

_ELEMENTS = 8192


@triton.jit
def _block(
    pixels: int, CHANNELS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tuple:
    pixel = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    return (
        pixel,
        channel,
        pixel.to(tl.int64) * CHANNELS + channel,
        (pixel < pixels) & (channel < CHANNELS),
    )


@triton.jit(do_not_specialize=["width", "pixels"])
def _add_upsampled(
    total: tl.tensor,
    x: tl.tensor,
    bias: tl.tensor,
    coarse: tl.tensor,
    width: int,
    pixels: int,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    pixel, channel, offset, mask = _block(pixels, CHANNELS, ROWS, BLOCK)
    value = tl.load(x + offset, mask, 0.0).to(tl.float32)
    if bias is not None:
        value += tl.load(bias + channel, channel < CHANNELS, 0.0).to(tl.float32)
    if coarse is not None:  # Heights are even, so rows can be counted through the whole batch.
        above = pixel // width // 2 * (width // 2) + pixel % width // 2
        value += tl.load(coarse + above.to(tl.int64) * CHANNELS + channel, mask, 0.0).to(tl.float32)
    tl.store(total + offset, value, mask)


@triton.jit(do_not_specialize=["height", "width", "pixels"])
def _max_pool(
    pooled: tl.tensor,
    x: tl.tensor,
    bias: tl.tensor,
    height: int,
    width: int,
    pixels: int,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    pixel, channel, offset, mask = _block(pixels, CHANNELS, ROWS, BLOCK)
    rows, columns = (height + 1) // 2, (width + 1) // 2
    image, top, left = (
        pixel // columns // rows,
        pixel // columns % rows * 2 - 1,
        pixel % columns * 2 - 1,
    )
    best = tl.full([ROWS, BLOCK], float("-inf"), tl.float32)
    for tap in tl.static_range(9):  # At a border, a tap repeats its neighbour.
        row = tl.minimum(tl.maximum(top + tap // 3, 0), height - 1)
        column = tl.minimum(tl.maximum(left + tap % 3, 0), width - 1)
        source = ((image.to(tl.int64) * height + row) * width + column) * CHANNELS + channel
        best = tl.maximum(best, tl.load(x + source, mask, 0.0).to(tl.float32), tl.PropagateNan.ALL)
    if bias is not None:
        best += tl.load(bias + channel, channel < CHANNELS, 0.0).to(tl.float32)
        best = tl.maximum(best, 0.0, tl.PropagateNan.ALL)
    tl.store(pooled + offset, best, mask)


@triton.jit(do_not_specialize=["pixels"])
def _relu_backward(
    passed: tl.tensor,
    sums: tl.tensor,
    grad: tl.tensor,
    output: tl.tensor,
    other_grad: tl.tensor,
    pixels: int,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    _, channel, offset, mask = _block(pixels, CHANNELS, ROWS, BLOCK)
    dead = tl.load(output + offset, mask, 0.0).to(tl.float32) <= 0
    value = tl.load(grad + offset, mask, 0.0).to(tl.float32)
    if other_grad is not None:
        value += tl.load(other_grad + offset, mask, 0.0).to(tl.float32)
    value = tl.where(dead, 0.0, value)
    tl.store(passed + offset, value, mask)
    if sums is not None:
        place = sums + tl.program_id(0).to(tl.int64) * CHANNELS + channel
        tl.store(place, tl.sum(value, 0, keep_dims=True), channel < CHANNELS)


@triton.jit(do_not_specialize=["height", "width", "padded_height", "padded_width", "pixels"])
def _normalise(
    output: tl.tensor,
    image: tl.tensor,
    sizes: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    height: int,
    width: int,
    padded_height: int,
    padded_width: int,
    pixels: int,
    BGR: tl.constexpr,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    pixel, channel, offset, mask = _block(pixels, CHANNELS, ROWS, BLOCK)
    column, row = pixel % padded_width, pixel // padded_width % padded_height
    number = pixel // padded_width // padded_height
    inside = row < tl.load(sizes + 2 * number, pixel < pixels, 0)
    inside = inside & (column < tl.load(sizes + 2 * number + 1, pixel < pixels, 0)) & mask
    source = ((number.to(tl.int64) * height + row) * width + column) * CHANNELS
    source = source + (CHANNELS - 1 - channel if BGR else channel)
    value = tl.load(image + source, inside, 0).to(tl.float32)
    value *= tl.load(scale + channel, channel < CHANNELS, 0.0)
    value += tl.load(shift + channel, channel < CHANNELS, 0.0)
    tl.store(output + offset, tl.where(inside, value, 0.0), mask)


def _tiling(x: Tensor) -> tuple[tuple[int, int], dict[str, Any]]:
    channels, pixels = x.size(1), x.size(0) * x.size(2) * x.size(3)
    block = min(128, triton.next_power_of_2(channels))
    rows = _ELEMENTS // block
    options = {"pixels": pixels, "CHANNELS": channels, "ROWS": rows, "BLOCK": block, "num_warps": 8}
    return (triton.cdiv(pixels, rows), triton.cdiv(channels, block)), options


def _dense(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous(memory_format=torch.channels_last)


def add_upsampled(total: Tensor, x: Tensor, bias: Tensor | None, coarse: Tensor | None) -> None:
    grid, options = _tiling(total)
    launch(_add_upsampled, grid, total, _dense(x), bias, _dense(coarse), x.size(3), **options)


def max_pool(pooled: Tensor, x: Tensor, bias: Tensor | None) -> None:
    grid, options = _tiling(pooled)
    launch(_max_pool, grid, pooled, _dense(x), bias, *x.shape[2:], **options)


def normalise(
    output: Tensor, image: Tensor, sizes: Tensor, scale: Tensor, shift: Tensor, bgr: bool
) -> None:
    grid, options = _tiling(output)
    inputs = _dense(image), sizes.contiguous(), scale, shift, *image.shape[2:], *output.shape[2:]
    launch(_normalise, grid, output, *inputs, BGR=bgr, **options)


def relu_backward(
    passed: Tensor, grad: Tensor, output: Tensor, other_grad: Tensor | None, with_sums: bool
) -> Tensor | None:
    """Fill `passed` with the gradient behind the ReLU, and return its sum for each channel."""
    grid, options = _tiling(passed)
    sums = grad.new_empty(grid[0], grad.size(1), dtype=torch.float32) if with_sums else None
    launch(_relu_backward, grid, passed, sums, *map(_dense, (grad, output, other_grad)), **options)
    return None if sums is None else sums.sum(0)
