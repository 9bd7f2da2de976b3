"""torchvision's Faster, Mask and Keypoint R-CNN and RetinaNet, v1 and v2."""

import re
from collections.abc import Mapping

from torch import Tensor

from detlib.pretrained.foreign import (
    BOX,
    KEYPOINT,
    MASK,
    Foreign,
    Rules,
    describe,
    renamed,
    settle_norms,
)

IMAGENET_CONVENTIONS = {
    "INPUT.TO_BGR255": False,
    "INPUT.PIXEL_MEAN": [0.485, 0.456, 0.406],
    "INPUT.PIXEL_STD": [0.229, 0.224, 0.225],
    "MODEL.RESNETS.STRIDE_IN_1X1": False,
}
_TOWERS = {"classification": "cls", "regression": "bbox"}


def is_torchvision(tensors: Mapping[str, Tensor]) -> bool:
    marks = ("backbone.fpn.inner_blocks.", "roi_heads.box_head.fc6.", "head.classification_head.")
    return any(key.startswith(marks) for key in tensors)


def _norm(place: str | None) -> str:
    """A block holds its convolution at 0, and any norm at 1. Older files have no such blocks."""
    return ".norm" if place == ".1" else ""


def _rules(tensors: Mapping[str, Tensor]) -> Rules:
    first_level = 2 if any(key.startswith("head.") for key in tensors) else 1
    has_two_convs = "rpn.head.conv.1.0.weight" in tensors

    def tower(match: re.Match[str]) -> str:
        number = 2 * int(match[2]) if match[3] else match[2]
        return f"rpn.head.{_TOWERS[match[1]]}_tower.{number}{_norm(match[3])}"

    return [
        (r"backbone\.body\.(conv1|bn1)", r"backbone.body.stem.\1"),
        (r"backbone\.body\.layer\d\.\d+\.(?:conv\d|bn\d|downsample\.\d)", r"\g<0>"),
        (
            r"backbone\.fpn\.(inner|layer)_blocks\.(\d)(\.[01])?",
            lambda m: f"backbone.fpn.fpn_{m[1]}{int(m[2]) + first_level}{_norm(m[3])}",
        ),
        (r"backbone\.fpn\.extra_blocks\.(p[67])", r"backbone.fpn.top_blocks.\1"),
        (r"rpn\.head\.conv(\.0\.0)?", "rpn.head.first" if has_two_convs else "rpn.head.conv"),
        (r"rpn\.head\.conv\.1\.0", "rpn.head.conv"),
        (r"rpn\.head\.(cls_logits|bbox_pred)", r"\g<0>"),
        (r"head\.(classification|regression)_head\.conv\.(\d+)(\.[01])?", tower),
        (r"head\.classification_head\.cls_logits", "rpn.head.cls_logits"),
        (r"head\.regression_head\.bbox_reg", "rpn.head.bbox_pred"),
        (r"roi_heads\.box_head\.(fc[67])", rf"{BOX}feature_extractor.\1"),
        (
            r"roi_heads\.box_head\.(\d+)(\.[01])",
            lambda m: f"{BOX}feature_extractor.xconvs.{2 * int(m[1])}{_norm(m[2])}",
        ),
        (r"roi_heads\.box_head\.5", f"{BOX}feature_extractor.fc6"),
        (r"roi_heads\.(box|mask|keypoint)_predictor\.(\w+)", r"roi_heads.\1.predictor.\2"),
        (r"roi_heads\.mask_head\.(mask_fcn\d+)", rf"{MASK}feature_extractor.\1"),
        (
            r"roi_heads\.mask_head\.(\d+)(\.[01])",
            lambda m: f"{MASK}feature_extractor.mask_fcn{int(m[1]) + 1}{_norm(m[2])}",
        ),
        (
            r"roi_heads\.keypoint_head\.(\d+)",
            lambda m: f"{KEYPOINT}feature_extractor.conv_fcn{int(m[1]) // 2 + 1}",
        ),
    ]


def from_torchvision(tensors: Mapping[str, Tensor]) -> Foreign:
    model = Foreign("torchvision", renamed(tensors, _rules(tensors), "torchvision"))
    settle_norms(model.tensors)
    describe(model, sampling_ratio=2)
    model.likely |= IMAGENET_CONVENTIONS
    if model.is_one_stage:
        _drop_background(model)
        loss = "giou" if model.structure["MODEL.RETINANET.USE_GN"] else "l1"
        model.for_testing |= {"TEST.DETECTIONS_PER_IMG": 300, "MODEL.RETINANET.BBOX_REG_LOSS": loss}
    else:
        model.for_testing["MODEL.ROI_HEADS.BBOX_REG_BETA"] = 1 / 9
    return model


def _drop_background(model: Foreign) -> None:
    """RetinaNet has a score for label 0, which is meant for the background.

    Nothing stops a dataset from using it as a class, so the whole layer remains an alternative.
    """
    if model.classes > 1:
        for key in ("rpn.head.cls_logits.weight", "rpn.head.cls_logits.bias"):
            whole = model.alternatives[key] = model.tensors[key]
            model.tensors[key] = whole.unflatten(0, (-1, model.classes))[:, 1:].flatten(0, 1)
        model.classes -= 1
