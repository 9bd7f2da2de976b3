"""What is common to reading the detectors of torchvision and of detectron2.

Each library's module renames a file's tensors to ours. This one then folds away what detlib has no
layer for, and reads the architecture from the names and the shapes.
"""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from detlib.errors import DetlibError, bullets

Tensors = dict[str, Tensor]
Rules = Sequence[tuple[str, str | Callable[[re.Match[str]], str]]]

BATCH_NORM_EPSILON = 1e-5
BOX, MASK, KEYPOINT = (f"roi_heads.{head}." for head in ("box", "mask", "keypoint"))
PYRAMID_SCALES = (0.25, 0.125, 0.0625, 0.03125)
DEPTHS = {(1, 1, 1, 1): 14, (3, 4, 6, 3): 50, (3, 4, 23, 3): 101, (3, 8, 36, 3): 152}
_STATISTICS = ("weight", "bias", "running_mean", "running_var")


@dataclass
class Foreign:
    """Another library's detector, in detlib's terms."""

    library: str
    tensors: Tensors
    # Config values: those that the tensors show; those that they were most likely trained with and
    # need to work; and those that only a test of this very model needs.
    structure: dict[str, Any] = field(default_factory=dict)
    likely: dict[str, Any] = field(default_factory=dict)
    for_testing: dict[str, Any] = field(default_factory=dict)
    epsilon_is_a_guess: bool = False
    classes: int = 0  # It does not count the background.
    # Tensors to take in place of those of the same name, if only these fit the model.
    alternatives: Tensors = field(default_factory=dict)

    @property
    def is_one_stage(self) -> bool:
        return "rpn.head.cls_tower.0.weight" in self.tensors


def renamed(tensors: Mapping[str, Tensor], rules: Rules, library: str) -> Tensors:
    """Each layer under the name that the first matching rule gives it. An empty name drops it.

    A layer's norm is named `<layer>.norm`, until `settle_norms` has placed it.
    """
    result, unknown = {}, []
    for key, tensor in tensors.items():
        layer, _, name = key.rpartition(".")
        for pattern, replacement in rules:
            if match := re.fullmatch(pattern, layer):
                own = (
                    match.expand(replacement)
                    if isinstance(replacement, str)
                    else replacement(match)
                )
                if own and name != "num_batches_tracked":
                    result[f"{own}.{name}"] = tensor.float()
                break
        else:
            unknown.append(layer)
    if unknown:
        raise DetlibError(
            f"it is a {library} model with layers that detlib does not have:"
            f"{bullets(list(dict.fromkeys(unknown)), 6)}\ndetlib loads R-CNNs, RetinaNet and "
            "Panoptic FPN on a ResNet with an FPN."
        )
    return result


def settle_norms(tensors: Tensors) -> None:
    """Outside the body, fold each batch norm into its layer, and put each group norm after its."""
    for key in [key for key in tensors if key.endswith(".norm.weight")]:
        layer = key.removesuffix(".norm.weight")
        norm = {
            x: tensors.pop(f"{layer}.norm.{x}")
            for x in _STATISTICS
            if f"{layer}.norm.{x}" in tensors
        }
        weight = tensors.pop(f"{layer}.weight")
        if "running_var" in norm:
            scale = norm["weight"] * (norm["running_var"] + BATCH_NORM_EPSILON).rsqrt()
            before = tensors.get(f"{layer}.bias", 0) - norm["running_mean"]
            tensors[f"{layer}.weight"] = weight * scale[:, None, None, None]
            tensors[f"{layer}.bias"] = norm["bias"] + before * scale
            continue
        conv, after = f"{layer}.0", f"{layer}.1"
        if stack := re.fullmatch(r"(.*(?:xconvs|_tower))\.(\d+)", layer):
            # Such layers are numbered straight through, with each norm and ReLU.
            conv, after = (f"{stack[1]}.{int(stack[2]) // 2 * 3 + step}" for step in (0, 1))
        # The marks keep these apart from the layers that have yet to be moved.
        tensors[f"!{conv}.weight"] = weight
        if f"{layer}.bias" in tensors:
            tensors[f"!{conv}.bias"] = tensors.pop(f"{layer}.bias")
        tensors |= {f"!{after}.{name}": value for name, value in norm.items()}
    for key in [key for key in tensors if key.startswith("!")]:
        tensors[key[1:]] = tensors.pop(key)


