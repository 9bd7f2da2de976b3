"""Pictures of a dataset's items."""

import io
from typing import Any, Protocol

import numpy as np
import torch
from PIL import Image
from torchvision.transforms.v2.functional import to_pil_image
from torchvision.utils import make_grid

from detlib.formats.images import to_tensor
from detlib.ops import force_kernels, rasterize
from detlib.structures import BoxList
from detlib.structures.packing import masks_of
from detlib.visualization.overlay import draw

_SIDE = 800


def spread(count: int, most: int) -> list[int]:
    """Up to `most` evenly spaced indices below `count`."""
    return np.linspace(0, count, min(count, most), endpoint=False).astype(int).tolist()


class Drawable(Protocol):
    """Such as a `Prediction`."""

    def resized(self, size: tuple[int, int]) -> "Drawable": ...

    def draw(self, image: Image.Image) -> Image.Image: ...


def shown_image(image: Any) -> Image.Image:
    """An item's image, at the size at which it is shown."""
    pixels = to_tensor(image)
    image = to_pil_image(make_grid(pixels, normalize=pixels.is_floating_point()))
    zoom = _SIDE / max(image.size)
    return image.resize([max(1, round(side * zoom)) for side in image.size])


def labelled_picture(dataset: Any, index: int, found: Drawable | None = None) -> Image.Image:
    """An item with its labels and, to the right of that, with what was `found`."""
    image, target = dataset[index][:2]
    image = shown_image(image)
    names = [dataset.classes[label - 1] for label in target.get_field("labels").tolist()]
    patches = _patches(target, image.size) if len(target) and target.has_field("masks") else []
    left = draw(image, target.resize(image.size), names, patches)
    if found is None:
        return left
    both = Image.new("RGB", (2 * image.width, image.height))
    both.paste(left)
    both.paste(found.resized(image.size).draw(image), (image.width, 0))
    return both


def as_jpeg(picture: Image.Image) -> bytes:
    encoded = io.BytesIO()
    picture.save(encoded, "JPEG", quality=90)
    return encoded.getvalue()


def _patches(target: BoxList, size: tuple[int, int]) -> list[tuple[torch.Tensor, int, int]]:
    """Each mask within the extent of its own outline, so that one that misses its box shows."""
    masks, patches = masks_of(target).resize(size), []
    for span in masks.ranges:
        points = masks.edges[span[0] : span[1], :4].reshape(-1, 2)
        if not len(points):
            patches.append((torch.zeros(0), 0, 0))
            continue
        window = torch.cat([points.amin(0).floor(), points.amax(0).ceil()]).clamp(0, _SIDE)
        left, top, right, bottom = window.int().tolist()
        with force_kernels(False):
            patch = rasterize(
                masks.edges, span[None], window[None], max(1, bottom - top), max(1, right - left)
            )
        patches.append((patch[0].bool(), left, top))
    return patches
