"""Polygons, RLE and bitmaps as outlines: the edge rows that `ops.rasterize` draws."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detlib.structures.rle import rle_counts

Edges = NDArray[np.float32]


def polygon_edges(points: NDArray[Any], lengths: Sequence[int] | NDArray[Any]) -> Edges:
    """Closed polygons, given as [N, 2] vertices and the number of them that each one has."""
    ends = np.cumsum(lengths, dtype=np.int64)
    following = np.arange(1, len(points) + 1)
    following[ends - 1] = ends - lengths
    edges = np.zeros((len(points), 5), np.float32)
    edges[:, :2], edges[:, 2:4], edges[ends - 1, 4] = points, points[following], 1
    return edges


def run_edges(counts: NDArray[Any], height: int) -> Edges:
    """A column-major run-length mask, without decoding it.

    Only crossings of a column count, so the top and bottom of each run are the whole outline.
    """
    bounds = np.cumsum(counts, dtype=np.int64)[: len(counts) // 2 * 2].reshape(-1, 2)
    bounds = bounds[bounds[:, 1] > bounds[:, 0]]
    if not len(bounds):
        return np.zeros((0, 5), np.float32)
    first, last = bounds[:, 0] // height, (bounds[:, 1] - 1) // height
    spans = last - first + 1  # A run may go on into the next columns.
    run = np.repeat(np.arange(len(bounds)), spans)
    column = first[run] + np.arange(len(run)) - (np.cumsum(spans) - spans)[run]
    y = (bounds[run] - column[:, None] * height).clip(0, height).ravel()
    x = column.repeat(2)

    order = np.lexsort((x, y))  # Neighbours along a row join into one edge.
    x, y = x[order], y[order]
    starts = np.flatnonzero(np.r_[True, (np.diff(y) != 0) | (np.diff(x) != 1)])
    ends = np.r_[starts[1:], len(x)] - 1
    edges = np.stack([x[starts], y[starts], x[ends] + 1, y[starts], ends == len(x) - 1], 1)
    return edges.astype(np.float32)


def outline(instance: Any) -> Edges:
    """One object: a list of flat polygons, a COCO RLE dict, or an H x W bitmap."""
    if isinstance(instance, dict):
        return run_edges(rle_counts(instance["counts"]), instance["size"][0])
    if isinstance(instance, list | tuple):
        pieces = [np.asarray(piece, np.float32).reshape(-1, 2) for piece in instance]
        pieces = [piece for piece in pieces if len(piece) >= 3]
        points = np.concatenate([np.zeros((0, 2), np.float32), *pieces])
        return polygon_edges(points, np.array([len(piece) for piece in pieces], np.int64))
    bitmap = np.asarray(instance) != 0
    changes = np.flatnonzero(np.diff(bitmap.T.ravel(), prepend=False))
    return run_edges(np.diff(changes, prepend=0, append=bitmap.size), bitmap.shape[0])
