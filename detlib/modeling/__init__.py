"""Detectors and their parts. Nothing here knows which precision strategy runs."""

from detlib.modeling import registry
from detlib.modeling.backbone.deformable import DFConv2d
from detlib.modeling.build import build_detection_model
from detlib.modeling.detectors.rcnn import GeneralizedRCNN
from detlib.modeling.layers import Conv2d, FrozenBatchNorm2d
from detlib.modeling.roi_heads.pooler import Pooler

__all__ = [
    "Conv2d",
    "DFConv2d",
    "FrozenBatchNorm2d",
    "GeneralizedRCNN",
    "Pooler",
    "build_detection_model",
    "registry",
]
