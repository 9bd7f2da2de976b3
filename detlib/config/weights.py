"""The weights file that a config's value names."""

from pathlib import Path

from detlib.config.catalog import own_catalog
from detlib.config.node import Config
from detlib.pretrained.download import locate_weights
from detlib.pretrained.model_catalog import ModelCatalog
from detlib.pretrained.weights_file import WeightsFile, read_weights_file


def read_weights(source: str | Path, cfg: Config | None = None) -> WeightsFile:
    """`cfg` gives the catalog for a `catalog://` name, and says if the backbone is timm's."""
    defined = own_catalog(cfg) if cfg else {}
    path = locate_weights(str(source), defined.get("ModelCatalog", ModelCatalog))
    return read_weights_file(path, cfg.MODEL.BACKBONE.CONV_BODY if cfg else "")
