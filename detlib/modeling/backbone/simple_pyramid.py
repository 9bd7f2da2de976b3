"""A feature pyramid from a plain vision transformer's one map (Li et al., 2022)."""

from torch import Tensor, nn
from torch.nn import functional as F

from detlib.modeling.norms import conv_block


class ChannelNorm(nn.LayerNorm):
    """Layer norm over the channels of each cell of a map."""

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = self.weight.to(x.dtype), self.bias.to(x.dtype)
        y = F.layer_norm(x.permute(0, 2, 3, 1), self.normalized_shape, weight, bias, self.eps)
        return y.permute(0, 3, 1, 2).to(x.dtype)


def _resampler(stage: int, channels: int) -> tuple[list[nn.Module], int]:
    """The layers that take stride 16 to the stride of stage 0 to 3, and the channels they give."""
    if stage == 0:
        first = nn.ConvTranspose2d(channels, channels // 2, 2, 2)
        second = nn.ConvTranspose2d(channels // 2, channels // 4, 2, 2)
        return [first, ChannelNorm(channels // 2), nn.GELU(), second], channels // 4
    if stage == 1:
        return [nn.ConvTranspose2d(channels, channels // 2, 2, 2)], channels // 2
    if stage == 2:
        return [], channels
    return [nn.MaxPool2d(2)], channels


class SimplePyramid(nn.Module):
    """Strides 4 to 32, from `first_stage` on, each made from the map at stride 16 alone."""

    def __init__(
        self, in_channels: int, out_channels: int, top_blocks: nn.Module, first_stage: int = 0
    ) -> None:
        super().__init__()
        self.levels = nn.ModuleList()
        for stage in range(first_stage, 4):
            layers, channels = _resampler(stage, in_channels)
            layers.append(conv_block(channels, out_channels, 1, "uniform", norm=ChannelNorm))
            layers.append(conv_block(out_channels, out_channels, 3, "uniform", norm=ChannelNorm))
            self.levels.append(nn.Sequential(*layers))
        self.top_blocks = top_blocks

    def forward(self, stages: list[Tensor]) -> list[Tensor]:
        outputs = [level(stages[-1]) for level in self.levels]
        return outputs + self.top_blocks(outputs[-1], outputs[-1])
