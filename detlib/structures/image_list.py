"""A batch of images of different sizes, padded into one tensor."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from detlib.errors import DetlibError


class ImageList:
    """`tensors` is [B, 3, H, W]; `image_sizes` holds each image's true height and width."""

    def __init__(self, tensors: Tensor, image_sizes: Sequence[Sequence[int]]) -> None:
        self.tensors = tensors
        self.image_sizes = [(int(height), int(width)) for height, width in image_sizes]

    def to(self, *args: Any, **kwargs: Any) -> "ImageList":
        return ImageList(self.tensors.to(*args, **kwargs), self.image_sizes)


def round_up(value: int, multiple: int) -> int:
    return (value + multiple - 1) // multiple * multiple if multiple > 1 else value


def to_image_list(
    tensors: ImageList | Tensor | Sequence[Tensor],
    size_divisible: int = 0,
    at_least: tuple[int, int] = (0, 0),
) -> ImageList:
    """Zero-pad [3, H, W] images on the right and below, to a multiple of `size_divisible`."""
    if isinstance(tensors, ImageList):
        return tensors
    images = [tensors] if isinstance(tensors, Tensor) and tensors.dim() == 3 else list(tensors)
    if not images:
        raise DetlibError("A batch needs at least one image.")
    for image in images:
        if not isinstance(image, Tensor) or image.dim() != 3 or image.size(0) != 3:
            found = list(image.shape) if isinstance(image, Tensor) else type(image).__name__
            raise DetlibError(f"An image must be a 3 x H x W tensor, not {found}.")
        if image.dtype != images[0].dtype:
            raise DetlibError(f"One batch mixes {images[0].dtype} and {image.dtype} images.")
    sizes = [image.shape[1:] for image in images]
    height, width = (
        round_up(max(sides), size_divisible) for sides in zip(at_least, *sizes, strict=True)
    )
    batch = images[0].new_zeros(len(images), height, width, 3).permute(0, 3, 1, 2)
    for slot, image in zip(batch, images, strict=True):
        slot[:, : image.size(1), : image.size(2)] = image
    return ImageList(batch, sizes)
