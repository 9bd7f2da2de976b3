"""The built-in backbones."""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from detlib.config import Config
from detlib.errors import DetlibError
from detlib.modeling.backbone.fpn import FPN, P6P7, Subsampled
from detlib.modeling.backbone.resnet import ResNet
from detlib.modeling.backbone.simple_pyramid import SimplePyramid
from detlib.modeling.backbone.timm_body import TimmBody
from detlib.modeling.norms import group_norm_maker
from detlib.modeling.registry import BACKBONES
from detlib.pretrained import timm_models

_DEPTHS = {
    "R-14": (1, 1, 1, 1),
    "R-50": (3, 4, 6, 3),
    "R-101": (3, 4, 23, 3),
    "R-152": (3, 8, 36, 3),
}
_BASIC_DEPTHS = {"R-18": (2, 2, 2, 2), "R-34": (3, 4, 6, 3)}


class LastStageBackbone(nn.Module):
    def __init__(self, body: ResNet) -> None:
        super().__init__()
        self.body, self.out_channels = body, body.stage_channels[-1]

    def forward(self, images: Tensor) -> list[Tensor]:
        return self.body(images)[-1:]


class PyramidBackbone(nn.Module):
    """A `body` with `stage_channels`, under P2 to P6, or under P3 to P7 if `from_p3`."""

    def __init__(self, cfg: Config, body: ResNet | TimmBody, from_p3: bool = False) -> None:
        super().__init__()
        channels, first_stage = cfg.MODEL.RESNETS.BACKBONE_OUT_CHANNELS, 1 if from_p3 else 0
        self.body, self.out_channels = body, channels
        simple = isinstance(body, TimmBody) and body.simple
        top_blocks: nn.Module = Subsampled()
        if from_p3:
            from_c5 = cfg.MODEL.RETINANET.USE_C5 and not simple
            top_blocks = P6P7(channels, body.stage_channels[-1] if from_c5 else None)
        self.fpn: nn.Module
        if simple:
            self.fpn = SimplePyramid(body.stage_channels[-1], channels, top_blocks, first_stage)
        else:
            self.fpn = FPN(
                body.stage_channels,
                channels,
                top_blocks,
                first_stage=first_stage,
                norm=group_norm_maker(cfg) if cfg.MODEL.FPN.USE_GN else None,
                relu=cfg.MODEL.FPN.USE_RELU,
            )

    def forward(self, images: Tensor) -> list[Tensor]:
        return self.fpn(self.body(images))


def _build_resnet(blocks: Sequence[int], ending: str, cfg: Config) -> nn.Module:
    if ending.startswith("FPN"):
        return PyramidBackbone(cfg, ResNet(cfg, blocks), from_p3=ending != "FPN")
    backbone = LastStageBackbone(ResNet(cfg, blocks[:3] if ending == "C4" else blocks))
    if backbone.out_channels != cfg.MODEL.RESNETS.BACKBONE_OUT_CHANNELS:
        raise DetlibError(
            f"MODEL.RESNETS.BACKBONE_OUT_CHANNELS must be {backbone.out_channels}, the channels "
            f"of {cfg.MODEL.BACKBONE.CONV_BODY}'s last stage."
        )
    return backbone


for _name, _blocks in _DEPTHS.items():
    for _ending in ("C4", "C5", "FPN", "FPN-RETINANET"):
        BACKBONES.register(f"{_name}-{_ending}", functools.partial(_build_resnet, _blocks, _ending))


def _build_basic(blocks: Sequence[int], from_p3: bool, cfg: Config) -> nn.Module:
    return PyramidBackbone(cfg, ResNet(cfg, blocks, basic=True), from_p3)


for _name, _blocks in _BASIC_DEPTHS.items():
    BACKBONES.register(f"{_name}-FPN", functools.partial(_build_basic, _blocks, False))
    BACKBONES.register(f"{_name}-FPN-RETINANET", functools.partial(_build_basic, _blocks, True))


def build_backbone(cfg: Config, from_p3: bool = False) -> Any:
    """The module that `MODEL.BACKBONE.CONV_BODY` names, with its `out_channels`.

    A timm model's name does not say which pyramid it gets, so `from_p3` does.
    """
    name = cfg.MODEL.BACKBONE.CONV_BODY
    if name.startswith(timm_models.PREFIX):
        return PyramidBackbone(cfg, TimmBody(cfg), from_p3)
    return BACKBONES[name](cfg)
