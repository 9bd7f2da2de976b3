"""ResNet bodies, with upstream's parameter names."""

from collections.abc import Sequence

from torch import Tensor, nn

from detlib import ops
from detlib.modeling.layers import Conv2d, FrozenBatchNorm2d, initialise


def _conv(
    inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1, relu: bool = True
) -> Conv2d:
    conv = Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False, relu=relu)
    return initialise(conv, "uniform")


class Stem(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = _conv(3, channels, 7, 2), FrozenBatchNorm2d(channels)

    def forward(self, x: Tensor) -> Tensor:
        return ops.max_pool(self.conv1(x, self.bn1.statistics()))


class Shortcut(nn.Sequential):
    def forward(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """The projection, and its shift for the block's last convolution to add."""
        return self[0].unbiased(x, self[1].statistics())  # type: ignore[operator]


class Bottleneck(nn.Module):
    def __init__(
        self, inputs: int, width: int, outputs: int, stride: int, groups: int, stride_in_1x1: bool
    ) -> None:
        super().__init__()
        self.downsample = None
        if inputs != outputs or stride != 1:
            projection = _conv(inputs, outputs, 1, stride, relu=False)
            self.downsample = Shortcut(projection, FrozenBatchNorm2d(outputs))
        first, second = (stride, 1) if stride_in_1x1 else (1, stride)
        self.conv1, self.bn1 = _conv(inputs, width, 1, first), FrozenBatchNorm2d(width)
        self.conv2, self.bn2 = _conv(width, width, 3, second, groups), FrozenBatchNorm2d(width)
        self.conv3, self.bn3 = _conv(width, outputs, 1), FrozenBatchNorm2d(outputs)

    def forward(self, x: Tensor) -> Tensor:
        y = self.conv2(self.conv1(x, self.bn1.statistics()), self.bn2.statistics())
        shift: Tensor | None = None
        if self.downsample is not None:
            x, shift = self.downsample(x)
        return self.conv3(y, self.bn3.statistics(), x, shift)


class ResNet(nn.ModuleDict):
    """A stem and stages of bottlenecks; returns every stage's output."""

    def __init__(
        self,
        blocks: Sequence[int],
        *,
        stem_channels: int = 64,
        first_stage_channels: int = 256,
        groups: int = 1,
        width_per_group: int = 64,
        stride_in_1x1: bool = True,
        freeze_at: int = 2,
    ) -> None:
        super().__init__({"stem": Stem(stem_channels)})
        self.stage_channels = [first_stage_channels << stage for stage in range(len(blocks))]
        inputs = stem_channels
        for stage, (count, outputs) in enumerate(zip(blocks, self.stage_channels, strict=True)):
            layer = self[f"layer{stage + 1}"] = nn.Sequential()
            for block in range(count):
                stride = 2 if stage and not block else 1
                width = groups * width_per_group << stage
                layer.append(Bottleneck(inputs, width, outputs, stride, groups, stride_in_1x1))
                inputs = outputs
        for part in list(self.values())[:freeze_at]:
            part.requires_grad_(False)

    def forward(self, x: Tensor) -> list[Tensor]:
        outputs = []
        for part in self.values():
            x = part(x)
            outputs.append(x)
        return outputs[1:]
