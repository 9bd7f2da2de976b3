"""What all the graph runners of one device share."""

import contextlib
import logging
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from detlib.graphs import cuda
from detlib.graphs.cache import GraphCache
from detlib.utils.devices import gpu_index
from detlib.utils.tensors import map_tensors

logger = logging.getLogger(__name__)

# A capture changes settings of the whole process, so one lock serves every device. It is held
# while work is launched, and not while the GPU does it.
LOCK = threading.RLock()


class SharedPool:
    """The runners work in the same memory, so they take turns."""

    def __init__(self, device: torch.device) -> None:
        self.recorder = cuda.GraphRecorder(device)
        self.caches: weakref.WeakSet[GraphCache] = weakref.WeakSet()
        self.busy = False

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """The caller holds `LOCK`."""
        self.busy = True
        try:
            with self.recorder.taking_a_turn():
                yield
        finally:
            self.busy = False

    def run_eagerly(self, function: Callable[[], Any]) -> Any:
        """Run `function` in the pool, and return copies of its outputs that lie outside.

        A tensor that it makes and keeps, such as an optimizer's state, may lie where the present
        graphs work. They are dropped, and their next captures leave that tensor alone.
        """
        recorder = self.recorder
        has_graphs = any(cache.graphs for cache in self.caches)
        before = recorder.blocks_in_use() if has_graphs else set()
        try:
            with recorder.in_pool():
                outputs = function()
            outputs = map_tensors(torch.clone, outputs)
        except BaseException:
            self.drop_graphs()
            raise
        if has_graphs and recorder.blocks_in_use() - before:
            if recorder.blocks_in_use(collect=True) - before:
                logger.debug("A step kept a new tensor, so the graphs will be captured again")
                self.drop_graphs()
        return outputs

    def drop_graphs(self) -> None:
        for cache in self.caches:
            cache.clear()

    def renew(self) -> None:
        """Give the memory back. Runners that still use graphs will capture them again."""
        self.drop_graphs()
        self.recorder.renew()


_pools: weakref.WeakValueDictionary[Any, SharedPool] = weakref.WeakValueDictionary()


def pool_of(device: torch.device) -> SharedPool:
    """The device's pool, which lasts as long as a runner holds it. The caller holds `LOCK`."""
    key = gpu_index(device) if device.type == "cuda" else device
    pool = _pools.get(key)
    if pool is None:
        pool = _pools[key] = SharedPool(device)
    return pool
