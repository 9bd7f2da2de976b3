"""Every object's segmentation in a few flat arrays."""

from array import array
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detlib.errors import DetlibError
from detlib.formats.images import MAX_PIXELS
from detlib.formats.objects import MAX_COORDINATE
from detlib.structures.outlines import Edges, polygon_edges, run_edges
from detlib.structures.rle import rle_counts

_MAX_OUTLINE = 4e6  # In pixels. Scoring takes memory in proportion to an outline's length.


class MaskStore:
    """Call `append` for each object, then `finish`."""

    def __init__(self) -> None:
        self._coordinates, self._runs = array("d"), array("I")
        self._piece_ends = array("q", [0])
        # Each object has its last piece, its last run, and its RLE's size.
        self._rows = array("q", [0, 0, 0, 0])

    def append(self, segmentation: Any) -> None:
        """Add polygons, an RLE or nothing. Pieces of under three points are ignored."""
        height = width = 0
        if isinstance(segmentation, dict):
            if not {"size", "counts"} <= segmentation.keys():
                raise DetlibError("its RLE needs a `size` and `counts`")
            height, width = map(int, segmentation["size"])
            if min(height, width) < 1 or height * width > MAX_PIXELS:
                raise DetlibError("the size of its RLE is not that of any image")
            counts = rle_counts(segmentation["counts"])
            in_range = counts.ndim == 1 and ((counts >= 0) & (counts <= MAX_PIXELS)).all()
            if not in_range or counts.sum() != height * width:
                raise DetlibError(f"its RLE does not add up to its size, {width}x{height}")
            self._runs.frombytes(counts.astype(np.uintc).tobytes())
        elif segmentation:
            if not isinstance(segmentation, list):
                raise DetlibError("its segmentation is neither polygons nor an RLE")
            pieces = segmentation if isinstance(segmentation[0], list) else [segmentation]
            for piece in [_coordinates(piece) for piece in pieces]:
                if len(piece) >= 6:
                    self._coordinates.extend(piece)
                    self._piece_ends.append(len(self._coordinates) // 2)
        self._rows.extend((len(self._piece_ends) - 1, len(self._runs), width, height))

    def finish(self) -> set[int]:
        """Returns the objects whose polygons are not finite, or absurdly large."""
        self._points = np.frombuffer(self._coordinates).reshape(-1, 2)
        self._ends, self._counts = np.asarray(self._piece_ends), np.asarray(self._runs)
        rows = np.asarray(self._rows).reshape(-1, 4)
        self._pieces, self._run_ends, self.rle_sizes = rows[:, 0], rows[:, 1], rows[1:, 2:]
        self.present = (np.diff(self._pieces) > 0) | (np.diff(self._run_ends) > 1)
        self.any = bool(self.present.any())
        broken = set()
        with np.errstate(all="ignore"):
            starts = self._ends[self._pieces]
            reach = _by_object(np.maximum, self._points.ravel(), 2 * starts)
            reach = np.maximum(reach, -_by_object(np.minimum, self._points.ravel(), 2 * starts))
            # No edge is longer than three times the reach, so most objects need no closer look.
            for index in np.flatnonzero(~(3 * reach * np.diff(starts) < _MAX_OUTLINE)).tolist():
                edges = self.edges(index)
                length = np.hypot(*(edges[:, 2:4] - edges[:, :2]).T).sum()
                if not (reach[index] < MAX_COORDINATE and length < _MAX_OUTLINE):
                    broken.add(index)
        return broken | set(np.flatnonzero(reach >= MAX_COORDINATE).tolist())

    def summaries(self) -> NDArray[np.float64]:
        """[N, 4] numbers for each object, which change if its mask does."""
        starts = self._ends[self._pieces]
        x, y = (_by_object(np.add, self._points[:, axis], starts) for axis in (0, 1))
        runs = _by_object(np.add, self._counts.astype(np.float64) ** 2, self._run_ends)
        return np.stack([np.diff(starts), x, y, runs], 1)

    def edges(self, index: int) -> Edges:
        if self.rle_sizes[index, 1]:
            return run_edges(self._rle(index), self.rle_sizes[index, 1])
        ends = self._polygon_ends(index)
        return polygon_edges(self._points[ends[0] : ends[-1]], ends[1:] - ends[:-1])

    def coco(self, index: int) -> Any:
        """The segmentation as pycocotools takes it; empty if there is none."""
        if self.rle_sizes[index, 1]:
            return {
                "size": self.rle_sizes[index, ::-1].tolist(),
                "counts": self._rle(index).tolist(),
            }
        ends = self._polygon_ends(index)
        return [self._points[a:b].ravel().tolist() for a, b in pairwise(ends)]

    def box(self, index: int) -> list[float]:
        """The tight x, y, width and height."""
        points = self.edges(index)[:, :4].reshape(-1, 2)
        return [*points.min(0), *np.ptp(points, axis=0)] if len(points) else [0.0] * 4

    def _polygon_ends(self, index: int) -> NDArray[np.int64]:
        return self._ends[self._pieces[index] : self._pieces[index + 1] + 1]

    def _rle(self, index: int) -> NDArray[np.uint32]:
        return self._counts[self._run_ends[index] : self._run_ends[index + 1]]


def _by_object(reduction: Any, values: NDArray[Any], bounds: NDArray[Any]) -> NDArray[Any]:
    """`reduction` over each stretch of `values` between two `bounds`; 0 for an empty one."""
    result, filled = np.zeros(len(bounds) - 1), np.diff(bounds) > 0
    if filled.any():
        result[filled] = reduction.reduceat(values, bounds[:-1][filled])
    return result


def _coordinates(piece: Any) -> "array[float]":
    try:
        numbers = map(float, piece) if piece and isinstance(piece[0], str) else piece
        coordinates = array("d", numbers)
    except (TypeError, ValueError, KeyError):
        raise DetlibError("a polygon must be a flat list of numbers: x, y, x, y, ...") from None
    if len(coordinates) % 2:
        raise DetlibError("a polygon has an odd number of coordinates")
    return coordinates
