"""Anchors: float32 boxes ordered by level, row, column, then shape."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from detlib.errors import DetlibError
from detlib.modeling.layers import Float32Buffers
from detlib.structures.conventions import UPSTREAM, Conventions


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


def centred_anchors(sizes: Sequence[float], ratios: Sequence[float], rounded: bool) -> Tensor:
    """Continuous anchors around 0. Size varies slowest or, among `rounded` ones, ratio."""
    pairs = [(size, ratio) for size in sizes for ratio in ratios]
    if rounded:
        pairs = [(size, ratio) for ratio in ratios for size in sizes]
    widths = [(math.sqrt(size**2 / ratio), ratio) for size, ratio in pairs]
    halves = torch.tensor([[width / 2, width * ratio / 2] for width, ratio in widths])
    anchors = torch.cat([-halves, halves], 1)
    return anchors.round() if rounded else anchors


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
    axes: Tensor

    def __init__(
        self,
        sizes: Sequence[Any],
        ratios: Sequence[float],
        strides: Sequence[int],
        conventions: Conventions = UPSTREAM,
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
        self.continuous = conventions.anchors != "cell"
        self.rounded = conventions.anchors == "rounded"
        cells = [
            centred_anchors(level, ratios, self.rounded)
            if self.continuous
            else cell_anchors(stride, level, ratios)
            for stride, level in zip(strides, levels, strict=True)
        ]
        self.strides = list(strides)
        self.per_cell = len(cells[0])
        self.cell_anchors = _SavedAnchors(cells)
        # Across, only x1 and x2 count; down, only y1 and y2. An anchor is the sum of the two.
        axes = torch.eye(2).repeat(1, 2)
        self.register_buffer("cells", torch.stack(cells), persistent=False)
        steps = axes[:, None] * torch.tensor(self.strides)[:, None]
        self.register_buffer("steps", steps, persistent=False)
        self.register_buffer("axes", axes, persistent=False)

    def forward(self, features: list[Tensor]) -> list[Tensor]:
        """[H * W * A, 4] for each level. The first is the finest."""
        # All levels take their columns and rows from one table, which saves launches.
        longest = features[0].size(2) + features[0].size(3)
        counts = torch.arange(longest, device=self.cells.device)[:, None, None]
        cells = self.axes.view(2, 1, 1, 1, 4) * self.cells[:, None]
        table = torch.addcmul(cells, counts, self._steps(features)[:, :, None, None])
        if self.continuous:
            table = torch.cat(
                [table[..., :2], table[..., 2:] - self.axes[:, None, None, None, 2:]], 4
            )
        return [
            (table[1, level, : x.size(2), None] + table[0, level, : x.size(3)]).view(-1, 4)
            for level, x in enumerate(features)
        ]

    def _steps(self, features: list[Tensor]) -> Tensor:
        """torchvision spreads a level's cells over the padded image, which a level may overhang."""
        if not self.rounded:
            return self.steps
        device, first = self.steps.device, features[0]
        sides = [torch.full([1], first.size(axis), device=device) for axis in (3, 2)]
        padded = (torch.cat(sides) * self.strides[0]).view(2, 1, 1)
        strides = self.steps.clamp(min=1)
        return (padded / (padded / strides).ceil()).floor() * (self.steps > 0)
