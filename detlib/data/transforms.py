"""Resizing and augmentation. Images stay uint8 RGB; the model normalises them on its device."""

import functools
import itertools
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.v2 import functional as colour

from detlib import ops
from detlib.config import Config, conventions_of
from detlib.data.resizing import resize, resized_shape
from detlib.formats.images import to_tensor
from detlib.structures import BoxList
from detlib.structures.conventions import UPSTREAM, Conventions

_JITTERS = {
    "BRIGHTNESS": colour.adjust_brightness,
    "CONTRAST": colour.adjust_contrast,
    "SATURATION": colour.adjust_saturation,
    "HUE": colour.adjust_hue,
}
_SHRINKING_STEP = 0.84  # A batch's canvas shrinks by a power of this.
_LEAST_VISIBLE = 0.2  # So much of an object's box must be in a crop, for it to stay.


def _random_crop(
    pixels: Tensor, target: BoxList | None, zoom: float, rng: random.Random
) -> tuple[Tensor, BoxList | None]:
    height, width = (max(1, round(side / zoom)) for side in pixels.shape[1:])
    top, left = rng.randint(0, pixels.size(1) - height), rng.randint(0, pixels.size(2) - width)
    if target is not None:
        whole = target.resize((pixels.size(2), pixels.size(1))).convert("xyxy")
        boxes = whole.bbox - whole.bbox.new_tensor([left, top] * 2)
        ends = (boxes[:, 2:] + 1).minimum(boxes.new_tensor([width, height]))
        visible = (ends - boxes[:, :2].clamp(min=0)).clamp(min=0).prod(1)
        kept = whole[visible >= _LEAST_VISIBLE * whole.area()]
        target = kept.crop((left, top, left + width, top + height)).clip_to_image(False)
    return pixels[:, top : top + height, left : left + width], target


@dataclass(frozen=True)
class Transform:
    min_sizes: Sequence[int]  # An entry of 0 keeps the image's size.
    max_size: int
    flip_probabilities: tuple[float, float] = (0.0, 0.0)  # The horizontal one comes first.
    jitter: Sequence[tuple[str, float]] = ()
    zoom: Sequence[float] = (1.0, 1.0)  # It never enlarges `shape`, so graphs keep few shapes.
    conventions: Conventions = UPSTREAM
    # With this, pixels come out as normalised floats, which resizing has not rounded.
    normalising: Callable[[Tensor], Tensor] | None = None

    def shape(self, height: int, width: int, min_size: int | None = None) -> tuple[int, int]:
        min_size = min_size or self.min_sizes[0]
        if not min_size:
            return height, width
        return resized_shape(height, width, min_size, self.max_size, self.conventions.sizing)

    def __call__(
        self, image: Image.Image | Tensor, target: BoxList | None = None, seed: int | None = None
    ) -> tuple[Tensor, BoxList | None]:
        """With a `seed`, the result depends on nothing else."""
        rng = random.Random(random.getrandbits(64) if seed is None else seed)
        min_size, zoom = self._draw_scale(rng)
        pixels = to_tensor(image)
        if target is not None:
            target = target.following(self.conventions)
        height, width = self.shape(pixels.size(1), pixels.size(2), min_size)
        if zoom > 1:
            pixels, target = _random_crop(pixels, target, zoom, rng)
        else:
            height, width = max(1, round(height * zoom)), max(1, round(width * zoom))
        for name, strength in rng.sample(self.jitter, len(self.jitter)):
            centre = 0.0 if name == "HUE" else 1.0
            lowest = -strength if name == "HUE" else max(0.0, centre - strength)
            pixels = _JITTERS[name](pixels, rng.uniform(lowest, centre + strength))
        flips = [
            axis for axis, chance in enumerate(self.flip_probabilities) if rng.random() < chance
        ]
        if target is not None and target.has_field("keypoints"):
            flips = list(filter(target.get_field("keypoints").can_flip, flips))
        if flips:  # This comes before the resize, which mostly enlarges.
            pixels = pixels.flip([2 - axis for axis in flips])
        if self.normalising is not None and not pixels.is_floating_point():
            pixels = self.normalising(pixels)
        pixels = resize(pixels, (height, width), self.conventions.antialias)
        if target is not None:
            target = target.resize((pixels.size(2), pixels.size(1)))
            for axis in flips:
                target = target.transpose(axis)
        return pixels, target

    def _draw_scale(self, rng: random.Random) -> tuple[int, float]:
        return rng.choice(self.min_sizes), math.exp(rng.uniform(*map(math.log, self.zoom)))

    def room_for(self, seed: int) -> tuple[int, float]:
        """The entry of `min_sizes` that this seed picks, and one of a few bounds on its zoom."""
        min_size, zoom = self._draw_scale(random.Random(seed))
        return min_size, _SHRINKING_STEP ** max(0, self._steps_down(zoom))

    def _steps_down(self, zoom: float) -> int:
        """The lowest range is at least half a step wide, so that seeds for it are soon found."""
        lowest = math.log(min(self.zoom), _SHRINKING_STEP) - 0.5
        return math.floor(min(math.log(zoom, _SHRINKING_STEP), lowest))

    def seeds_of_like_zoom(self, first: int, count: int) -> list[int]:
        """Seeds for one batch, which then needs little padding. Each zoom is as likely as ever."""
        if min(self.zoom) > _SHRINKING_STEP:
            return list(range(first, first + count))
        bound = self.room_for(first)[1]
        seeds = (seed for seed in itertools.count(first) if self.room_for(seed)[1] == bound)
        return list(itertools.islice(seeds, count))


def _normalised(
    mean: Sequence[float], std: Sequence[float], bgr255: bool, pixels: Tensor
) -> Tensor:
    sides, (scale, shift) = list(pixels.shape[1:]), ops.pixel_affine(mean, std, bgr255)
    with ops.force_kernels(False):
        return ops.normalise(
            pixels[None], torch.tensor([sides]), scale, shift, bgr255, sides, torch.float32
        )[0]


def build_transforms(cfg: Config, is_train: bool = True) -> Transform:
    inputs, conventions = cfg.INPUT, conventions_of(cfg)
    if not is_train:
        normalising = None
        if not conventions.antialias:  # torchvision resizes floats.
            values = inputs.PIXEL_MEAN, inputs.PIXEL_STD, inputs.TO_BGR255
            normalising = functools.partial(_normalised, *values)
        sizes = (inputs.MIN_SIZE_TEST,), inputs.MAX_SIZE_TEST
        return Transform(*sizes, conventions=conventions, normalising=normalising)
    return Transform(
        inputs.MIN_SIZE_TRAIN,
        inputs.MAX_SIZE_TRAIN,
        (inputs.HORIZONTAL_FLIP_PROB_TRAIN, inputs.VERTICAL_FLIP_PROB_TRAIN),
        [(name, inputs[name]) for name in _JITTERS if inputs[name] > 0],
        inputs.ZOOM_TRAIN,
        conventions,
    )


def inference_input(cfg: Config) -> tuple[Transform, int]:
    """The transform and batch size that the engine's inference step wants."""
    if cfg.TEST.BBOX_AUG.ENABLED:  # It makes its own views of each original.
        return Transform((0,), 0), 1
    return build_transforms(cfg, is_train=False), cfg.TEST.IMS_PER_BATCH
