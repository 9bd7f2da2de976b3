"""Pasting objects of one training image into another (Ghiasi and others, 2021).

A step then sees more objects, and more ways for one to hide another, on the same pixels.
"""

import random

import torch
from torch import Tensor
from torch.nn import functional as F

from detlib import ops
from detlib.structures import BoxList, LabelMap, SegmentationMask
from detlib.structures.boxlist_ops import boxlist_iou, cat_boxlist
from detlib.structures.outlines import outline
from detlib.structures.packing import masks_of

_MOST_PASTED = 3
_MOST_TOUCHED = 10  # Each object that a pasted one touches is drawn, which takes time.
_LEAST_VISIBLE = 0.7  # So much of an object must stay in sight.

Sample = tuple[Tensor, BoxList]


def takes_pasted_objects(target: BoxList) -> bool:
    """It needs masks. A map of each pixel's class would no longer fit the image."""
    has_maps = any(isinstance(x, LabelMap) for x in target.image_fields.values())
    return target.has_field("masks") and not has_maps


def copy_paste(sample: Sample, donor: Sample, rng: random.Random) -> Sample:
    """Both have been through the transforms, and `sample` is one that `takes_pasted_objects`."""
    (pixels, target), (other_pixels, other) = sample, donor
    if set(target.fields()) != set(other.fields()):
        return sample
    pixels, target, other = pixels.clone(), target.convert("xyxy"), other.convert("xyxy")
    width, height = target.size
    for index in rng.sample(range(len(other)), min(len(other), _MOST_PASTED)):
        window = left, top, right, bottom = _window(other, index)
        across, down = right - left, bottom - top
        if min(across, down) < 2 or across > width or down > height:
            continue
        x, y = rng.randint(0, width - across), rng.randint(0, height - down)
        piece = other[index].crop(window)
        inside = _bitmaps(piece)[0]
        covered = F.pad(inside, [x, width - across - x, y, height - down - y])
        moved = piece.crop((-x, -y, width - x, height - y))
        moved.add_field("masks", SegmentationMask(covered[None], target.size, "mask"))
        behind = _behind(target, moved, covered) if inside.any() else None
        if behind is not None:
            target = cat_boxlist([behind, moved])
            place = pixels[:, y : y + down, x : x + across]
            place.copy_(_blended(place, other_pixels[:, top:bottom, left:right], inside))
    return pixels, target


def _window(target: BoxList, index: int) -> tuple[int, int, int, int]:
    box = ops.to_continuous(target.bbox[index])
    left, top = box[:2].floor().clamp(min=0).int().tolist()
    right, bottom = box[2:].ceil().minimum(box.new_tensor(target.size)).int().tolist()
    return left, top, right, bottom


def _bitmaps(target: BoxList) -> Tensor:
    return masks_of(target).get_mask_tensor().view(len(target), *target.size[::-1]).bool()


def _behind(target: BoxList, pasted: BoxList, covered: Tensor) -> BoxList | None:
    """The objects without their `covered` pixels; None if one of them would lose too much."""
    touched = (boxlist_iou(target, pasted)[:, 0] > 0).nonzero()[:, 0]
    if not len(touched):
        return target
    if len(touched) > _MOST_TOUCHED:
        return None
    before = _bitmaps(target[touched]).numpy()
    after = before & ~covered.numpy()
    outlines, result = masks_of(target).outlines(), target[:]
    for row, whole, rest in zip(touched.tolist(), before, after, strict=True):
        if rest.sum() <= _LEAST_VISIBLE * whole.sum():  # This also spares an object with no mask.
            return None
        if rest.sum() < whole.sum():
            columns, rows = rest.any(0).nonzero()[0], rest.any(1).nonzero()[0]
            result.bbox[row] = torch.tensor([columns[0], rows[0], columns[-1], rows[-1]])
            outlines[row] = outline(rest)
    result.add_field("masks", SegmentationMask.from_outlines(outlines, target.size))
    return result.following(target.conventions)


def _blended(below: Tensor, above: Tensor, inside: Tensor) -> Tensor:
    """A soft edge, so that a sharp one does not give the outline away."""
    share = F.avg_pool2d(inside[None].float(), 3, 1, 1, count_include_pad=False)
    blend = torch.lerp(below.float(), above.float(), share)
    return blend if below.is_floating_point() else blend.round()
