"""Refusing settings that cannot work, before anything is built."""

import functools
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from typing import Any

from detlib.config.defaults import BUILT_IN_KEYS, default_config
from detlib.config.families import detector_name
from detlib.config.node import Config
from detlib.errors import DetlibError, bullets, shortened
from detlib.structures.conventions import CONVENTIONS
from detlib.structures.label_map import IGNORED
from detlib.utils.nested import flatten

# Space-separated key patterns, the test for each value (or each item of one), and its wording.
_RANGES: list[tuple[str, Callable[[Any], bool], str]] = [
    (
        "*.IMS_PER_BATCH *.ACCUMULATE_STEPS *.LOG_PERIOD *.MIN_ITER INPUT.M*_SIZE_* *_TOP_N* "
        "*.BATCH_SIZE_PER_IMAGE *.DETECTIONS_PER_IMG *RESOLUTION *.POOLER_SCALES *_CHANNELS "
        "*.ANCHOR_STRIDE* *.ASPECT_RATIOS *.PIXEL_STD *_DIM *DILATION "
        "*.CONV_LAYERS *.RESNETS.NUM_GROUPS *.WIDTH_PER_GROUP *.DEFORMABLE_GROUPS *OCTAVE "
        "*.BBOX_AUG.SCALES *.BBOX_AUG.MAX_SIZE *.KEYPOINT_SIGMAS *KEYPOINT_HEAD.NUM_CLASSES "
        "SOLVER.EPOCHS INPUT.ZOOM_TRAIN *HEADS.BBOX_REG_WEIGHTS *NET.BBOX_REG_WEIGHTS",
        lambda value: value > 0,
        "above 0",
    ),
    (
        "SEED SOLVER.BASE_LR SOLVER.BIAS_LR_FACTOR SOLVER.WEIGHT_DECAY *_DECAY_BIAS *_GRAD_NORM "
        "SOLVER.*_PERIOD SOLVER.WARMUP_ITERS SOLVER.STEPS SOLVER.GAMMA *.NUM_WORKERS "
        "*.SIZE_DIVISIBILITY *.NUM_CLASSES *_SAMPLING_RATIO *.FREEZE_CONV_BODY_AT "
        "INPUT.BRIGHTNESS INPUT.CONTRAST INPUT.SATURATION *.BBOX_REG_BETA SOLVER.MAX_ITER "
        "SOLVER.KEEP_CHECKPOINTS SOLVER.VALIDATIONS SOLVER.PATIENCE "
        "SOLVER.BACKBONE_LR_FACTOR *.LOSS_WEIGHT *.STUFF_AREA",
        lambda value: value >= 0,
        "0 or more",
    ),
    (
        "*IOU_THRESHOLD* *.OVERLAP_THRESH *.POSITIVE_FRACTION *_FLIP_PROB_TRAIN *.SCORE_THRESH "
        "*.POSTPROCESS_MASKS_THRESHOLD SOLVER.WARMUP_FACTOR *.INFERENCE_TH *.LOSS_ALPHA "
        "INPUT.COPY_PASTE",
        lambda value: 0 <= value <= 1,
        "from 0 to 1",
    ),
    (
        "SOLVER.MOMENTUM SOLVER.EMA_DECAY *.HOLD_OUT",
        lambda value: 0 <= value < 1,
        "from 0 to below 1",
    ),
    (
        "INPUT.M*_SIZE_* *.BBOX_AUG.SCALES *.BBOX_AUG.MAX_SIZE *.SIZE_DIVISIBILITY *.IMS_PER_BATCH",
        lambda value: value <= 16_384,
        "at most 16,384",
    ),
    (
        "*_TOP_N* *.DETECTIONS_PER_IMG *.NUM_CLASSES",
        lambda value: value <= 100_000,
        "at most 100,000",
    ),
    (
        "*_CHANNELS *_DIM *.CONV_LAYERS *.WIDTH_PER_GROUP *.ANCHOR_STRIDE*",
        lambda value: value <= 16_384,
        "at most 16,384",
    ),
    (
        "*RESOLUTION *DILATION *_SAMPLING_RATIO *.NUM_*CONVS *_GROUPS *.NUM_WORKERS *OCTAVE "
        "*.FREEZE_CONV_BODY_AT *.ASPECT_RATIOS *.POOLER_SCALES",
        lambda value: value <= 1024,
        "at most 1,024",
    ),
    ("*.BATCH_SIZE_PER_IMAGE", lambda value: value <= 10**7, "at most 10,000,000"),
    ("INPUT.ZOOM_TRAIN *.ASPECT_RATIOS", lambda value: 0.01 <= value <= 100, "from 0.01 to 100"),
    ("TEST.TILE", lambda value: value == 0 or 32 <= value <= 16_384, "0, or from 32 to 16,384"),
    ("INPUT.BIT_DEPTH", lambda value: value == 0 or 8 <= value <= 16, "0, or from 8 to 16"),
    (
        "*.NORM_EPSILON *.WEIGHT_DECAY_NORM *.REPEAT_THRESHOLD",
        lambda value: value == -1 or 0 <= value <= 1,
        "-1, or from 0 to 1",
    ),
    ("*.PANOPTIC.NUM_CLASSES", lambda value: value <= IGNORED, f"at most {IGNORED}"),
    ("*.PRIOR_PROB", lambda value: 0 < value < 1, "between 0 and 1"),
    ("INPUT.HUE", lambda value: 0 <= value <= 0.5, "from 0 to 0.5"),
]
_CHOICES = {
    "MODEL.CONVENTIONS": tuple(CONVENTIONS),
    "SOLVER.WARMUP_METHOD": ("linear", "constant"),
    "MODEL.BACKBONE.NORM": ("frozen", "batch", "group"),
    "MODEL.BACKBONE.PYRAMID": ("auto", "fpn"),
    "MODEL.RESNETS.STEM_FUNC": ("StemWithFixedBatchNorm", "StemWithGN"),
    "MODEL.RESNETS.TRANS_FUNC": ("BottleneckWithFixedBatchNorm", "BottleneckWithGN"),
}
_LENGTHS = {
    "INPUT.PIXEL_MEAN": 3,
    "INPUT.PIXEL_STD": 3,
    "INPUT.ZOOM_TRAIN": 2,
    "MODEL.ROI_HEADS.BBOX_REG_WEIGHTS": 4,
    "MODEL.RETINANET.BBOX_REG_WEIGHTS": 4,
    "MODEL.RESNETS.STAGE_WITH_DCN": 4,
}
_NOT_EMPTY = "INPUT.MIN_SIZE_TRAIN *.ANCHOR_S* *.ASPECT_RATIOS *.POOLER_SCALES *.CONV_LAYERS"


