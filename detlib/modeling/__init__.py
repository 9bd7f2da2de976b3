"""Detectors and their parts. Nothing here knows which precision strategy runs."""

from detlib.modeling import registry
from detlib.modeling.backbone import build_backbone
from detlib.modeling.backbone.deformable import DFConv2d
from detlib.modeling.box_coder import BoxCoder
from detlib.modeling.box_losses import BoxLoss
from detlib.modeling.build import build_detection_model
from detlib.modeling.dense_heads.rpn import RPN
from detlib.modeling.detectors import Detector, GeneralizedRCNN, RetinaNet
from detlib.modeling.layers import Conv2d, FrozenBatchNorm2d
from detlib.modeling.roi_heads import (
    BoxHead,
    CascadeBoxHead,
    InstanceHead,
    KeypointHead,
    MaskHead,
    Pooler,
)
from detlib.modeling.sampler import Matcher, Sampler
from detlib.modeling.selection import Candidates, DetectionSelector

__all__ = [
    "RPN",
    "BoxCoder",
    "BoxHead",
    "BoxLoss",
    "Candidates",
    "CascadeBoxHead",
    "Conv2d",
    "DFConv2d",
    "DetectionSelector",
    "Detector",
    "FrozenBatchNorm2d",
    "GeneralizedRCNN",
    "InstanceHead",
    "KeypointHead",
    "MaskHead",
    "Matcher",
    "Pooler",
    "RetinaNet",
    "Sampler",
    "build_backbone",
    "build_detection_model",
    "registry",
]
