"""3 x 3 convolutions in float32 on a CPU, with a quarter of the multiplications.

This is Winograd's F(4 x 4, 3 x 3), which oneDNN does not offer there. Each 6 x 6 tile of the input
gives 4 x 4 of the output: it is transformed, multiplied by the transformed weights, and transformed
back. The error is about 3e-6 of the largest output.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

_POINTS = (0.0, 0.625, -0.625, 1.5, -1.5)  # With infinity, these round less than 0, 1 and 2 do.
_TILES_AT_ONCE = 160  # So many tiles' values stay in the cache between the products.
_FEWEST_CHANNELS, _FEWEST_CELLS = 128, 400  # Below these, the transforms cost what they save.
_ROI_SHAPE = (14, 14)  # The mask and keypoint heads' maps are small, but come many at a time.


class _Part(NamedTuple):
    """The tiles that are worked on at once."""

    images: slice
    rows: slice  # These are rows of tiles.


def suits(x: Tensor, weight: Tensor, layout: tuple[int, ...]) -> bool:
    """It takes a batch of any size but 0, so an image gets the same arithmetic in any."""
    if x.size(0) == 0:
        return False
    if x.dtype != torch.float32 or layout != (1, 1, 1, 1) or weight.shape[2:] != (3, 3):
        return False
    is_large = x.size(2) * x.size(3) >= _FEWEST_CELLS or x.shape[2:] == _ROI_SHAPE
    return min(weight.shape[:2]) >= _FEWEST_CHANNELS and is_large


@functools.cache
def _transforms() -> tuple[Tensor, Tensor, Tensor]:
    """For the weights [36, 9], the inputs [36, 36] and the outputs [16, 36]."""

    def powers(count: int) -> Tensor:
        rows = [[point**power for power in range(count)] for point in _POINTS]
        return torch.tensor([*rows, [0.0] * (count - 1) + [1.0]], dtype=torch.float64)

    with torch.inference_mode(False):
        along_one_axis = powers(3), torch.linalg.inv(powers(6)).T, powers(4).T
        weights, inputs, outputs = (
            torch.kron(x.contiguous(), x.contiguous()).float() for x in along_one_axis
        )
    return weights, inputs, outputs


def transform_weight(weight: Tensor) -> Tensor:
    """[O, C, 3, 3] -> [36, C, O]. It is contiguous, which spares the product a packed copy."""
    outputs, channels = weight.shape[:2]
    taps = weight.permute(2, 3, 1, 0).reshape(9, -1)
    return (_transforms()[0] @ taps).view(36, channels, outputs)


def convolve(x: Tensor, transformed: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
    """With a padding of 1. The result is channels-last."""
    from_tiles, cells = _transforms()[2], _cells(x)
    batch, height, width = cells.shape[:3]
    rows, columns = _tile_count(height), _tile_count(width)
    output = x.new_empty(batch, rows, 4, columns, 4, transformed.size(2))
    for part in _parts(cells):
        products = torch.bmm(_transformed_tiles(cells, part, border=1), transformed)
        place = output[part.images, part.rows].permute(2, 4, 0, 1, 3, 5)
        values = (from_tiles @ products.view(36, -1)).view(place.shape)
        if bias is not None:
            values += bias
        if relu:
            torch.clamp(values, min=0, out=place)
        else:
            place.copy_(values)
    output = output.view(batch, 4 * rows, 4 * columns, -1)
    return output[:, :height, :width].contiguous().permute(0, 3, 1, 2)


def input_gradient(grad: Tensor, weight: Tensor) -> Tensor:
    return convolve(grad, transform_weight(weight.flip(2, 3).transpose(0, 1)), None, False)


def weight_gradient(grad: Tensor, x: Tensor) -> Tensor:
    cells, grad_cells = _cells(x), _cells(grad)
    total = x.new_empty(36, grad.size(1), x.size(1))
    for number, part in enumerate(_parts(cells)):
        inputs = _transformed_tiles(cells, part, border=1)
        grads = _transformed_tiles(grad_cells, part, border=0)
        # With a beta of 0, what `total` held before is ignored.
        total.baddbmm_(grads.transpose(1, 2), inputs, beta=1 if number else 0)
    taps = (_transforms()[0].T @ total.view(36, -1)).view(3, 3, *total.shape[1:])
    return taps.permute(2, 3, 0, 1).contiguous(memory_format=torch.channels_last)


def _cells(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1).contiguous()


def _tile_count(side: int) -> int:
    return (side + 3) // 4


def _parts(cells: Tensor) -> Iterator[_Part]:
    """Some rows of tiles of one image, or several whole images if they are small."""
    batch, height, width = cells.shape[:3]
    all_rows = _tile_count(height)
    rows = max(1, _TILES_AT_ONCE // _tile_count(width))
    images = max(1, rows // all_rows)
    for image in range(0, batch, images):
        for row in range(0, all_rows, rows):
            yield _Part(slice(image, image + images), slice(row, min(row + rows, all_rows)))


def _transformed_tiles(cells: Tensor, part: _Part, border: int) -> Tensor:
    """[36, tiles, C]. An input's tiles have a border of 1, and those of a gradient have none.

    Each value is a weighted sum of a few cells. `F.embedding_bag` takes them straight from the map,
    which is three times as fast as padding it, copying the tiles out and multiplying them.
    """
    top = 4 * part.rows.start - border
    first = max(0, top)
    band = cells[part.images, first : 4 * part.rows.stop + border]
    images, height, width, channels = band.shape
    rows = part.rows.stop - part.rows.start
    indices, starts, weights = _terms(images, height, width, top - first, rows, border)
    table = band.view(-1, channels)
    sums = F.embedding_bag(indices, table, starts, mode="sum", per_sample_weights=weights)
    return sums.view(-1, 36, channels).transpose(0, 1)


@functools.lru_cache(maxsize=64)  # An entry takes about 0.6 MB, and a step needs about 30.
def _terms(
    images: int, height: int, width: int, top: int, rows: int, border: int
) -> tuple[Tensor, Tensor, Tensor]:
    """For `rows` of tiles from line `top` on: each term's cell, each sum's start, and the weights.

    A cell outside the map is padding, so its weight is 0.
    """
    _, to_tiles, from_tiles = _transforms()
    matrix, side = (to_tiles if border else from_tiles.T), 4 + 2 * border
    with torch.inference_mode(False):
        # The axes are a tile's row and column, and then a cell's row and column within it.
        y = (top + 4 * torch.arange(rows)).view(-1, 1, 1, 1) + torch.arange(side)[:, None]
        x = (4 * torch.arange(_tile_count(width)) - border).view(-1, 1, 1) + torch.arange(side)
        inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
        cells = y.clamp(0, height - 1) * width + x.clamp(0, width - 1)
        cells = cells + height * width * torch.arange(images).view(-1, 1, 1, 1, 1)

        # The matrix is sparse. Its zeros come out of the inversion as rounding errors.
        is_term = matrix.abs() > 1e-9
        used = is_term.nonzero()[:, 1]
        indices = cells.int().view(-1, side * side).index_select(1, used)
        weights = inside.float().view(-1, side * side).index_select(1, used) * matrix[is_term]
        counts = is_term.sum(1).repeat(len(indices))
        starts = counts.cumsum(0) - counts
        return indices.flatten(), starts.int(), weights.repeat(images, 1).flatten()
