"""Settling the classes, keypoints and heads: from the config, the data or the checkpoint."""

import logging

import numpy as np

from detlib.config.catalog import dataset_entries, locate_dataset
from detlib.config.families import classes_section, detector_name
from detlib.config.foreign_weights import foreign_class_names
from detlib.config.node import Config
from detlib.errors import DetlibError
from detlib.formats.annotations import Annotations
from detlib.formats.names import Names, class_name, match_names
from detlib.pretrained.coco_names import STUFF
from detlib.pretrained.weights_file import WeightsFile
from detlib.structures.label_map import IGNORED

logger = logging.getLogger(__name__)

# For each kind of label, the key that turns its head on, and that head's section.
HEADS = {"masks": ("MASK_ON", "ROI_MASK_HEAD"), "keypoints": ("KEYPOINT_ON", "ROI_KEYPOINT_HEAD")}
_COCO_CLASSES = 81
_COCO_KEYPOINTS = 17


def training_annotations(cfg: Config) -> list[Annotations]:
    """Those of all training sets; none, if any is not on disk or is a class of the user's own."""
    specs = [locate_dataset(cfg, entry) for entry in cfg.DATASETS.TRAIN]
    if all(isinstance(spec.factory, str) and spec.names(cfg) for spec in specs):
        return [spec.annotations(cfg) for spec in specs]
    return []


def settle_classes(cfg: Config, weights: WeightsFile | None) -> None:
    model, recorded = cfg.MODEL, weights.classes if weights else ()
    names, origin = tuple(map(class_name, model.CLASS_NAMES)), "MODEL.CLASS_NAMES"
    if not names:
        names, origin = _names_on_disk(cfg, cfg.DATASETS.TRAIN).classes, "the training data"
        if weights and weights.foreign:
            recorded = () if names else foreign_class_names(cfg, weights)
        if recorded and (not names or set(names) == set(recorded)):
            names, origin = recorded, "the checkpoint"
        _drop_heads_without_labels(cfg)
    if not names:
        names, origin = (
            _names_on_disk(cfg, dataset_entries(cfg, False)[:1]).classes,
            "the test data",
        )

    section = classes_section(cfg)
    count = model[section].NUM_CLASSES
    if names and count not in (0, len(names) + 1):
        raise DetlibError(
            f"MODEL.{section}.NUM_CLASSES is {count}, but {origin} has {len(names)} classes, "
            f"which makes {len(names) + 1} with the background. "
            "Leave NUM_CLASSES unset to have it follow the data."
        )
    if count == 1:
        raise DetlibError("NUM_CLASSES counts the background, so it must be at least 2.")
    model.CLASS_NAMES = names
    model[section].NUM_CLASSES = len(names) + 1 if names else count or _count_in(cfg, weights)
    if model.KEYPOINT_ON:
        _settle_keypoints(cfg, weights)
    if model.PANOPTIC_ON:
        _settle_stuff(cfg, weights)


def _drop_heads_without_labels(cfg: Config) -> None:
    """A head that nothing trains would still predict, at random."""
    taught = [data.teaches() for data in training_annotations(cfg)]
    for kind, (key, _) in HEADS.items():
        if cfg.MODEL[key] and taught and not any(objects[kind].any() for objects in taught):
            logger.warning("The training data has no %s, so the model gets no head for them.", kind)
            cfg.MODEL[key] = False


def classes_without(cfg: Config, kind: str) -> tuple[str, ...]:
    """The classes that the training data has objects of, but none with masks, or keypoints."""
    with_boxes: set[str] = set()
    with_labels: set[str] = set()
    for data in training_annotations(cfg):
        taught = data.teaches()
        for names, objects in ((with_boxes, taught["boxes"]), (with_labels, taught[kind])):
            used = np.unique(data.category_indices[objects]).tolist()
            found = match_names((data.categories[i]["name"] for i in used), cfg.MODEL.CLASS_NAMES)
            names.update(cfg.MODEL.CLASS_NAMES[index] for index in found.values())
    return tuple(name for name in cfg.MODEL.CLASS_NAMES if name in with_boxes - with_labels)


def _count_in(cfg: Config, weights: WeightsFile | None) -> int:
    retinanet = cfg.MODEL.RETINANET
    if weights and weights.foreign:
        return weights.foreign.classes + 1
    for key, tensor in weights.tensors.items() if weights else ():
        if detector_name(cfg) == "RetinaNet" and key.endswith("cls_logits.weight"):
            return len(tensor) // (len(retinanet.ASPECT_RATIOS) * retinanet.SCALES_PER_OCTAVE) + 1
        if key.endswith("cls_score.weight"):
            return len(tensor)
    return _COCO_CLASSES


def _settle_keypoints(cfg: Config, weights: WeightsFile | None) -> None:
    head = cfg.MODEL.ROI_KEYPOINT_HEAD
    names = cfg.MODEL.KEYPOINT_NAMES = (
        cfg.MODEL.KEYPOINT_NAMES
        or _names_on_disk(cfg, cfg.DATASETS.TRAIN).keypoints
        or tuple(weights.config.get("MODEL.KEYPOINT_NAMES", ()) if weights else ())
        or _names_on_disk(cfg, dataset_entries(cfg, False)[:1]).keypoints
    )
    if names and head.NUM_CLASSES not in (_COCO_KEYPOINTS, len(names)):
        raise DetlibError(
            f"MODEL.ROI_KEYPOINT_HEAD.NUM_CLASSES is {head.NUM_CLASSES}, "
            f"but the data has {len(names)} keypoints."
        )
    head.NUM_CLASSES = len(names) or (weights.keypoints if weights else 0) or head.NUM_CLASSES
    if len(cfg.TEST.KEYPOINT_SIGMAS) not in (0, head.NUM_CLASSES):
        raise DetlibError(
            f"TEST.KEYPOINT_SIGMAS needs a value for each of the {head.NUM_CLASSES} keypoints."
        )


def _settle_stuff(cfg: Config, weights: WeightsFile | None) -> None:
    section = cfg.MODEL.PANOPTIC
    names = section.STUFF_NAMES = (
        section.STUFF_NAMES
        or _names_on_disk(cfg, cfg.DATASETS.TRAIN).stuff
        or (weights.stuff if weights else ())
        or _names_on_disk(cfg, dataset_entries(cfg, False)[:1]).stuff
    )
    if names:
        section.NUM_CLASSES = len(names) + 1
    section.NUM_CLASSES = (
        section.NUM_CLASSES or (weights.stuff_classes if weights else 0) or len(STUFF) + 1
    )
    if section.NUM_CLASSES > IGNORED:
        raise DetlibError(
            f"A panoptic model has at most {IGNORED - 1} classes of stuff, not {len(names)}."
        )


def _names_on_disk(cfg: Config, entries: tuple[str, ...]) -> Names:
    found = [names for entry in entries if (names := locate_dataset(cfg, entry).names(cfg))]
    if len(found) < len(entries):
        return Names((), ())
    classes: list[str] = []
    for names in found:
        known = match_names(names.classes, classes)
        classes += [name for name in names.classes if name not in known]
    stuff = tuple(dict.fromkeys(name for names in found for name in names.stuff))
    return Names(tuple(classes), next((x.keypoints for x in found if x.keypoints), ()), stuff)
