"""Settings that follow the training data, unless the user has set them."""

import logging
from typing import Any

import numpy as np

from detlib.config.classes import HEADS, classes_without, training_annotations
from detlib.config.families import detector_name
from detlib.config.node import Config
from detlib.utils.nested import flatten

logger = logging.getLogger(__name__)

# The room that each limit needs for an object. COCO's images have at most 93, and so its recipes
# stay as they are.
_PROPOSALS = {
    "MODEL.RPN.PRE_NMS_TOP_N_TRAIN": 10,
    "MODEL.RPN.PRE_NMS_TOP_N_TEST": 10,
    "MODEL.RPN.POST_NMS_TOP_N_TRAIN": 10,
    "MODEL.RPN.POST_NMS_TOP_N_TEST": 5,
    "MODEL.RPN.FPN_POST_NMS_TOP_N_TRAIN": 10,  # Two images share it.
    "MODEL.RPN.FPN_POST_NMS_TOP_N_TEST": 5,
}
_CANDIDATES = {"MODEL.RETINANET.PRE_NMS_TOP_N": 10}
_DETECTIONS = ("MODEL.ROI_HEADS.DETECTIONS_PER_IMG", "TEST.DETECTIONS_PER_IMG")
_MOST_OBJECTS = 5000  # Beyond this, memory is the user's to judge.
_SKIPPED = [f"MODEL.{section}.SKIPPED_CLASSES" for _, section in HEADS.values()]
# LVIS scores 300 detections an image, and its rare classes are found only with low scores.
_FOR_LVIS = {"MODEL.ROI_HEADS.SCORE_THRESH": 0.0001} | dict.fromkeys(_DETECTIONS, 300)
FOLLOWING_THE_DATA = (*_PROPOSALS, *_CANDIDATES, *_FOR_LVIS, *_SKIPPED, "INPUT.BIT_DEPTH")


def follow_the_data(cfg: Config) -> None:
    """For a config whose classes are settled."""
    values = flatten(cfg)
    if not any(map(cfg.is_left_alone, FOLLOWING_THE_DATA)):
        return
    objects = _most_objects(cfg)
    one_stage = detector_name(cfg) == "RetinaNet"
    wanted: dict[str, Any] = {}
    for key, room in (_CANDIDATES if one_stage else _PROPOSALS).items():
        if room * objects > values[key]:
            wanted[key] = room * objects
    wanted |= {key: 2 * objects for key in _DETECTIONS if objects > values[key]}
    wanted = {key: value for key, value in wanted.items() if cfg.is_left_alone(key)}
    if wanted:
        changes = ", ".join(f"{key} to {value}" for key, value in wanted.items())
        message = f"Training images have up to {objects} objects, which raises {changes}"
        cfg.sources.once(message, lambda: logger.info("%s", message))
    if any(data.coverage for data in training_annotations(cfg)):
        wanted |= {key: value for key, value in _FOR_LVIS.items() if cfg.is_left_alone(key)}
    for (kind, (switch, _)), key in zip(HEADS.items(), _SKIPPED, strict=True):
        if cfg.MODEL[switch] and cfg.is_left_alone(key):
            wanted[key] = classes_without(cfg, kind)
    cfg.set_values(wanted)


def _most_objects(cfg: Config) -> int:
    """The number that 99% of the images with objects stay within."""
    counts = [np.bincount(x.images[x.teaches()["boxes"]]) for x in training_annotations(cfg)]
    joined = np.concatenate([np.zeros(0, np.int64), *counts])
    if not joined.any():
        return 0
    return min(int(np.quantile(joined[joined > 0], 0.99, method="higher")), _MOST_OBJECTS)


def keep_as_trained(cfg: Config, recorded: dict[str, Any]) -> None:
    """A run that resumes, or is tested, keeps what followed its data when it began."""
    kept = [key for key in FOLLOWING_THE_DATA if cfg.is_left_alone(key)]
    if recorded:
        values = flatten(cfg)
        cfg.set_values({key: recorded.get(key, values[key]) for key in kept})
