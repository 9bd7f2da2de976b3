"""Which images go into which batch. The order is a function of the seed alone."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

# Bounds on width / height. Each bucket ends just above a common shape: 4:3, 3:2 and 16:9.
_ASPECT_BOUNDS = (1 / 1.52, 1 / 1.36, 1.0001, 1.36, 1.52)


class BatchPlan(NamedTuple):
    indices: list[int]
    seeds: list[int]  # Each image's augmentation has one.
    at_least: tuple[int, int] = (0, 0)  # This is the height and width to pad to.


def derive_seed(*numbers: int) -> int:
    return int(np.random.SeedSequence(numbers).generate_state(1, np.uint64)[0] >> np.uint64(1))


def aspect_buckets(sizes: NDArray[Any], smallest: int) -> NDArray[np.int64]:
    """A bucket for each (height, width).

    One with fewer than `smallest` images joins a neighbour, so that batches are not made of a
    few images repeated.
    """
    buckets = np.digitize(sizes[:, 1] / sizes[:, 0], _ASPECT_BOUNDS)
    while True:
        present, counts = np.unique(buckets, return_counts=True)
        if len(present) == 1 or counts.min() >= smallest:
            return buckets
        small = present[counts.argmin()]
        others = present[present != small]
        turned = (others > 2) != (small > 2)  # It would cross from portrait to landscape.
        buckets[buckets == small] = others[(abs(others - small) + 10 * turned).argmin()]


def training_batches(buckets: NDArray[np.int64], size: int, seed: int) -> Iterator[list[int]]:
    """Full batches without end, each from one bucket. Leftovers wait for the next epoch."""
    waiting: dict[int, list[int]] = defaultdict(list)
    bucket_of = buckets.tolist()
    for epoch in itertools.count():
        for index in np.random.default_rng([seed, epoch]).permutation(len(buckets)).tolist():
            batch = waiting[bucket_of[index]]
            batch.append(index)
            if len(batch) == size:
                yield waiting.pop(bucket_of[index])


def equal_shape_batches(shapes: Sequence[tuple[int, int]], size: int) -> list[list[int]]:
    """Batches in which no image is padded further than it would be alone."""
    groups: dict[tuple[int, int], list[int]] = defaultdict(list)
    for index, shape in enumerate(shapes):
        groups[shape].append(index)
    return [group[i : i + size] for group in groups.values() for i in range(0, len(group), size)]
