"""The feature pyramid."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from detlib import ops
from detlib.modeling.layers import Conv2d, initialise
from detlib.modeling.norms import ConvBlock, MakeNorm, conv_block


class Subsampled(nn.Module):
    """P6 as every second cell of P5."""

    def forward(self, c5: Tensor, p5: Tensor) -> list[Tensor]:
        return [p5[:, :, ::2, ::2].contiguous(memory_format=torch.channels_last)]


class P6P7(nn.Module):
    """RetinaNet's two further levels, from C5 if its channel count is given, else from P5."""

    def __init__(self, channels: int, c5_channels: int | None) -> None:
        super().__init__()
        self.from_c5 = c5_channels is not None
        self.p6 = initialise(Conv2d(c5_channels or channels, channels, 3, 2, 1), "uniform")
        self.p7 = initialise(Conv2d(channels, channels, 3, 2, 1), "uniform")

    def forward(self, c5: Tensor, p5: Tensor) -> list[Tensor]:
        p6 = self.p6(c5 if self.from_c5 else p5)
        return [p6, self.p7(F.relu(p6))]


class FPN(nn.ModuleDict):
    """A level for each stage from `first_stage` on, then those that `top_blocks` adds."""

    def __init__(
        self,
        in_channels: Sequence[int],
        out_channels: int,
        top_blocks: nn.Module,
        *,
        first_stage: int = 0,
        norm: MakeNorm | None = None,
        relu: bool = False,
    ) -> None:
        super().__init__()
        self.first_stage = first_stage
        for level, channels in list(enumerate(in_channels, 1))[first_stage:]:
            for name, inputs, size in (("inner", channels, 1), ("layer", out_channels, 3)):
                block = conv_block(inputs, out_channels, size, "uniform", norm=norm, relu=relu)
                self[f"fpn_{name}{level}"] = ConvBlock(block) if relu and norm is None else block
        self["top_blocks"] = top_blocks

    def forward(self, stages: list[Tensor]) -> list[Tensor]:
        # TorchScript can walk over modules but not look them up, hence the two passes.
        laterals: list[tuple[Tensor, Tensor | None]] = []
        for name, block in self.items():
            if hasattr(block, "unbiased"):
                if name.startswith("fpn_inner"):
                    laterals.append(block.unbiased(stages[self.first_stage + len(laterals)]))  # type: ignore[operator]
        maps: list[Tensor] = []
        for x, bias in laterals[::-1]:
            maps.insert(0, ops.add_upsampled(x, bias, maps[0] if len(maps) > 0 else None))
        outputs: list[Tensor] = []
        for name, block in self.items():
            if hasattr(block, "unbiased"):
                if name.startswith("fpn_layer"):
                    x, bias = block.unbiased(maps[len(outputs)])  # type: ignore[operator]
                    outputs.append(ops.add_upsampled(x, bias, None))
        return outputs + self["top_blocks"](stages[-1], outputs[-1])
