"""The feature pyramid."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from detlib import ops
from detlib.modeling.fusion import Fusing, is_untouched
from detlib.modeling.layers import Conv2d, initialise
from detlib.modeling.norms import MakeNorm, conv_block
from detlib.ops import int8


class Subsampled(nn.Module):
    """P6 as every second cell of P5."""

    def __init__(self) -> None:
        super().__init__()
        self.added_levels = 1

    def forward(self, c5: Tensor, p5: Tensor) -> list[Tensor]:
        # Asked for channels-last, torch 2.11 would compile once for odd sides and once for even.
        cells = p5.permute(0, 2, 3, 1)[:, ::2, ::2].clone(memory_format=torch.contiguous_format)
        return [cells.permute(0, 3, 1, 2)]


class P6P7(nn.Module):
    """RetinaNet's two further levels, from C5 if its channel count is given, else from P5."""

    def __init__(self, channels: int, c5_channels: int | None) -> None:
        super().__init__()
        self.added_levels = 2
        self.from_c5 = c5_channels is not None
        self.p6 = initialise(Conv2d(c5_channels or channels, channels, 3, 2, 1), "uniform")
        self.p7 = initialise(Conv2d(channels, channels, 3, 2, 1), "uniform")

    def forward(self, c5: Tensor, p5: Tensor) -> list[Tensor]:
        p6 = self.p6(c5 if self.from_c5 else p5)
        return [p6, self.p7(F.relu(p6))]


class FPN(Fusing, nn.ModuleDict):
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
                block = conv_block(inputs, out_channels, size, "uniform", norm=norm)
                if relu:
                    layers = list(block) if isinstance(block, nn.Sequential) else [block]
                    block = nn.Sequential(*layers, nn.ReLU())
                self[f"fpn_{name}{level}"] = block
        self["top_blocks"] = top_blocks

    def can_fuse(self) -> bool:
        return all(is_untouched(x, Conv2d) for name, x in self.items() if name != "top_blocks")

    def forward(self, stages: list[Tensor]) -> list[Tensor]:
        maps = self._top_down(stages[self.first_stage :])
        outputs = [ops.add_upsampled(x, b, None) for x, b in self._convolve("fpn_layer", maps)]
        return outputs + self["top_blocks"](stages[-1], outputs[-1])

    def _top_down(self, stages: list[Tensor]) -> list[Tensor]:
        if not torch.jit.is_scripting():
            if self._is_in_8_bits():
                return self._top_down_in_8_bits(stages)
        maps: list[Tensor] = []
        for x, bias in self._convolve("fpn_inner", stages)[::-1]:
            maps.insert(0, ops.add_upsampled(x, bias, maps[0] if len(maps) > 0 else None))
        return maps

    @torch.jit.unused
    def _is_in_8_bits(self) -> bool:
        first: Any = next(iter(self.values()))
        return hasattr(first, "int8") and self.fused

    @torch.jit.unused
    def _top_down_in_8_bits(self, stages: list[Tensor]) -> list[Tensor]:
        """Each convolution adds the level above itself, so no map passes through floats."""
        blocks: list[Any] = [x for name, x in self.items() if name.startswith("fpn_inner")]
        maps: list[Tensor] = []
        for block, x in zip(reversed(blocks), reversed(stages), strict=True):
            above = int8.doubled(maps[0]) if maps else None
            maps.insert(0, block(x, *block.folded(None, x.dtype), above))
        return maps

    def _convolve(self, prefix: str, maps: list[Tensor]) -> list[tuple[Tensor, Tensor | None]]:
        """Each level's block applied to its map, and any bias that is still to be added."""
        results: list[tuple[Tensor, Tensor | None]] = []
        for name, block in self.items():  # TorchScript can walk over modules, but not look them up.
            if not hasattr(block, "added_levels"):
                if name.startswith(prefix):
                    x = maps[len(results)]
                    if self.fused:
                        results.append(block.leaving_bias(x))  # type: ignore[operator]
                    else:
                        results.append((block(x), None))
        return results
