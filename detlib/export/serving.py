"""The detector as a server sees it: one raw image in, flat tensors out."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from detlib import ops
from detlib.config import Config
from detlib.modeling.backbone.resnet import Bottleneck, Shortcut, Stem
from detlib.modeling.layers import FrozenBatchNorm2d
from detlib.structures import Images


class Resize(nn.Module):
    """A uint8 RGB image to normalised, padded network input, its size, and the way back."""

    def __init__(self, cfg: Config, affine: nn.Module) -> None:
        super().__init__()
        self.min_size, self.max_size = cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST
        self.multiple = max(1, cfg.DATALOADER.SIZE_DIVISIBILITY)
        self.affine: Any = affine

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        # `data.transforms.resized_shape` in tensor ops, so that no branch is fixed by an example.
        sides = torch.stack(
            [torch.full([1], image.size(1)), torch.full([1], image.size(2))], 1
        ).double()
        capped = torch.round(self.max_size * sides.min() / sides.max()).clamp(1, self.min_size)
        size = torch.floor(capped * sides / sides.min()).long()
        padding: list[int] = (-size[0] % self.multiple).tolist()
        shape: list[int] = size[0].tolist()
        if not torch.jit.is_scripting():
            _assume_sizes(shape, padding)
        pixels = image.to(self.affine.scale.device)[None].float()
        pixels = self.affine(F.interpolate(pixels, shape, mode="bilinear", antialias=True))
        ratios = (sides / size).float().flip(1).repeat(1, 2)
        return (
            F.pad(pixels, [0, padding[1], 0, padding[0]]),
            size.to(pixels.device),
            ratios.to(pixels.device),
        )


@torch.jit.unused
def _assume_sizes(shape: list[int], padding: list[int]) -> None:
    """What `torch.export` cannot work out about numbers that were read from a tensor."""
    for side, extra in zip(shape, padding, strict=True):
        torch._check(side >= 1)
        torch._check(extra >= 0)


class Detect(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model: Any = model

    def forward(self, pixels: Tensor, size: Tensor, ratios: Tensor) -> list[Tensor]:
        found = self.model.detect(Images(pixels, size))
        rows = ops.valid_rows(found.valid[0])
        outputs = [found.boxes[0] * ratios, found.scores[0], found.labels[0]]
        masks, keypoints = found.masks, found.keypoints
        if masks is not None:
            outputs.append(masks[0])
        if keypoints is not None:
            outputs.append(keypoints[0] * F.pad(ratios[:, :2], [0, 1], value=1.0))
        # A file cannot raise, and an empty result would pass for "nothing there". One row of NaN
        # is the sign of a network that has overflowed.
        rows = torch.cat([rows, ops.valid_rows((~found.finite & ~found.valid.any()).reshape(1))])
        outputs[1] = torch.where(found.finite, outputs[1], float("nan"))
        return [output.index_select(0, rows) for output in outputs]


class ServingModel(nn.Module):
    """Returns boxes, scores and labels."""

    def __init__(self, cfg: Config, model: Any) -> None:
        super().__init__()
        self.resize, self.detect = Resize(cfg, model.normalizer.affine), Detect(model)

    def outputs(self, image: Tensor) -> list[Tensor]:
        assert image.dtype == torch.uint8, "The image must be uint8 RGB."
        assert image.dim() == 3 and image.size(0) == 3, "The image must be 3 x H x W."
        pixels, size, ratios = self.resize(image)
        return self.detect(pixels, size, ratios)

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        boxes, scores, labels = self.outputs(image)
        return boxes, scores, labels


class InstanceServingModel(ServingModel):
    """Returns masks or keypoints as well."""

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # type: ignore[override]
        boxes, scores, labels, instances = self.outputs(image)
        return boxes, scores, labels, instances


class FullServingModel(ServingModel):
    """Returns masks, then keypoints, as well."""

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:  # type: ignore[override]
        boxes, scores, labels, masks, keypoints = self.outputs(image)
        return boxes, scores, labels, masks, keypoints


def output_shapes(cfg: Config) -> dict[str, list[int]]:
    """Each output's shape after its first dimension, which is the number of detections."""
    shapes: dict[str, list[int]] = {"boxes": [4], "scores": [], "labels": []}
    if cfg.MODEL.MASK_ON:
        shapes["masks"] = [cfg.MODEL.ROI_MASK_HEAD.RESOLUTION] * 2
    if cfg.MODEL.KEYPOINT_ON:
        shapes["keypoints"] = [-1, 3]
    return shapes


def serving_model(cfg: Config, model: nn.Module) -> ServingModel:
    """A class for each number of outputs, because TorchScript's tuples have a fixed length."""
    kind = (ServingModel, InstanceServingModel, FullServingModel)[len(output_shapes(cfg)) - 3]
    return kind(cfg, model).eval()


class _Folded(nn.Module):
    """Stands where a norm was."""

    def statistics(self) -> list[Tensor] | None:
        return None

    def forward(self, x: Tensor) -> Tensor:
        return x


def folded_copy(model: nn.Module, dtype: torch.dtype) -> nn.Module:
    """A copy in `dtype`, whose frozen norms were folded in once, from float32."""
    model = copy.deepcopy(model)
    for block in list(model.modules()):
        children = (
            list(block.named_children()) if type(block) in (Stem, Bottleneck, Shortcut) else []
        )
        for (_, conv), (name, norm) in zip(children, children[1:], strict=False):  # noqa: RUF007
            if isinstance(conv, nn.Conv2d) and isinstance(norm, FrozenBatchNorm2d):
                weight, bias = ops.fold_norm(conv.weight, norm.statistics(), torch.float32)
                conv.weight, conv.bias = nn.Parameter(weight), nn.Parameter(bias)
                block.add_module(name, _Folded())
    return model.to(dtype).requires_grad_(False)
