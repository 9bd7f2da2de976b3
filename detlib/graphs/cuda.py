"""The CUDA side of the graph runners: one stream and one memory pool for each device."""

import contextlib
import gc
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from detlib.graphs.escapes import watching_for_escapes
from detlib.utils.devices import gpu_index, side_stream
from detlib.utils.memory import without_gc

# After a failed capture, torch 2.11's allocator of pinned memory keeps a pointer to the graph, and
# nothing makes it let go. These objects hold no GPU memory.
_failed_graphs: list[torch.cuda.CUDAGraph] = []


class GraphRecorder:
    """Runs and records functions in one memory pool. Only one may run at a time.

    A graph's working memory is reserved for good, so a step that ran beside the pool would need
    as much again. Steps that are not replayed therefore run inside it too.
    """

    def __init__(self, device: torch.device) -> None:
        self.index = gpu_index(device)
        self._stream = side_stream(device, "graphs")
        self._last_turn = torch.cuda.Event()
        self._pool: Any = None
        self.renew()

    @staticmethod
    def supports(device: torch.device) -> bool:
        return device.type == "cuda"

    def renew(self) -> None:
        """Start a new pool. The old one's memory is released once its graphs are gone."""
        self._pool = torch.cuda.graph_pool_handle()
        # torch refuses a pool whose last graph has gone, so this one stays. A capture that ends
        # well also tells the random generator that a failed one is over.
        self._anchor, _ = self.record(lambda: torch.zeros(1, device=f"cuda:{self.index}"))
        torch.cuda.empty_cache()

    @contextlib.contextmanager
    def taking_a_turn(self) -> Iterator[None]:
        """Threads may use different streams, so the GPU too must finish one turn first."""
        with torch.cuda.device(self.index):
            stream = torch.cuda.current_stream()
            stream.wait_event(self._last_turn)
            try:
                yield
            finally:
                self._last_turn.record(stream)

    @contextlib.contextmanager
    def in_pool(self) -> Iterator[None]:
        """Run eagerly, in the memory that the graphs work in."""
        with self._on_own_stream():
            # `torch.cuda.use_mem_pool` makes these same calls, but only for a `MemPool`, whose
            # destructor aborts the process if any capture is under way.
            torch._C._cuda_beginAllocateCurrentThreadToPool(self.index, self._pool)
            try:
                yield
            finally:
                self._leave_pool()

    def blocks_in_use(self, collect: bool = False) -> set[int]:
        """The addresses of the pool's living tensors. `collect` first frees any in cycles."""
        if collect:
            gc.collect()
        return {
            block["address"]
            for segment in torch.cuda.memory_snapshot(self._pool, include_traces=False)
            for block in segment["blocks"]
            if block["state"] == "active_allocated"
        }

    @contextlib.contextmanager
    def finding_escapes(self) -> Iterator[list[str]]:
        """The list yielded is filled with the ops that no capture would record."""
        with watching_for_escapes() as found:
            yield found

    @contextlib.contextmanager
    def finding_waits(self) -> Iterator[list[str]]:
        """The list yielded is filled with the places where this thread waits for the GPU.

        Those would break a capture, and a broken capture is better avoided than cleaned up.
        """
        waits: list[str] = []
        thread, mode = threading.get_ident(), torch.cuda.get_sync_debug_mode()
        show = warnings.showwarning

        def note(message: Any, category: Any, filename: str, lineno: int, *rest: Any) -> None:
            if "called a synchronizing" not in str(message):
                show(message, category, filename, lineno, *rest)
            elif threading.get_ident() == thread:
                waits.append(f"{filename}:{lineno}")

        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Synchronization debug mode")
            warnings.filterwarnings("always", ".*called a synchronizing")
            warnings.showwarning = note  # type: ignore[assignment]
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield waits
            finally:
                torch.cuda.set_sync_debug_mode(mode)

    def record(self, function: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        """Capture `function`, which runs no kernel. Returns the replay and the outputs it fills.

        After an error, call `renew`.
        """
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize(self.index)
        with without_gc(), self._on_own_stream():  # Freeing an old graph would break a capture.
            # Other threads, such as the loader's, go on calling CUDA meanwhile.
            graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
            try:
                outputs = function()
            finally:
                self._end_capture(graph)
        return graph.replay, outputs

    def _end_capture(self, graph: torch.cuda.CUDAGraph) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            _failed_graphs.append(graph)
            # torch 2.11 stays in the pool, and then frees no batch ever again. Later versions
            # have left it by now, and raise here.
            with contextlib.suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(self.index, self._pool)
            # The failed graph never gives up its share of the pool.
            with contextlib.suppress(RuntimeError):
                torch._C._cuda_releasePool(self.index, self._pool)
            raise

    def _leave_pool(self) -> None:
        torch._C._cuda_endAllocateToPool(self.index, self._pool)
        torch._C._cuda_releasePool(self.index, self._pool)

    @contextlib.contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        caching = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)  # A graph must redo the casts of its weights.
        torch.clear_autocast_cache()
        # cuBLAS keeps a workspace for each stream, and in torch 2.14, destroying any graph
        # of that stream frees it. Cleared before and after, it is each graph's own scratch memory.
        torch._C._cuda_clearCublasWorkspaces()
        current = torch.cuda.current_stream(self.index)
        self._stream.wait_stream(current)
        try:
            # The backward pass must stay in this thread, for the pool to serve it.
            with torch.cuda.stream(self._stream), torch.autograd.set_multithreading_enabled(False):
                yield
        finally:
            torch._C._cuda_clearCublasWorkspaces()
            current.wait_stream(self._stream)
            torch.set_autocast_cache_enabled(caching)
