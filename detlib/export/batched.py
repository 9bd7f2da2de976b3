"""The detector as a server of fixed shapes sees it: a batch in, padded tensors and a count out."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from detlib.config import Config, conventions_of
from detlib.data.resizing import resized_shape
from detlib.export.serving import NamedOutputs
from detlib.modeling import Detector
from detlib.structures import Images
from detlib.structures.label_map import SEMANTIC


class Resample(nn.Module):
    """Resizing along one axis, as a sum of a few gathers: TensorRT cannot antialias."""

    places: Tensor
    weights: Tensor

    def __init__(self, axis: int, length: int, resized: int, antialias: bool) -> None:
        super().__init__()
        self.axis, self.is_needed = axis, length != resized
        identity = torch.eye(length)[None, None]
        matrix = F.interpolate(identity, (resized, length), mode="bilinear", antialias=antialias)[
            0, 0
        ]
        weights, places = matrix.topk(int((matrix > 0).sum(1).max()), dim=1)
        self.taps = places.size(1)
        self.register_buffer("places", places.T.contiguous())
        self.register_buffer(
            "weights", weights.T.contiguous().view(self.taps, -1, *[1] * (3 - axis))
        )

    def forward(self, x: Tensor) -> Tensor:
        if not self.is_needed:
            return x
        total = x.index_select(self.axis, self.places[0]) * self.weights[0]
        for tap in range(1, self.taps):
            total = total + x.index_select(self.axis, self.places[tap]) * self.weights[tap]
        return total


class BatchedModel(nn.Module):
    """Gives the outputs that `names` lists, each [B, D, ...], and then how many rows are real."""

    sizes: Tensor
    ratios: Tensor

    def __init__(
        self, cfg: Config, model: Detector, names: Sequence[str], batch: int, size: Sequence[int]
    ) -> None:
        super().__init__()
        self.batch, (self.height, self.width) = batch, size
        inputs, conventions = cfg.INPUT, conventions_of(cfg)
        height, width = resized_shape(
            size[0], size[1], inputs.MIN_SIZE_TEST, inputs.MAX_SIZE_TEST, conventions.sizing
        )
        self.down = Resample(2, size[0], height, conventions.antialias)
        self.across = Resample(3, size[1], width, conventions.antialias)
        self.outputs = NamedOutputs(cfg)
        self.model: Any = model
        self.names = list(names)
        self.register_buffer("sizes", torch.tensor([[height, width]]))
        self.register_buffer("ratios", torch.tensor([[size[1] / width, size[0] / height] * 2]))
        self.eval()

    def example(self) -> Tensor:
        return torch.zeros(self.batch, 3, self.height, self.width, dtype=torch.uint8)

    def forward(self, images: Tensor) -> list[Tensor]:
        assert images.dtype == torch.uint8, "The images must be uint8 RGB."
        expected = [3, self.height, self.width]
        assert list(images.shape[1:]) == expected, "The images are not of the exported size."
        pixels = self.across(self.down(images.to(self.sizes.device).float()))
        pixels = self.model.normalizer.affine(pixels)
        found = self.model.detect(Images(pixels, self.sizes.expand(images.size(0), 2)))
        values = self.outputs(found, self.ratios)
        # After an overflow the first row counts, so that its NaN is not taken for "nothing there".
        counts = torch.maximum(found.valid.long().sum(1), (~found.finite).long())
        return [values[name] for name in self.names] + [counts]


def one_at_a_time(
    exported: Callable[[Tensor], Sequence[Tensor]],
    images: Sequence[Tensor],
    batch: int,
    names: Sequence[str],
) -> Callable[[Tensor], Sequence[Tensor]]:
    """Run `images` in batches. The function returned gives the real rows of any one of them."""
    results = {}
    for start in range(0, len(images), batch):
        members = [images[(start + offset) % len(images)] for offset in range(batch)]
        *outputs, counts = exported(torch.stack(members))
        for row, image in enumerate(members):
            results[id(image)] = [
                x[row] if name == SEMANTIC else x[row, : counts[row]]
                for name, x in zip(names, outputs, strict=True)
            ]
    return lambda image: results[id(image)]
