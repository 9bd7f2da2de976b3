"""Choosing the training images to test on."""

import collections
import hashlib
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detlib.data.annotated_dataset import AnnotatedDataset
from detlib.data.copies import look_like_a_video, photograph_numbers

FEWEST_TO_SPLIT = 10
_STRETCHES = 3  # A video is tested on about this many stretches of frames.


def choose_held_out(
    datasets: Sequence[AnnotatedDataset], share: float, seen_files: NDArray[np.int64]
) -> list[list[str]]:
    """For each dataset, the names of about `share` of its images.

    Copies stay on one side. Every class is trained on, and is tested too if it is in two
    photographs or more. `seen_files`, which the starting weights were trained on, come last.
    """
    names = [x.annotations.file_names[i] for x in datasets for i in x.indices.tolist()]
    numbers = np.concatenate(photograph_numbers(datasets))
    if len(np.unique(numbers)) < FEWEST_TO_SPLIT:
        return [[] for _ in datasets]
    paths = [path for dataset in datasets for path in dataset.paths[dataset.indices].tolist()]
    groups = collections.defaultdict(list)
    for item, number in enumerate(_in_stretches(numbers, paths, share).tolist()):
        groups[number].append(item)
    lessons = [lesson for dataset in datasets for lesson in _lessons(dataset)]
    seen = np.concatenate([np.isin(x.digests[x.indices], seen_files) for x in datasets])

    # A name's hash sets its place in the queue, so few images change sides as a dataset grows.
    queue = sorted(groups.values(), key=lambda x: (seen[x].any(), min(draw(names[i]) for i in x)))
    taught = [frozenset().union(*(lessons[item] for item in group)) for group in queue]
    chosen = _choose([len(group) for group in queue], taught, max(1, round(share * len(names))))
    held = np.zeros(len(names), bool)
    held[[item for position in chosen for item in queue[position]]] = True
    ends = np.cumsum([len(dataset) for dataset in datasets]).tolist()
    return [
        [names[item] for item in range(end - len(dataset), end) if held[item]]
        for dataset, end in zip(datasets, ends, strict=True)
    ]


def _choose(sizes: list[int], taught: list[frozenset[Any]], wanted: int) -> set[int]:
    """Which groups to hold out: first one for each class, the commonest first, then any."""
    left = collections.Counter(lesson for lessons in taught for lesson in lessons)
    places = collections.defaultdict(list)
    for position, lessons in enumerate(taught):
        for lesson in lessons:
            places[lesson].append(position)
    chosen: set[int] = set()
    count = 0

    def take(position: int, room: int) -> bool:
        nonlocal count
        if count + sizes[position] > room or any(left[x] < 2 for x in taught[position]):
            return False
        chosen.add(position)
        left.subtract(taught[position])
        count += sizes[position]
        return True

    most = min(2 * wanted, (wanted + sum(sizes)) // 2)
    for lesson in sorted(places, key=lambda lesson: (-len(places[lesson]), lesson)):
        if chosen.isdisjoint(places[lesson]):
            any(take(position, most) for position in places[lesson])
    for position, size in enumerate(sizes):
        if position not in chosen:
            take(position, wanted + size // 2)
    return chosen


def _lessons(dataset: AnnotatedDataset) -> list[set[tuple[str, str]]]:
    """For each item, the classes whose boxes, masks and keypoints it teaches."""
    data = dataset.annotations
    lessons: list[set[tuple[str, str]]] = [set() for _ in data.sizes]
    for kind, objects in data.teaches().items():
        objects = objects & dataset.trainable
        pairs = np.unique(np.stack([data.images, data.category_indices], 1)[objects], axis=0)
        for image, category in pairs.tolist():
            lessons[image].add((data.categories[category]["name"], kind))
    return [lessons[index] for index in dataset.indices.tolist()]


def _in_stretches(numbers: NDArray[np.int64], paths: list[str], share: float) -> NDArray[np.int64]:
    """Neighbouring frames of a video are nearly copies, so they too share a number."""

    def with_numbers(item: int) -> list[Any]:
        parts = re.split(r"([0-9]+)", paths[item])
        return [int(part) if place % 2 else part for place, part in enumerate(parts)]

    order = sorted(np.unique(numbers).tolist(), key=with_numbers)
    if not look_like_a_video([paths[item] for item in order]):
        return numbers
    stretch = np.zeros(len(numbers), np.int64)
    stretch[order] = np.arange(len(order)) // math.ceil(share * len(order) / _STRETCHES)
    return stretch[numbers]


def draw(name: str) -> float:
    """From 0 to 1. Roboflow's augmented copies of one photograph differ only after `.rf.`."""
    photograph = name.replace("\\", "/").partition(".rf.")[0]
    digest = hashlib.sha256(photograph.encode(errors="replace")).digest()
    return int.from_bytes(digest[:4], "big") / 2**32


def held_out_by_name(dataset: AnnotatedDataset, share: float) -> list[str]:
    """The split of a format 1 checkpoint, which does not record it."""
    names = [dataset.annotations.file_names[index] for index in dataset.indices.tolist()]
    held = [name for name in names if draw(name) < share]
    return held if len(held) < len(names) and len(names) >= FEWEST_TO_SPLIT else []
