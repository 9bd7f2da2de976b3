"""Group norm, and the convolution blocks that may use it."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from detlib.config import Config
from detlib.errors import DetlibError
from detlib.modeling.layers import Conv2d, initialise

MakeNorm = Callable[[int], nn.Module]


class GroupNorm(nn.GroupNorm):
    """Keeps its input's dtype. CUDA autocast would run `F.group_norm` on a float32 copy."""

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = self.weight.to(x.dtype), self.bias.to(x.dtype)
        cells = x.size(2) * x.size(3) if x.dim() == 4 else 1
        y = torch.native_group_norm(
            x.contiguous(), weight, bias, x.size(0), x.size(1), cells, self.num_groups, self.eps
        )[0]
        return y.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else y


def group_norm_maker(cfg: Config) -> MakeNorm:
    settings = cfg.MODEL.GROUP_NORM
    size, groups = settings.DIM_PER_GP, settings.NUM_GROUPS

    def make(channels: int) -> nn.Module:
        if (size > 0) == (groups > 0):
            raise DetlibError(
                "Set one of MODEL.GROUP_NORM's DIM_PER_GP and NUM_GROUPS, and the other to -1."
            )
        if channels % max(size, groups):
            raise DetlibError(
                f"MODEL.GROUP_NORM cannot divide {channels} channels by {max(size, groups)}."
            )
        return GroupNorm(groups if groups > 0 else channels // size, channels, settings.EPSILON)

    return make


class ConvBlock(nn.Sequential):
    """A convolution, perhaps a norm, and perhaps a ReLU, under upstream's names `0` and `1`."""

    def __init__(self, *layers: nn.Module, relu: bool = False) -> None:
        super().__init__(*layers)
        self.relu = relu

    def forward(self, x: Tensor) -> Tensor:
        for layer in self:
            x = layer(x)
        return F.relu(x) if self.relu else x

    def unbiased(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """As `Conv2d.unbiased`, with no bias left to add."""
        return self.forward(x), None


def conv_block(
    inputs: int,
    outputs: int,
    size: int,
    rule: str | float,
    *,
    dilation: int = 1,
    norm: MakeNorm | None = None,
    relu: bool = False,
) -> nn.Module:
    """A size-keeping convolution, initialised by `rule`. With a norm it has no bias."""
    padding, plain = dilation * (size // 2), norm is None
    conv = initialise(
        Conv2d(inputs, outputs, size, 1, padding, dilation, bias=plain, relu=relu and plain), rule
    )
    return conv if norm is None else ConvBlock(conv, norm(outputs), relu=relu)
