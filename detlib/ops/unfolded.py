"""The weight gradient of a 3 x 3 convolution in float32 on a CPU, as one matrix product.

oneDNN takes up to three times as long for a strided layer. For a very wide layer, it spends much
of its time on reordering the result.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

_FEWEST_CHANNELS_STRIDED, _FEWEST_CHANNELS = 64, 512
_CELLS_AT_ONCE = 2048  # Unfolding copies each value nine times, so a large batch goes in parts.


def suits(x: Tensor, weight: Tensor, layout: tuple[int, ...]) -> bool:
    stride, *rest = layout
    if x.dtype != torch.float32 or rest != [1, 1, 1] or weight.shape[2:] != (3, 3):
        return False
    return x.size(1) >= (_FEWEST_CHANNELS_STRIDED if stride > 1 else _FEWEST_CHANNELS)


def weight_gradient(grad: Tensor, x: Tensor, stride: int) -> Tensor:
    """With a padding of 1. The result is channels-last."""
    outputs, inputs = grad.size(1), x.size(1)
    images = max(1, _CELLS_AT_ONCE // (grad.size(2) * grad.size(3)))
    total = x.new_empty(outputs, 9 * inputs)
    for number, (grads, maps) in enumerate(zip(grad.split(images), x.split(images), strict=True)):
        padded = F.pad(maps.permute(0, 2, 3, 1), [0, 0, 1, 1, 1, 1])
        patches = padded.unfold(1, 3, stride).unfold(2, 3, stride).movedim(3, -1)
        rows = grads.permute(0, 2, 3, 1).reshape(-1, outputs)
        total.addmm_(rows.T, patches.reshape(-1, 9 * inputs), beta=1 if number else 0)
    return total.view(outputs, 3, 3, inputs).permute(0, 3, 1, 2)
