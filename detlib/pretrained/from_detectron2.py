"""detectron2's models on a ResNet with an FPN."""

import re
from collections.abc import Mapping

from torch import Tensor

from detlib.pretrained.foreign import (
    BOX,
    KEYPOINT,
    MASK,
    Foreign,
    Rules,
    Tensors,
    describe,
    renamed,
    settle_norms,
    with_background_row,
)

_MEAN, _RESNEXT_STD = [103.53, 116.28, 123.675], [57.375, 57.12, 58.395]
_NORM = r"(\.norm)?"


def is_detectron2(tensors: Mapping[str, Tensor]) -> bool:
    marks = ("backbone.bottom_up.", "proposal_generator.", "backbone.stem.conv1.norm.")
    return any(key.startswith(marks) for key in tensors)


def is_detectron2_body(tensors: Mapping[str, Tensor]) -> bool:
    """Whether it is an ImageNet backbone under detectron2's names."""
    return "stem.conv1.norm.weight" in tensors


def _block(match: re.Match[str]) -> str:
    layer = f"{'bn' if match[4] else 'conv'}{match[3][-1]}"
    if match[3] == "shortcut":
        layer = f"downsample.{1 if match[4] else 0}"
    return f"backbone.body.layer{int(match[1]) - 1}.{match[2]}.{layer}"


def _stage(number: str | None) -> str:
    return f"{BOX}later.{int(number) - 1}." if number and int(number) else BOX


_FPN_LAYERS = {"lateral": "inner", "output": "layer"}
_BODY = r"(?:backbone\.bottom_up\.)?"
_RULES: Rules = [
    (
        r"|.*anchor_generator\.cell_anchors|stem\.fc|linear",
        "",
    ),  # The config gives, or none needs, these.
    (rf"{_BODY}stem\.conv1", "backbone.body.stem.conv1"),
    (rf"{_BODY}stem\.conv1\.norm", "backbone.body.stem.bn1"),
    (rf"{_BODY}res(\d)\.(\d+)\.(conv\d|shortcut){_NORM}", _block),
    (
        rf"backbone\.fpn_(lateral|output)(\d){_NORM}",
        lambda m: f"backbone.fpn.fpn_{_FPN_LAYERS[m[1]]}{int(m[2]) - 1}{m[3] or ''}",
    ),
    (r"backbone\.top_block\.(p[67])", r"backbone.fpn.top_blocks.\1"),
    (r"proposal_generator\.rpn_head\.conv(\.conv1)?", "rpn.head.conv"),
    (r"proposal_generator\.rpn_head\.conv\.conv0", "rpn.head.first"),
    (r"proposal_generator\.rpn_head\.objectness_logits|head\.cls_score", "rpn.head.cls_logits"),
    (r"proposal_generator\.rpn_head\.anchor_deltas|head\.bbox_pred", "rpn.head.bbox_pred"),
    (r"head\.(cls|bbox)_subnet\.(\d+)", r"rpn.head.\1_tower.\2"),
    (
        r"roi_heads\.box_head(?:\.(\d))?\.fc([12])",
        lambda m: f"{_stage(m[1])}feature_extractor.fc{int(m[2]) + 5}",
    ),
    (
        rf"roi_heads\.box_head(?:\.(\d))?\.conv(\d+){_NORM}",
        lambda m: f"{_stage(m[1])}feature_extractor.xconvs.{2 * int(m[2]) - 2}{m[3] or ''}",
    ),
    (
        r"roi_heads\.box_predictor(?:\.(\d))?\.(cls_score|bbox_pred)",
        lambda m: f"{_stage(m[1])}predictor.{m[2]}",
    ),
    (rf"roi_heads\.mask_head\.(mask_fcn\d+{_NORM})", rf"{MASK}feature_extractor.\1"),
    (r"roi_heads\.mask_head\.deconv", f"{MASK}predictor.conv5_mask"),
    (r"roi_heads\.mask_head\.predictor", f"{MASK}predictor.mask_fcn_logits"),
    (r"roi_heads\.keypoint_head\.(conv_fcn\d+)", rf"{KEYPOINT}feature_extractor.\1"),
    (r"roi_heads\.keypoint_head\.score_lowres", f"{KEYPOINT}predictor.kps_score_lowres"),
    (
        rf"sem_seg_head\.p([2-5])\.(\d){_NORM}",
        lambda m: f"semantic.branches.{int(m[1]) - 2}.{int(m[2]) // 2}{m[3] or ''}",
    ),
    (r"sem_seg_head\.predictor", "semantic.stuff_logits"),
]


def body_from_detectron2(tensors: Mapping[str, Tensor]) -> Tensors:
    return renamed(tensors, _RULES, "detectron2")


def from_detectron2(tensors: Mapping[str, Tensor]) -> Foreign:
    model = Foreign("detectron2", renamed(tensors, _RULES, "detectron2"))
    settle_norms(model.tensors)
    if not model.is_one_stage:
        _put_background_first(model.tensors)
    describe(model, sampling_ratio=0)
    is_resnext = model.structure["MODEL.RESNETS.NUM_GROUPS"] > 1
    model.likely |= {
        "INPUT.TO_BGR255": True,
        "INPUT.PIXEL_MEAN": _MEAN,
        "INPUT.PIXEL_STD": _RESNEXT_STD if is_resnext else [1.0] * 3,
        "MODEL.RESNETS.STRIDE_IN_1X1": not is_resnext,
    }
    model.for_testing |= {"MODEL.RPN.BBOX_REG_BETA": 0, "MODEL.ROI_HEADS.BBOX_REG_BETA": 0}
    return model


def _put_background_first(tensors: Tensors) -> None:
    """detectron2 scores the background last, and gives it no box and no mask."""
    classes = len(tensors[f"{BOX}predictor.cls_score.weight"]) - 1
    for key, tensor in tensors.items():
        if ".predictor.cls_score." in key:
            tensors[key] = tensor.roll(1, 0)
        elif ".predictor.bbox_pred." in key:
            tensors[key] = with_background_row(tensor, 4)
        elif ".mask_fcn_logits." in key:  # One row may serve every class.
            tensors[key] = with_background_row(tensor.expand(classes, *tensor.shape[1:]))
