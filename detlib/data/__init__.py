"""Datasets, transforms and loaders."""

from detlib.data.build import make_data_loader
from detlib.data.datasets import CityScapesDataset, COCODataset, PascalVOCDataset
from detlib.data.from_config import settle
from detlib.data.transforms import build_transforms

__all__ = [
    "COCODataset",
    "CityScapesDataset",
    "PascalVOCDataset",
    "build_transforms",
    "make_data_loader",
    "settle",
]
