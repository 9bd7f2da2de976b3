"""Padded batches for the model, and per-image objects for the library's users."""

from detlib.structures.batch import Detections, Images, Rois, Targets
from detlib.structures.bounding_box import BoxList
from detlib.structures.image_list import ImageList, to_image_list
from detlib.structures.packing import map_tensors, pack_images, pack_targets, unpack_detections
from detlib.structures.pasting import encode_masks, paste_masks
from detlib.structures.segmentation_mask import SegmentationMask

__all__ = [
    "BoxList",
    "Detections",
    "ImageList",
    "Images",
    "Rois",
    "SegmentationMask",
    "Targets",
    "encode_masks",
    "map_tensors",
    "pack_images",
    "pack_targets",
    "paste_masks",
    "to_image_list",
    "unpack_detections",
]
