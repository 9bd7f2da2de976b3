"""Timing one model, in one precision, at one batch size."""

import gc
import time
from collections.abc import Sequence
from typing import Any, Protocol

import torch

from detlib import distributed
from detlib.data.loader import Batch

_GPU_WARM_PASSES = 3  # A shape is captured on its third call.
_LEAST_SECONDS = 2.0


class Contender(Protocol):
    def convert(self, batch: Batch) -> Any:
        """The batch in the form that `run` takes; not timed."""

    def run(self, inputs: Any) -> Any:
        """One step."""

    def work(self, result: Any) -> dict[str, float]:
        """The loss and the ROIs or detections for each image, from what `run` returned."""


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def release_memory(device: torch.device) -> None:
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)


def measure(
    contender: Contender,
    batches: Sequence[Batch],
    device: torch.device,
    mode: str,
    in_step: bool = False,
) -> dict[str, Any]:
    """Warm up, then time whole passes. Inference waits for each batch, as a caller would.

    With `in_step`, every process is calling this, and all must take the same number of steps.
    """
    inputs = [contender.convert(batch) for batch in batches]

    def one_pass(part: Sequence[Any]) -> tuple[float, list[Any]]:
        synchronize(device)
        start, results = time.perf_counter(), []
        for item in part:
            results.append(contender.run(item))
            if mode == "infer":
                synchronize(device)
        synchronize(device)
        return time.perf_counter() - start, results

    first_call, _ = one_pass(inputs[:1])
    for _ in range(_GPU_WARM_PASSES if device.type == "cuda" else 0):
        one_pass(inputs)
    seconds, work = 0.0, []
    while (distributed.any_rank if in_step else bool)(seconds < _LEAST_SECONDS):
        elapsed, results = one_pass(inputs)
        seconds += elapsed
        work += [contender.work(result) for result in results]
    peak = torch.cuda.max_memory_reserved(device) / 2**30 if device.type == "cuda" else None
    return {
        "images_per_second": len(work) * len(batches[0].indices) / seconds,
        "step_ms": 1000 * seconds / len(work),
        "first_call_ms": 1000 * first_call,
        "peak_gib": peak,
        **{name: sum(step[name] for step in work) / len(work) for name in work[0]},
    }
