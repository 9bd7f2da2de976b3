"""Where a step's time goes.

The step runs without graphs, and waits for the device wherever one stage gives way to another.
On a CPU a stage's time is then the clock's. On a GPU it is the time of the kernels that ran
within it, which a graph does not change.
"""

import bisect
import contextlib
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch

from detlib import ops
from detlib.benchmark.contender import synchronize
from detlib.modeling.sampler import Sampler

_MARK = "stage: "
_MATRIX_KERNELS = re.compile(
    r"gemm|xmma|cutlass|nvjet|gmma|hmma|tensorop|[sh](884|1688|16816)", re.I
)
_WITHOUT_TENSOR_CORES = re.compile(r"simt|ffma|_sgemm|^sgemm|convolve_sgemm", re.I)


class Span(NamedTuple):
    name: str
    start: float  # microseconds
    end: float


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
        self._switch([*self._stack, name])
        try:
            yield
        finally:
            self._switch(self._stack[:-1])

    def timed(self, owner: Any, attribute: str, name: str) -> Any:
        """A context in which calls of `owner.attribute` count as the stage `name`."""
        function = getattr(owner, attribute)

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            with self.stage(name):
                return function(*args, **kwargs)

        return mock.patch.object(owner, attribute, wrapper)

    def _switch(self, stack: list[str]) -> None:
        synchronize(self.device)
        if self._stack:
            self.seconds[self._stack[-1]] += time.perf_counter() - self._since
        self._mark.close()
        self._stack = stack
        if stack:
            self._mark.enter_context(torch.profiler.record_function(_MARK + stack[-1]))
        self._since = time.perf_counter()


@contextlib.contextmanager
def model_stages(clock: StageClock, model: Any, strategy: Any) -> Iterator[None]:
    """Time an unscripted detector's parts. What is left over belongs to the enclosing stage."""
    parts = [(model.normalizer, "backbone"), (model.backbone, "backbone")]
    for name, module in model.named_modules():
        if isinstance(module, Sampler):
            parts.append((module, "targets"))
        elif name.endswith(("feature_extractor", "predictor")):
            parts.append((module, "heads"))
    parts.append((model.rpn, "proposals" if hasattr(model.rpn, "propose") else "heads"))
    with contextlib.ExitStack() as patches:
        for module, stage in parts:
            for method in ("forward", "forward_class", "propose"):
                if hasattr(module, method):
                    patches.enter_context(clock.timed(module, method, stage))
        for op in ("match_boxes", "rasterize", "keypoint_cells"):
            patches.enter_context(clock.timed(ops, op, "targets"))
        patches.enter_context(clock.timed(strategy, "backward", "backward"))
        patches.enter_context(clock.timed(strategy, "step", "optimizer"))
        yield


def profile_gpu(work: Callable[[], Any], device: torch.device) -> tuple[list[Span], list[Span]]:
    """The stages that `work` marked, and the kernels and copies that it ran."""
    activities = [torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.CUDA]
    with torch.profiler.profile(activities=activities) as profile:
        work()
        synchronize(device)
    stages, kernels = [], []
    for event in profile.events() or ():
        span = Span(event.name.removeprefix(_MARK), event.time_range.start, event.time_range.end)
        if event.device_type != torch.autograd.DeviceType.CUDA:
            stages += [span] * event.name.startswith(_MARK)
        elif not event.is_user_annotation:
            kernels.append(span)
    return stages, kernels


def kernel_ms_by_stage(stages: Sequence[Span], kernels: Iterable[Span]) -> dict[str, float]:
    stages = sorted(stages, key=lambda span: span.start)
    starts = [span.start for span in stages]
    totals: dict[str, float] = defaultdict(float)
    for kernel in kernels:
        stage = stages[max(0, bisect.bisect_right(starts, (kernel.start + kernel.end) / 2) - 1)]
        totals[stage.name] += (kernel.end - kernel.start) / 1000
    return totals


def busy_ms(kernels: Iterable[Span]) -> float:
    """The time in which at least one kernel ran."""
    total, reached = 0.0, float("-inf")
    for kernel in sorted(kernels, key=lambda span: span.start):
        total += max(0.0, kernel.end - max(kernel.start, reached))
        reached = max(reached, kernel.end)
    return total / 1000


def tensor_core_share(kernels: Sequence[Span]) -> float:
    """Judged by the kernels' names."""
    matrix = [
        k
        for k in kernels
        if _MATRIX_KERNELS.search(k.name) and not _WITHOUT_TENSOR_CORES.search(k.name)
    ]
    return busy_ms(matrix) / (busy_ms(kernels) or 1.0)
