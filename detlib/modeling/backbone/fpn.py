"""The feature pyramid."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from detlib import ops
from detlib.modeling.layers import Conv2d, initialise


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
        laterals: list[tuple[Tensor, Tensor | None]] = []
        for name, lateral in self.items():
            if name.startswith("fpn_inner"):
                laterals.append(lateral.unbiased(stages[len(laterals)]))  # type: ignore[operator]
        maps: list[Tensor] = []
        for x, bias in laterals[::-1]:
            maps.insert(0, ops.add_upsampled(x, bias, maps[0] if len(maps) > 0 else None))
        outputs: list[Tensor] = []
        for name, output in self.items():
            if name.startswith("fpn_layer"):
                x, bias = output.unbiased(maps[len(outputs)])  # type: ignore[operator]
                outputs.append(ops.add_upsampled(x, bias, None))
        outputs.append(outputs[-1][:, :, ::2, ::2].contiguous(memory_format=torch.channels_last))
        return outputs
