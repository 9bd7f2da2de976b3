"""CUDA graphs for a step whose last part is sized by a count that its first part finds."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor

from detlib.graphs.pool import SharedPool
from detlib.graphs.runner import GraphRunner, Inputs
from detlib.utils.devices import fetch_later

_SIZES = 8


class Stages(Protocol):
    def before_count(self, *inputs: Any) -> tuple[Any, Tensor | None, int]:
        """Some state, the count, and its upper bound. The count is None if none is needed."""

    def while_reading_count(self, state: Any) -> Any:
        """Work that keeps the GPU busy while the host reads the count."""

    def after_count(self, state: Any, partial: Any, size: int, again: bool) -> Tensor:
        """The rest, with room for `size` rows. With `again`, it will be rerun on this state."""

    def rehearsing(self) -> contextlib.AbstractContextManager[None]:
        """A context in which running the stages has no lasting effect."""


class StagedRunner(GraphRunner):
    """For each shape, a graph for each of the first two stages, and one for each size of the last.

    All sizes are captured together. The activations can then go back to the pool, where every
    other shape reuses them; kept for a later capture, each shape would hold a copy.
    """

    def __init__(self, stages: Stages, device: torch.device, **options: Any) -> None:
        super().__init__(stages.before_count, device, **options)
        self.stages = stages

    def _run(self, inputs: Inputs) -> Tensor:
        state, count, most = self.stages.before_count(*inputs)
        read_count = self._start_reading(count)
        partial = self.stages.while_reading_count(state)
        size = read_count()
        if self.device.type != "cpu":  # cuDNN plans anew for every size that it meets.
            size = _fitting(size, most)
        return self.stages.after_count(state, partial, size, False)

    def _start_reading(self, count: Tensor | None) -> Callable[[], int]:
        if count is None:
            return lambda: 0
        fetch = fetch_later(count, self.device)
        return lambda: int(fetch())

    def _warm_up(self, pool: SharedPool, inputs: Inputs) -> tuple[Tensor, list[str]]:
        outputs = pool.run_eagerly(lambda: self._run(inputs))
        with self.stages.rehearsing(), pool.recorder.finding_waits() as waits:
            pool.run_eagerly(lambda: self._rehearse(inputs))
        return outputs, waits

    def _rehearse(self, inputs: Inputs) -> None:
        state, _, most = self.stages.before_count(*inputs)
        partial = self.stages.while_reading_count(state)
        sizes = _sizes(most)
        for size in sizes:
            self.stages.after_count(state, partial, size, size != sizes[-1])

    def _record(self, pool: SharedPool, inputs: Inputs) -> Callable[[], Tensor]:
        record, stages = pool.recorder.record, self.stages
        before, (state, count, most) = record(lambda: stages.before_count(*inputs))
        while_reading, partial = record(lambda: stages.while_reading_count(state))
        sizes = _sizes(most)

        def record_ending(size: int) -> tuple[Callable[[], None], Tensor]:
            return record(lambda: stages.after_count(state, partial, size, size != sizes[-1]))

        endings = {size: record_ending(size) for size in sizes}

        def run() -> Tensor:
            before()
            read_count = self._start_reading(count)
            while_reading()
            ending, outputs = endings[_fitting(read_count(), most)]
            ending()
            return outputs

        return run


def _sizes(most: int) -> list[int]:
    """Largest first, so that the smaller ones fit in the memory that it leaves."""
    return sorted({math.ceil(most * step / _SIZES) for step in range(1, _SIZES + 1)}, reverse=True)


def _fitting(count: int, most: int) -> int:
    return min(size for size in _sizes(most) if size >= count)


@contextlib.contextmanager
def leaving_no_trace(tensors: list[Tensor], device: torch.device) -> Iterator[None]:
    """Put `tensors` and the random generators back as they were."""
    saved = [tensor.clone() for tensor in tensors]
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        for tensor, value in zip(tensors, saved, strict=True):
            tensor.copy_(value)
