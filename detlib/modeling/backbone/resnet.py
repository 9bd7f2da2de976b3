"""ResNet and ResNeXt bodies, with upstream's parameter names."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from detlib import ops
from detlib.config import Config
from detlib.errors import DetlibError
from detlib.modeling.backbone.deformable import DFConv2d
from detlib.modeling.fusion import Fusing, is_untouched
from detlib.modeling.layers import Conv2d, FrozenBatchNorm2d, initialise
from detlib.modeling.norms import MakeNorm, backbone_norm_maker, group_norm_maker
from detlib.ops.dispatch import use_kernel


def _conv(
    inputs: int, outputs: int, size: int, stride: int, dilation: int = 1, groups: int = 1
) -> Conv2d:
    padding = dilation * (size // 2)
    conv = Conv2d(inputs, outputs, size, stride, padding, dilation, groups, bias=False)
    return initialise(conv, "uniform")


def _folds(conv: nn.Module, norm: nn.Module) -> bool:
    return is_untouched(conv, Conv2d, DFConv2d) and is_untouched(norm, FrozenBatchNorm2d, Folded)


class Folded(nn.Module):
    """Stands where a frozen norm was, after it has been folded into its convolution for good."""

    def statistics(self) -> list[Tensor] | None:
        return None

    def forward(self, x: Tensor) -> Tensor:
        return x


class Stem(Fusing):
    def __init__(self, channels: int, norm: MakeNorm = FrozenBatchNorm2d) -> None:
        super().__init__()
        self.conv1 = _conv(3, channels, 7, 2)
        self.bn1: Any = norm(channels)

    def can_fuse(self) -> bool:
        return _folds(self.conv1, self.bn1)

    def forward(self, x: Tensor) -> Tensor:
        if self.fused:
            weight, bias = self.conv1.folded(self.bn1.statistics(), x.dtype)
            if not use_kernel(x):
                return ops.max_pool(self.conv1(x, weight, bias, relu=True))
            # cuDNN fuses nothing on three channels, and the pooled map is a quarter of the size.
            return ops.max_pool(self.conv1(x, weight), bias)
        else:
            return ops.max_pool(F.relu(self.bn1(self.conv1(x))))


class Block(Fusing):
    """What both kinds of residual block do with their shortcut and their last convolution."""

    def __init__(self, inputs: int, outputs: int, stride: int, norm: MakeNorm) -> None:
        super().__init__()
        self.downsample: Any = None
        if inputs != outputs or stride != 1:
            self.downsample = nn.Sequential(_conv(inputs, outputs, 1, stride), norm(outputs))

    def all_fold(self, *pairs: tuple[nn.Module, nn.Module]) -> bool:
        """Whether the shortcut's norm, and each of these, folds into its convolution."""
        shortcut = self.downsample
        if shortcut is not None:
            if not (is_untouched(shortcut, nn.Sequential) and _folds(shortcut[0], shortcut[-1])):
                return False
        return all(_folds(conv, norm) for conv, norm in pairs)

    def with_shortcut(self, x: Tensor, bias: Tensor | None) -> tuple[Tensor | None, Tensor]:
        """The last convolution's bias, and the residual that it adds."""
        if self.downsample is not None:
            # cuDNN would take a pass of its own for the shortcut's bias, so that one adds it.
            weight, shift = self.downsample[0].folded(self.downsample[1].statistics(), x.dtype)
            x = self.downsample[0](x, weight)
            if bias is not None and shift is not None:
                bias = bias + shift
        return bias, x


class BasicBlock(Block):
    """The two 3 x 3 convolutions of ResNet-18 and ResNet-34."""

    def __init__(self, inputs: int, outputs: int, stride: int, norm: MakeNorm) -> None:
        super().__init__(inputs, outputs, stride, norm)
        self.conv1 = _conv(inputs, outputs, 3, stride)
        self.bn1: Any = norm(outputs)
        self.conv2 = _conv(outputs, outputs, 3, 1)
        self.bn2: Any = norm(outputs)

    def can_fuse(self) -> bool:
        return self.all_fold((self.conv1, self.bn1), (self.conv2, self.bn2))

    def forward(self, x: Tensor) -> Tensor:
        if self.fused:
            weight, bias = self.conv1.folded(self.bn1.statistics(), x.dtype)
            y = self.conv1(x, weight, bias, relu=True)
            weight, bias = self.conv2.folded(self.bn2.statistics(), x.dtype)
            bias, shortcut = self.with_shortcut(x, bias)
            return self.conv2(y, weight, bias, shortcut, relu=True)
        else:
            y = F.relu(self.bn1(self.conv1(x)))
            if self.downsample is not None:
                x = self.downsample(x)
            return F.relu(self.bn2(self.conv2(y)) + x)


