"""Tensor ops. Each has one public function, which picks its reference or its kernel."""

from detlib.ops.boxes import (
    box_area,
    box_iou,
    box_sides,
    clip_boxes,
    decode_boxes,
    encode_boxes,
    has_extent,
    scale_boxes,
    to_continuous,
    to_inclusive,
)
from detlib.ops.convolution import conv, conv_relu, conv_relu_twice
from detlib.ops.dispatch import force_kernels, kernels_run_on, never_wait_on
from detlib.ops.focal_loss import focal_loss
from detlib.ops.fold import fold_norm, norm_affine
from detlib.ops.keypoints import heatmap_peaks, keypoint_cells, scale_keypoints
from detlib.ops.matching import match_boxes
from detlib.ops.nms import batched_nms
from detlib.ops.normalise import normalise, pixel_affine
from detlib.ops.padding import (
    masked_mean,
    masked_sum,
    pick_rows,
    rows_for,
    scatter_rows,
    take,
    top_scores,
    valid_rows,
)
from detlib.ops.patches import gather_patches
from detlib.ops.pooling import max_pool
from detlib.ops.pyramid import share_gradient
from detlib.ops.rasterize import rasterize
from detlib.ops.roi_align import roi_align, roi_levels
from detlib.ops.sampling import sample_balanced
from detlib.ops.upsample import add_upsampled

__all__ = [
    "add_upsampled",
    "batched_nms",
    "box_area",
    "box_iou",
    "box_sides",
    "clip_boxes",
    "conv",
    "conv_relu",
    "conv_relu_twice",
    "decode_boxes",
    "encode_boxes",
    "focal_loss",
    "fold_norm",
    "force_kernels",
    "gather_patches",
    "has_extent",
    "heatmap_peaks",
    "kernels_run_on",
    "keypoint_cells",
    "masked_mean",
    "masked_sum",
    "match_boxes",
    "max_pool",
    "never_wait_on",
    "norm_affine",
    "normalise",
    "pick_rows",
    "pixel_affine",
    "rasterize",
    "roi_align",
    "roi_levels",
    "rows_for",
    "sample_balanced",
    "scale_boxes",
    "scale_keypoints",
    "scatter_rows",
    "share_gradient",
    "take",
    "to_continuous",
    "to_inclusive",
    "top_scores",
    "valid_rows",
]