def with_background_row(tensor: Tensor, rows: int = 1) -> Tensor:
    """Our predictors keep rows for the background, which nothing reads."""
    return torch.cat([torch.zeros_like(tensor[:rows]), tensor])


def box_extractor(has_convs: bool) -> str:
    return "FPNXconv1fcFeatureExtractor" if has_convs else "FPN2MLPFeatureExtractor"


def describe(model: Foreign, sampling_ratio: int) -> None:
    """Fill in what the tensors show, and the usual settings of an FPN."""
    tensors = model.tensors
    structure = _backbone(tensors, model.is_one_stage)
    likely: dict[str, Any] = {}
    testing: dict[str, Any] = {"RETINANET_ON": model.is_one_stage}
    if model.is_one_stage:
        towers = _convolutions(tensors, "rpn.head.cls_tower.")
        structure |= {
            "RETINANET.NUM_CONVS": len(towers),
            "RETINANET.USE_GN": "rpn.head.cls_tower.1.weight" in tensors,
            "RETINANET.USE_C5": tensors["backbone.fpn.top_blocks.p6.weight"].size(1)
            == tensors["backbone.body.layer4.0.conv3.weight"].size(0),
        }
        likely |= {
            "RETINANET.BBOX_REG_WEIGHTS": (1, 1, 1, 1),
            "RETINANET.ANCHOR_SIZES": (32, 64, 128, 256, 512),
        }
        testing |= {"RETINANET.NMS_TH": 0.5, "RETINANET.BBOX_REG_BETA": 0}
        anchors = len(tensors["rpn.head.bbox_pred.weight"]) // 4
        model.classes = len(tensors["rpn.head.cls_logits.weight"]) // anchors
    else:
        structure |= _heads(tensors)
        likely |= {"RPN.ANCHOR_SIZES": (32, 64, 128, 256, 512), "RPN.ASPECT_RATIOS": (0.5, 1, 2)}
        for section in ("ROI_BOX_HEAD", "ROI_MASK_HEAD", "ROI_KEYPOINT_HEAD"):
            likely[f"{section}.POOLER_SCALES"] = PYRAMID_SCALES
            likely[f"{section}.POOLER_SAMPLING_RATIO"] = sampling_ratio
        likely |= {"RPN.STRADDLE_THRESH": -1, "RPN.FPN_POST_NMS_PER_BATCH": False}
        testing |= {
            "MASK_ON": "ROI_MASK_HEAD.CONV_LAYERS" in structure,
            "KEYPOINT_ON": "ROI_KEYPOINT_HEAD.CONV_LAYERS" in structure,
            "PANOPTIC_ON": "PANOPTIC.CONV_DIM" in structure,
            "RPN.PRE_NMS_TOP_N_TRAIN": 2000,
            "RPN.PRE_NMS_TOP_N_TEST": 1000,
            "RPN.FPN_POST_NMS_TOP_N_TEST": 1000,
        }
        likely |= {"ROI_MASK_HEAD.RESOLUTION": 28, "ROI_KEYPOINT_HEAD.RESOLUTION": 56}
        model.classes = len(tensors[f"{BOX}predictor.cls_score.weight"]) - 1
    for values, own in (
        (model.structure, structure),
        (model.likely, likely),
        (model.for_testing, testing),
    ):
        values |= {f"MODEL.{key}": value for key, value in own.items()}


def _convolutions(tensors: Tensors, prefix: str) -> list[Tensor]:
    """The kernels under `prefix`, in the order of their layers' numbers."""
    keys = [key for key, x in tensors.items() if key.startswith(prefix) and x.dim() == 4]
    keys.sort(key=lambda key: [int(number) for number in re.findall(r"\d+", key)])
    return [tensors[key] for key in keys]


