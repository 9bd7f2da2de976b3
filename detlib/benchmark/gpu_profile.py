"""What the GPU ran, and when."""

import bisect
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from detlib.benchmark.contender import synchronize
from detlib.benchmark.stage_clock import MARK

_MATRIX_KERNELS = re.compile(
    r"gemm|xmma|cutlass|nvjet|gmma|hmma|tensorop|[sh](884|1688|16816)", re.I
)
_WITHOUT_TENSOR_CORES = re.compile(r"simt|ffma|_sgemm|^sgemm|convolve_sgemm", re.I)


class Span(NamedTuple):
    name: str
    start: float  # Times are in microseconds.
    end: float


def profile_gpu(work: Callable[[], Any], device: torch.device) -> tuple[list[Span], list[Span]]:
    """The stages that `work` marked, and the kernels and copies that it ran."""
    activities = [torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.CUDA]
    with torch.profiler.profile(activities=activities) as profile:
        work()
        synchronize(device)
    stages, kernels = [], []
    for event in profile.events() or ():
        span = Span(event.name.removeprefix(MARK), event.time_range.start, event.time_range.end)
        if event.device_type != torch.autograd.DeviceType.CUDA:
            if event.name.startswith(MARK):
                stages.append(span)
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
