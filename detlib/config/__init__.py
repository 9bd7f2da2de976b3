"""Configuration: yacs with maskrcnn-benchmark's keys.

`cfg` holds the defaults, for a script to fill in. detlib reads only the config it is passed.
"""

from detlib.config.catalog import DatasetCatalog
from detlib.config.defaults import default_config
from detlib.config.node import Config
from detlib.config.resolver import load_config, resolve
from detlib.pretrained.model_catalog import ModelCatalog

cfg = default_config()

__all__ = [
    "Config",
    "DatasetCatalog",
    "ModelCatalog",
    "cfg",
    "default_config",
    "load_config",
    "resolve",
]
