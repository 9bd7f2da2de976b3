"""Refusing parts that do not fit. At a wrong stride they would train, and learn little."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from detlib.config import Config
from detlib.errors import DetlibError
from detlib.modeling.dense_heads.rpn import RPN
from detlib.modeling.roi_heads import BoxHead, KeypointHead, MaskHead, RoiHeads
from detlib.structures import Rois

_PROBE_SIZE = 256


def probe_features(backbone: nn.Module) -> list[Tensor]:
    return list(backbone(torch.zeros(1, 3, _PROBE_SIZE, _PROBE_SIZE)))


def _strides(features: Sequence[Tensor]) -> tuple[int, ...]:
    return tuple(round(_PROBE_SIZE / feature.size(2)) for feature in features)


def check_anchor_head(cfg: Config, head: Any, features: list[Tensor], key: str) -> None:
    """`key` is the one that sets the anchors' strides."""
    if not hasattr(head, "anchor_generator"):
        return
    if _strides(features) != tuple(head.anchor_generator.strides):
        raise DetlibError(
            f"{key} is {tuple(head.anchor_generator.strides)}, "
            f"but {cfg.MODEL.BACKBONE.CONV_BODY} gives strides {_strides(features)}."
        )
    if type(head).forward is RPN.forward:
        _check_pair(head.head(features[-1:]), "MODEL.RPN.RPN_HEAD", "RPN", "MODEL.RPN.NAME")


def _check_pair(outputs: Any, key: str, whole: str, whole_key: str) -> None:
    if len(outputs) != 2:
        raise DetlibError(
            f"The part that {key} names must return logits and deltas, but returns "
            f"{len(outputs)} values. To add a loss, subclass detlib.modeling.{whole} and name it "
            f"in {whole_key}."
        )


def check_roi_heads(cfg: Config, heads: RoiHeads, features: list[Tensor]) -> None:
    rois = Rois(torch.tensor([[0.0, 0, 99, 99]]), torch.zeros(1).long(), torch.ones(1).bool())
    wanted = tuple(1 / stride for stride in _strides(features))
    for kind, head in heads.items():
        key = f"ROI_{kind.upper()}_HEAD"
        if key not in cfg.MODEL or not isinstance(head, BoxHead | MaskHead | KeypointHead):
            continue
        section = cfg.MODEL[key]
        scales = section.POOLER_SCALES
        if not section.get("SHARE_BOX_FEATURE_EXTRACTOR") and scales != wanted[: len(scales)]:
            raise DetlibError(
                f"MODEL.{key}.POOLER_SCALES is {scales}, but the levels of "
                f"{cfg.MODEL.BACKBONE.CONV_BODY} have scales {wanted}; give those, or the first "
                "few."
            )
        x = head.feature_extractor(features, rois)
        if type(head) is BoxHead:
            _check_pair(head.predictor(x), f"MODEL.{key}.PREDICTOR", "BoxHead", f"MODEL.{key}.NAME")
        if isinstance(head, BoxHead):
            continue
        if x.dim() != 4:
            raise DetlibError(
                f"The {kind} head needs maps, and its feature extractor gives vectors. "
                f"Set MODEL.{key}.SHARE_BOX_FEATURE_EXTRACTOR False and name its own."
            )
        if (side := head.predictor(x).size(2)) != section.RESOLUTION:
            raise DetlibError(
                f"MODEL.{key}.RESOLUTION is {section.RESOLUTION}, but the head gives {side}."
            )
