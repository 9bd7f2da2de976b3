"""Finding images that are the same picture, so that none is both trained on and tested."""

import collections
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from detlib.data.annotated_dataset import AnnotatedDataset
from detlib.data.record import sum_by_image
from detlib.errors import BadImage
from detlib.formats.images import opened_image, upright_rgb

_THUMBNAIL = (24, 24)
_MOST_DIFFERENCE = 8  # In grey levels, in any cell of the thumbnails of one picture.
_MOST_DECODED = 2000  # It bounds the time, for a dataset whose images all have the same labels.
_PAIRS_TRIED = 16


def copies_of(trained: Sequence[Any], tested: Sequence[Any]) -> list[NDArray[np.int64]]:
    """For each of the `tested` datasets, its items that are copies of `trained` images."""
    known = [x for x in trained if isinstance(x, AnnotatedDataset)]
    asked = [x for x in tested if isinstance(x, AnnotatedDataset)]
    first_tested = sum(map(len, known))
    numbers = iter(
        photograph_numbers([*known, *asked], first_tested)[len(known) :] if asked else ()
    )
    # An item's number is that of the first of its copies.
    return [np.flatnonzero(next(numbers) < first_tested if x in asked else []) for x in tested]


def photograph_numbers(
    datasets: Sequence[AnnotatedDataset], start: int = 0
) -> list[NDArray[np.int64]]:
    """For each dataset's items, a number that copies share, also across the datasets.

    Copies are equal files; Roboflow's variants of one photograph; and images with the same labels
    that look the same, as one that was saved again or resized does. Only copies of the items from
    `start` on are looked for in that last, slow way.
    """
    paths = [path for dataset in datasets for path in dataset.paths[dataset.indices].tolist()]
    digests = np.concatenate([dataset.digests[dataset.indices] for dataset in datasets])
    layouts = np.concatenate([_layouts(dataset)[dataset.indices] for dataset in datasets])
    _, firsts, inverse = np.unique(digests, return_index=True, return_inverse=True)
    leaders = firsts[inverse].tolist()  # For each item, an earlier one that it is a copy of.

    def leader(item: int) -> int:
        while leaders[item] != item:
            leaders[item] = leaders[leaders[item]]
            item = leaders[item]
        return item

    def join(a: int, b: int) -> None:
        first, second = sorted((leader(a), leader(b)))
        leaders[second] = first

    variants: dict[str, int] = {}
    for item, path in enumerate(paths):
        if ".rf." in path:
            name = path.replace("\\", "/").rpartition("/")[2]
            join(item, variants.setdefault(name.partition(".rf.")[0], item))
    for a, b in _alike(paths, sorted(firsts.tolist()), layouts.tolist(), start):
        join(a, b)
    numbers = np.array([leader(item) for item in range(len(paths))], np.int64)
    return np.split(numbers, np.cumsum([len(dataset) for dataset in datasets])[:-1])


def _layouts(dataset: AnnotatedDataset) -> NDArray[np.int64]:
    """A hash of where each image's boxes lie, as shares of its size; 0 for one with none."""
    data = dataset.annotations
    shares = data.boxes / np.tile(data.sizes[data.images], 2)
    # The offset keeps round shares, which are common, away from where the rounding turns.
    return sum_by_image(data, np.floor(shares * 40 + 0.3183))


def _alike(
    paths: list[str], items: list[int], layouts: list[int], start: int
) -> list[tuple[int, int]]:
    groups = collections.defaultdict(list)
    for item in items:
        if layouts[item]:
            groups[layouts[item]].append(item)
    pairs, budget = [], _MOST_DECODED
    doubtful = [group for group in groups.values() if len(group) > 1 and group[-1] >= start]
    for group in sorted(doubtful, key=len):
        budget -= len(group)
        if budget < 0:
            break
        pictures = torch.from_numpy(_thumbnails([paths[item] for item in group]))
        close = torch.cdist(pictures, pictures, p=float("inf")) <= _MOST_DIFFERENCE
        # Each image joins the first that it looks like.
        firsts = close.fill_diagonal_(True).int().argmax(1).tolist()
        pairs += [(item, group[first]) for item, first in zip(group, firsts, strict=True)]
    return pairs


def look_like_a_video(paths: Sequence[str]) -> bool:
    """Whether images that follow each other are far more alike than those further apart."""
    if len(paths) < 2 * _PAIRS_TRIED:
        return False
    starts = np.linspace(0, len(paths) - 2, _PAIRS_TRIED).astype(int).tolist()
    first, following = (_thumbnails([paths[start + step] for start in starts]) for step in (0, 1))
    near = np.median(np.abs(first - following).mean(1))
    far = np.median(np.abs(first - np.roll(first, _PAIRS_TRIED // 2, 0)).mean(1))
    return bool(near < 0.35 * far)


def _thumbnails(paths: Sequence[str]) -> NDArray[Any]:
    with ThreadPoolExecutor(4) as pool:
        return np.stack(list(pool.map(_thumbnail, paths)))


def _thumbnail(path: str) -> NDArray[Any]:
    try:
        with opened_image(path) as (image, _):
            image.draft("RGB", (8 * _THUMBNAIL[0], 8 * _THUMBNAIL[1]))
            small = upright_rgb(image).convert("L").resize(_THUMBNAIL, Image.Resampling.BILINEAR)
    except BadImage:  # Training will name it. Until then, it is like no other.
        return np.full(_THUMBNAIL[0] * _THUMBNAIL[1], np.nan, np.float32)
    return np.asarray(small, np.float32).ravel()
