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


def repeat_factors(
    images: NDArray[np.int64], labels: NDArray[np.int64], count: int, threshold: float
) -> NDArray[np.float64]:
    """How often each of `count` images is seen in an epoch, given each object's image and label.

    A class that is in a share f of the images, below the threshold t, asks for sqrt(t / f). An
    image follows its rarest class (Gupta, Dollar and Girshick, 2019).
    """
    labels, images = np.divmod(np.unique(labels * count + images), count)
    factors = np.ones(count)
    np.maximum.at(factors, images, np.sqrt(threshold * count / np.bincount(labels)[labels]))
    return factors


def training_batches(
    buckets: NDArray[np.int64], size: int, seed: int, repeats: NDArray[np.float64] | None = None
) -> Iterator[list[int]]:
    """Full batches without end, each from one bucket. Leftovers wait for the next epoch.

    The fraction in an image's `repeats` is its chance of being seen once more.
    """
    waiting: dict[int, list[int]] = defaultdict(list)
    bucket_of = buckets.tolist()
    for epoch in itertools.count():
        rng, indices = np.random.default_rng([seed, epoch]), np.arange(len(buckets))
        if repeats is not None:
            indices = indices.repeat((repeats + rng.random(len(repeats))).astype(np.int64))
        for index in rng.permutation(indices).tolist():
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
