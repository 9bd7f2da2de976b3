"""The weights file that a config names."""

from pathlib import Path

from detlib.config.catalog import own_catalog
from detlib.config.node import Config
from detlib.pretrained.download import locate_weights
from detlib.pretrained.model_catalog import ModelCatalog
from detlib.pretrained.weights_file import WeightsFile, known_by_address, read_weights_file


def read_weights(source: str | Path, cfg: Config | None = None) -> WeightsFile:
    """`cfg` gives the catalog for a `catalog://` name, and says if the backbone is timm's."""
    if cfg is None:
        return read_weights_file(locate_weights(_address(str(source), None)))
    # If `describe_weights` has read the file, it is handed over, and the config holds it no more.
    key = ("weights", str(source), cfg.MODEL.BACKBONE.CONV_BODY)
    if key in cfg.sources.values:
        return cfg.sources.values.pop(key)
    path = locate_weights(_address(str(source), cfg))
    return read_weights_file(path, cfg.MODEL.BACKBONE.CONV_BODY)


def describe_weights(cfg: Config) -> WeightsFile:
    """What `MODEL.WEIGHT` says about the model. Where its address tells, nothing is downloaded."""
    source, body = cfg.MODEL.WEIGHT, cfg.MODEL.BACKBONE.CONV_BODY

    def describe() -> WeightsFile:
        if known := known_by_address(_address(source, cfg), body):
            return known
        weights = cfg.sources.values["weights", source, body] = read_weights(source, cfg)
        return weights.without_values()

    return cfg.sources.once(("description", source, body), describe)


def _address(source: str, cfg: Config | None) -> str:
    if not source.startswith("catalog://"):
        return source
    defined = own_catalog(cfg) if cfg else {}
    return str(defined.get("ModelCatalog", ModelCatalog).get(source.removeprefix("catalog://")))
