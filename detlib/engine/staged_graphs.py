"""CUDA graphs for a step whose last part is sized by a count that its first part finds."""

import contextlib
import math
from typing import Any, Protocol

import torch
from torch import Tensor

from detlib.engine import cuda
from detlib.engine.graphs import GraphRunner, Inputs, Replay

_SIZES = 8


class Stages(Protocol):
    def first(self, *inputs: Any) -> tuple[Any, Tensor, int]:
        """Some state, the count, and its upper bound (0 if the last part needs no count)."""

    def meanwhile(self, state: Any) -> Any:
        """Work that keeps the GPU busy while the host reads the count."""

    def last(self, state: Any, partial: Any, size: int, again: bool) -> Tensor:
        """The rest, with room for `size` rows. With `again`, it will be rerun on this state."""

    def rehearsing(self) -> contextlib.AbstractContextManager[None]:
        """A context in which running the stages has no lasting effect."""


class StagedRunner(GraphRunner):
    """For each shape, a graph for `first`, one for `meanwhile`, and one for each size of `last`.

    All sizes are captured together. The activations can then go back to the pool, where every
    other shape reuses them; kept for a later capture, each shape would hold a copy.
    """

    def __init__(self, stages: Stages, device: torch.device, *, enabled: bool = True) -> None:
        super().__init__(stages.first, device, enabled=enabled)
        self.stages = stages

    def _run(self, inputs: Inputs) -> Tensor:
        state, count, most = self.stages.first(*inputs)
        fetch = cuda.fetch_later(count, self.device)
        partial = self.stages.meanwhile(state)
        size = int(fetch()) if most else 0
        if self.device.type != "cpu":  # cuDNN plans anew for every size it meets
            size = _fitting(size, most)
        return self.stages.last(state, partial, size, False)

    def _warm_up(self, inputs: Inputs) -> tuple[Tensor, list[str]]:
        outputs = self._run(inputs)
        with self.stages.rehearsing(), self._recorder.warming_up() as waits:
            self._rehearse(inputs)
        return outputs, waits

    def _rehearse(self, inputs: Inputs) -> None:
        state, _, most = self.stages.first(*inputs)
        partial = self.stages.meanwhile(state)
        for size in _sizes(most):
            self.stages.last(state, partial, size, True)

    def _record(self, inputs: Inputs) -> Replay:
        record, stages = self._recorder.record, self.stages
        first, (state, count, most) = record(lambda: stages.first(*inputs))
        meanwhile, partial = record(lambda: stages.meanwhile(state))
        sizes = _sizes(most)
        lasts = {
            size: record(lambda: stages.last(state, partial, size, size != sizes[-1]))  # noqa: B023
            for size in sizes
        }

        def run() -> Tensor:
            first()
            fetch = cuda.fetch_later(count, self.device)
            meanwhile()
            last, outputs = lasts[_fitting(int(fetch()) if most else 0, most)]
            last()
            return outputs

        return run


def _sizes(most: int) -> list[int]:
    """Largest first, so that the smaller ones fit in the memory that it leaves."""
    return sorted({math.ceil(most * step / _SIZES) for step in range(1, _SIZES + 1)}, reverse=True)


def _fitting(count: int, most: int) -> int:
    return min(size for size in _sizes(most) if size >= count)
