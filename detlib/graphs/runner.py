"""Replaying a function as CUDA graphs, one for each recurring set of input shapes."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from detlib import ops
from detlib.graphs import cuda
from detlib.graphs.cache import Graph, GraphCache
from detlib.graphs.pool import LOCK, SharedPool, pool_of
from detlib.utils.devices import resolve_device
from detlib.utils.tensors import map_tensors, tensors_in

logger = logging.getLogger(__name__)

Inputs = tuple[Any, ...]


def detectors_can_be_captured(device: torch.device) -> bool:
    """Some reference ops wait for the host, so a detector's graphs need those ops' kernels."""
    return cuda.GraphRecorder.supports(device) and ops.never_wait_on(device)


class GraphRunner:
    """Calls `function`; once a shape has recurred, replays it as a CUDA graph instead.

    Arguments and results are tensors, alone or in tuples, lists and dicts. Results are detached,
    so the function should include its backward pass. A replay repeats the kernels, not the
    Python: whatever changes between calls must be an argument, or a tensor changed in place.
    Each call has the effect of exactly one call of `function`, from however many threads. On a
    CPU, or if the function cannot be captured, it simply runs.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        device: str | torch.device = "auto",
        *,
        enabled: bool = True,
        capture_at: int = 3,
        limit: int = 48,
        eager_while: Callable[[], bool] = lambda: False,
    ) -> None:
        """A shape is captured on its call number `capture_at`; at most `limit` are kept.

        Calls for which `eager_while()` is true are neither captured nor replayed.
        """
        self.function, self.device = function, resolve_device(device)
        self.enabled = enabled and cuda.GraphRecorder.supports(self.device)
        self.eager_while = eager_while
        self.replays = 0
        self._cache = GraphCache(capture_at, limit)
        self._pool: SharedPool | None = None

    def __call__(self, *inputs: Any) -> Any:
        if not self.enabled and self.device.type != "cuda":
            return self._run_detached(inputs)
        with LOCK:
            if not self.enabled:
                return self._run_detached(inputs)
            pool = self._pool or pool_of(self.device)
            if pool.busy:  # This call is inside another runner's, whose graph will include it.
                return self._run_detached(inputs)
            with pool.turn():
                if self._pool is None:
                    return self._first_call(pool, inputs)
                return self._later_call(pool, inputs)

    def _first_call(self, pool: SharedPool, inputs: Inputs) -> Any:
        self._cache.count(self._key(inputs))
        with pool.recorder.finding_escapes() as escapes:
            outputs = pool.run_eagerly(lambda: self._run_detached(inputs))
        self._pool = pool
        pool.caches.add(self._cache)
        if escapes:
            self._give_up(pool, escapes[0])
        return outputs

    def _later_call(self, pool: SharedPool, inputs: Inputs) -> Any:
        key = self._key(inputs)
        self._cache.count(key)
        if not self.eager_while():
            if graph := self._cache.graphs.get(key):
                with torch.no_grad():
                    for buffer, tensor in zip(graph.inputs, tensors_in(inputs), strict=True):
                        buffer.copy_(tensor, non_blocking=True)
                self.replays += 1
                return map_tensors(torch.clone, graph.replay())
            if self._cache.is_worth_capturing(key):
                return self._call_and_capture(pool, key, inputs)
        return pool.run_eagerly(lambda: self._run_detached(inputs))

    def _call_and_capture(self, pool: SharedPool, key: str, inputs: Inputs) -> Any:
        fixed = self._cache.fixed_copy(inputs)
        outputs, waits = self._warm_up(pool, fixed)
        if waits:
            self._give_up(pool, f"{waits[0]} waits for the GPU")
            return outputs
        try:
            self._cache.add(key, Graph(tensors_in(fixed), self._record(pool, fixed)))
            return outputs
        except Exception as error:
            cause = str(error.__context__ or error).strip().partition("\n")[0]
        except BaseException:
            pool.renew()
            raise
        # Only out here has the error let go of the tensors in its traceback.
        self._give_up(pool, cause)
        return outputs

    def _run(self, inputs: Inputs) -> Any:
        return self.function(*inputs)

    def _run_detached(self, inputs: Inputs) -> Any:
        return map_tensors(Tensor.detach, self._run(inputs))

    def _warm_up(self, pool: SharedPool, inputs: Inputs) -> tuple[Any, list[str]]:
        """Make this call, in a way that readies the capture. Also returns any waits for the GPU."""
        with pool.recorder.finding_waits() as waits:
            outputs = pool.run_eagerly(lambda: self._run_detached(inputs))
        return outputs, waits

    def _record(self, pool: SharedPool, inputs: Inputs) -> Callable[[], Any]:
        replay, outputs = pool.recorder.record(lambda: self._run_detached(inputs))

        def run() -> Any:
            replay()
            return outputs

        return run

    def _key(self, inputs: Inputs) -> str:
        kind = self.device.type
        return repr(
            (
                map_tensors(lambda x: (tuple(x.shape), x.dtype, x.device), inputs),
                getattr(self.function, "training", None),
                torch.is_grad_enabled(),
                torch.is_inference_mode_enabled(),
                torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind),
            )
        )

    def _give_up(self, pool: SharedPool, cause: str) -> None:
        logger.warning("Running without CUDA graphs, which is slower: %s.", cause.rstrip("."))
        self.enabled, self._pool = False, None
        pool.renew()
