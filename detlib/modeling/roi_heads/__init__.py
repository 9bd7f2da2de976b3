"""The heads that work on ROIs."""

from detlib.modeling.roi_heads import box_layers, mask_layers  # noqa: F401  (they register)
from detlib.modeling.roi_heads.all_heads import RoiHeads
from detlib.modeling.roi_heads.box_head import BoxHead
from detlib.modeling.roi_heads.cascade import CascadeBoxHead
from detlib.modeling.roi_heads.instance_head import InstanceHead
from detlib.modeling.roi_heads.keypoint_head import KeypointHead
from detlib.modeling.roi_heads.mask_head import MaskHead
from detlib.modeling.roi_heads.pooler import Pooler

__all__ = [
    "BoxHead",
    "CascadeBoxHead",
    "InstanceHead",
    "KeypointHead",
    "MaskHead",
    "Pooler",
    "RoiHeads",
]
