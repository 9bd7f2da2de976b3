"""ResNet and ResNeXt bodies, with upstream's parameter names."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from detlib import ops
from detlib.config import Config
from detlib.modeling.backbone.deformable import DFConv2d
from detlib.modeling.layers import Conv2d, FrozenBatchNorm2d, initialise
from detlib.modeling.norms import MakeNorm, group_norm_maker
from detlib.registry import Registry


def _conv(
    inputs: int,
    outputs: int,
    size: int,
    stride: int,
    relu: bool,
    dilation: int = 1,
    groups: int = 1,
) -> Conv2d:
    padding = dilation * (size // 2)
    return initialise(
        Conv2d(inputs, outputs, size, stride, padding, dilation, groups, False, relu), "uniform"
    )


class Stem(nn.Module):
    """With a frozen norm, which folds into its convolution."""

    fused = True

    def __init__(self, channels: int, norm: MakeNorm = FrozenBatchNorm2d) -> None:
        super().__init__()
        self.conv1 = _conv(3, channels, 7, 2, self.fused)
        self.bn1: Any = norm(channels)

    def forward(self, x: Tensor) -> Tensor:
        return ops.max_pool(self.conv1(x, self.bn1.statistics()))


class NormedStem(Stem):
    """With a norm that has to run by itself."""

    fused = False

    def forward(self, x: Tensor) -> Tensor:
        return ops.max_pool(F.relu(self.bn1(self.conv1(x))))


class Shortcut(nn.Sequential):
    def forward(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """The projection, and its shift for the block's last convolution to add."""
        return self[0].unbiased(x, self[1].statistics())  # type: ignore[operator]


class Bottleneck(nn.Module):
    """With frozen norms, which fold into their convolutions."""

    fused = True

    def __init__(
        self,
        channels: tuple[int, int, int],
        stride: int = 1,
        *,
        dilation: int = 1,
        groups: int = 1,
        stride_in_1x1: bool = True,
        norm: MakeNorm = FrozenBatchNorm2d,
        deformable: dict[str, Any] | None = None,
    ) -> None:
        """`channels`: in, within and out. `deformable`: `DFConv2d`'s options for the 3 x 3."""
        super().__init__()
        (inputs, width, outputs), relu = channels, self.fused
        self.downsample = None
        if inputs != outputs or stride != 1:
            projection = _conv(inputs, outputs, 1, stride, False), norm(outputs)
            self.downsample = Shortcut(*projection) if self.fused else nn.Sequential(*projection)
        first, second = (stride, 1) if stride_in_1x1 else (1, stride)
        self.conv1 = _conv(inputs, width, 1, first, relu)
        self.bn1: Any = norm(width)
        self.conv2 = (
            DFConv2d(width, width, second, dilation, groups, relu=relu, **deformable)
            if deformable
            else _conv(width, width, 3, second, relu, dilation, groups)
        )
        self.bn2: Any = norm(width)
        self.conv3 = _conv(width, outputs, 1, 1, relu)
        self.bn3: Any = norm(outputs)

    def forward(self, x: Tensor) -> Tensor:
        y = self.conv2(self.conv1(x, self.bn1.statistics()), self.bn2.statistics())
        shift: Tensor | None = None
        if self.downsample is not None:
            x, shift = self.downsample(x)
        return self.conv3(y, self.bn3.statistics(), x, shift)


class NormedBottleneck(Bottleneck):
    """With norms that have to run by themselves."""

    fused = False

    def forward(self, x: Tensor) -> Tensor:
        y = F.relu(self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x))))))
        if self.downsample is not None:
            x = self.downsample(x)
        return F.relu(self.bn3(self.conv3(y)) + x)


_STEMS = Registry[type[Stem]]("MODEL.RESNETS.STEM_FUNC")
_STEMS.update(StemWithFixedBatchNorm=Stem, StemWithGN=NormedStem)
_BLOCKS = Registry[type[Bottleneck]]("MODEL.RESNETS.TRANS_FUNC")
_BLOCKS.update(BottleneckWithFixedBatchNorm=Bottleneck, BottleneckWithGN=NormedBottleneck)


def _norm_for(cfg: Config, part: type[Stem | Bottleneck]) -> MakeNorm:
    return FrozenBatchNorm2d if part.fused else group_norm_maker(cfg)


def build_stage(
    cfg: Config, stage: int, blocks: int, inputs: int, dilation: int = 1
) -> nn.Sequential:
    """Stage 0 to 3. Each but the first halves the resolution, unless it is dilated."""
    resnets = cfg.MODEL.RESNETS
    block, layers = _BLOCKS[resnets.TRANS_FUNC], nn.Sequential()
    width, outputs = (
        resnets.NUM_GROUPS * resnets.WIDTH_PER_GROUP << stage,
        resnets.RES2_OUT_CHANNELS << stage,
    )
    deformable = {
        "modulated": resnets.WITH_MODULATED_DCN,
        "deformable_groups": resnets.DEFORMABLE_GROUPS,
    }
    for number in range(blocks):
        layers.append(
            block(
                (outputs if number else inputs, width, outputs),
                2 if stage and not number and dilation == 1 else 1,
                dilation=dilation,
                groups=resnets.NUM_GROUPS,
                stride_in_1x1=resnets.STRIDE_IN_1X1,
                norm=_norm_for(cfg, block),
                deformable=deformable if resnets.STAGE_WITH_DCN[stage] else None,
            )
        )
    return layers


class ResNet(nn.ModuleDict):
    """A stem and stages of `blocks` bottlenecks; returns every stage's output."""

    def __init__(self, cfg: Config, blocks: Sequence[int]) -> None:
        resnets = cfg.MODEL.RESNETS
        stem = _STEMS[resnets.STEM_FUNC]
        super().__init__({"stem": stem(resnets.STEM_OUT_CHANNELS, _norm_for(cfg, stem))})
        self.stage_channels = [resnets.RES2_OUT_CHANNELS << stage for stage in range(len(blocks))]
        inputs = [resnets.STEM_OUT_CHANNELS, *self.stage_channels]
        for stage, count in enumerate(blocks):
            self[f"layer{stage + 1}"] = build_stage(cfg, stage, count, inputs[stage])
        for part in list(self.values())[: cfg.MODEL.BACKBONE.FREEZE_CONV_BODY_AT]:
            part.requires_grad_(False)

    def forward(self, x: Tensor) -> list[Tensor]:
        outputs = []
        for part in self.values():
            x = part(x)
            outputs.append(x)
        return outputs[1:]