def check_config(cfg: Config) -> None:
    problems = cfg.foreign_problems() or list(_problems(cfg))
    if len(problems) == 1:
        raise DetlibError(problems[0])
    if problems:
        raise DetlibError(f"The config has {len(problems)} problems:{bullets(problems)}")


@functools.cache
def key_matches(key: str, patterns: str) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns.split())


def _problems(cfg: Config) -> Iterator[str]:
    values = flatten(cfg)
    for key in BUILT_IN_KEYS:
        value = values[key]
        items = value if isinstance(value, tuple | list) else [value]
        for patterns, test, wording in _RANGES:
            if key_matches(key, patterns) and not all(map(test, items)):
                yield f"{key} must be {wording}, not {shortened(repr(value))}."
                break
        if key in _CHOICES and value not in _CHOICES[key]:
            yield f"{key} must be {' or '.join(_CHOICES[key])}, not {value!r}."
        if len(items) != _LENGTHS.get(key, len(items)):
            yield f"{key} needs {_LENGTHS[key]} values, not {value!r}."
        if not items and key_matches(key, _NOT_EMPTY):
            yield f"{key} needs at least one value."

    for name in ("RPN", "ROI_HEADS", "RETINANET"):
        if cfg.MODEL[name].BG_IOU_THRESHOLD > cfg.MODEL[name].FG_IOU_THRESHOLD:
            yield f"MODEL.{name}.BG_IOU_THRESHOLD must not be above FG_IOU_THRESHOLD."
    yield from _family_problems(cfg)
    yield from _cascade_problems(cfg.MODEL.CASCADE)
    solver = cfg.SOLVER
    if solver.ACCUMULATE_STEPS > 0 and solver.IMS_PER_BATCH % solver.ACCUMULATE_STEPS:
        yield (
            f"SOLVER.IMS_PER_BATCH ({solver.IMS_PER_BATCH}) must be a multiple of "
            f"SOLVER.ACCUMULATE_STEPS ({solver.ACCUMULATE_STEPS})."
        )
    if solver.PATIENCE and not (solver.TEST_PERIOD or solver.VALIDATIONS):
        yield "SOLVER.PATIENCE counts validations, so set SOLVER.VALIDATIONS or TEST_PERIOD too."
    if len(set(cfg.MODEL.CLASS_NAMES)) != len(cfg.MODEL.CLASS_NAMES):
        yield "MODEL.CLASS_NAMES lists a name twice."
    for row in cfg.TEST.EXPECTED_RESULTS:
        match row:
            case [str(), str(), [int() | float(), int() | float()]]:
                pass
            case _:
                yield f"TEST.EXPECTED_RESULTS rows are [task, metric, [mean, std]], not {row!r}."


