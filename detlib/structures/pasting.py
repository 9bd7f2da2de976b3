"""Placing predicted M x M masks in their image, each within its own box.

A mask is resized bilinearly and thresholded. Down one column of pixels the resized values are
piecewise linear, so the places where they cross the threshold are solved for, for all masks at
once. The work grows with the boxes' widths, and not with their areas.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from detlib.ops import to_continuous
from detlib.structures.bounding_box import BoxList
from detlib.structures.rle import encode_runs

_COLUMNS_AT_ONCE = 200_000  # It bounds the memory.


class _Runs(NamedTuple):
    """Stretches of pixels that are inside, sorted by mask, then column, then row."""

    masks: NDArray[np.int64]
    columns: NDArray[np.int64]
    tops: NDArray[np.int64]
    ends: NDArray[np.int64]  # The row after the last.


def _find_runs(detections: BoxList, threshold: float) -> _Runs:
    masks = detections.get_field("mask").detach().float().cpu()[:, 0]
    corners = _spans(detections, masks.size(-1))
    by_column = np.pad(masks.numpy().transpose(0, 2, 1), [(0, 0), (1, 1), (1, 1)])
    step, parts = max(1, _COLUMNS_AT_ONCE // detections.size[0]), []
    for start in range(0, max(1, len(masks)), step):
        some = slice(start, start + step)
        runs = _solve(by_column[some], corners[some], detections.size, max(0.0, threshold))
        parts.append(runs._replace(masks=runs.masks + start))
    return _Runs(*map(np.concatenate, zip(*parts, strict=True)))


def _spans(detections: BoxList, side: int) -> NDArray[np.float64]:
    """Where each mask lies, in continuous coordinates, with a border of zeros to fade into."""
    boxes, conventions = detections.convert("xyxy").bbox.detach().cpu(), detections.conventions
    if conventions.continuous:
        boxes = to_continuous(boxes)
    centre = (boxes[:, 2:] + boxes[:, :2]) * 0.5
    half = (boxes[:, 2:] - boxes[:, :2]) * 0.5 * ((side + 2) / side)
    grown = torch.cat([centre - half, centre + half], 1)
    if not conventions.aligned:  # The corners are cut to whole pixels, and both are included.
        grown = to_continuous(grown.trunc())
    return grown.double().numpy()


def _solve(by_column: Any, corners: Any, size: tuple[int, int], threshold: float) -> _Runs:
    x1, y1, x2, y2 = corners.T
    across, down = by_column.shape[1:]
    lefts = np.floor(x1).clip(0, size[0]).astype(np.int64)
    widths = (np.ceil(x2).clip(0, size[0]).astype(np.int64) - lefts).clip(min=0)
    masks = np.arange(len(corners)).repeat(widths)
    columns = np.arange(len(masks)) + (lefts - widths.cumsum() + widths)[masks]

    place = (columns - x1[masks] + 0.5) * (across / (x2 - x1).clip(min=1e-6))[masks] - 0.5
    place = place.clip(0, across - 1)
    cell = np.minimum(place.astype(np.int64), across - 2)
    share, table = (place - cell).astype(np.float32)[:, None], by_column.reshape(-1, down)
    cell += masks * across
    values = table.take(cell, 0) * (1 - share) + table.take(cell + 1, 0) * share

    inside = (values > threshold).ravel()  # Each column begins and ends outside.
    before = np.flatnonzero(inside[1:] != inside[:-1])
    low, high = (values.ravel()[index].astype(np.float64) for index in (before, before + 1))
    line, cell = np.divmod(before, down)
    crossing = cell + (threshold - low) / (high - low)
    rows = (crossing + 0.5) * ((y2 - y1) / down)[masks[line]] - 0.5 + y1[masks[line]]
    tops = (np.floor(rows[::2]) + 1).clip(0, size[1]).astype(np.int64)
    ends = np.ceil(rows[1::2]).clip(0, size[1]).astype(np.int64)
    kept = ends > tops
    return _Runs(masks[line[::2]][kept], columns[line[::2]][kept], tops[kept], ends[kept])


def mask_patches(detections: BoxList, threshold: float = 0.5) -> Iterator[tuple[Tensor, int, int]]:
    """For each detection: its boolean mask cropped to its extent, and that patch's left and top."""
    runs = _find_runs(detections, threshold)
    bounds = np.searchsorted(runs.masks, np.arange(len(detections) + 1)).tolist()
    for start, end in itertools.pairwise(bounds):
        if start == end:
            yield torch.zeros(0, 0, dtype=torch.bool), 0, 0
            continue
        _, columns, tops, ends = (values[start:end] for values in runs)
        left, top = int(columns[0]), int(tops.min())
        changes = np.zeros((ends.max() - top + 1, columns[-1] - left + 1), np.int8)
        changes[tops - top, columns - left] = 1
        changes[ends - top, columns - left] -= 1
        yield torch.from_numpy(changes[:-1].cumsum(0, np.int8).view(bool)), left, top


def paste_masks(detections: BoxList, threshold: float = 0.5) -> Tensor:
    """Full-size masks, [N, H, W] booleans."""
    masks = torch.from_numpy(np.zeros((len(detections), *detections.size[::-1]), bool))
    for mask, (patch, left, top) in zip(masks, mask_patches(detections, threshold), strict=True):
        mask[top : top + patch.size(0), left : left + patch.size(1)] = patch
    return masks


def encode_masks(detections: BoxList, threshold: float = 0.5) -> list[dict[str, Any]]:
    """COCO RLEs. No mask is ever drawn."""
    runs, height = _find_runs(detections, threshold), detections.size[1]
    starts, ends = runs.columns * height + runs.tops, runs.columns * height + runs.ends
    return encode_runs(runs.masks, starts, ends, len(detections), detections.size)
