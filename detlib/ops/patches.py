"""Reading small neighbourhoods out of a feature pyramid."""

import torch
from torch import Tensor


def gather_patches(features: list[Tensor], cells: Tensor) -> Tensor:
    """The zero-padded 3 x 3 patch around each of `cells` [B, S], as [B, S, 9, C].

    Cells are numbered through all levels: by level, then row, then column.
    """
    batch, samples = cells.shape
    tap = torch.arange(9, device=cells.device)
    tap_row, tap_column = tap // 3 - 1, tap % 3 - 1
    image = torch.arange(batch, device=cells.device)[:, None, None]
    patches = features[0].new_zeros([1])
    cell = cells[:, :, None]
    for feature in features:
        height, width = feature.size(2), feature.size(3)
        row, column = cell // width + tap_row, cell % width + tap_column
        inside = (cell >= 0) & (cell < height * width)
        inside = inside & (row >= 0) & (row < height) & (column >= 0) & (column < width)
        # Reads that belong to other levels wrap around: clamped, their zero gradients would
        # all queue up on one address.
        index = image * (height * width) + (row * width + column) % (height * width)
        flat = feature.permute(0, 2, 3, 1).reshape(-1, feature.size(1))
        values = flat.index_select(0, index.flatten()).view(batch, samples, 9, -1)
        patches = torch.where(inside[..., None], values, patches)
        cell = cell - height * width
    return patches
