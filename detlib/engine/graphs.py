"""Replaying a function as CUDA graphs, one for each recurring set of input shapes."""

import logging
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from detlib.config.resolver import resolve_device
from detlib.engine import cuda
from detlib.structures import map_tensors

logger = logging.getLogger(__name__)

Inputs = tuple[Any, ...]
Replay = Callable[[], Any]


class GraphRunner:
    """Calls `function`; once a shape has recurred, replays it as a CUDA graph instead.

    Arguments and results are tensors, alone or in tuples, lists and dicts. Results are detached,
    so the function should include its backward pass. A replay repeats the kernels, not the
    Python: whatever changes between calls must be an argument, or a tensor changed in place.
    Each call has the effect of exactly one call of `function`. On a CPU, or if the function
    cannot be captured, it simply runs.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        device: str | torch.device = "auto",
        *,
        enabled: bool = True,
        capture_at: int = 3,
        limit: int = 48,
    ) -> None:
        """A shape is captured on its call number `capture_at`; at most `limit` are kept."""
        self.function, self.device = function, resolve_device(device)
        self.enabled = enabled and cuda.GraphRecorder.supports(self.device)
        self.capture_at, self.limit = capture_at, limit
        self.replays = 0
        self._calls: Counter[str] = Counter()
        self._graphs: dict[str, tuple[list[Tensor], Replay]] = {}
        if self.enabled:
            self._recorder = cuda.GraphRecorder(self.device)

    def __call__(self, *inputs: Any) -> Any:
        if not self.enabled:
            return _detached(self._run(inputs))
        key = self._key(inputs)
        self._calls[key] += 1
        if key in self._graphs:
            buffers, replay = self._graphs[key]
            with torch.no_grad():
                for buffer, tensor in zip(buffers, _tensors(inputs), strict=True):
                    buffer.copy_(tensor, non_blocking=True)
            self.replays += 1
            return map_tensors(torch.clone, replay())  # the next replay reuses their memory
        if not self._worth_capturing(key):
            return _detached(self._run(inputs))

        static = map_tensors(lambda x: x.detach().clone(), inputs)
        outputs, waits = self._warm_up(static)
        if waits:
            self._give_up(f"{waits[0]} waits for the GPU")
            return outputs
        try:
            self._graphs[key] = (_tensors(static), self._record(static))
        except RuntimeError as error:
            self._give_up(str(error.__context__ or error).strip().partition("\n")[0])
            self._recorder.recover()
        if len(self._graphs) > self.limit:
            del self._graphs[min(self._graphs, key=self._calls.__getitem__)]
        return outputs

    def _run(self, inputs: Inputs) -> Any:
        return self.function(*inputs)

    def _warm_up(self, inputs: Inputs) -> tuple[Any, list[str]]:
        """Make this call, in a way that readies the capture. Also returns any waits for the GPU."""
        with self._recorder.warming_up() as waits:
            outputs = _detached(self._run(inputs))
        return map_tensors(torch.clone, outputs), waits

    def _record(self, inputs: Inputs) -> Replay:
        replay, outputs = self._recorder.record(lambda: _detached(self._run(inputs)))

        def run() -> Any:
            replay()
            return outputs

        return run

    def _key(self, inputs: Inputs) -> str:
        kind = self.device.type
        return repr(
            (
                map_tensors(_layout, inputs),
                getattr(self.function, "training", None),
                torch.is_grad_enabled(),
                torch.is_inference_mode_enabled(),
                torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind),
            )
        )

    def _worth_capturing(self, key: str) -> bool:
        if len(self._graphs) < self.limit:
            return self._calls[key] >= self.capture_at
        # A clear margin over the least used graph, so that two shapes never evict each other.
        return self._calls[key] > 2 * min(self._calls[other] for other in self._graphs)

    def _give_up(self, cause: str) -> None:
        logger.warning("Running without CUDA graphs, which is slower: %s.", cause.rstrip("."))
        self.enabled = False
        self._graphs.clear()


def _layout(x: Tensor) -> tuple[Any, ...]:
    return tuple(x.shape), x.dtype, x.device


def _detached(value: Any) -> Any:
    return map_tensors(Tensor.detach, value)


def _tensors(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(found.append, value)
    return found
