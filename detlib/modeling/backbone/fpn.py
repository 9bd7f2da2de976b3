"""The feature pyramid."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from detlib.modeling.layers import Conv2d, initialise


def add_upsampled(fine: Tensor, coarse: Tensor) -> Tensor:
    """`fine` plus `coarse` at twice its size (nearest), as one broadcast.

    `F.interpolate` would write the enlarged map out first, and in float32 under CUDA autocast.
    """
    batch, channels, height, width = coarse.shape
    blocks = fine.permute(0, 2, 3, 1).reshape(batch, height, 2, width, 2, channels)
    total = blocks + coarse.permute(0, 2, 3, 1)[:, :, None, :, None]
    return total.reshape(batch, height * 2, width * 2, channels).permute(0, 3, 1, 2)


class FPN(nn.ModuleDict):
    """Maps C2..C5 to P2..P6, where P6 is every second cell of P5."""

    def __init__(self, in_channels: Sequence[int], out_channels: int) -> None:
        super().__init__()
        for level, channels in enumerate(in_channels, 1):
            self[f"fpn_inner{level}"] = initialise(Conv2d(channels, out_channels, 1), "uniform")
            output = Conv2d(out_channels, out_channels, 3, padding=1)
            self[f"fpn_layer{level}"] = initialise(output, "uniform")

    def forward(self, stages: list[Tensor]) -> list[Tensor]:
        # TorchScript can walk over modules but not look them up, hence the two passes.
        maps: list[Tensor] = []
        for name, lateral in self.items():
            if name.startswith("fpn_inner"):
                maps.append(lateral(stages[len(maps)]))
        for level in range(len(maps) - 2, -1, -1):
            maps[level] = add_upsampled(maps[level], maps[level + 1])
        outputs: list[Tensor] = []
        for name, output in self.items():
            if name.startswith("fpn_layer"):
                outputs.append(output(maps[len(outputs)]))
        outputs.append(outputs[-1][:, :, ::2, ::2].contiguous(memory_format=torch.channels_last))
        return outputs
