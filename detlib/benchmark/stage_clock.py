"""Where a step's time goes.

The step runs without graphs, and waits for the device wherever one stage gives way to another.
On a CPU a stage's time is then the clock's. On a GPU it is the time of the kernels that ran
within it, which a graph does not change.
"""

import contextlib
import functools
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from detlib.benchmark.contender import synchronize
from detlib.engine import TrainStep

MARK = "stage: "


class StageClock:
    """Charges time to the innermost stage that is running."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.seconds: dict[str, float] = defaultdict(float)
        self._stack: list[str] = []
        self._mark = contextlib.ExitStack()
        self._since = 0.0

    @contextlib.contextmanager
    def stage(self, name: str) -> Iterator[None]:
        self.enter(name)
        try:
            yield
        finally:
            self.leave()

    def enter(self, name: str) -> None:
        self._switch([*self._stack, name])

    def leave(self) -> None:
        self._switch(self._stack[:-1])

    def _switch(self, stack: list[str]) -> None:
        synchronize(self.device)
        if self._stack:
            self.seconds[self._stack[-1]] += time.perf_counter() - self._since
        self._mark.close()
        self._stack = stack
        if stack:
            self._mark.enter_context(torch.profiler.record_function(MARK + stack[-1]))
        self._since = time.perf_counter()


@contextlib.contextmanager
def model_stages(clock: StageClock, model: nn.Module) -> Iterator[None]:
    """Time an unscripted detector's `backbone`, and each of its modules that names a `stage`.

    What is left over belongs to the enclosing stage.
    """
    with contextlib.ExitStack() as hooks:
        for name, module in model.named_modules():
            stage = "backbone" if name == "backbone" else getattr(module, "stage", None)
            if isinstance(stage, str):
                start = functools.partial(_start, clock, stage)
                hooks.enter_context(module.register_forward_pre_hook(start))
                hooks.enter_context(module.register_forward_hook(lambda *_: clock.leave()))
        yield


def _start(clock: StageClock, stage: str, *_: Any) -> None:
    clock.enter(stage)


class TimedStep(TrainStep):
    """A training step whose backward pass and update are stages."""

    clock: StageClock

    def backward(self, loss: Tensor, retain_graph: bool) -> None:
        with self.clock.stage("backward"):
            super().backward(loss, retain_graph)

    def apply_update(self) -> None:
        with self.clock.stage("optimizer"):
            super().apply_update()
