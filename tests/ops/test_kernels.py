"""Each kernel against its reference: compiled on a GPU, interpreted without one."""

import os
import subprocess
import sys

import pytest
import torch

from detlib import ops, precision
from detlib.structures import SegmentationMask

from helpers import DEVICE, ROOT, assert_identical, random_boxes

pytest.importorskip("triton")

# Triton's interpreter cannot multiply in bfloat16.
DTYPES = [torch.float32, torch.float16] + [torch.bfloat16] * (DEVICE.type == "cuda")
ROUNDING = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
SCALES = [1 / 4, 1 / 8, 1 / 16, 1 / 32]


def both(function, *arguments):
    """The kernel's result and the reference's."""
    results = []
    for enabled in (True, False):
        with ops.force_kernels(enabled), precision.build("float32_ieee", DEVICE).autocast():
            moved = [a.to(DEVICE) if isinstance(a, torch.Tensor) else a for a in arguments]
            results.append(function(*moved))
    return results


def assert_near(actual, expected, dtype):
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.dtype == theirs.dtype
        scale = max(1.0, theirs.abs().max().item()) if theirs.numel() else 1.0
        torch.testing.assert_close(ours, theirs, atol=ROUNDING[dtype] * scale, rtol=0)


@pytest.mark.parametrize("by_label", [False, True])
@pytest.mark.parametrize(("threshold", "limit"), [(0.5, 300), (0.3, 20), (0.0, 70)])
def test_nms(by_label, threshold, limit):
    boxes = random_boxes(4, 200, extent=60)
    boxes[1] = (boxes[1] / 8).round() * 8  # duplicates and tied overlaps
    valid = torch.rand(4, 200) > 0.2
    valid[2], valid[3, 90:] = False, False
    labels = torch.randint(3, (4, 200)) if by_label else None
    kept, expected = both(ops.batched_nms, boxes, valid, threshold, limit, labels)
    assert_identical(kept, expected)
    assert (kept[0] >= 0).any()
    assert (kept[2] == -1).all()


def test_nms_follows_a_chain_in_which_every_second_box_survives():
    left = torch.arange(150.0) * 3
    boxes = torch.stack([left, left * 0, left + 9, left * 0 + 9], 1)[None]
    kept, expected = both(ops.batched_nms, boxes, torch.ones(1, 150).bool(), 0.5, 75)
    assert kept[0].tolist() == expected[0].tolist() == list(range(0, 150, 2))


def test_nms_of_nothing():
    kept, expected = both(ops.batched_nms, torch.zeros(2, 0, 4), torch.zeros(2, 0).bool(), 0.5, 3)
    assert kept.tolist() == expected.tolist() == [[-1] * 3] * 2


@pytest.mark.parametrize("low_quality", [False, True])
@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("continuous", [False, True])
def test_matching(low_quality, shared, continuous):
    boxes = (random_boxes(3, 700) / 5).round() * 5 - 10
    objects = (random_boxes(3, 9) / 5).round() * 5
    objects[0, :2] = boxes[0, 0]  # a tie between objects
    objects[0, 2] += 1000  # overlaps nothing
    objects[1, :3] = boxes[1, :3]  # padding that would match perfectly
    valid = torch.ones(3, 9).bool()
    valid[1, :3], valid[1, 7:], valid[2] = False, False, False

    def match(boxes, *rest):
        return ops.match_boxes(boxes[:1].expand(3, -1, -1) if shared else boxes, *rest)

    matches, expected = both(match, boxes, objects, valid, 0.5, 0.25, low_quality, continuous)
    assert_identical(matches, expected)
    assert {-2, -1, 0} <= set(matches[0].tolist())
    assert not {1, 2} & set(matches[0].tolist())
    assert (matches[2] == -1).all()


def pool_and_backpropagate(boxes, images, valid, dtype, size, ratio, channels=20, aligned=False):
    torch.manual_seed(1)
    features = [torch.randn(2, channels, side, side + 3) for side in (21, 11, 6, 3)]
    features = [feature.to(boxes.device, dtype).requires_grad_() for feature in features]
    pooled = ops.roi_align(features, boxes, images, valid, SCALES, size, ratio, aligned, aligned)
    grad = torch.randn(pooled.shape).to(pooled)
    return pooled, *torch.autograd.grad(pooled, features, grad)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("size", "ratio", "aligned"), [(7, 2, False), (9, 2, True), (3, 0, False), (3, 0, True)]
)
def test_roi_align(dtype, size, ratio, aligned):
    special = [
        [0, 0, 95, 83],  # the whole map
        [-30, -20, 20, 10],  # over the edge
        [70, 60, 150, 190],
        [500, 500, 520, 520],  # outside
        [-9, -9, -3.5, -3.5],  # within one cell of the map
        [31.9, 32.1, 31.9, 32.1],  # a point at a tile's corner
        [-40, -30, 120, 110],  # the coarser levels
        [-100, -90, 190, 170],
        [-250, -240, 300, 280],
        [5, 5, 30, 30],  # padding
    ]
    boxes = torch.cat([random_boxes(4, extent=70), torch.tensor(special)])
    valid = torch.arange(14) < 13
    actual, expected = both(
        pool_and_backpropagate, boxes, torch.arange(14) % 2, valid, dtype, size, ratio, 20, aligned
    )
    assert_near(actual, expected, dtype)
    assert not actual[0][-1].any()
    assert all(gradient.any() for gradient in actual[1:])


