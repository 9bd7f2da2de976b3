"""Turning detections into result rows, in other processes where the device outruns one."""

import functools
import pickle
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

from detlib.structures import BoxList
from detlib.utils.parallel import ordered_map

_WAITING = 256  # This many images bound the memory that unencoded masks hold.


def _encode(function: Callable[[BoxList], Any], item: tuple[int, bytes]) -> tuple[int, Any]:
    return item[0], function(pickle.loads(item[1]))


def encode_all(
    function: Callable[[BoxList], Any], found: Iterable[tuple[int, BoxList]], workers: int
) -> Iterator[tuple[int, Any]]:
    """`function` of each image's detections, in order."""
    if not workers:
        yield from ((index, function(detections)) for index, detections in found)
        return
    # They are pickled here, or torch would give each small tensor its own shared-memory file.
    pickled = ((index, pickle.dumps(detections)) for index, detections in found)
    with ProcessPoolExecutor(workers, initializer=torch.set_num_threads, initargs=(1,)) as pool:
        yield from ordered_map(pool, functools.partial(_encode, function), pickled, _WAITING)
