"""ROIAlign over a feature pyramid."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torchvision  # noqa: F401  (registers torch.ops.torchvision)
from torch import Tensor

from detlib.ops import roi_gather
from detlib.ops.boxes import box_area, to_continuous
from detlib.ops.dispatch import use_kernel, use_tuned
from detlib.ops.pyramid import Notes, Pooling, gathers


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
    continuous: bool = False,
    aligned: bool = False,
) -> Tensor:
    """Pool `boxes` [N, 4] of batch entries `images` [N] into [N, C, size, size].

    `features[i]` is [B, C, H, W] at `scales[i]`; further levels are ignored. Rows that are not
    `valid` come out zero. A box reaches to its far edge if `continuous`, and `aligned` is
    torchvision's. The result has the features' dtype; coordinates and the sums in both directions
    are float32.
    """
    boxes = boxes.detach().float()
    levels = torch.where(valid, roi_levels(boxes, scales), -1)
    if continuous:
        boxes = to_continuous(boxes)
    # With a ratio of 0, the gather sorts the boxes by their samples, which waits for the host.
    can_gather = (sampling_ratio > 0 or boxes.is_cpu) and use_tuned(boxes) and boxes.size(0) > 0
    has_kernel = use_kernel(boxes, "roi_align")
    if has_kernel or can_gather:
        if not torch.jit.is_scripting():
            if gathers(features):
                pooling = Pooling(boxes, images, levels, scales, size, sampling_ratio, aligned)
                return _from_pyramid(features, pooling, has_kernel)
        return torch.ops.detlib.roi_align(
            features[: len(scales)],
            boxes,
            images,
            levels,
            scales,
            size,
            sampling_ratio,
            aligned,
            has_kernel,
        )
    return _reference(
        features[: len(scales)], boxes, images, levels, scales, size, sampling_ratio, aligned
    )


def _reference(
    features: list[Tensor],
    boxes: Tensor,
    images: Tensor,
    levels: Tensor,
    scales: list[float],
    size: int,
    sampling_ratio: int,
    aligned: bool,
) -> Tensor:
    rois = torch.cat([images[:, None].float(), boxes], 1)
    pooled = features[0].new_zeros([boxes.size(0), features[0].size(1), size, size])
    for level, feature in enumerate(features):
        rows = torch.nonzero(levels == level)[:, 0]
        if feature.is_cpu:  # torchvision wants channels first. Row by row, that stays in cache.
            feature = feature.transpose(1, 2).contiguous().transpose(1, 2)
        part = torch.ops.torchvision.roi_align(
            feature.float(), rois[rows], scales[level], size, size, sampling_ratio, aligned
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


def _empty_gradients(grads: list[Tensor], shapes: list[int], *_: object) -> list[Tensor]:
    return [_channels_last(grads[0], *shapes[i : i + 4]) for i in range(0, len(shapes), 4)]


@torch.library.custom_op("detlib::roi_align", mutates_args=())
def _kernel(
    features: list[Tensor],
    boxes: Tensor,
    images: Tensor,
    levels: Tensor,
    scales: list[float],
    size: int,
    sampling_ratio: int,
    aligned: bool,
    has_kernel: bool,
) -> Tensor:
    if not has_kernel:
        pooling = Pooling(boxes, images, levels, scales, size, sampling_ratio, aligned)
        return roi_gather.forward(features, pooling)
    from detlib.ops.kernels import roi_align as kernels

    pooled = _empty_pooled(features, boxes, images, levels, scales, size)
    kernels.forward(pooled, features, boxes, images, levels, scales, sampling_ratio, aligned)
    return pooled


@torch.library.custom_op("detlib::roi_align_backward", mutates_args=())
def _backward_kernel(
    grads: list[Tensor],
    shapes: list[int],
    boxes: list[Tensor],
    images: list[Tensor],
    levels: list[Tensor],
    scales: list[float],
    sampling_ratios: list[int],
    aligned: bool,
) -> list[Tensor]:
    """The gradient of one pooling, or the sum of two."""
    from detlib.ops.kernels import roi_align as kernels

    gradients = _empty_gradients(grads, shapes)
    poolings = list(zip(grads, boxes, images, levels, sampling_ratios, strict=True))
    kernels.backward(gradients, poolings, scales, aligned)
    return gradients


def _unpool(
    shapes: Sequence[Sequence[int]], poolings: Sequence[Pooling], grads: Sequence[Tensor]
) -> list[Tensor]:
    boxes, images, levels, scales, _, ratios, aligned = map(list, zip(*poolings[:2], strict=True))
    sides = [side for shape in shapes for side in shape]
    totals = _backward_kernel(
        list(grads[:2]), sides, boxes, images, levels, scales[0], ratios, aligned[0]
    )
    if len(poolings) > 2:
        torch._foreach_add_(totals, _unpool(shapes, poolings[2:], grads[2:]))
    return totals


@torch.jit.unused
def _from_pyramid(features: Any, pooling: Pooling, has_kernel: bool) -> Tensor:
    kind = _unpool if has_kernel else roi_gather.backward, tuple(pooling.scales), pooling.aligned

    def note(notes: Notes, grad: Tensor) -> None:
        notes.poolings.setdefault(kind, []).append((pooling, grad))

    maps = features[: len(pooling.scales)]
    return features.read(lambda: _kernel(maps, *pooling, has_kernel), note)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    features, *tensors = inputs[:4]
    *ctx.settings, ctx.has_kernel = inputs[4:]
    ctx.shapes = [feature.shape for feature in features]
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    unpool = _unpool if ctx.has_kernel else roi_gather.backward
    gradients = unpool(ctx.shapes, [Pooling(*ctx.saved_tensors, *ctx.settings)], [grad])
    return gradients, *[None] * 8


_kernel.register_fake(_empty_pooled)
_backward_kernel.register_fake(_empty_gradients)
_kernel.register_autograd(_backward, setup_context=_save)