class Bottleneck(Block):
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
        inputs, width, outputs = channels
        super().__init__(inputs, outputs, stride, norm)
        first, second = (stride, 1) if stride_in_1x1 else (1, stride)
        self.conv1 = _conv(inputs, width, 1, first)
        self.bn1: Any = norm(width)
        self.conv2: Conv2d | DFConv2d
        if deformable:
            self.conv2 = DFConv2d(width, width, second, dilation, groups, **deformable)
        else:
            self.conv2 = _conv(width, width, 3, second, dilation, groups)
        self.bn2: Any = norm(width)
        self.conv3 = _conv(width, outputs, 1, 1)
        self.bn3: Any = norm(outputs)

    def can_fuse(self) -> bool:
        return self.all_fold((self.conv1, self.bn1), (self.conv2, self.bn2), (self.conv3, self.bn3))

    def forward(self, x: Tensor) -> Tensor:
        if self.fused:
            y, weight, bias, shortcut = self.up_to_last_conv(x, x)
            return self.conv3(y, weight, bias, shortcut, relu=True)
        else:
            y = F.relu(self.bn1(self.conv1(x)))
            y = F.relu(self.bn2(self.conv2(y)))
            if self.downsample is not None:
                x = self.downsample(x)
            return F.relu(self.bn3(self.conv3(y)) + x)

    def up_to_last_conv(
        self, x: Tensor, shortcut: Tensor
    ) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
        """The arguments of `conv3`. Each norm is folded into its convolution.

        `x` and `shortcut` hold the same values.
        """
        weight, bias = self.conv1.folded(self.bn1.statistics(), x.dtype)
        y = self.conv1(x, weight, bias, relu=True)
        weight, bias = self.conv2.folded(self.bn2.statistics(), x.dtype)
        y = self.conv2(y, weight, bias, relu=True)
        weight, bias = self.conv3.folded(self.bn3.statistics(), x.dtype)
        bias, shortcut = self.with_shortcut(shortcut, bias)
        return y, weight, bias, shortcut


class Stage(nn.Sequential):
    """Blocks in a row. In training, each hands its output on twice; see `ops.conv_relu_twice`."""

    def forward(self, x: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            if self.training and self._is_plain():
                return self._handing_on_twice(x)
        for block in self:
            x = block(x)
        return x

    @torch.jit.unused
    def _is_plain(self) -> bool:
        return len(self) > 1 and all(is_untouched(x, Bottleneck) and x.fused for x in self)

    @torch.jit.unused
    def _handing_on_twice(self, x: Tensor) -> Tensor:
        shortcut = x
        blocks: list[Any] = list(self)
        for block in blocks[:-1]:
            y, weight, bias, residual = block.up_to_last_conv(x, shortcut)
            x, shortcut = ops.conv_relu_twice(y, weight, bias, residual, block.conv3.layout)
        return blocks[-1].conv3(*blocks[-1].up_to_last_conv(x, shortcut), relu=True)


def build_stage(
    cfg: Config, stage: int, blocks: int, inputs: int, dilation: int = 1, trained_norm: bool = False
) -> nn.Sequential:
    """Stage 0 to 3. Each but the first halves the resolution, unless it is dilated."""
    resnets = cfg.MODEL.RESNETS
    norm = _norm_maker(cfg, resnets.TRANS_FUNC, trained_norm)
    width = resnets.NUM_GROUPS * resnets.WIDTH_PER_GROUP * 2**stage
    outputs = resnets.RES2_OUT_CHANNELS * 2**stage
    stride = 2 if stage > 0 and dilation == 1 else 1
    deformable = {
        "modulated": resnets.WITH_MODULATED_DCN,
        "deformable_groups": resnets.DEFORMABLE_GROUPS,
    }
    layers = Stage()
    for _ in range(blocks):
        block = Bottleneck(
            (inputs, width, outputs),
            stride,
            dilation=dilation,
            groups=resnets.NUM_GROUPS,
            stride_in_1x1=resnets.STRIDE_IN_1X1,
            norm=norm,
            deformable=deformable if resnets.STAGE_WITH_DCN[stage] else None,
        )
        layers.append(block)
        inputs, stride = outputs, 1
    return layers


def _basic_stage(cfg: Config, stage: int, blocks: int, inputs: int, trained_norm: bool) -> Stage:
    resnets = cfg.MODEL.RESNETS
    if resnets.NUM_GROUPS > 1 or resnets.STAGE_WITH_DCN[stage]:
        raise DetlibError("R-18 and R-34 have neither groups nor deformable convolutions.")
    norm = _norm_maker(cfg, resnets.TRANS_FUNC, trained_norm)
    outputs = resnets.WIDTH_PER_GROUP * 2**stage
    first = BasicBlock(inputs, outputs, 2 if stage else 1, norm)
    return Stage(first, *(BasicBlock(outputs, outputs, 1, norm) for _ in range(blocks - 1)))


def _norm_maker(cfg: Config, upstream_name: str, trained: bool) -> MakeNorm:
    """Upstream chooses group norm through the name of the stem's or the block's class."""
    if upstream_name.endswith("WithGN"):
        return group_norm_maker(cfg)
    return backbone_norm_maker(cfg, trained)


class ResNet(nn.ModuleDict):
    """A stem and stages of `blocks`, bottlenecks unless `basic`; returns each stage's map."""

    def __init__(self, cfg: Config, blocks: Sequence[int], basic: bool = False) -> None:
        resnets, frozen = cfg.MODEL.RESNETS, cfg.MODEL.BACKBONE.FREEZE_CONV_BODY_AT
        stem = Stem(resnets.STEM_OUT_CHANNELS, _norm_maker(cfg, resnets.STEM_FUNC, frozen == 0))
        super().__init__({"stem": stem})
        first = resnets.WIDTH_PER_GROUP if basic else resnets.RES2_OUT_CHANNELS
        build: Any = _basic_stage if basic else build_stage
        self.stage_channels = [first * 2**stage for stage in range(len(blocks))]
        inputs = [resnets.STEM_OUT_CHANNELS, *self.stage_channels]
        for stage, count in enumerate(blocks):
            self[f"layer{stage + 1}"] = build(
                cfg, stage, count, inputs[stage], trained_norm=stage + 1 >= frozen
            )
        for part in list(self.values())[:frozen]:
            part.requires_grad_(False)

    def forward(self, x: Tensor) -> list[Tensor]:
        outputs = []
        for part in self.values():
            x = part(x)
            outputs.append(x)
        return outputs[1:]
