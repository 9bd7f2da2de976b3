"""The quick forms of the ops, and the fused backward passes, against the plain references."""

import pytest
import torch
from torch.nn import functional as F

from detlib import ops
from detlib.ops import unfolded, winograd

from helpers import DEVICE, random_boxes

SCALES = [0.25, 0.125]


def with_gradients(outputs, inputs):
    torch.manual_seed(1)
    total = sum((x.float() * torch.rand(x.shape).to(x.device)).sum() for x in outputs)
    return [*outputs, *torch.autograd.grad(total, inputs)]


def assert_near(actual, expected, share):
    for ours, theirs in zip(actual, expected, strict=True):
        tolerance = share * theirs.abs().max().item()
        torch.testing.assert_close(ours.float(), theirs.float(), rtol=0, atol=tolerance)


def read_a_pyramid(features, boxes, images, valid):
    """Several poolings, some patches, and a reader that knows nothing of shared gradients."""
    pyramid = ops.share_gradient(features)
    forms = [(3, 2), (4, 1), (2, 3), (3, 0, True, True), (2, 0)]
    outputs = [ops.roi_align(pyramid, boxes, images, valid, SCALES, *form) for form in forms]
    cells = torch.tensor([[0, 17, 200], [119, 120, 149]], device=boxes.device) % 162
    return [*outputs, ops.gather_patches(pyramid, cells), pyramid[1].square()]


@pytest.mark.parametrize(
    ("kernels", "dtype", "share"),
    [(None, torch.float32, 1e-5), (None, torch.bfloat16, 0.015), (True, torch.float32, 1e-3)],
)
def test_the_readers_of_a_pyramid_share_one_gradient(kernels, dtype, share):
    device = DEVICE if kernels else "cpu"
    features = [torch.randn(2, 16, *size) for size in ((10, 12), (5, 6), (3, 4))]
    features = [x.to(device, dtype).requires_grad_() for x in features]
    boxes = torch.cat([random_boxes(4, extent=30), torch.tensor([[-40.0, -9, 200, 90]] * 2)])
    rois = boxes, torch.tensor([0, 1, 1, 0, 1, 0]), torch.arange(6) != 5
    with ops.force_kernels(kernels):
        actual = with_gradients(read_a_pyramid(features, *(x.to(device) for x in rois)), features)
    plain = [x.detach().cpu().float().requires_grad_() for x in features]
    with ops.force_kernels(False), pytest.MonkeyPatch.context() as patch:
        patch.setattr(ops, "share_gradient", list)
        expected = with_gradients(read_a_pyramid(plain, *rois), plain)
    assert_near([x.cpu() for x in actual], expected, share)


def test_a_pyramid_that_has_been_edited_is_an_ordinary_list():
    first, second = (torch.randn(1, 4, 8, 8, requires_grad=True) for _ in range(2))
    pyramid = ops.share_gradient([first])
    pyramid[0] = second
    rois = torch.tensor([[0.0, 0, 20, 20]]), torch.tensor([0]), torch.tensor([True])
    ops.roi_align(pyramid, *rois, [0.25], 2, 2).sum().backward()
    assert first.grad is None
    assert second.grad.sum().item() == pytest.approx(16)


@pytest.mark.parametrize("relu", [True, False])
@pytest.mark.parametrize(
    ("batch", "size"),
    [(2, (21, 23)), (2, (20, 32)), (2, (101, 54)), (11, (14, 14)), (1, (1, 700)), (1, (700, 1))],
)
def test_winograds_convolution_and_its_gradients(batch, size, relu):
    """The last four take more than one part, of rows or of images, or are thinner than a tile."""
    shapes = (batch, 128, *size), (136, 128, 3, 3), (136,)
    inputs = x, weight, bias = [torch.randn(shape, requires_grad=True) for shape in shapes]
    assert winograd.suits(x, weight, (1, 1, 1, 1))
    ours = ops.conv_relu(*inputs, None, 1, 1, 1, 1) if relu else ops.conv(*inputs, 1, 1, 1, 1)
    plain = F.conv2d(x, weight, bias, 1, 1)
    plain = plain * (ours > 0) if relu else plain  # Rounding may decide a value near 0 otherwise.
    assert_near(with_gradients([ours], inputs), with_gradients([plain], inputs), 2e-5)


@pytest.mark.parametrize(("channels", "side"), [(128, 3), (256, 1)])
def test_a_batch_with_no_rois_gives_zero_gradients(channels, side):
    shapes = (0, channels, 14, 14), (channels, channels, side, side), (channels,)
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    output = ops.conv_relu(*inputs, None, 1, side // 2, 1, 1)
    gradients = torch.autograd.grad(output.sum(), inputs)
    torch.testing.assert_close(gradients, tuple(map(torch.zeros, shapes)), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("shape", "side", "stride"),
    [
        ((2, 512, 5, 7), 3, 1),
        ((3, 64, 61, 60), 3, 2),
        ((0, 64, 7, 7), 3, 2),
        ((2, 256, 5, 7), 1, 1),
        ((2, 256, 9, 8), 1, 2),
    ],
)
def test_the_weight_gradient_as_a_matrix_product(shape, side, stride):
    outputs, padding = (24, 1) if side == 3 else (264, 0)
    shapes = shape, (outputs, shape[1], side, side), (outputs,)
    inputs = x, weight, _ = [torch.randn(shape, requires_grad=True) for shape in shapes]
    assert unfolded.suits(x, weight, (stride, padding, 1, 1))
    ours = with_gradients([ops.conv(*inputs, stride, padding, 1, 1)], inputs)
    plain = with_gradients([F.conv2d(*inputs, stride, padding)], inputs)
    torch.testing.assert_close(ours, plain, rtol=1e-5, atol=1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_fused_convolution_with_a_residual_on_a_cpu(dtype):
    shapes = (2, 16, 9, 9), (32, 8, 3, 3), (32,), (2, 32, 5, 5)
    inputs = [torch.randint(-2, 3, shape).to(dtype).requires_grad_() for shape in shapes]
    actual = with_gradients([ops.conv_relu(*inputs, 2, 2, 2, 2)], inputs)
    with ops.force_kernels(False):
        assert_near(actual, with_gradients([ops.conv_relu(*inputs, 2, 2, 2, 2)], inputs), 0.01)


@pytest.mark.parametrize("length", [3200, 3231])
def test_the_top_scores_of_long_rows(length):
    scores = torch.randn(4, length)
    scores[1, -5:] += 10  # With the odd length, these belong to no group.
    scores[2, ::100] += 10  # These all belong to one.
    scores[3, 7] = torch.nan
    expected = tuple(scores.topk(10, dim=1))
    torch.testing.assert_close(ops.top_scores(scores, 10), expected, rtol=0, atol=0, equal_nan=True)
