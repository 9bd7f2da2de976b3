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
    steps: Tensor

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
        # For each level, how a box moves with a step to the right, and with a step down.
        steps = torch.eye(2).repeat(1, 2)[:, None] * torch.tensor(self.strides)[:, None]
        self.register_buffer("steps", steps, persistent=False)

    def forward(self, features: list[Tensor]) -> list[Tensor]:
        """[H * W * A, 4] for each level. The first is the finest."""
        # All levels take their rows and columns from two tables, which saves launches.
        longest = features[0].size(2) + features[0].size(3)
        counts = torch.arange(longest, device=self.cells.device)[:, None, None]
        across = torch.addcmul(self.cells[:, None], counts, self.steps[0, :, None, None])
        down = counts * self.steps[1, :, None, None]
        return [
            (down[level, : x.size(2), None] + across[level, : x.size(3)]).view(-1, 4)
            for level, x in enumerate(features)
        ]
