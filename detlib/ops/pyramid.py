"""One gradient buffer for all that read a few cells of a feature pyramid.

Left to autograd, each reader would write a gradient of the whole pyramid, and those would then be
added up. Here each reader only leaves a note, and the last node writes the gradient once.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Pooling(NamedTuple):
    """What one call of ROIAlign reads."""

    boxes: Tensor
    images: Tensor
    levels: Tensor  # It is -1 for padding.
    scales: list[float]
    size: int
    sampling_ratio: int
    aligned: bool


class Notes:
    """What the readers have found in one backward pass."""

    def __init__(self) -> None:
        # For each way to unpool, set of scales and alignment, the poolings and their gradients.
        self.poolings: dict[tuple[Any, ...], list[tuple[Pooling, Tensor]]] = {}
        self.additions: list[Callable[[list[Tensor]], None]] = []  # Each adds to the gradients.


class Pyramid(list[Tensor]):
    """A list of maps whose gradient is gathered. To all but the ops that know, it is a list."""

    def __init__(self, features: Sequence[Tensor]) -> None:
        super().__init__(features)
        self._original = [(feature, feature._version) for feature in features]
        self._notes: dict[int, Notes] = {}
        self._token = _Gather.apply(self._notes, *features)

    def read(self, compute: Callable[[], Tensor], note: Callable[[Notes, Tensor], None]) -> Tensor:
        """The result of `compute`, whose gradient goes to `note`."""
        return _Read.apply(self._token, self._notes, compute, note)

    def is_unchanged(self) -> bool:
        pairs = zip(self, self._original, strict=False)
        same = all(now is then and now._version == version for now, (then, version) in pairs)
        return same and len(self) == len(self._original)


def share_gradient(features: list[Tensor]) -> list[Tensor]:
    """The same maps, for readers that share a gradient buffer. TorchScript cannot call it."""
    if torch.is_grad_enabled() and any(feature.requires_grad for feature in features):
        return Pyramid(features)
    return features


def gathers(features: list[Tensor]) -> bool:
    return isinstance(features, Pyramid) and torch.is_grad_enabled() and features.is_unchanged()


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, token: Tensor, notes: dict[int, Notes], compute: Any, note: Any
    ) -> Tensor:
        ctx.notes, ctx.note = notes, note
        return compute().detach()  # A view could not be changed in place afterwards.

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        ctx.note(ctx.notes.setdefault(torch._C._current_graph_task_id(), Notes()), grad)
        return grad.new_empty(0, dtype=torch.float32), None, None, None


class _Gather(torch.autograd.Function):
    """Its output is empty, and only makes autograd run it after every reader."""

    @staticmethod
    def forward(ctx: Any, notes: dict[int, Notes], *features: Tensor) -> Tensor:
        ctx.notes, ctx.shapes = notes, [tuple(feature.shape) for feature in features]
        ctx.dtypes = [feature.dtype for feature in features]
        return features[0].new_empty(0, dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, token: Tensor) -> tuple[Any, ...]:
        notes = ctx.notes.pop(torch._C._current_graph_task_id(), Notes())
        totals: list[Any] = [None] * len(ctx.shapes)
        for (unpool, scales, _), found in notes.poolings.items():
            poolings, grads = zip(*found, strict=True)
            for level, part in enumerate(unpool(ctx.shapes[: len(scales)], poolings, grads)):
                totals[level] = part if totals[level] is None else totals[level].add_(part)
        for level, (batch, channels, height, width) in enumerate(ctx.shapes):
            if totals[level] is None and notes.additions:
                zeros = token.new_zeros(batch, height, width, channels, dtype=ctx.dtypes[level])
                totals[level] = zeros.permute(0, 3, 1, 2)
        for add in notes.additions:
            add(totals)
        return None, *totals
