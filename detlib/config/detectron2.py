"""Reading a config of detectron2's as one of ours."""

from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

from detlib.config.detectron2_keys import DERIVED, IGNORED, LIMITED, SAME
from detlib.config.values import convert
from detlib.errors import DetlibError, shortened, suggest
from detlib.pretrained.foreign import PYRAMID_SCALES, box_extractor

_DEFAULTS = {key: row[1] for key, row in SAME.items()} | DERIVED
_DEFAULTS |= {key: row[0] for key, row in LIMITED.items()}
_MARKS = ("VERSION", "MODEL.WEIGHTS", "MODEL.BACKBONE.NAME", "MODEL.RESNETS.DEPTH")
_BODY_NORMS = {"FrozenBN": "frozen", "BN": "batch", "SyncBN": "batch", "GN": "group"}


def is_detectron2_config(values: Mapping[str, Any]) -> bool:
    return any(key in values for key in _MARKS)


def is_detectron2_key(key: str) -> bool:
    return key in _DEFAULTS or any(fnmatchcase(key, pattern) for pattern in IGNORED.split())


def translate(given: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Our keys and their values, and a sentence for each setting that detlib cannot honour."""
    values = dict(_DEFAULTS)
    for key, value in given.items():
        if key in _DEFAULTS:
            values[key] = convert(key, value, _DEFAULTS[key])
        elif not is_detectron2_key(key):
            raise DetlibError(
                f"detlib does not know detectron2's key {key}.{suggest(key, _DEFAULTS)}"
            )
    own = {name or key: values[key] for key, (name, _) in SAME.items()}
    problems = list(_refusals(values))
    if not problems:
        own |= _model(values) | _anchors(values) | _training(values)
    return own, problems


def _refusals(values: dict[str, Any]) -> Iterator[str]:
    kind = values["MODEL.META_ARCHITECTURE"]
    absent = ["MODEL.RETINANET."]
    if kind == "RetinaNet":
        absent = ["MODEL.RPN.", "MODEL.ROI_", "MODEL.PROPOSAL_GENERATOR."]
    if kind != "PanopticFPN":
        absent += ["MODEL.SEM_SEG_HEAD.", "MODEL.PANOPTIC_FPN."]
    absent += [f"MODEL.ROI_{x}_HEAD." for x in ("MASK", "KEYPOINT") if not values[f"MODEL.{x}_ON"]]
    wanted = {
        key: " or ".join(map(repr, allowed))
        for key, (_, allowed) in LIMITED.items()
        if values[key] not in allowed
    }
    for key, is_sound, wording in _shapes(values):
        if not is_sound:
            wanted[key] = wording
    for key, wording in wanted.items():
        if not key.startswith(tuple(absent)):
            shown = shortened(repr(values[key]))
            yield f"detlib cannot honour detectron2's {key} {shown}; it takes {wording}."


def _shapes(values: dict[str, Any]) -> Iterator[tuple[str, bool, str]]:
    """The keys whose values must have a certain form, and whether each has it."""

    def rows(key: str) -> list[tuple[Any, ...]]:
        found = [tuple(row) if isinstance(row, list | tuple) else () for row in values[key]]
        return (
            found if all(row and all(type(x) in (int, float) for x in row) for row in found) else []
        )

    key = "MODEL.ANCHOR_GENERATOR.SIZES"
    yield key, len(rows(key)) in (1, 5), "one list of numbers, or five, as a run's config.yaml has"
    key = "MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS"
    yield key, len(set(rows(key))) == 1, "the same list for every level"
    for key, length in (("RPN", 2), ("RETINANET", 2), ("ROI_HEADS", 1)):
        key = f"MODEL.{key}.IOU_THRESHOLDS"
        yield key, len(values[key]) == length, f"a list of {length}"
    key, channels = "MODEL.RPN.CONV_DIMS", values["MODEL.FPN.OUT_CHANNELS"]
    yield key, len(values[key]) in (1, 2) and set(values[key]) <= {-1, channels}, "[-1] or [-1, -1]"
    key, convs = "MODEL.ROI_BOX_HEAD.NUM_FC", values["MODEL.ROI_BOX_HEAD.NUM_CONV"]
    yield key, values[key] == (1 if convs else 2), "2 with no convolutions, or 1 after some"
    key = "MODEL.ROI_MASK_HEAD.NUM_CONV"
    yield key, 1 <= values[key] <= 64, "1 to 64"
    key, stages = (
        "MODEL.ROI_BOX_CASCADE_HEAD.BBOX_REG_WEIGHTS",
        values["MODEL.ROI_BOX_CASCADE_HEAD.IOUS"],
    )
    yield key, len(rows(key)) == len(stages) > 1, "a list for each of two or more IOUS"


def _model(values: dict[str, Any]) -> dict[str, Any]:
    def get(key: str) -> Any:
        return values[f"MODEL.{key}"]

    is_one_stage = get("META_ARCHITECTURE") == "RetinaNet"
    own = {
        "CONVENTIONS": "detectron2",
        "DEVICE": "auto" if get("DEVICE") == "cuda" else get("DEVICE"),
        "RETINANET_ON": is_one_stage,
        "PANOPTIC_ON": get("META_ARCHITECTURE") == "PanopticFPN",
        "BACKBONE.CONV_BODY": f"R-{get('RESNETS.DEPTH')}-FPN{'-RETINANET' if is_one_stage else ''}",
        "BACKBONE.NORM": _BODY_NORMS[get("RESNETS.NORM")],
        "FPN.USE_GN": get("FPN.NORM") == "GN",
    }
    if is_one_stage:
        own["RETINANET.NUM_CLASSES"] = get("RETINANET.NUM_CLASSES") + 1
        low, high = get("RETINANET.IOU_THRESHOLDS")
        own |= {"RETINANET.BG_IOU_THRESHOLD": low, "RETINANET.FG_IOU_THRESHOLD": high}
    else:
        own |= _two_stages(get)
        own["ROI_HEADS.DETECTIONS_PER_IMG"] = values["TEST.DETECTIONS_PER_IMAGE"]
    return {f"MODEL.{key}": value for key, value in own.items()}


def _two_stages(get: Any) -> dict[str, Any]:
    has_convs = get("ROI_BOX_HEAD.NUM_CONV") > 0
    own = {
        "RPN.USE_FPN": True,
        "RPN.ANCHOR_STRIDE": (4, 8, 16, 32, 64),
        "RPN.TWO_CONVS": len(get("RPN.CONV_DIMS")) == 2,
        "RPN.BG_IOU_THRESHOLD": get("RPN.IOU_THRESHOLDS")[0],
        "RPN.FG_IOU_THRESHOLD": get("RPN.IOU_THRESHOLDS")[1],
        "RPN.POST_NMS_TOP_N_TRAIN": get("RPN.POST_NMS_TOPK_TRAIN"),
        "RPN.POST_NMS_TOP_N_TEST": get("RPN.POST_NMS_TOPK_TEST"),
        "RPN.FPN_POST_NMS_PER_BATCH": False,
        "ROI_HEADS.BG_IOU_THRESHOLD": get("ROI_HEADS.IOU_THRESHOLDS")[0],
        "ROI_HEADS.FG_IOU_THRESHOLD": get("ROI_HEADS.IOU_THRESHOLDS")[0],
        "ROI_BOX_HEAD.NAME": "BoxHead",
        "ROI_BOX_HEAD.NUM_CLASSES": get("ROI_HEADS.NUM_CLASSES") + 1,
        "ROI_BOX_HEAD.FEATURE_EXTRACTOR": box_extractor(has_convs),
        "ROI_BOX_HEAD.USE_GN": has_convs and get("ROI_BOX_HEAD.NORM") == "GN",
        "ROI_BOX_HEAD.POOLER_SCALES": PYRAMID_SCALES,
    }
    if get("ROI_HEADS.NAME") == "CascadeROIHeads":
        first, *later = get("ROI_BOX_CASCADE_HEAD.BBOX_REG_WEIGHTS")
        own |= {"ROI_BOX_HEAD.NAME": "CascadeBoxHead", "ROI_HEADS.BBOX_REG_WEIGHTS": first}
        own["CASCADE.BBOX_REG_WEIGHTS"] = later
        own["CASCADE.IOU_THRESHOLDS"] = get("ROI_BOX_CASCADE_HEAD.IOUS")[1:]
    for section, growth in (("ROI_MASK_HEAD", 2), ("ROI_KEYPOINT_HEAD", 4)):
        own[f"{section}.SHARE_BOX_FEATURE_EXTRACTOR"] = False
        own[f"{section}.POOLER_SCALES"] = PYRAMID_SCALES
        own[f"{section}.RESOLUTION"] = growth * get(f"{section}.POOLER_RESOLUTION")
    if get("MASK_ON"):
        own["ROI_MASK_HEAD.FEATURE_EXTRACTOR"] = "MaskRCNNFPNFeatureExtractor"
        own["ROI_MASK_HEAD.USE_GN"] = get("ROI_MASK_HEAD.NORM") == "GN"
        own["ROI_MASK_HEAD.CONV_LAYERS"] = [get("ROI_MASK_HEAD.CONV_DIM")] * get(
            "ROI_MASK_HEAD.NUM_CONV"
        )
    return own


def _anchors(values: dict[str, Any]) -> dict[str, Any]:
    sizes = values["MODEL.ANCHOR_GENERATOR.SIZES"]
    section = "RETINANET" if values["MODEL.META_ARCHITECTURE"] == "RetinaNet" else "RPN"
    return {
        f"MODEL.{section}.ANCHOR_SIZES": sizes * (5 // len(sizes)),
        f"MODEL.{section}.ASPECT_RATIOS": values["MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS"][0],
        "MODEL.RETINANET.SCALES_PER_OCTAVE": 1,
    }


def _training(values: dict[str, Any]) -> dict[str, Any]:
    """With the input, which is where these keys lie in our config."""
    is_bgr, flip = values["INPUT.FORMAT"] == "BGR", values["INPUT.RANDOM_FLIP"]
    unit = 1 if is_bgr else 255  # Our RGB statistics are from 0 to 1.
    bias_decay = values["SOLVER.WEIGHT_DECAY_BIAS"]
    repeats = values["DATALOADER.SAMPLER_TRAIN"] != "TrainingSampler"
    return {
        "SEED": max(0, values["SEED"]),
        "INPUT.TO_BGR255": is_bgr,
        "INPUT.PIXEL_MEAN": [value / unit for value in values["MODEL.PIXEL_MEAN"]],
        "INPUT.PIXEL_STD": [value / unit for value in values["MODEL.PIXEL_STD"]],
        "INPUT.HORIZONTAL_FLIP_PROB_TRAIN": 0.5 if flip == "horizontal" else 0,
        "INPUT.VERTICAL_FLIP_PROB_TRAIN": 0.5 if flip == "vertical" else 0,
        "DATALOADER.REPEAT_THRESHOLD": values["DATALOADER.REPEAT_THRESHOLD"] if repeats else 0,
        "SOLVER.DECAY": "cosine" if "Cosine" in values["SOLVER.LR_SCHEDULER_NAME"] else "steps",
        "SOLVER.WEIGHT_DECAY_BIAS": values["SOLVER.WEIGHT_DECAY"]
        if bias_decay in (None, "null")
        else bias_decay,
    }
