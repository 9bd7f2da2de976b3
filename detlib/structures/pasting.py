"""Placing predicted M x M masks in their image, each within its own box."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from detlib.structures.bounding_box import BoxList
from detlib.structures.rle import encode_patch


def mask_patches(detections: BoxList, threshold: float = 0.5) -> Iterator[tuple[Tensor, int, int]]:
    """For each detection: its boolean mask cropped to the image, and that patch's left and top."""
    width, height = detections.size
    masks = detections.get_field("mask").float().cpu()
    # A zero border lets a mask fade out past its box, which grows to match.
    boxes = detections.convert("xyxy").bbox.cpu()
    centre = (boxes[:, 2:] + boxes[:, :2]) * 0.5
    half = (boxes[:, 2:] - boxes[:, :2]) * 0.5 * ((masks.size(-1) + 2) / masks.size(-1))
    corners = torch.cat([centre - half, centre + half], 1).int().tolist()
    for mask, (x1, y1, x2, y2) in zip(F.pad(masks, [1] * 4), corners, strict=True):
        sides = (max(y2 - y1 + 1, 1), max(x2 - x1 + 1, 1))
        patch = F.interpolate(mask[None], sides, mode="bilinear", align_corners=False)[0, 0]
        left, top = min(max(x1, 0), width), min(max(y1, 0), height)
        right, bottom = max(min(x2 + 1, width), left), max(min(y2 + 1, height), top)
        yield patch[top - y1 : bottom - y1, left - x1 : right - x1] > threshold, left, top


def paste_masks(detections: BoxList, threshold: float = 0.5) -> Tensor:
    """Full-size masks, [N, H, W] booleans."""
    masks = torch.zeros(len(detections), *detections.size[::-1], dtype=torch.bool)
    for mask, (patch, left, top) in zip(masks, mask_patches(detections, threshold), strict=True):
        mask[top : top + patch.size(0), left : left + patch.size(1)] = patch
    return masks


def encode_masks(detections: BoxList, threshold: float = 0.5) -> list[dict[str, Any]]:
    """COCO RLEs, in memory that does not grow as masks times pixels."""
    return [
        encode_patch(patch.numpy(), left, top, detections.size)
        for patch, left, top in mask_patches(detections, threshold)
    ]
