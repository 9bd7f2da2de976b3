"""A user's own augmentation: callables over an image and its BoxList, or torchvision's v2."""

import contextlib
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision import tv_tensors
from torchvision.transforms import v2

from detlib import ops
from detlib.errors import DetlibError
from detlib.formats.images import to_tensor
from detlib.structures import BoxList, Keypoints, LabelMap, SegmentationMask
from detlib.structures.keypoint import mirror_order
from detlib.structures.packing import masks_of

Augmentation = Callable[..., Any] | Sequence[Callable[..., Any]] | None


def augment(augmentation: Augmentation, image: Any, target: BoxList) -> tuple[Any, BoxList]:
    """Apply each step in turn. A callable gets a PIL image, unless the dataset gives none."""
    if augmentation is None:
        return image, target
    for step in augmentation if isinstance(augmentation, Sequence) else [augmentation]:
        if isinstance(step, v2.Transform):
            image, target = _apply_v2(step, image, target)
        else:
            image, target = _checked(step, step(image, target))
    return image, target


def _checked(step: Any, result: Any) -> tuple[Any, BoxList]:
    name = getattr(step, "__name__", type(step).__name__)
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], BoxList)):
        raise DetlibError(f"The augmentation {name} must return an image and a BoxList.")
    image, target = result
    if isinstance(image, np.ndarray):
        image = Image.fromarray(image)
    size = image.size if isinstance(image, Image.Image) else (image.size(-1), image.size(-2))
    if tuple(target.size) != size:
        raise DetlibError(
            f"The augmentation {name} returned an image of size {size} with boxes on one of size "
            f"{target.size}. Move the BoxList with its resize, crop or transpose."
        )
    return image, target


def _apply_v2(transform: v2.Transform, image: Any, target: BoxList) -> tuple[Image.Image, BoxList]:
    pixels = to_tensor(image)
    canvas = (pixels.size(1), pixels.size(2))
    target = target.resize(canvas[::-1]).convert("xyxy")
    sample: dict[str, Any] = {
        "boxes": tv_tensors.BoundingBoxes(
            ops.to_continuous(target.bbox), format="XYXY", canvas_size=canvas
        ),
        # A transform that drops boxes drops their labels, which here say which ones are left.
        "labels": torch.arange(len(target)),
    }
    if target.has_field("masks") and len(target):
        sample["masks"] = tv_tensors.Mask(masks_of(target).get_mask_tensor().view(-1, *canvas))
    if target.has_field("keypoints") and len(target):
        sample["keypoints"] = _points_with_axes(target, canvas)

    maps = {name: x for name, x in target.image_fields.items() if isinstance(x, LabelMap)}
    # A transform fills new pixels with 0, so the labels are shifted until `IGNORED` is that.
    sample["maps"] = {name: tv_tensors.Mask(x.labels + 1) for name, x in maps.items()}
    pixels, sample = transform(tv_tensors.Image(pixels), sample)
    image = _as_image(pixels)
    kept, boxes = sample["labels"], sample["boxes"]
    boxes = v2.functional.convert_bounding_box_format(boxes, new_format="XYXY").as_subclass(Tensor)
    boxes = boxes.clamp(min=0).minimum(boxes.new_tensor(image.size * 2))
    moved = BoxList(torch.cat([boxes[:, :2], boxes[:, 2:] - 1], 1), image.size)
    moved.image_fields = target.image_fields | {
        name: LabelMap(x.as_subclass(Tensor) - 1) for name, x in sample["maps"].items()
    }
    moved.extra_fields = target[kept].resize(image.size).extra_fields
    if "masks" in sample:
        moved.add_field("masks", SegmentationMask(sample["masks"], image.size, "mask"))
    if "keypoints" in sample:
        before = target.get_field("keypoints")[kept]
        points = sample["keypoints"].as_subclass(Tensor)
        points = points if len(points) == len(kept) else points[kept]
        moved.add_field("keypoints", _moved_keypoints(before, points, image.size))
    return image, moved[(boxes[:, 2:] - boxes[:, :2] >= 1).all(1)]


def _as_image(pixels: Any) -> Image.Image:
    if isinstance(pixels, Image.Image):
        return pixels
    if pixels.is_floating_point():
        if pixels.min() < 0 or pixels.max() > 1:
            raise DetlibError("The model normalises its images itself: leave v2.Normalize out.")
        pixels = (pixels * 255).round().byte()
    return v2.functional.to_pil_image(pixels).convert("RGB")


def _points_with_axes(target: BoxList, canvas: tuple[int, int]) -> Any:
    """Each object's keypoints, then its centre and a step right and down, which show a mirror."""
    centres = (target.bbox[:, None, :2] + target.bbox[:, None, 2:]) / 2
    axes = centres + torch.tensor([[0.0, 0], [1, 0], [0, 1]])
    points = torch.cat([target.get_field("keypoints").keypoints[..., :2], axes], 1)
    return tv_tensors.KeyPoints(points, canvas_size=canvas)


def _moved_keypoints(before: Keypoints, points: Tensor, size: tuple[int, int]) -> Keypoints:
    """In a mirror, left and right swap names. Points outside the image become unlabelled."""
    right, down = (points[:, -2:] - points[:, -3:-2]).sum(0)
    keypoints = torch.cat([points[:, :-3], before.keypoints[..., 2:]], 2)
    if right[0] * down[1] < right[1] * down[0]:
        order = mirror_order(before.names, axis=0 if right[0] < down[1] else 1)
        if order is None:
            raise DetlibError(
                f"The augmentation mirrors the image, but the keypoint names {before.names} do "
                "not say which swap. Leave its flips out."
            )
        keypoints = keypoints[:, order]
    elif right[0] < 0 and down[1] < 0:  # Upside down is the same as flipped both ways.
        across, upwards = mirror_order(before.names, 0), mirror_order(before.names, 1)
        if across is not None and upwards is not None:
            keypoints = keypoints[:, across][:, upwards]
    return type(before)(keypoints, size, before.names).crop((0, 0, *size))


def seed_everything(seed: int) -> None:
    """Whichever generator a user's dataset or augmentation draws from, it follows `SEED`."""
    random.seed(seed + 1)  # The built-in transform draws from `seed` itself.
    np.random.seed(divmod(seed, 2**32))
    torch.default_generator.manual_seed(seed)


@contextlib.contextmanager
def keeping_random_state() -> Iterator[None]:
    states = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([]):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
