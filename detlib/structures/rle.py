"""COCO's run-length masks, handled without a full-size bitmap."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as coco_mask


def rle_counts(counts: Any) -> NDArray[np.int64]:
    """The run lengths of an RLE's `counts`, compressed or not.

    pycocotools only decodes to a bitmap. Its text holds five bits a character, offset by 48,
    low bits first; bit 5 continues a number and bit 4 of its last character is the sign. From
    the fourth on, a number is the difference from the run two before.
    """
    if not isinstance(counts, str | bytes):
        return np.asarray(counts, np.int64)
    text = counts.encode() if isinstance(counts, str) else counts
    codes = np.frombuffer(text, np.uint8).astype(np.int64) - 48
    ends = np.flatnonzero((codes & 32) == 0)
    if not len(ends):
        return np.zeros(0, np.int64)
    codes, lengths = codes[: ends[-1] + 1], np.diff(ends, prepend=-1)
    starts = ends + 1 - lengths
    shifts = 5 * (np.arange(len(codes)) - starts.repeat(lengths))
    runs = np.add.reduceat((codes & 31) << shifts, starts)
    runs -= (codes[ends] >> 4 & 1) << (5 * lengths)
    runs[1::2], runs[2::2] = runs[1::2].cumsum(), runs[2::2].cumsum()
    return runs


def encode_runs(
    masks: Any, starts: Any, ends: Any, count: int, size: tuple[int, int]
) -> list[dict[str, Any]]:
    """The compressed RLEs of `count` images of `size` (width, height), from their sorted runs.

    `starts` and `ends` count the pixels column by column.
    """
    width, height = size
    changes, owners = np.stack([starts, ends], 1).ravel(), masks.repeat(2)
    kept = changes < height * width
    # A run that ends where the next one starts is one run with it.
    touching = 2 * np.flatnonzero((ends[:-1] == starts[1:]) & (masks[:-1] == masks[1:])) + 1
    kept[touching] = kept[touching + 1] = False
    changes, owners = changes[kept], owners[kept]
    lasts = np.searchsorted(owners, np.arange(count), "right")
    changes = np.insert(changes, lasts, height * width)
    lasts += np.arange(1, count + 1)
    lengths = np.diff(changes, prepend=0)
    lengths[lasts[:-1]] = changes[lasts[:-1]]
    return [
        compressed({"size": [height, width], "counts": x}) for x in np.split(lengths, lasts)[:-1]
    ]


def compressed(rle: dict[str, Any]) -> dict[str, Any]:
    """An RLE whose `counts` are run lengths, as one whose `counts` are text."""
    return {
        "size": rle["size"],
        "counts": coco_mask.frPyObjects(rle, *rle["size"])["counts"].decode(),
    }


def masks_by_value(ids: NDArray[Any]) -> dict[int, dict[str, Any]]:
    """An uncompressed RLE for each value in an H x W map, in one pass over its pixels."""
    flat = ids.T.ravel()
    bounds = np.r_[0, np.flatnonzero(flat[1:] != flat[:-1]) + 1, flat.size]
    order = np.argsort(flat[bounds[:-1]], kind="stable")
    values, firsts = np.unique(flat[bounds[order]], return_index=True)
    masks = {}
    for value, runs in zip(values.tolist(), np.split(order, firsts[1:]), strict=True):
        edges = np.stack([bounds[runs], bounds[runs + 1]], 1).ravel()
        counts = np.diff(edges, prepend=0, append=flat.size)
        masks[value] = {"size": list(ids.shape), "counts": counts}
    return masks
