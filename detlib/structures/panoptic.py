"""Merging an image's masks and its semantic logits, so that each pixel has one segment."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from detlib.structures.bounding_box import BoxList
from detlib.structures.label_map import SEMANTIC
from detlib.structures.pasting import mask_patches


class MergeRules(NamedTuple):
    """They are those of `MODEL.PANOPTIC`."""

    stuff: tuple[str, ...]
    score: float
    overlap: float
    stuff_area: int


class Panoptic(NamedTuple):
    """`ids` is [H, W] int32, and 0 where no segment is.

    Each of the `segments` has its `id`, `isthing`, `label` and `area`. A thing's label is among the
    model's classes, and it has a `score` and the `index` of its detection. Stuff has its own.
    """

    ids: Tensor
    segments: list[dict[str, Any]]


def semantic_labels(detections: BoxList) -> Tensor:
    """[H, W] uint8 at the detections' size: 0 for any object, and stuff from 1."""
    logits = detections.image_fields[SEMANTIC].float().cpu()
    height, width = detections.image_fields["input_size"].tolist()
    # A pixel is a blend of at most 3 x 3 cells, so most classes can be seen to win nowhere.
    floor = (-F.max_pool2d(-logits, 3, 1, 1)).amax(0)
    contenders = (F.max_pool2d(logits, 3, 1, 1) >= floor).flatten(1).any(1).nonzero()[:, 0]
    shape = detections.size[::-1]
    best, labels = torch.full(shape, -torch.inf), torch.zeros(shape, dtype=torch.uint8)
    for label in contenders.tolist():
        values = F.interpolate(logits[None, None, label], scale_factor=4.0, mode="bilinear")
        values = F.interpolate(values[..., :height, :width], shape, mode="bilinear")[0, 0]
        labels.masked_fill_(values > best, label)
        best = torch.maximum(best, values)
    return labels


def merge(detections: BoxList, rules: MergeRules, mask_threshold: float = 0.5) -> Panoptic:
    """The best objects claim their pixels first, and stuff takes what is left."""
    scores, labels = (detections.get_field(name) for name in ("scores", "labels"))
    order = scores.argsort(descending=True, stable=True)
    order = order[scores[order] >= rules.score]
    ids = torch.zeros(detections.size[::-1], dtype=torch.int32)
    segments: list[dict[str, Any]] = []
    patches = mask_patches(detections[order], mask_threshold)
    for index, (patch, left, top) in zip(order.tolist(), patches, strict=True):
        window = ids[top : top + patch.size(0), left : left + patch.size(1)]
        free = patch & (window == 0)
        area, whole = int(free.sum()), int(patch.sum())
        if area and whole - area <= rules.overlap * whole:
            window.masked_fill_(free, len(segments) + 1)
            segment = {"id": len(segments) + 1, "isthing": True, "label": int(labels[index])}
            segments.append(segment | {"area": area, "score": float(scores[index]), "index": index})
    stuff = semantic_labels(detections).masked_fill_(ids > 0, 0)
    areas = torch.bincount(stuff.flatten()).tolist()
    id_of = torch.zeros(len(areas), dtype=torch.int32)
    for label, area in enumerate(areas):
        if label and area >= max(1, rules.stuff_area):
            id_of[label] = len(segments) + 1
            segments.append(
                {"id": len(segments) + 1, "isthing": False, "label": label, "area": area}
            )
    return Panoptic(ids + id_of[stuff.int()], segments)
