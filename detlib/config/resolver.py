"""Settling a config's open values, for the scripts and the library alike."""

import math
from collections.abc import Sequence
from typing import Any

from detlib.config.checks import check_config
from detlib.config.classes import settle_classes
from detlib.config.defaults import default_config
from detlib.config.node import Config, convert
from detlib.config.weights import read_weights
from detlib.pretrained.weights_file import WeightsFile
from detlib.utils.devices import resolve_device
from detlib.utils.files import PathLike
from detlib.utils.nested import flatten

_FPN_STRIDE = 32


def load_config(
    config_file: PathLike | None, overrides: Sequence[Any] = (), base: dict[str, Any] | None = None
) -> Config:
    """The defaults, then `base`, then the file, then the KEY VALUE pairs."""
    cfg = default_config()
    cfg.set_values(base or {}, new_keys=True)
    if config_file:
        cfg.merge_from_file(config_file)
    cfg.merge_from_list(overrides)
    return checked(cfg)


def resolve(cfg: Config, weights: WeightsFile | None = None) -> Config:
    """A checked, frozen copy with the device, the classes and the weights' conventions filled in.

    `weights` stands in for the file that `MODEL.WEIGHT` names. Resolving twice changes nothing.
    """
    if _resolved_values(cfg) == flatten(cfg) and weights is None:
        return cfg
    cfg = checked(cfg)
    if weights is None and cfg.MODEL.WEIGHT:
        weights = read_weights(cfg.MODEL.WEIGHT, cfg)
    if weights is not None:
        cfg.set_values(weights.conventions)
    cfg.MODEL.DEVICE = str(resolve_device(cfg.MODEL.DEVICE))
    if cfg.MODEL.RPN.USE_FPN or cfg.MODEL.RETINANET_ON:
        loader = cfg.DATALOADER
        loader.SIZE_DIVISIBILITY = math.lcm(max(1, loader.SIZE_DIVISIBILITY), _FPN_STRIDE)
    settle_classes(cfg, weights)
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
