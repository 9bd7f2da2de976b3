"""3 x 3 convolutions in float32 on a CPU, with a quarter of the multiplications.

This is Winograd's F(4 x 4, 3 x 3), which oneDNN does not offer there. Each 6 x 6 tile of the input
gives 4 x 4 of the output through three matrix products. The error is about 3e-6 of the largest
output.
"""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional as F

_POINTS = (0.0, 0.625, -0.625, 1.5, -1.5)  # With infinity, these round less than 0, 1 and 2 do.
_TILES_AT_ONCE = 160  # So many tiles' values stay in the cache between the products.
_FEWEST_CHANNELS, _FEWEST_CELLS = 128, 400  # Below these, the transforms cost what they save.
_ROI_SHAPE = (14, 14)  # The mask and keypoint heads' maps are small, but come many at a time.


def suits(x: Tensor, weight: Tensor, layout: tuple[int, ...]) -> bool:
    """It does not depend on the batch, so an image gets the same arithmetic in any."""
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
    """[O, C, 3, 3] -> [36, C, O]."""
    taps = weight.permute(2, 3, 0, 1).reshape(9, -1)
    return (_transforms()[0] @ taps).view(36, *weight.shape[:2]).transpose(1, 2)


def convolve(x: Tensor, transformed: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
    """With a padding of 1. The result is channels-last."""
    _, to_tiles, from_tiles = _transforms()
    tiles = _tiles(x, 1)
    batch, rows, columns = tiles.shape[2:5]
    output = x.new_empty(batch, 4 * rows, 4 * columns, transformed.size(2))
    places = output.unflatten(2, (columns, 4)).unflatten(1, (rows, 4)).permute(2, 4, 0, 1, 3, 5)
    for part in _parts(tiles):
        inputs = (to_tiles @ tiles[part].reshape(36, -1)).view(36, -1, x.size(1))
        products = torch.bmm(inputs, transformed)
        values = (from_tiles @ products.view(36, -1)).view(places[part].shape)
        if bias is not None:
            values += bias
        if relu:
            torch.clamp(values, min=0, out=places[part])
        else:
            places[part] = values
    return output[:, : x.size(2), : x.size(3)].contiguous().permute(0, 3, 1, 2)


def input_gradient(grad: Tensor, weight: Tensor) -> Tensor:
    return convolve(grad, transform_weight(weight.flip(2, 3)).transpose(1, 2), None, False)


def weight_gradient(grad: Tensor, x: Tensor) -> Tensor:
    from_weights, to_tiles, from_tiles = _transforms()
    tiles, grad_tiles = _tiles(x, 1), _tiles(grad, 0)
    total = x.new_zeros(36, grad.size(1), x.size(1))
    for part in _parts(tiles):
        inputs = (to_tiles @ tiles[part].reshape(36, -1)).view(36, -1, x.size(1))
        grads = (from_tiles.T @ grad_tiles[part].reshape(16, -1)).view(36, -1, grad.size(1))
        total.baddbmm_(grads.transpose(1, 2), inputs)
    taps = (from_weights.T @ total.view(36, -1)).view(3, 3, *total.shape[1:])
    return taps.permute(2, 3, 0, 1).contiguous(memory_format=torch.channels_last)


def _tiles(x: Tensor, border: int) -> Tensor:
    """[S, S, B, rows, columns, C]: each block of 4 x 4 cells with `border` more around it."""
    padding = [0, 0, border, border + -x.size(3) % 4, border, border + -x.size(2) % 4]
    cells, side = x.permute(0, 2, 3, 1), 4 + 2 * border
    if any(padding):
        cells = F.pad(cells, padding)
    return cells.unfold(1, side, 4).unfold(2, side, 4).permute(4, 5, 0, 1, 2, 3)


def _parts(tiles: Tensor) -> Iterator[tuple[slice, ...]]:
    """Some rows of tiles of one image, or several whole images if they are small."""
    rows = max(1, _TILES_AT_ONCE // tiles.size(4))
    images = max(1, rows // tiles.size(3))
    for image in range(0, tiles.size(2), images):
        for row in range(0, tiles.size(3), rows):
            yield slice(None), slice(None), slice(image, image + images), slice(row, row + rows)
