"""Padded batches for the model, and per-image objects for the library's users."""

from detlib.structures.batch import Detections, Images, Rois, RoiTargets, Targets
from detlib.structures.bounding_box import BoxList
from detlib.structures.boxlist_ops import boxlist_iou, boxlist_nms, cat_boxlist, remove_small_boxes
from detlib.structures.image_list import ImageList, to_image_list
from detlib.structures.keypoint import Keypoints, PersonKeypoints
from detlib.structures.label_map import LabelMap
from detlib.structures.packing import pack_images, pack_targets, unpack_detections
from detlib.structures.pasting import encode_masks, paste_masks
from detlib.structures.segmentation_mask import SegmentationMask

__all__ = [
    "BoxList",
    "Detections",
    "ImageList",
    "Images",
    "Keypoints",
    "LabelMap",
    "PersonKeypoints",
    "RoiTargets",
    "Rois",
    "SegmentationMask",
    "Targets",
    "boxlist_iou",
    "boxlist_nms",
    "cat_boxlist",
    "encode_masks",
    "pack_images",
    "pack_targets",
    "paste_masks",
    "remove_small_boxes",
    "to_image_list",
    "unpack_detections",
]
