"""Reading image files as 8-bit RGB, the same way for training, testing and prediction.

EXIF rotation is applied, unless the annotations give a size that fits only the stored frame.
"""

import contextlib
import functools
import os
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps
from torch import Tensor

from detlib.errors import DetlibError

MAX_PIXELS = 160_000_000
MAX_FILE_BYTES = 2 * 2**30
Size = tuple[int, int]  # width, height


@contextlib.contextmanager
def _opened(path: str | Path) -> Iterator[Image.Image]:
    try:
        if os.path.getsize(path) > MAX_FILE_BYTES:
            raise DetlibError(f"The image {path} is over the limit of 2 GiB.")
        with Image.open(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except DetlibError:
        raise
    except FileNotFoundError:
        raise DetlibError(f"The image {path} is missing.") from None
    except Image.DecompressionBombError:
        raise DetlibError(f"{path} has more than the limit of {MAX_PIXELS:,} pixels.") from None
    except (OSError, ValueError, SyntaxError) as error:
        raise DetlibError(f"The image {path} cannot be read: {error}.") from error


# Pillow warns from about half of our own limit.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def _frame(image: Image.Image, path: str | Path, stated: Size | None) -> tuple[Size, bool]:
    """The size to use, and whether to apply the EXIF orientation."""
    # Image.getexif reads the header alone; PNG's override decodes the pixels too.
    sideways = Image.Image.getexif(image).get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    upright = (image.height, image.width) if sideways else image.size
    if stated in (None, upright):
        return upright, True
    if stated == image.size:
        return image.size, False
    assert stated is not None
    raise DetlibError(
        f"The image {path} is {upright[0]}x{upright[1]}, but its annotations say "
        f"{stated[0]}x{stated[1]}. Was it resized after it was labelled?"
    )


def image_size(path: str | Path, stated: Size | None = None) -> Size:
    """The size that `read_image` will give, from the header alone."""
    with _opened(path) as image:
        return _frame(image, path, stated)[0]


def _checked_size(path: str, stated: Sequence[int], decode: bool) -> Size | str:
    size = (stated[0], stated[1]) if all(stated) else None
    try:
        return read_image(path, size).size if decode else image_size(path, size)
    except DetlibError as error:
        return str(error)


def check_images(
    paths: Sequence[str], stated: Sequence[Sequence[int]], decode: bool = False
) -> list[Size | str]:
    """Each image's size, or what is wrong with its header or, with `decode`, anywhere in it.

    A `stated` size of 0 is unknown.
    """
    check, chunk = functools.partial(_checked_size, decode=decode), 20 if decode else 1000
    if len(paths) < 5 * chunk:
        return list(map(check, paths, stated))
    with ProcessPoolExecutor(min(16, os.cpu_count() or 1)) as pool:  # Pillow parses in Python
        return list(pool.map(check, paths, stated, chunksize=chunk))


def read_image(path: str | Path, stated: Size | None = None) -> Image.Image:
    with _opened(path) as image:
        rotate = _frame(image, path, stated)[1]
        image.load()
        if rotate:
            ImageOps.exif_transpose(image, in_place=True)
        return to_rgb(image)


def to_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F":
        raise DetlibError("Floating-point images have no known range; save them in 8 or 16 bits.")
    if image.mode.startswith("I"):  # Pillow's own conversion would clip 16-bit values at 255
        image = Image.fromarray((np.asarray(image).clip(0, 65535) / 257).round().astype(np.uint8))
    if image.mode == "P":
        image = image.convert("RGBA")
    return image if image.mode == "RGB" else image.convert("RGB")


def to_tensor(image: Image.Image | Tensor) -> Tensor:
    """[3, H, W] uint8, laid out channels-last."""
    if isinstance(image, Tensor):
        return image
    return torch.from_numpy(np.array(to_rgb(image))).permute(2, 0, 1)
