"""Box geometry. Boxes are x1, y1, x2, y2 in inclusive pixels: width = x2 - x1 + 1.

Results are float32 whatever comes in: the area of a 256 x 256 box is infinite in float16.
"""

import math

import torch
from torch import Tensor


def box_sides(boxes: Tensor) -> Tensor:
    """[..., 4] -> width and height, [..., 2]."""
    boxes = boxes.float()
    return boxes[..., 2:] - boxes[..., :2] + 1


def box_area(boxes: Tensor) -> Tensor:
    sides = box_sides(boxes)
    return sides[..., 0] * sides[..., 1]


def box_iou(a: Tensor, b: Tensor) -> Tensor:
    """[N, 4] and [M, 4] -> [N, M]."""
    a, b = a.float()[:, None], b.float()[None]
    width = torch.minimum(a[..., 2], b[..., 2]) - torch.maximum(a[..., 0], b[..., 0]) + 1
    height = torch.minimum(a[..., 3], b[..., 3]) - torch.maximum(a[..., 1], b[..., 1]) + 1
    overlap = width.clamp(min=0) * height.clamp(min=0)
    return overlap / (box_area(a) + box_area(b) - overlap)


def to_continuous(boxes: Tensor) -> Tensor:
    """The same boxes with their far edges excluded, as torchvision has them: width = x2 - x1."""
    return torch.cat([boxes[..., :2], boxes[..., 2:] + 1], -1)


def clip_boxes(boxes: Tensor, sizes: Tensor) -> Tensor:
    """Clip [B, N, 4] boxes to images whose heights and widths are `sizes`, [B, 2]."""
    last = (sizes.flip(1).repeat(1, 2) - 1).float()
    return torch.minimum(boxes.float().clamp(min=0), last[:, None])


def encode_boxes(boxes: Tensor, references: Tensor, weights: Tensor) -> Tensor:
    """The deltas that turn `references` into `boxes`: centre shifts, then log size ratios."""
    sides, reference_sides = box_sides(boxes), box_sides(references)
    shift = boxes[..., :2] + 0.5 * sides - (references[..., :2] + 0.5 * reference_sides)
    return torch.cat([shift / reference_sides, torch.log(sides / reference_sides)], -1) * weights


def decode_boxes(deltas: Tensor, references: Tensor, weights: Tensor) -> Tensor:
    """The inverse of `encode_boxes`, with growth capped so that `exp` stays finite."""
    deltas = deltas.float() / weights
    sides = box_sides(references)
    centre = deltas[..., :2] * sides + (references[..., :2] + 0.5 * sides)
    half = 0.5 * sides * torch.exp(deltas[..., 2:].clamp(max=math.log(1000.0 / 16)))
    return torch.cat([centre - half, centre + half - 1], -1)
