"""The references, against slower and more obvious ways of getting the same answer."""

import numpy as np
import pytest
import torch
from pycocotools import mask as coco_mask
from torch.nn import functional as F

from detlib import ops
from detlib.structures import SegmentationMask

from helpers import assert_identical, random_boxes


def test_rasterizing_equals_pycocotools():
    wrong = 0
    for _ in range(300):
        pieces = [(torch.rand(2 * int(n)) * 44 - 8).tolist() for n in torch.randint(3, 9, (2,))]
        masks = SegmentationMask([pieces], (28, 28))
        expected = coco_mask.decode(coco_mask.merge(coco_mask.frPyObjects(pieces, 28, 28)))
        wrong += (masks.get_mask_tensor().numpy() != expected).sum()
    assert wrong <= 2  # of 235,200: pycocotools rounds a slope that we keep exact


def test_matching_many_objects_in_chunks_equals_one_matrix():
    boxes, objects = random_boxes(1, 6000, extent=900), random_boxes(1, 2000, extent=900)
    matches = ops.match_boxes(boxes, objects, torch.ones(1, 2000).bool(), 0.5, 0.3, True)[0]
    iou = ops.box_iou(objects[0], boxes[0])
    best, match = iou.max(0)
    keep = (best >= 0.5) | ((iou == iou.amax(1, keepdim=True)) & (iou > 0)).any(0)
    assert_identical(matches, torch.where(keep, match, torch.where(best < 0.3, -1, -2)))


@pytest.mark.parametrize(
    ("positives", "negatives", "drawn"),
    [(30, 60, (4, 12)), (2, 60, (2, 14)), (30, 5, (4, 5)), (0, 0, (0, 0))],
)
def test_sampling_is_balanced_distinct_and_uniform(positives, negatives, drawn):
    kind = torch.zeros(400, 100)
    kind[:, :positives], kind[:, 100 - negatives :] = 1, -1
    index, positive, valid = ops.sample_balanced(kind > 0, kind < 0, 16, 0.25)
    assert (positive.sum(1) == drawn[0]).all()
    assert (valid.sum(1) == sum(drawn)).all()
    assert_identical(kind.gather(1, index) * valid, torch.where(positive, 1.0, -1.0) * valid)
    assert all(
        len(row[keep].unique()) == sum(drawn) for row, keep in zip(index, valid, strict=True)
    )
    assert len(index[valid].unique()) == positives + negatives


def test_patches_equal_unfolding():
    features = [torch.randn(2, 3, 5, 4), torch.randn(2, 3, 3, 2), torch.randn(2, 3, 1, 1)]
    patches = ops.gather_patches(features, torch.arange(27).expand(2, -1))
    unfolded = torch.cat([F.unfold(feature, 3, padding=1) for feature in features], 2)
    assert_identical(patches, unfolded.view(2, 3, 9, 27).permute(0, 3, 2, 1))


def test_valid_rows_cover_every_true_entry():
    valid = torch.tensor([0, 1, 0, 0, 1, 1]).bool()
    assert ops.valid_rows(valid).tolist() == [1, 4, 5]
    assert ops.valid_rows(valid, 4).tolist() == [1, 4, 5, 0]
    with ops.force_kernels(True):
        assert ops.valid_rows(valid).tolist() == list(range(6))


def test_decoding_inverts_encoding():
    boxes, references, weights = random_boxes(50), random_boxes(50), torch.tensor([10.0, 10, 5, 5])
    decoded = ops.decode_boxes(ops.encode_boxes(boxes, references, weights), references, weights)
    np.testing.assert_allclose(decoded, boxes, atol=1e-3)