@pytest.mark.parametrize(("count", "channels"), [(0, 20), (140, 4), (2, 136)])
def test_roi_align_with_no_boxes_many_boxes_and_many_channels(count, channels):
    boxes, images = random_boxes(count, extent=60, largest=6), torch.ones(count).long()
    arguments = boxes, images, torch.ones(count).bool(), torch.float32, 2, 1, channels
    assert_near(*both(pool_and_backpropagate, *arguments), torch.float32)


@pytest.mark.parametrize("shape", [(28, 28), (40, 70)])
def test_rasterize(shape):
    polygons = [
        [(torch.rand(2 * n) * 60).tolist() for n in pieces] for pieces in ([3], [9], [5, 4])
    ]
    ring = torch.zeros(60, 60)
    ring[10:50, 5:45], ring[20:30, 15:25] = 1, 0
    masks = SegmentationMask([*polygons, ring, [], [[0, 0, 30, 0, 30, 30, 0, 30]]], (60, 60))
    ranges = masks.ranges.repeat(3, 1)
    boxes = torch.cat([torch.tensor([[0.0, 0, 56, 56]] * 6), random_boxes(12, extent=40) - 8])
    boxes[7, 2:] = boxes[7, :2]
    drawn, expected = both(ops.rasterize, masks.edges, ranges, boxes, *shape)
    assert_identical(drawn, expected)
    assert [bool(mask.any()) for mask in drawn[:6]] == [True] * 4 + [False, True]
    none, _ = both(ops.rasterize, masks.edges, ranges[:0], boxes[:0], *shape)
    assert none.shape == (0, *shape)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(5, 3, 7, 7), (4, 130, 3, 3), (6, 8, 1, 1)])
def test_fold(dtype, shape):
    def fold(weight, statistics, grad):
        weight = weight.clone().requires_grad_()
        folded, shift = ops.fold_norm(weight, list(statistics), dtype)
        return folded, shift, *torch.autograd.grad(folded, weight, grad.to(dtype))

    statistics = torch.rand(4, shape[0]) + 1e-3
    assert_near(*both(fold, torch.randn(shape), statistics, torch.randn(shape)), dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("with_residual", [False, True])
@pytest.mark.parametrize("layout", [(1, 1, 1, 1), (2, 1, 1, 1), (1, 2, 2, 2)])
def test_fused_convolution(dtype, with_residual, layout):
    def convolve(*tensors):
        # Small whole numbers are exact in every dtype, so no ReLU flips on a rounding.
        x, weight, bias, residual = (t.to(dtype).requires_grad_() for t in tensors)
        y = ops.conv_relu(x, weight, bias, residual if with_residual else None, *layout)
        inputs = [x, weight, bias] + [residual] * with_residual
        return y, *torch.autograd.grad(y, inputs, residual.detach())

    side = 8 // layout[0]
    shapes = (2, 16, 8, 8), (16, 16 // layout[3], 3, 3), (16,), (2, 16, side, side)
    tensors = [torch.randint(-2, 3, shape).float() for shape in shapes]
    tensors[2] += 0.5
    assert_near(*both(convolve, *tensors), dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("used", [(True, True), (True, False), (False, True)])
def test_add_upsampled(dtype, used):
    def add(x, bias, coarse, grad):
        x, coarse, bias = (
            t.requires_grad_() for t in (x.to(dtype), coarse.to(dtype), bias.clone())
        )
        terms = [term if use else None for term, use in zip((bias, coarse), used, strict=True)]
        total = ops.add_upsampled(x, *terms)
        inputs = [x, *(term for term in terms if term is not None)]
        return total, *torch.autograd.grad(total, inputs, grad.to(dtype))

    shapes = (3, 136, 6, 10), (136,), (3, 136, 3, 5), (3, 136, 6, 10)
    assert_near(*both(add, *map(torch.randn, shapes)), dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(2, 12, 34, 50), (3, 130, 7, 5), (1, 1, 1, 1)])
def test_max_pool(dtype, shape):
    x = torch.randn(shape).to(dtype) - 3
    x[0, 0, -1, 0] = float("nan")
    torch.testing.assert_close(*both(ops.max_pool, x), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("anchors", "classes", "gamma"), [(300, 11, 2.0), (50, 1, 0.5), (9, 3, 0.0), (0, 4, 2.0)]
)
def test_focal_loss(dtype, anchors, classes, gamma):
    def loss(logits, labels):
        logits = logits.to(dtype).requires_grad_()
        total = ops.focal_loss(logits, labels, 0.25, gamma)
        return total, *torch.autograd.grad(total * 3, logits)

    logits = torch.randn(anchors, classes) * 4
    logits[:4, 0] = torch.tensor([100.0, -100, 20, 0])[:anchors]
    assert_near(*both(loss, logits, torch.randint(-1, classes + 1, (anchors,))), dtype)


@pytest.mark.parametrize("capability", [80, 90])
def test_kernels_compile_for_an_a100_and_an_h100(capability):
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, ROOT / "tests" / "support" / "compile_kernels.py", str(capability)]
    environment["PYTHONPATH"] = os.pathsep.join([str(ROOT), *sys.path])
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    modules = {line.split()[0] for line in result.stdout.splitlines()}
    files = {file.stem for file in (ROOT / "detlib" / "ops" / "kernels").glob("*.py")}
    assert modules == files - {"__init__", "boxes"}
