"""Reading small neighbourhoods out of a feature pyramid."""

from typing import Any

import torch
from torch import Tensor

from detlib.ops.pyramid import Notes, gathers


def gather_patches(features: list[Tensor], cells: Tensor) -> Tensor:
    """The zero-padded 3 x 3 patch around each of `cells` [B, S], as [B, S, 9, C].

    Cells are numbered through all levels: by level, then row, then column.
    """
    taps = _taps(features, cells)
    if not torch.jit.is_scripting():
        if gathers(features):
            return _from_pyramid(features, taps)
    return _read(features, taps)


def _taps(features: list[Tensor], cells: Tensor) -> list[tuple[Tensor, Tensor]]:
    """For each level, the flat indices to read, and [B, S, 9, 1] which of those count."""
    tap = torch.arange(9, device=cells.device)
    tap_row, tap_column = tap // 3 - 1, tap % 3 - 1
    image = torch.arange(cells.size(0), device=cells.device)[:, None, None]
    cell = cells[:, :, None]
    taps: list[tuple[Tensor, Tensor]] = []
    for feature in features:
        height, width = feature.size(2), feature.size(3)
        row, column = cell // width + tap_row, cell % width + tap_column
        inside = (cell >= 0) & (cell < height * width)
        inside = inside & (row >= 0) & (row < height) & (column >= 0) & (column < width)
        # Reads that belong to other levels wrap around: clamped, their zero gradients would
        # all queue up on one address.
        index = image * (height * width) + (row * width + column) % (height * width)
        taps.append((index.flatten(), inside[..., None]))
        cell = cell - height * width
    return taps


def _read(features: list[Tensor], taps: list[tuple[Tensor, Tensor]]) -> Tensor:
    patches = features[0].new_zeros([1])
    for level, (index, inside) in enumerate(taps):
        values = _rows(features[level]).index_select(0, index)
        patches = torch.where(inside, values.view(inside.size(0), inside.size(1), 9, -1), patches)
    return patches


def _rows(feature: Tensor) -> Tensor:
    return feature.permute(0, 2, 3, 1).reshape(-1, feature.size(1))


@torch.jit.unused
def _from_pyramid(features: Any, taps: list[tuple[Tensor, Tensor]]) -> Tensor:
    def note(notes: Notes, grad: Tensor) -> None:
        def add(gradients: list[Tensor]) -> None:
            for gradient, (index, inside) in zip(gradients, taps, strict=True):
                _rows(gradient).index_add_(0, index, (grad * inside).flatten(0, 2))

        notes.additions.append(add)

    return features.read(lambda: _read(features, taps), note)
