"""The library boundary: between per-image objects and the model's padded tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from detlib.errors import DetlibError, NonFiniteError
from detlib.structures.batch import Detections, Images, Targets
from detlib.structures.bounding_box import BoxList
from detlib.structures.conventions import UPSTREAM, Conventions
from detlib.structures.image_list import ImageList
from detlib.structures.keypoint import Keypoints, PersonKeypoints
from detlib.structures.label_map import IGNORED, LabelMap
from detlib.structures.segmentation_mask import SegmentationMask

# With `bucketed`, nearly all batches share one capacity, and so one CUDA graph. The kernels'
# time follows the real counts, not these.
_OBJECT_CAPACITY = 128
_EDGE_CAPACITY_PER_IMAGE = 8192
_BUILT_IN_FIELDS = ("labels", "masks", "keypoints")


def pack_images(images: ImageList) -> Images:
    sizes = torch.tensor(images.image_sizes).to(images.tensors.device, non_blocking=True)
    return Images(images.tensors, sizes)


def pack_targets(
    targets: Sequence[BoxList], bucketed: bool = False, canvas: Sequence[int] = (0, 0)
) -> Targets:
    """Pad each image's objects to one count. Nothing is dropped: the capacity grows to fit.

    Label maps are padded to the height and width `canvas`, at least.
    """
    slots = max(1, *map(len, targets))
    slots = _capacity(slots, _OBJECT_CAPACITY) if bucketed else slots
    boxes = targets[0].bbox.new_zeros(len(targets), slots, 4)
    labels = boxes.new_zeros(len(targets), slots, dtype=torch.int64)
    ranges = torch.zeros(len(targets), slots, 2, dtype=torch.int64)
    outlines, num_edges = [], 0
    given = [
        t.get_field("keypoints").keypoints if t.has_field("keypoints") else None for t in targets
    ]
    points = max((points.size(1) for points in given if points is not None), default=0)
    keypoints = boxes.new_zeros(len(targets), slots, points, 3)
    for image, target in enumerate(targets):
        if not len(target):
            continue
        if not target.has_field("labels"):
            raise DetlibError("Each training target needs a `labels` field.")
        boxes[image, : len(target)] = target.convert("xyxy").bbox
        labels[image, : len(target)] = torch.as_tensor(target.get_field("labels"))
        if (own := given[image]) is not None:
            keypoints[image, : len(target)] = own
        if target.has_field("masks"):
            masks = masks_of(target)
            ranges[image, : len(target)] = masks.ranges + num_edges
            outlines.append(masks.edges)
            num_edges += len(masks.edges)
    rows = _capacity(num_edges, _EDGE_CAPACITY_PER_IMAGE * len(targets)) if bucketed else num_edges
    edges = torch.cat([*outlines, torch.zeros(max(1, rows) - num_edges, 5)])
    fields, image_fields = _pack_fields(targets, slots), _pack_image_fields(targets, canvas)
    return Targets(boxes, labels, labels > 0, edges, ranges, keypoints, fields, image_fields)


def _pack_fields(targets: Sequence[BoxList], slots: int) -> dict[str, Tensor]:
    """A user's own fields that are tensors, with a row for each object of the batch.

    Any other field stays behind, because a loss could not tell its padding from its values.
    """
    with_objects = [target for target in targets if len(target)] or targets
    packed = {}
    for name in sorted(set(with_objects[0].fields()) - set(_BUILT_IN_FIELDS)):
        parts = [target.extra_fields.get(name) for target in with_objects]
        tensors = [
            part
            for part, target in zip(parts, with_objects, strict=True)
            if isinstance(part, Tensor) and part.shape[:1] == (len(target),)
        ]
        if len(tensors) == len(parts) and len({part.shape[1:] for part in tensors}) == 1:
            packed[name] = tensors[0].new_zeros(len(targets), slots, *tensors[0].shape[1:])
            for rows, target in zip(packed[name], targets, strict=True):
                if len(target):
                    rows[: len(target)] = target.get_field(name)
    return packed


def _pack_image_fields(targets: Sequence[BoxList], canvas: Sequence[int]) -> dict[str, Tensor]:
    names = sorted({name for target in targets for name in target.image_fields})
    packed = {}
    for name in names:
        parts: list[Any] = [target.image_fields.get(name) for target in targets]
        if all(isinstance(part, LabelMap) for part in parts):
            packed[name] = _pack_label_maps([part.labels for part in parts], canvas)
            continue
        tensors = [torch.as_tensor(part) for part in parts if part is not None]
        if len(tensors) < len(targets) or len({part.shape for part in tensors}) > 1:
            raise DetlibError(f"The image field {name!r} needs one shape, on every image.")
        packed[name] = torch.stack(tensors)
    return packed


def _pack_label_maps(maps: list[Tensor], canvas: Sequence[int]) -> Tensor:
    height, width = (max(sides) for sides in zip(canvas, *(x.shape for x in maps), strict=True))
    packed = maps[0].new_full([len(maps), height, width], IGNORED)
    for slot, labels in zip(packed, maps, strict=True):
        slot[: labels.size(0), : labels.size(1)] = labels
    return packed


def masks_of(target: BoxList) -> SegmentationMask:
    masks = target.get_field("masks")
    if not isinstance(masks, SegmentationMask):
        masks = SegmentationMask(masks, target.size, "mask")
    if len(masks) != len(target) or masks.size != target.size:
        raise DetlibError(f"The masks, {masks}, do not go with the boxes, {target}.")
    return masks


def _capacity(needed: int, smallest: int) -> int:
    while smallest < needed:
        smallest *= 4
    return smallest


def unpack_detections(
    detections: Detections, sizes: Sequence[Sequence[int]], conventions: Conventions = UPSTREAM
) -> list[BoxList]:
    """A BoxList for each image (`sizes` are heights and widths), ordered by class, then score."""
    if not detections.finite:
        raise NonFiniteError("The network's output is NaN or infinite.")
    counts = detections.valid.sum(1).tolist()
    results = []
    for image, (count, (height, width)) in enumerate(zip(counts, sizes, strict=True)):
        labels, order = detections.labels[image, :count].sort(stable=True)
        result = BoxList(detections.boxes[image, order], (width, height))
        result.add_field("scores", detections.scores[image, order])
        result.add_field("labels", labels)
        if detections.masks is not None:
            result.add_field("mask", detections.masks[image, order, None])
        if detections.keypoints is not None:
            found = detections.keypoints[image, order]
            kind = PersonKeypoints if found.size(1) == len(PersonKeypoints.names) else Keypoints
            visible = found.any(2, keepdim=True).float()
            if conventions.keypoint_scores:
                visible = visible * found[..., 2:].exp()
            keypoints = kind(torch.cat([found[..., :2], visible], 2), result.size)
            keypoints.add_field("logits", found[..., 2])
            result.add_field("keypoints", keypoints)
        for name, values in (detections.fields or {}).items():
            result.add_field(name, values[image, order])
        for name, values in (detections.image_fields or {}).items():
            result.image_fields[name] = values[image]
        results.append(result.following(conventions))
    return results
