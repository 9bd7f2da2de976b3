"""Datasets, transforms and loaders."""

from detlib.data.build import make_data_loader
from detlib.data.coco import COCODataset
from detlib.data.transforms import build_transforms

__all__ = ["COCODataset", "build_transforms", "make_data_loader"]
