"""Box geometry. Boxes are x1, y1, x2, y2 in inclusive pixels: width = x2 - x1 + 1.

Results are float32 whatever comes in: the area of a 256 x 256 box is infinite in float16.
"""

import math

import torch
from torch import Tensor


def box_sides(boxes: Tensor, extra: float = 1.0) -> Tensor:
    """[..., 4] -> width and height, [..., 2]."""
    boxes = boxes.float()
    return boxes[..., 2:] - boxes[..., :2] + extra


def box_area(boxes: Tensor, extra: float = 1.0) -> Tensor:
    sides = box_sides(boxes, extra)
    return sides[..., 0] * sides[..., 1]


def box_iou(a: Tensor, b: Tensor, extra: float = 1.0) -> Tensor:
    """[N, 4] and [M, 4] -> [N, M]. With an `extra` of 0, the boxes are continuous."""
    a, b = a.float()[:, None], b.float()[None]
    width = torch.minimum(a[..., 2], b[..., 2]) - torch.maximum(a[..., 0], b[..., 0]) + extra
    height = torch.minimum(a[..., 3], b[..., 3]) - torch.maximum(a[..., 1], b[..., 1]) + extra
    overlap = width.clamp(min=0) * height.clamp(min=0)
    return overlap / (box_area(a, extra) + box_area(b, extra) - overlap)


def to_continuous(boxes: Tensor) -> Tensor:
    """The same boxes with their far edges excluded, as torchvision has them: width = x2 - x1."""
    return torch.cat([boxes[..., :2], boxes[..., 2:] + 1], -1)


def to_inclusive(boxes: Tensor) -> Tensor:
    """The inverse of `to_continuous`."""
    return torch.cat([boxes[..., :2], boxes[..., 2:] - 1], -1)


def scale_boxes(boxes: Tensor, ratios: Tensor, continuous: bool) -> Tensor:
    """`ratios` [..., 4] scale the far edges if `continuous`, and else the last pixels."""
    if continuous:
        return to_inclusive(to_continuous(boxes) * ratios)
    return boxes * ratios


def clip_boxes(boxes: Tensor, sizes: Tensor, continuous: bool = False) -> Tensor:
    """Clip [B, N, 4] boxes to images whose heights and widths are `sizes`, [B, 2].

    A box outside its image keeps a pixel or, if `continuous`, nothing.
    """
    ends = sizes.flip(1).repeat(1, 2)[:, None].float()
    if continuous:
        return to_inclusive(torch.minimum(to_continuous(boxes.float()).clamp(min=0), ends))
    return torch.minimum(boxes.float().clamp(min=0), ends - 1)


def has_extent(boxes: Tensor, least: float = 0.01) -> Tensor:
    return (box_sides(boxes) >= least).all(-1)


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
