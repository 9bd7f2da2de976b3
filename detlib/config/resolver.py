"""Settling a config's open values, for the scripts and the library alike."""

import math

import torch

from detlib.config.catalog import locate_dataset
from detlib.config.checks import check_config
from detlib.config.coco_file import coco_class_names
from detlib.config.defaults import default_config
from detlib.config.node import Config, convert, flatten
from detlib.config.weights import WeightsFile, read_weights
from detlib.errors import DetlibError

_COCO_CLASSES = 81
_FPN_STRIDE = 32
_CLASS_SCORES = "roi_heads.box.predictor.cls_score.weight"


def resolve(cfg: Config, weights: WeightsFile | None = None) -> Config:
    """A checked, frozen copy with the device, the classes and the weights' conventions filled in.

    `weights` stands in for the file that `MODEL.WEIGHT` names. Resolving twice changes nothing.
    """
    if _resolved_values(cfg) == flatten(cfg) and weights is None:
        return cfg
    cfg = checked(cfg)
    if weights is None and cfg.MODEL.WEIGHT:
        weights = read_weights(cfg.MODEL.WEIGHT)
    if weights is not None:
        cfg.set_values(weights.conventions)
    cfg.MODEL.DEVICE = str(resolve_device(cfg.MODEL.DEVICE))
    if "FPN" in cfg.MODEL.BACKBONE.CONV_BODY:
        loader = cfg.DATALOADER
        loader.SIZE_DIVISIBILITY = math.lcm(max(1, loader.SIZE_DIVISIBILITY), _FPN_STRIDE)
    _settle_classes(cfg, weights)
    cfg.freeze()
    cfg.__dict__["resolved"] = flatten(cfg)
    return cfg


def _resolved_values(cfg: Config) -> object:
    """The values as `resolve` left them, so that an unchanged config needs no files again."""
    return cfg.__dict__.get("resolved") if cfg.is_frozen() else None


def checked(cfg: Config) -> Config:
    """A writable copy, with values assigned in Python converted and checked like any others."""
    cfg = cfg.clone()
    cfg.defrost()
    values = flatten(cfg)
    for key, default in flatten(default_config()).items():
        *sections, name = key.split(".")
        node = cfg
        for section in sections:
            node = node[section]
        node[name] = convert(key, values[key], default)
    check_config(cfg)
    return cfg


def resolve_device(name: str | torch.device) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise DetlibError(f"MODEL.DEVICE must be auto, cpu, cuda or cuda:N, not {name!r}.")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise DetlibError(
            f"MODEL.DEVICE is {device}, but torch sees {torch.cuda.device_count()} GPUs. "
            "Set MODEL.DEVICE auto to use what there is."
        )
    return device


def _settle_classes(cfg: Config, weights: WeightsFile | None) -> None:
    recorded = weights.classes if weights else ()
    names, origin = cfg.MODEL.CLASS_NAMES, "MODEL.CLASS_NAMES"
    if not names:
        names, origin = _names_on_disk(cfg.DATASETS.TRAIN), "the training data"
        if recorded and (not names or set(names) == set(recorded)):
            names, origin = recorded, "the checkpoint"
    if not names:
        names, origin = _names_on_disk(cfg.DATASETS.TEST[:1]), "the test data"

    head = cfg.MODEL.ROI_BOX_HEAD
    if names and head.NUM_CLASSES not in (0, len(names) + 1):
        raise DetlibError(
            f"MODEL.ROI_BOX_HEAD.NUM_CLASSES is {head.NUM_CLASSES}, but {origin} has "
            f"{len(names)} classes, which makes {len(names) + 1} with the background. "
            "Leave NUM_CLASSES unset to have it follow the data."
        )
    if head.NUM_CLASSES == 1:
        raise DetlibError("NUM_CLASSES counts the background, so it must be at least 2.")
    cfg.MODEL.CLASS_NAMES = names
    if names:
        head.NUM_CLASSES = len(names) + 1
    elif not head.NUM_CLASSES:
        scores = weights.tensors.get(_CLASS_SCORES) if weights else None
        head.NUM_CLASSES = _COCO_CLASSES if scores is None else len(scores)


def _names_on_disk(entries: tuple[str, ...]) -> tuple[str, ...]:
    files = [locate_dataset(entry).annotations for entry in entries]
    if not all(file.is_file() for file in files):
        return ()
    return tuple(dict.fromkeys(name for file in files for name in coco_class_names(file)))
