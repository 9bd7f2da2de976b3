"""The detector as a server sees it: one raw image in, flat tensors out."""

import copy
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from detlib import ops
from detlib.config import Config, conventions_of
from detlib.data.resizing import resized_sides
from detlib.modeling import Detector
from detlib.modeling.backbone.resnet import Block, Folded, Stem
from detlib.modeling.layers import FrozenBatchNorm2d
from detlib.structures import Detections, Images


class Resize(nn.Module):
    """A uint8 RGB image to normalised, padded network input, its size, and the way back."""

    def __init__(self, cfg: Config, affine: nn.Module) -> None:
        super().__init__()
        self.min_size, self.max_size = cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST
        self.multiple = max(1, cfg.DATALOADER.SIZE_DIVISIBILITY)
        self.least_blocks = 1  # Each padded side is at least so many multiples.
        self.affine: Any = affine
        self.sizing, self.antialias = conventions_of(cfg).sizing, conventions_of(cfg).antialias

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        sides = torch.stack(
            [torch.full([1], image.size(1)), torch.full([1], image.size(2))], 1
        ).double()
        size = resized_sides(sides, self.min_size, self.max_size, self.sizing)
        blocks: list[int] = (
            ((size[0] + self.multiple - 1) // self.multiple).clamp(min=self.least_blocks).tolist()
        )
        shape: list[int] = size[0].tolist()
        padding = [blocks[axis] * self.multiple - shape[axis] for axis in range(2)]
        if not torch.jit.is_scripting():
            _assume_sizes(shape, padding, blocks, self.least_blocks)
        pixels = image.to(self.affine.scale.device)[None].float()
        pixels = self.affine(
            F.interpolate(pixels, shape, mode="bilinear", antialias=self.antialias)
        )
        ratios = (sides / size).float().flip(1).repeat(1, 2)
        return (
            F.pad(pixels, [0, padding[1], 0, padding[0]]),
            size.to(pixels.device),
            ratios.to(pixels.device),
        )


@torch.jit.unused
def _assume_sizes(shape: list[int], padding: list[int], blocks: list[int], least: int) -> None:
    """What `torch.export` cannot work out about numbers that were read from a tensor."""
    for side, extra, count in zip(shape, padding, blocks, strict=True):
        torch._check(count >= least)
        torch._check(side >= 1)
        torch._check(extra >= 0)


class Detect(nn.Module):
    """Gives the outputs that `names` lists, for the one image and without the padding."""

    def __init__(self, model: Detector, names: Sequence[str]) -> None:
        super().__init__()
        self.model, self.names, self.outputs = model, list(names), NamedOutputs(model.cfg)

    def forward(self, pixels: Tensor, size: Tensor, ratios: Tensor) -> list[Tensor]:
        found = self.model.detect(Images(pixels, size))
        # A file cannot raise, and an empty result would pass for "nothing there". One row of NaN
        # is the sign of a network that has overflowed.
        broken = (~found.finite & ~found.valid.any()).reshape(1)
        rows = torch.cat([torch.nonzero(found.valid[0]), torch.nonzero(broken)])[:, 0]
        values, results = self.outputs(found, ratios), []
        for name in self.names:
            value = values[name][0]
            results.append(value if name == "semantic" else value.index_select(0, rows))
        return results


class NamedOutputs(nn.Module):
    """[B, D, ...] values in the original images' pixels, given [B, 4] `ratios` to those.

    `semantic` alone has no row for each detection.
    """

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        conventions = conventions_of(cfg)
        self.continuous, self.shift = conventions.continuous, conventions.keypoint_shift

    def forward(self, found: Detections, ratios: Tensor) -> dict[str, Tensor]:
        boxes = ops.scale_boxes(found.boxes, ratios[:, None], self.continuous)
        values = {
            "boxes": torch.where(found.valid[..., None], boxes, 0.0),
            "scores": torch.where(found.finite, found.scores, float("nan")),
            "labels": found.labels,
        }
        masks, keypoints, fields, maps = (
            found.masks,
            found.keypoints,
            found.fields,
            found.image_fields,
        )
        if masks is not None:
            values["masks"] = masks
        if keypoints is not None:
            values["keypoints"] = ops.scale_keypoints(
                keypoints, ratios[:, None, None, :2], self.shift
            )
        if fields is not None:
            for name, field in fields.items():
                values[name] = field.float() if field.is_floating_point() else field.long()
        if maps is not None:
            if "semantic" in maps:
                values["semantic"] = _without_padding(maps["semantic"], maps["input_size"])
        return values


def _without_padding(logits: Tensor, sizes: Tensor) -> Tensor:
    """Maps of the same shape that span their images exactly, as a mask spans its box."""
    height, width, device = logits.size(2), logits.size(3), logits.device
    rows, columns = torch.ones([height], device=device), torch.ones([width], device=device)
    # A cell covers 4 x 4 pixels, and `grid_sample` spans a map from -1 to 1.
    y = (rows.cumsum(0) - 0.5) * sizes[:, :1] / (2 * rows.sum() ** 2) - 1
    x = (columns.cumsum(0) - 0.5) * sizes[:, 1:] / (2 * columns.sum() ** 2) - 1
    grid = torch.stack([x[:, None].expand(-1, height, -1), y[..., None].expand(-1, -1, width)], 3)
    return F.grid_sample(logits, grid, "bilinear", "border", False)


class ServingModel(nn.Module):
    def __init__(self, cfg: Config, model: Detector, names: Sequence[str]) -> None:
        super().__init__()
        self.resize, self.detect = Resize(cfg, model.normalizer.affine), Detect(model, names)
        self.eval()

    def forward(self, image: Tensor) -> list[Tensor]:
        assert image.dtype == torch.uint8, "The image must be uint8 RGB."
        assert image.dim() == 3 and image.size(0) == 3, "The image must be 3 x H x W."
        pixels, size, ratios = self.resize(image)
        return self.detect(pixels, size, ratios)


@torch.no_grad()
def example_outputs(model: Detector) -> dict[str, Tensor]:
    """One image's outputs by name, to show which there are, and their shapes and dtypes."""
    device = model.normalizer.like_weights.device
    pixels = torch.zeros(1, 3, 64, 64, dtype=torch.uint8, device=device)
    found = model.detect(Images(pixels, torch.full((1, 2), 64, device=device)))
    values = NamedOutputs(model.cfg)(found, torch.ones(1, 4, device=device))
    return {name: value[0] for name, value in values.items()}


def folded_copy(model: Detector, dtype: torch.dtype) -> Detector:
    """A copy in `dtype`, whose frozen norms were folded in once, from float32."""
    model = copy.deepcopy(model)
    for block in list(model.modules()):
        if isinstance(block, Stem | Block) and block.fused:
            _fold_pairs(block)
            if getattr(block, "downsample", None) is not None:
                _fold_pairs(block.get_submodule("downsample"))
    return model.to(dtype).requires_grad_(False)


def _fold_pairs(block: nn.Module) -> None:
    for (_, conv), (name, norm) in itertools.pairwise(list(block.named_children())):
        if isinstance(conv, nn.Conv2d) and isinstance(norm, FrozenBatchNorm2d):
            weight, bias = ops.fold_norm(conv.weight, norm.statistics(), torch.float32)
            conv.weight, conv.bias = nn.Parameter(weight), nn.Parameter(bias)
            block.add_module(name, Folded())