def _cascade_problems(cascade: Config) -> Iterator[str]:
    def is_sound(row: Any) -> bool:
        is_four = isinstance(row, tuple | list) and len(row) == 4
        return is_four and all(isinstance(x, int | float) and x > 0 for x in row)

    rows = cascade.BBOX_REG_WEIGHTS
    if not rows or len(rows) != len(cascade.IOU_THRESHOLDS) or not all(map(is_sound, rows)):
        yield "MODEL.CASCADE.BBOX_REG_WEIGHTS needs 4 numbers above 0 for each of IOU_THRESHOLDS."


def _family_problems(cfg: Config) -> Iterator[str]:
    model = cfg.MODEL
    if "FBNet" in model.BACKBONE.CONV_BODY or model.FBNET != default_config().MODEL.FBNET:
        yield (
            "FBNet is not supported. For a small, fast backbone, name a timm model, such as "
            "MODEL.BACKBONE.CONV_BODY timm/mobilenetv3_large_100."
        )
        return
    name = detector_name(cfg)
    has_instance_heads = model.MASK_ON or model.KEYPOINT_ON or model.ROI_HEADS.EXTRA_HEADS
    if name in ("RetinaNet", "ProposalNetwork") and has_instance_heads:
        yield "Masks and keypoints need ROI heads, which RPN_ONLY and RETINANET_ON leave out."
    if model.PANOPTIC_ON and not (model.MASK_ON and model.RPN.USE_FPN):
        yield "MODEL.PANOPTIC_ON needs MODEL.MASK_ON and a feature pyramid."
    if cfg.TEST.TILE and (model.PANOPTIC_ON or name == "ProposalNetwork"):
        yield "TEST.TILE merges objects across tiles, and cannot merge stuff or proposals."
    has_rpn = name in ("GeneralizedRCNN", "ProposalNetwork")
    if has_rpn and (len(model.RPN.ANCHOR_STRIDE) > 1) != model.RPN.USE_FPN:
        yield "MODEL.RPN.USE_FPN must be True if, and only if, ANCHOR_STRIDE has several entries."
    if name == "ProposalNetwork" and cfg.TEST.BBOX_AUG.ENABLED:
        yield "TEST.BBOX_AUG pools detections, and an RPN_ONLY model makes only proposals."
