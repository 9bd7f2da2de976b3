"""Loading a config, and settling its open values, for the scripts and the library alike."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

from detlib.config.checks import check_config
from detlib.config.classes import settle_classes
from detlib.config.defaults import default_config
from detlib.config.families import detector_name
from detlib.config.foreign_weights import follow_foreign_weights
from detlib.config.limits import follow_the_data
from detlib.config.node import Config
from detlib.config.values import convert
from detlib.config.weights import describe_weights
from detlib.pretrained.timm_models import PREFIX
from detlib.pretrained.weights_file import WeightsFile
from detlib.utils.devices import resolve_device
from detlib.utils.files import PathLike
from detlib.utils.nested import flatten

_PYRAMID_STRIDE = 32


def load_config(
    config_file: PathLike | None,
    overrides: Sequence[Any] = (),
    base: Mapping[str, Any] | None = None,
) -> Config:
    """The defaults, then `base`, then the file, then the KEY VALUE pairs.

    `base` is a checkpoint's record, and may bring keys of the user's own.
    """
    cfg = default_config()
    known = flatten(cfg)
    for key, value in (base or {}).items():
        if key in known:
            cfg.set_values({key: value})
        else:
            cfg.add_key(key, value)
    if config_file:
        cfg.merge_from_file(config_file)
    cfg.merge_from_list(overrides)
    return checked(cfg)


def resolve(cfg: Config, weights: WeightsFile | None = None) -> Config:
    """A checked, frozen copy with the device, the classes and the weights' conventions filled in.

    `weights` stands in for the file that `MODEL.WEIGHT` names. Resolving twice changes nothing.
    """
    if weights is None and is_resolved(cfg):
        return cfg
    cfg = checked(cfg)
    if weights is None and cfg.MODEL.WEIGHT:
        weights = describe_weights(cfg)
    if weights is not None:
        cfg.set_values(weights.conventions)
        if weights.foreign:
            follow_foreign_weights(cfg, weights.foreign)
    cfg.MODEL.DEVICE = str(resolve_device(cfg.MODEL.DEVICE))
    if _has_pyramid(cfg):
        loader = cfg.DATALOADER
        loader.SIZE_DIVISIBILITY = math.lcm(max(1, loader.SIZE_DIVISIBILITY), _PYRAMID_STRIDE)
    settle_classes(cfg, weights)
    follow_the_data(cfg)
    return _sealed(cfg)


def is_resolved(cfg: Config) -> bool:
    return cfg.is_frozen() and vars(cfg).get("_resolved_values") == flatten(cfg)


def resolved_with(cfg: Config, values: Mapping[str, Any]) -> Config:
    """A resolved config with other `values`, which must be ones that resolving does not read."""
    return _sealed(resolve(cfg).derive(values))


def _sealed(cfg: Config) -> Config:
    cfg.freeze()
    cfg.__dict__["_resolved_values"] = flatten(cfg)
    return cfg


def _has_pyramid(cfg: Config) -> bool:
    body = cfg.MODEL.BACKBONE.CONV_BODY
    if cfg.MODEL.RPN.USE_FPN or detector_name(cfg) == "RetinaNet":
        return True
    return "-FPN" in body or body.startswith(PREFIX)


def checked(cfg: Config) -> Config:
    """A writable copy, with values assigned in Python converted and checked like any others."""
    cfg = cfg.derive()
    values = flatten(cfg)
    for key, default in flatten(default_config()).items():
        cfg.add_key(key, convert(key, values.get(key, default), default))
    cfg.OUTPUT_DIR = os.path.expanduser(cfg.OUTPUT_DIR)
    check_config(cfg)
    return cfg
