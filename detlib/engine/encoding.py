"""Turning detections into result rows, in other processes where the device outruns one."""

import collections
import pickle
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any

import torch

from detlib.structures import BoxList

_WAITING = 256  # images; bounds the memory that unencoded masks hold


def _encode(function: Callable[[BoxList], Any], pickled: bytes) -> Any:
    return function(pickle.loads(pickled))


def encode_all(
    function: Callable[[BoxList], Any], found: Iterable[tuple[int, BoxList]], workers: int
) -> Iterator[tuple[int, Any]]:
    """`function` of each image's detections, in order."""
    if not workers:
        yield from ((index, function(detections)) for index, detections in found)
        return
    pending: collections.deque[tuple[int, Future[Any]]] = collections.deque()
    with ProcessPoolExecutor(workers, initializer=torch.set_num_threads, initargs=(1,)) as pool:
        for index, detections in found:
            # Pickled here, or torch would give each small tensor its own shared-memory file.
            pending.append((index, pool.submit(_encode, function, pickle.dumps(detections))))
            while pending and (pending[0][1].done() or len(pending) > _WAITING):
                index, future = pending.popleft()
                yield index, future.result()
        yield from ((index, future.result()) for index, future in pending)
