"""Pasted objects agree with their pixels."""

import random

import torch

from detlib.data.copy_paste import copy_paste
from detlib.structures import BoxList, SegmentationMask

from helpers import assert_identical, changed, training_batches


def scene(boxes, labels, size=(60, 40)):
    """Each object is a solid box, whose grey is fifty times its label."""
    bitmaps = torch.zeros(len(boxes), *size[::-1], dtype=torch.uint8)
    for bitmap, (x1, y1, x2, y2) in zip(bitmaps, boxes, strict=True):
        bitmap[y1 : y2 + 1, x1 : x2 + 1] = 1
    target = BoxList(boxes, size)
    target.add_field("labels", torch.tensor(labels, dtype=torch.int64))
    target.add_field("masks", SegmentationMask(bitmaps, size, "mask"))
    grey = (bitmaps * 50 * target.get_field("labels")[:, None, None]).sum(0).byte()
    return grey.expand(3, -1, -1), target


def test_masks_and_boxes_follow_what_is_in_sight():
    own = scene([[5, 5, 24, 34], [30, 10, 50, 20]], [1, 2])
    donor = scene([[0, 0, 9, 14], [70, 20, 75, 29], [12, 0, 20, 49]], [3, 4, 5], (80, 50))
    hidden = pasted = 0
    for seed in range(30):
        pixels, target = copy_paste(own, donor, random.Random(seed))
        labels, masks = target.get_field("labels"), target.get_field("masks").get_mask_tensor()
        assert labels[:2].tolist() == [1, 2]
        assert_identical((masks * 50 * labels[:, None, None]).sum(0).byte(), pixels[0])
        for box, mask in zip(target.bbox.tolist(), masks, strict=True):
            rows, columns = mask.nonzero().T
            assert box == [columns.min(), rows.min(), columns.max(), rows.max()]
        assert masks[0].sum() >= 0.49 * 600
        hidden, pasted = hidden + (masks[0].sum() < 600), pasted + len(target) - 2
    assert min(hidden, pasted - 30) > 5
    assert len(copy_paste(scene([], []), donor, random.Random(0))[1]) > 0
    assert len(own[1]) == 2


def test_the_loader_pastes_by_the_seed(cfg):
    plain = training_batches(cfg, 4)
    first, second = (training_batches(changed(cfg, {"INPUT.COPY_PASTE": 1}), 4) for _ in range(2))
    assert_identical(first, second)
    assert sum(x.valid.sum() for _, x in first) > sum(x.valid.sum() for _, x in plain) + 4
