"""The few CUDA calls that the graph runners need."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from detlib.memory import without_gc
from detlib.structures import map_tensors


def fetch_later(value: Any, device: torch.device) -> Callable[[], Any]:
    """Start copying tensors to the host. The function returned waits for that copy alone."""
    if device.type != "cuda":
        return lambda: value
    copied = map_tensors(lambda x: x.to("cpu", non_blocking=True), value)
    done = torch.cuda.current_stream(device).record_event()

    def wait() -> Any:
        done.synchronize()
        return copied

    return wait


class GraphRecorder:
    """Records CUDA graphs that share one memory pool, so only one may run at a time."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()

    @staticmethod
    def supports(device: torch.device) -> bool:
        return device.type == "cuda"

    @contextlib.contextmanager
    def warming_up(self) -> Iterator[list[str]]:
        """Run on the capture stream; the list yielded is filled with places that wait for the GPU.

        Those would break a capture, and a broken capture is better avoided than cleaned up.
        """
        waits: list[str] = []
        mode = torch.cuda.get_sync_debug_mode()
        with self._on_capture_stream(), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield waits
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        for warning in caught:
            if "called a synchronizing" in str(warning.message):
                waits.append(f"{warning.filename}:{warning.lineno}")
        torch.cuda.empty_cache()  # the pool cannot use memory that eager steps have cached

    def record(self, function: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        """Capture `function`, which runs no kernel. Returns the replay and the outputs it fills."""
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize(self.device)
        with without_gc(), self._on_capture_stream():  # freeing an old graph would break a capture
            # thread_local: the loader's pinning thread goes on calling CUDA meanwhile.
            graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
            try:
                outputs = function()
            finally:
                graph.capture_end()
        return graph.replay, outputs

    def recover(self) -> None:
        """After a broken capture, the random generator believes it is still being captured."""
        self._pool = torch.cuda.graph_pool_handle()
        self.record(lambda: torch.zeros(1, device=self.device))
        torch.cuda.empty_cache()

    @contextlib.contextmanager
    def _on_capture_stream(self) -> Iterator[None]:
        current = torch.cuda.current_stream(self.device)
        caching = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)  # a graph must redo the casts of its weights
        torch.clear_autocast_cache()
        self._stream.wait_stream(current)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            current.wait_stream(self._stream)
            torch.set_autocast_cache_enabled(caching)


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
