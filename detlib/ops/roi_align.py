"""ROIAlign over a feature pyramid."""

import math
from typing import Any

import torch
import torchvision  # noqa: F401  (registers torch.ops.torchvision)
from torch import Tensor

from detlib.ops.boxes import box_area
from detlib.ops.dispatch import use_kernel


def roi_levels(boxes: Tensor, scales: list[float]) -> Tensor:
    """The index into `scales` of the level that pools each box; 224 pixels belong to 1/16."""
    finest = int(round(-math.log(scales[0]) / math.log(2.0)))  # noqa: RUF046  (a float in script)
    level = torch.floor(4 + torch.log2(box_area(boxes).clamp(min=0).sqrt() / 224 + 1e-6))
    return (level.long() - finest).clamp(0, len(scales) - 1)


def roi_align(
    features: list[Tensor],
    boxes: Tensor,
    images: Tensor,
    valid: Tensor,
    scales: list[float],
    size: int,
    sampling_ratio: int,
) -> Tensor:
    """Pool `boxes` [N, 4] of batch entries `images` [N] into [N, C, size, size].

    `features[i]` is [B, C, H, W] at `scales[i]`; further levels are ignored. Rows that are not
    `valid` come out zero. Sampling is torchvision's with `aligned=False`. The result has the
    features' dtype; coordinates and the sums in both directions are float32.
    """
    features, boxes = features[: len(scales)], boxes.detach().float()
    levels = torch.where(valid, roi_levels(boxes, scales), -1)
    if use_kernel(boxes, "roi_align"):
        return torch.ops.detlib.roi_align(
            features, boxes, images, levels, scales, size, sampling_ratio
        )
    return _reference(features, boxes, images, levels, scales, size, sampling_ratio)


def _reference(
    features: list[Tensor],
    boxes: Tensor,
    images: Tensor,
    levels: Tensor,
    scales: list[float],
    size: int,
    sampling_ratio: int,
) -> Tensor:
    rois = torch.cat([images[:, None].float(), boxes], 1)
    pooled = features[0].new_zeros([boxes.size(0), features[0].size(1), size, size])
    for level, feature in enumerate(features):
        rows = torch.nonzero(levels == level)[:, 0]
        if feature.is_cpu:  # torchvision wants channels first; row by row, that stays in cache
            feature = feature.transpose(1, 2).contiguous().transpose(1, 2)
        part = torch.ops.torchvision.roi_align(
            feature.float(), rois[rows], scales[level], size, size, sampling_ratio, False
        )
        pooled.index_copy_(0, rows, part.to(pooled.dtype))
    return pooled


def _channels_last(like: Tensor, *shape: int) -> Tensor:
    return torch.empty(
        shape, dtype=like.dtype, device=like.device, memory_format=torch.channels_last
    )


def _empty_pooled(
    features: list[Tensor],
    boxes: Tensor,
    _i: Tensor,
    _l: Tensor,
    _s: list[float],
    size: int,
    *_: int,
) -> Tensor:
    return _channels_last(features[0], boxes.size(0), features[0].size(1), size, size)


def _empty_gradients(grad: Tensor, shapes: list[int], *_: object) -> list[Tensor]:
    return [_channels_last(grad, *shapes[i : i + 4]) for i in range(0, len(shapes), 4)]


@torch.library.custom_op("detlib::roi_align", mutates_args=())
def _kernel(
    features: list[Tensor],
    boxes: Tensor,
    images: Tensor,
    levels: Tensor,
    scales: list[float],
    size: int,
    sampling_ratio: int,
) -> Tensor:
    from detlib.ops.kernels import roi_align as kernels

    pooled = _empty_pooled(features, boxes, images, levels, scales, size)
    kernels.forward(pooled, features, boxes, images, levels, scales, sampling_ratio)
    return pooled


@torch.library.custom_op("detlib::roi_align_backward", mutates_args=())
def _backward_kernel(
    grad: Tensor,
    shapes: list[int],
    boxes: Tensor,
    images: Tensor,
    levels: Tensor,
    scales: list[float],
    sampling_ratio: int,
) -> list[Tensor]:
    from detlib.ops.kernels import roi_align as kernels

    gradients = _empty_gradients(grad, shapes)
    kernels.backward(gradients, grad, boxes, images, levels, scales, sampling_ratio)
    return gradients


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    features, boxes, images, levels, ctx.scales, _, ctx.sampling_ratio = inputs
    ctx.shapes = [side for feature in features for side in feature.shape]
    ctx.save_for_backward(boxes, images, levels)


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    gradients = _backward_kernel(
        grad, ctx.shapes, *ctx.saved_tensors, ctx.scales, ctx.sampling_ratio
    )
    return gradients, None, None, None, None, None, None


_kernel.register_fake(_empty_pooled)
_backward_kernel.register_fake(_empty_gradients)
_kernel.register_autograd(_backward, setup_context=_save)
