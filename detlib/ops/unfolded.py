"""The weight gradient of a convolution in float32 on a CPU, as one matrix product.

oneDNN takes up to three times as long for a strided 3 x 3 layer. For a wide layer, it spends much
of its time on reordering the result.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

_FEWEST_CHANNELS_STRIDED, _FEWEST_CHANNELS = 64, 512  # These are for a 3 x 3 layer's input.
_FEWEST_CHANNELS_1X1 = 256  # This is for both its input and its output.
_CELLS_AT_ONCE = 2048  # Unfolding copies each value nine times, so a large batch goes in parts.


def suits(x: Tensor, weight: Tensor, layout: tuple[int, ...]) -> bool:
    stride, padding, dilation, groups = layout
    if x.dtype != torch.float32 or dilation != 1 or groups != 1:
        return False
    if weight.shape[2:] == (1, 1) and padding == 0:
        return min(weight.shape[:2]) >= _FEWEST_CHANNELS_1X1
    if weight.shape[2:] == (3, 3) and padding == 1:
        return x.size(1) >= (_FEWEST_CHANNELS_STRIDED if stride > 1 else _FEWEST_CHANNELS)
    return False


def weight_gradient(grad: Tensor, x: Tensor, side: int, stride: int) -> Tensor:
    """For a `side` x `side` layer that `suits`. The result is channels-last."""
    outputs, inputs = grad.size(1), x.size(1)
    images = max(1, _CELLS_AT_ONCE // (grad.size(2) * grad.size(3)))
    total = x.new_empty(outputs, side * side * inputs)
    for number, (grads, maps) in enumerate(zip(grad.split(images), x.split(images), strict=True)):
        cells = maps.permute(0, 2, 3, 1)
        if side == 3:
            cells = F.pad(cells, [0, 0, 1, 1, 1, 1])
        patches = cells.unfold(1, side, stride).unfold(2, side, stride).movedim(3, -1)
        rows = grads.permute(0, 2, 3, 1).reshape(-1, outputs)
        total.addmm_(rows.T, patches.reshape(-1, total.size(1)), beta=1 if number else 0)
    return total.view(outputs, side, side, inputs).permute(0, 3, 1, 2)
