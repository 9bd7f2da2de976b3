"""Which input shapes have a graph, and the memory that the graphs read their inputs from."""

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from detlib.utils.tensors import map_tensors, tensors_in

_ALIGNMENT = 512  # In bytes, as torch's own allocator aligns.
_MOST_SHAPES_COUNTED = 10_000


class Graph(NamedTuple):
    inputs: list[Tensor]  # The caller fills these.
    replay: Callable[[], Any]  # It returns outputs that the next replay overwrites.


class GraphCache:
    """A shape is captured on its call number `capture_at`, and at most `limit` are kept."""

    def __init__(self, capture_at: int, limit: int) -> None:
        self.capture_at, self.limit = capture_at, limit
        self.graphs: dict[str, Graph] = {}
        self._calls: Counter[str] = Counter()
        self._buffers: dict[torch.device, Tensor] = {}

    def count(self, key: str) -> None:
        if len(self._calls) >= _MOST_SHAPES_COUNTED:
            self._calls = Counter(dict(self._calls.most_common(_MOST_SHAPES_COUNTED // 2)))
        self._calls[key] += 1

    def is_worth_capturing(self, key: str) -> bool:
        if len(self.graphs) < self.limit:
            return self._calls[key] >= self.capture_at
        if not self.graphs:
            return False
        # With a clear margin over the least used graph, two shapes never evict each other.
        return self._calls[key] > 2 * min(self._calls[other] for other in self.graphs)

    def add(self, key: str, graph: Graph) -> None:
        if len(self.graphs) >= self.limit:
            del self.graphs[min(self.graphs, key=self._calls.__getitem__)]
        self.graphs[key] = graph

    def clear(self) -> None:
        self.graphs.clear()
        self._buffers.clear()

    def fixed_copy(self, inputs: Any) -> Any:
        """A copy of `inputs` for a graph to read.

        Only one graph runs at a time, so all shapes share a buffer. One that is outgrown lives on
        with its graphs; the room to spare keeps those few.
        """
        needed: Counter[torch.device] = Counter()
        for tensor in tensors_in(inputs):
            needed[tensor.device] += _aligned(tensor.nbytes)
        for device, size in needed.items():
            if device not in self._buffers or len(self._buffers[device]) < size:
                with torch.inference_mode(False):  # Calls in any mode may write to it.
                    room = _aligned(size * 3 // 2)
                    self._buffers[device] = torch.empty(room, dtype=torch.uint8, device=device)
        used: Counter[torch.device] = Counter()

        def place(tensor: Tensor) -> Tensor:
            layout = torch.empty_like(tensor, device="meta")
            start = used[tensor.device] // tensor.itemsize
            used[tensor.device] += _aligned(tensor.nbytes)
            # Unlike views, these tensors do not share autograd's count of changes.
            storage = self._buffers[tensor.device].untyped_storage()
            copy = tensor.new_empty(0).set_(storage, start, layout.shape, layout.stride())
            return copy.copy_(tensor.detach())

        return map_tensors(place, inputs)


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
