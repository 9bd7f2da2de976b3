"""Building a detector from a config."""

from typing import Any

import torch

from detlib import ops
from detlib.config import Config, resolve
from detlib.errors import DetlibError
from detlib.modeling.backbone import build_backbone
from detlib.modeling.dense_heads import build_rpn
from detlib.modeling.detectors.rcnn import GeneralizedRCNN
from detlib.modeling.normalizer import Normalizer
from detlib.modeling.roi_heads import build_roi_heads
from detlib.modeling.selection import DetectionSelector
from detlib.structures import Rois

_PROBE_SIZE = 256


def build_detection_model(cfg: Config) -> GeneralizedRCNN:
    """A freshly initialised detector on the CPU, with the conventions of `MODEL.WEIGHT`.

    Loading that file is `DetectronCheckpointer.load`'s job.
    """
    cfg = resolve(cfg)
    inputs, masks = cfg.INPUT, cfg.MODEL.ROI_MASK_HEAD
    backbone: Any = build_backbone(cfg)
    pastes = cfg.MODEL.MASK_ON and masks.POSTPROCESS_MASKS
    model = GeneralizedRCNN(
        Normalizer(
            inputs.PIXEL_MEAN, inputs.PIXEL_STD, inputs.TO_BGR255, cfg.DATALOADER.SIZE_DIVISIBILITY
        ),
        backbone,
        build_rpn(cfg, backbone.out_channels),
        build_roi_heads(cfg, backbone.out_channels),
        _build_selector(cfg),
        masks.POSTPROCESS_MASKS_THRESHOLD if pastes else None,
    ).to(memory_format=torch.channels_last)
    with torch.no_grad(), ops.force_kernels(False):
        _check_parts_fit(cfg, model.eval())
    return model.train()


def _build_selector(cfg: Config) -> DetectionSelector:
    model = cfg.MODEL
    if model.RETINANET_ON:
        return DetectionSelector(
            model.RETINANET.INFERENCE_TH, model.RETINANET.NMS_TH, cfg.TEST.DETECTIONS_PER_IMG
        )
    if model.RPN_ONLY:  # proposals have had their NMS
        limit = (
            model.RPN.FPN_POST_NMS_TOP_N_TEST
            if model.RPN.USE_FPN
            else model.RPN.POST_NMS_TOP_N_TEST
        )
        return DetectionSelector(0.0, 0.0, limit)
    heads = model.ROI_HEADS
    return DetectionSelector(heads.SCORE_THRESH, heads.NMS, heads.DETECTIONS_PER_IMG)


def _check_parts_fit(cfg: Config, model: GeneralizedRCNN) -> None:
    """Anchors or poolers at the wrong stride would train without an error, and learn little."""
    features = list(model.backbone(torch.zeros(1, 3, _PROBE_SIZE, _PROBE_SIZE)))
    strides = tuple(round(_PROBE_SIZE / feature.size(2)) for feature in features)
    backbone = cfg.MODEL.BACKBONE.CONV_BODY
    if strides != tuple(model.rpn.anchor_generator.strides):
        key = "RETINANET.ANCHOR_STRIDES" if cfg.MODEL.RETINANET_ON else "RPN.ANCHOR_STRIDE"
        raise DetlibError(
            f"MODEL.{key} is {tuple(model.rpn.anchor_generator.strides)}, "
            f"but {backbone} gives strides {strides}."
        )
    rois = Rois(torch.tensor([[0.0, 0, 99, 99]]), torch.zeros(1).long(), torch.ones(1).bool())
    head: Any
    for kind, head in model.roi_heads.named_children():
        key = f"ROI_{kind.upper()}_HEAD"
        section, shared = cfg.MODEL[key], cfg.MODEL[key].get("SHARE_BOX_FEATURE_EXTRACTOR")
        scales, wanted = section.POOLER_SCALES, tuple(1 / stride for stride in strides)
        if not shared and scales != wanted[: len(scales)]:
            raise DetlibError(
                f"MODEL.{key}.POOLER_SCALES is {scales}, but the levels of {backbone} have scales "
                f"{wanted}; give those, or the first few."
            )
        if kind == "box":
            continue
        x = head.feature_extractor(features, rois)
        if x.dim() != 4:
            raise DetlibError(
                f"The {kind} head needs maps, and its feature extractor gives vectors. "
                f"Set MODEL.{key}.SHARE_BOX_FEATURE_EXTRACTOR False and name its own."
            )
        if (side := head.predictor(x).size(2)) != section.RESOLUTION:
            raise DetlibError(
                f"MODEL.{key}.RESOLUTION is {section.RESOLUTION}, but the head gives {side}."
            )