def _backbone(tensors: Tensors, is_one_stage: bool) -> dict[str, Any]:
    body = "backbone.body."
    blocks = tuple(
        sum(bool(re.fullmatch(rf"{body}layer{stage}\.\d+\.conv1\.weight", key)) for key in tensors)
        for stage in (1, 2, 3, 4)
    )
    if blocks not in DEPTHS or f"{body}layer1.0.conv3.weight" not in tensors:
        raise DetlibError("its backbone is not a ResNet of 50, 101 or 152 layers.")
    width, per_group = tensors[f"{body}layer1.0.conv2.weight"].shape[:2]
    values = {
        "BACKBONE.CONV_BODY": f"R-{DEPTHS[blocks]}-FPN{'-RETINANET' if is_one_stage else ''}",
        "RESNETS.NUM_GROUPS": width // per_group,
        "RESNETS.WIDTH_PER_GROUP": per_group,
        "RESNETS.STEM_OUT_CHANNELS": len(tensors[f"{body}stem.conv1.weight"]),
        "RESNETS.RES2_OUT_CHANNELS": len(tensors[f"{body}layer1.0.conv3.weight"]),
        "RESNETS.BACKBONE_OUT_CHANNELS": len(_convolutions(tensors, "backbone.fpn.")[0]),
        "FPN.USE_GN": "backbone.fpn.fpn_layer4.1.weight" in tensors,
    }
    if f"{body}stem.bn1.running_var" not in tensors:
        values["BACKBONE.NORM"] = "group"
    return values


def _heads(tensors: Tensors) -> dict[str, Any]:
    extractor = f"{BOX}feature_extractor."
    convs, first = _convolutions(tensors, extractor), tensors[f"{extractor}fc6.weight"]
    if bool(convs) == (f"{extractor}fc7.weight" in tensors):
        raise DetlibError("its box head is neither two linear layers, nor convolutions and one.")
    channels = len(convs[-1] if convs else tensors["rpn.head.conv.weight"])
    classes, deltas = (
        len(tensors[f"{BOX}predictor.{x}.weight"]) for x in ("cls_score", "bbox_pred")
    )
    values: dict[str, Any] = {
        "RPN.USE_FPN": True,
        "RPN.ANCHOR_STRIDE": (4, 8, 16, 32, 64),
        "RPN.TWO_CONVS": "rpn.head.first.weight" in tensors,
        "CLS_AGNOSTIC_BBOX_REG": deltas != 4 * classes,
        "ROI_BOX_HEAD.FEATURE_EXTRACTOR": box_extractor(bool(convs)),
        "ROI_BOX_HEAD.MLP_HEAD_DIM": len(first),
        "ROI_BOX_HEAD.POOLER_RESOLUTION": math.isqrt(first.size(1) // channels),
        "ROI_BOX_HEAD.USE_GN": f"{extractor}xconvs.1.weight" in tensors,
    }
    if convs:
        values |= {
            "ROI_BOX_HEAD.NUM_STACKED_CONVS": len(convs),
            "ROI_BOX_HEAD.CONV_HEAD_DIM": channels,
        }
    if f"{BOX}later.0.predictor.cls_score.weight" in tensors:
        values["ROI_BOX_HEAD.NAME"] = "CascadeBoxHead"
    for section, prefix in (("ROI_MASK_HEAD", MASK), ("ROI_KEYPOINT_HEAD", KEYPOINT)):
        values[f"{section}.SHARE_BOX_FEATURE_EXTRACTOR"] = False
        if layers := _convolutions(tensors, f"{prefix}feature_extractor."):
            values[f"{section}.CONV_LAYERS"] = tuple(map(len, layers))
    values["ROI_MASK_HEAD.FEATURE_EXTRACTOR"] = "MaskRCNNFPNFeatureExtractor"
    values["ROI_MASK_HEAD.USE_GN"] = f"{MASK}feature_extractor.mask_fcn1.1.weight" in tensors
    if "semantic.stuff_logits.weight" in tensors:
        values["PANOPTIC.CONV_DIM"] = tensors["semantic.stuff_logits.weight"].size(1)
    return values
