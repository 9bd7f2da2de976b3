"""Anchors: float32 boxes ordered by level, row, column, then shape."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from detlib.errors import DetlibError
from detlib.modeling.layers import Float32Buffers


def cell_anchors(stride: int, sizes: Sequence[float], ratios: Sequence[float]) -> Tensor:
    """The anchors of the top left cell, with Detectron's rounding. Ratio varies slowest."""
    centre, anchors = (stride - 1) / 2, []
    for ratio in ratios:
        width = round(stride / math.sqrt(ratio))
        height = round(width * ratio)
        for size in sizes:
            x, y = (width * size / stride - 1) / 2, (height * size / stride - 1) / 2
            anchors.append([centre - x, centre - y, centre + x, centre + y])
    return torch.tensor(anchors)


class _SavedAnchors(Float32Buffers):
    """Puts the anchors in the state dict, as upstream does, but never takes them from one."""

    def __init__(self, levels: Sequence[Tensor]) -> None:
        super().__init__()
        for level, anchors in enumerate(levels):
            self.register_buffer(str(level), anchors)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *_: Any, **__: Any) -> None:
        """`checkpoint.load_weights` refuses to test or resume with other anchors."""


class AnchorGenerator(Float32Buffers):
    """With one stride, all `sizes` share its level; with several, each has an entry of `sizes`."""

    cells: Tensor

    def __init__(
        self, sizes: Sequence[Any], ratios: Sequence[float], strides: Sequence[int]
    ) -> None:
        super().__init__()
        levels = [sizes] if len(strides) == 1 else sizes
        levels = [level if isinstance(level, tuple | list) else [level] for level in levels]
        if len(levels) != len(strides) or len({len(level) for level in levels}) != 1:
            raise DetlibError(
                f"ANCHOR_SIZES {sizes} needs an entry for each of the strides {strides}, "
                "all with as many sizes."
            )
        if not all(
            isinstance(size, int | float) and size > 0 for level in levels for size in level
        ):
            raise DetlibError(f"ANCHOR_SIZES must be numbers above 0, not {sizes}.")
        cells = [cell_anchors(s, level, ratios) for s, level in zip(strides, levels, strict=True)]
        self.strides = list(strides)
        self.per_cell = len(cells[0])
        self.cell_anchors = _SavedAnchors(cells)
        self.register_buffer("cells", torch.stack(cells), persistent=False)

    def forward(self, features: list[Tensor]) -> list[Tensor]:
        """[H * W * A, 4] for each level."""
        anchors = []
        for level, feature in enumerate(features):
            stride, height, width = self.strides[level], feature.size(2), feature.size(3)
            x = torch.arange(0, width * stride, stride, device=feature.device)
            y = torch.arange(0, height * stride, stride, device=feature.device)
            x, y = x[None].expand(height, width), y[:, None].expand(height, width)
            shifts = torch.stack([x, y, x, y], 2)[:, :, None]
            anchors.append((shifts + self.cells[level]).view(-1, 4))
        return anchors
