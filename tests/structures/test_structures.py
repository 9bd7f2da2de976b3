import tracemalloc

import numpy as np
import pytest
import torch
from pycocotools import mask as coco_mask

from detlib.errors import DetlibError
from detlib.structures import (
    BoxList,
    SegmentationMask,
    encode_masks,
    pack_targets,
    paste_masks,
    to_image_list,
)
from detlib.structures.rle import encode_runs, rle_counts

from helpers import assert_identical, random_boxes


def encoded(bitmap):
    return coco_mask.encode(np.asfortranarray(bitmap, np.uint8))


@pytest.mark.parametrize("density", [0, 0.02, 0.5, 0.98, 1])
def test_bitmaps_and_both_rle_forms_survive_as_outlines(density):
    bitmap = np.random.default_rng(0).random((37, 53)) < density
    rle = encoded(bitmap)
    text = {"size": rle["size"], "counts": rle["counts"].decode()}
    plain = {"size": rle["size"], "counts": rle_counts(rle["counts"]).tolist()}
    masks = SegmentationMask([bitmap, rle, text, plain], (53, 37)).get_mask_tensor()
    assert (masks.numpy() == bitmap).all()


def test_holes_survive_resizing_and_flipping():
    ring = torch.zeros(40, 60)
    ring[10:30, 10:40], ring[15:25, 20:30] = 1, 0
    masks = SegmentationMask(ring, (60, 40), "mask").resize((120, 80)).transpose(0)
    expected = ring.repeat_interleave(2, 0).repeat_interleave(2, 1).flip(1)
    assert_identical(masks.get_mask_tensor().float(), expected)


@pytest.mark.parametrize(
    ("left", "top", "width", "height"),
    [(0, 0, 9, 7), (2, 0, 7, 7), (3, 2, 4, 3), (5, 4, 4, 3), (9, 7, 0, 0)],
)
@pytest.mark.parametrize("density", [0, 0.6, 1])
def test_encoding_runs_equals_encoding_the_whole_image(left, top, width, height, density):
    patch = np.random.default_rng(1).random((height, width)) < density
    image = np.zeros((7, 9), bool)
    image[top : top + height, left : left + width] = patch
    pixels = np.flatnonzero(image.T)
    masks, starts = np.repeat([0, 2], len(pixels)), np.tile(pixels, 2)
    counts = [rle["counts"].encode() for rle in encode_runs(masks, starts, starts + 1, 3, (9, 7))]
    assert counts == [encoded(x)["counts"] for x in (image, image & False, image)]


def test_pasted_and_encoded_masks_agree_even_outside_the_image():
    detections = BoxList(random_boxes(40, extent=120) - 30, (70, 50))
    detections.add_field("mask", torch.rand(40, 1, 28, 28))
    pasted = paste_masks(detections)
    assert pasted.any()
    assert (coco_mask.decode(encode_masks(detections)).transpose(2, 0, 1) == pasted.numpy()).all()


def test_fields_follow_their_boxes():
    boxes = BoxList([[10, 10, 19, 29], [30, 5, 49, 14]], (60, 40))
    boxes.add_field("labels", torch.tensor([1, 2]))
    boxes.add_field("names", ["a", "b"])
    boxes.add_field(
        "masks", SegmentationMask([[[10, 10, 20, 10, 20, 30]], [[30, 5, 50, 5, 50, 15]]], (60, 40))
    )
    second = boxes.crop((20, 0, 60, 20)).resize((80, 40))[torch.tensor([False, True])]
    assert second.bbox.tolist() == [[20, 10, 58, 28]]
    assert (second.get_field("labels").tolist(), second.get_field("names")) == ([2], ["b"])
    rows, columns = second.get_field("masks").get_mask_tensor().nonzero().T
    assert (rows.min(), rows.max(), columns.max()) == (10, 29, 59)
    assert second.to(torch.float16).bbox.dtype == torch.float32


def test_packing_drops_nothing():
    targets = [BoxList(random_boxes(count), (200, 200)) for count in (700, 0, 3)]
    for target in targets:
        target.add_field("labels", torch.ones(len(target)).long())
    assert pack_targets(targets).valid.sum(1).tolist() == [700, 0, 3]
    assert pack_targets(targets, bucketed=True).valid.sum(1).tolist() == [700, 0, 3]
    assert (
        pack_targets(targets[1:2], True).boxes.shape == pack_targets(targets[2:], True).boxes.shape
    )


def test_image_lists():
    images = to_image_list([torch.ones(3, 10, 40), torch.ones(3, 33, 5)], 32)
    assert images.tensors.shape == (2, 3, 64, 64)
    assert images.image_sizes == [(10, 40), (33, 5)]
    assert images.tensors.sum((1, 2, 3)).tolist() == [1200, 495]
    with pytest.raises(DetlibError, match="3 x H x W"):
        to_image_list([torch.ones(10, 40, 3)])


def test_encoding_masks_of_a_huge_image_takes_little_memory():
    detections = BoxList(random_boxes(100, extent=3500, largest=300), (8000, 4000))
    detections.add_field("mask", torch.ones(100, 1, 28, 28))
    with torch.profiler.profile(profile_memory=True) as profile:
        tracemalloc.start()
        masks = encode_masks(detections)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert max(peak, *(event.cpu_memory_usage for event in profile.events())) < 8000 * 4000 / 4
    assert coco_mask.area(masks).sum() == pytest.approx(detections.area().sum().item(), rel=0.05)


def test_masks_are_pasted_as_bilinear_resizing_would():
    boxes = BoxList(
        [[10, 20, 37, 47], [-30, -9, 60.5, 99], [70, 5, 70, 5], [90, 0, 99, 9]], (80, 60)
    )
    boxes.add_field("mask", masks := torch.rand(4, 1, 28, 28))
    expected = torch.zeros(4, 300, 300, dtype=torch.bool)
    for canvas, mask, box in zip(expected, masks, boxes.bbox, strict=True):
        centre, half = (box[2:] + box[:2]) / 2, (box[2:] - box[:2]) / 2 * (30 / 28)
        x1, y1, x2, y2 = (torch.cat([centre - half, centre + half]).int() + 100).tolist()
        padded, sides = torch.nn.functional.pad(mask, [1] * 4), (y2 - y1 + 1, x2 - x1 + 1)
        resized = torch.nn.functional.interpolate(padded[None], sides, mode="bilinear")
        canvas[y1 : y2 + 1, x1 : x2 + 1] = resized[0, 0] > 0.5
    assert paste_masks(boxes).equal(expected[:, 100:160, 100:180])
