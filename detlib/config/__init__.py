"""Configuration: yacs with maskrcnn-benchmark's keys."""

from detlib.config.catalog import DatasetCatalog
from detlib.config.defaults import add_keys, cfg, default_config
from detlib.config.families import conventions_of, detection_limit, detector_name, num_classes
from detlib.config.node import Config
from detlib.config.resolver import load_config, resolve
from detlib.pretrained.model_catalog import ModelCatalog

__all__ = [
    "Config",
    "DatasetCatalog",
    "ModelCatalog",
    "add_keys",
    "cfg",
    "conventions_of",
    "default_config",
    "detection_limit",
    "detector_name",
    "load_config",
    "num_classes",
    "resolve",
]
