"""Building a detector from a config."""

from typing import Any

import torch

from detlib.config import Config, resolve
from detlib.errors import DetlibError
from detlib.modeling.backbone import build_backbone
from detlib.modeling.detector import GeneralizedRCNN
from detlib.modeling.normalizer import Normalizer
from detlib.modeling.roi_heads import build_roi_heads
from detlib.modeling.rpn import build_rpn

_PROBE_SIZE = 256


def build_detection_model(cfg: Config) -> GeneralizedRCNN:
    """A freshly initialised detector on the CPU, with the conventions of `MODEL.WEIGHT`.

    Loading that file is `DetectronCheckpointer.load`'s job.
    """
    cfg = resolve(cfg)
    inputs, masks = cfg.INPUT, cfg.MODEL.ROI_MASK_HEAD
    backbone: Any = build_backbone(cfg)
    _check_strides(cfg, backbone)
    pastes = cfg.MODEL.MASK_ON and masks.POSTPROCESS_MASKS
    model = GeneralizedRCNN(
        Normalizer(
            inputs.PIXEL_MEAN, inputs.PIXEL_STD, inputs.TO_BGR255, cfg.DATALOADER.SIZE_DIVISIBILITY
        ),
        backbone,
        build_rpn(cfg, backbone.out_channels),
        build_roi_heads(cfg, backbone.out_channels),
        masks.POSTPROCESS_MASKS_THRESHOLD if pastes else None,
    )
    return model.to(memory_format=torch.channels_last)


def _check_strides(cfg: Config, backbone: torch.nn.Module) -> None:
    """Anchors or poolers at the wrong stride would train without an error, and learn little."""
    with torch.no_grad():
        features = backbone.eval()(torch.zeros(1, 3, _PROBE_SIZE, _PROBE_SIZE))
    backbone.train()
    strides = tuple(_PROBE_SIZE // feature.size(2) for feature in features)
    name = cfg.MODEL.BACKBONE.CONV_BODY
    if strides != cfg.MODEL.RPN.ANCHOR_STRIDE:
        raise DetlibError(
            f"MODEL.RPN.ANCHOR_STRIDE is {cfg.MODEL.RPN.ANCHOR_STRIDE}, but {name} gives "
            f"strides {strides}."
        )
    for head in ["ROI_BOX_HEAD"] + ["ROI_MASK_HEAD"] * cfg.MODEL.MASK_ON:
        scales, wanted = cfg.MODEL[head].POOLER_SCALES, tuple(1 / stride for stride in strides)
        if scales != wanted[: len(scales)]:
            raise DetlibError(
                f"MODEL.{head}.POOLER_SCALES is {scales}, but the levels of {name} have scales "
                f"{wanted}; give those, or the first few."
            )
