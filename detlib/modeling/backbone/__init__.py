"""The built-in backbones."""

import functools
from collections.abc import Sequence

from torch import Tensor, nn

from detlib.config import Config
from detlib.modeling.backbone.fpn import FPN
from detlib.modeling.backbone.resnet import ResNet
from detlib.modeling.registry import BACKBONES

_BLOCKS = {"R-14": (1, 1, 1, 1), "R-50": (3, 4, 6, 3), "R-101": (3, 4, 23, 3)}


class PyramidBackbone(nn.Module):
    def __init__(self, body: ResNet, out_channels: int) -> None:
        super().__init__()
        self.body, self.fpn = body, FPN(body.stage_channels, out_channels)
        self.out_channels = out_channels

    def forward(self, images: Tensor) -> list[Tensor]:
        return self.fpn(self.body(images))


def _build_resnet_fpn(blocks: Sequence[int], cfg: Config) -> nn.Module:
    resnets = cfg.MODEL.RESNETS
    body = ResNet(
        blocks,
        stem_channels=resnets.STEM_OUT_CHANNELS,
        first_stage_channels=resnets.RES2_OUT_CHANNELS,
        groups=resnets.NUM_GROUPS,
        width_per_group=resnets.WIDTH_PER_GROUP,
        stride_in_1x1=resnets.STRIDE_IN_1X1,
        freeze_at=cfg.MODEL.BACKBONE.FREEZE_CONV_BODY_AT,
    )
    return PyramidBackbone(body, resnets.BACKBONE_OUT_CHANNELS)


for _name, _blocks in _BLOCKS.items():
    BACKBONES.register(f"{_name}-FPN", functools.partial(_build_resnet_fpn, _blocks))


def build_backbone(cfg: Config) -> nn.Module:
    return BACKBONES[cfg.MODEL.BACKBONE.CONV_BODY](cfg)
