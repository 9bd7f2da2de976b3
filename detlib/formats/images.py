"""Reading images as upright 8-bit RGB, by one rule for training, testing, predicting and drawing.

EXIF rotation is applied, unless the annotations give a size that fits only the stored frame.
"""

import contextlib
import functools
import io
import os
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from PIL import ExifTags, Image, TiffImagePlugin
from torch import Tensor

from detlib.errors import BadImage, DetlibError
from detlib.formats import deep_images

MAX_PIXELS = 160_000_000
MAX_FILE_BYTES = 2 * 2**30
Size = tuple[int, int]  # The width, then the height.

# Pillow knows these, but cannot decode them by itself.
_NOT_IMAGES = {"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF"}
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_UNDOES = {5: 5, 6: 8, 7: 7, 8: 6}  # For each sideways orientation, the one that undoes it.
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"

# Pillow warns from about half of our own limit, and of metadata that we do not need.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
warnings.filterwarnings("ignore", ".*(EXIF|Truncated File Read|Metadata)", module=r"PIL\.")


@functools.cache
def image_suffixes() -> frozenset[str]:
    """Those of every format that Pillow reads."""
    formats = Image.registered_extensions()
    return frozenset(k for k, name in formats.items() if name in Image.OPEN.keys() - _NOT_IMAGES)


@contextlib.contextmanager
def opened_image(path: str | Path) -> Iterator[tuple[Image.Image, IO[bytes]]]:
    """The image, not yet decoded, and its file. Any failure within is a `BadImage`."""
    try:
        if os.path.getsize(path) > MAX_FILE_BYTES:
            raise BadImage(path, "is over the limit of 2 GiB")
        with open(path, "rb") as file, _open(file) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image, file
    except (BadImage, MemoryError):
        raise
    except FileNotFoundError:
        raise BadImage(path, "is missing") from None
    except Image.DecompressionBombError:
        raise BadImage(path, f"has more than the limit of {MAX_PIXELS:,} pixels") from None
    except Image.UnidentifiedImageError:
        raise BadImage(path, "cannot be read: it is not in a format that Pillow knows") from None
    except Exception as error:  # Pillow's decoders fail in any number of ways.
        raise BadImage(path, f"cannot be read: {str(error).rstrip('.')}") from error


def _open(file: IO[bytes]) -> Image.Image:
    try:
        return Image.open(file)
    except (Image.UnidentifiedImageError, ValueError):
        file.seek(0)
        if file.read(8) != _PNG_SIGNATURE:
            raise
        return Image.open(_png_without_text(file))


def _png_without_text(file: IO[bytes]) -> io.BytesIO:
    """PNG's rules let a reader drop the chunks of metadata, but Pillow refuses a damaged one."""
    kept = [_PNG_SIGNATURE]
    while len(start := file.read(8)) == 8:
        chunk = start + file.read(int.from_bytes(start[:4], "big") + 4)
        is_whole = zlib.crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:], "big")
        if start[4:5].isupper() or (start[4:] == b"eXIf" and is_whole):
            kept.append(chunk)
    return io.BytesIO(b"".join(kept))


def _orientation(image: Image.Image, file: IO[bytes] | None = None) -> int:
    """EXIF's number from 1 to 8. Damaged metadata says nothing."""
    try:
        if image.format != "PNG" or file is None:
            tags = image.getexif()
        elif b"eXIf" in tail_of(file):  # To find it after the pixels, Pillow decodes them.
            tags = Image.open(file).getexif()
        else:
            tags = Image.Image.getexif(image)
        orientation = tags.get(ExifTags.Base.Orientation)
    except Exception:
        return 1
    return int(orientation) if orientation in tuple(_TURNS) else 1


def tail_of(file: IO[bytes], size: int = 4096) -> bytes:
    position = file.tell()
    file.seek(max(0, file.seek(0, os.SEEK_END) - size))
    tail = file.read()
    file.seek(position)
    return tail


def frame_of(
    image: Image.Image, stated: Size | None, file: IO[bytes] | None = None
) -> tuple[Size, int]:
    """The size to use, and the orientation that is still to be applied once Pillow has decoded it.

    The size is the upright one if `stated` fits neither frame.
    """
    orientation = _orientation(image, file)
    turned = (image.height, image.width) if orientation in _UNDOES else image.size
    if isinstance(image, TiffImagePlugin.TiffImageFile):  # Pillow turns these upright itself.
        if stated == turned != image.size:
            return turned, _UNDOES[orientation]
        return image.size, 1
    if stated == image.size != turned:
        return image.size, 1
    return turned, orientation


def checked_frame(
    image: Image.Image, path: str | Path, stated: Size | None, file: IO[bytes]
) -> tuple[Size, int]:
    size, orientation = frame_of(image, stated, file)
    if stated is not None and stated != size:
        raise BadImage(
            path,
            f"is {size[0]}x{size[1]}, but its annotations say {stated[0]}x{stated[1]}: it may "
            "have been resized after it was labelled",
        )
    return size, orientation


def read_image(path: str | Path, stated: Size | None = None, bit_depth: int = 0) -> Image.Image:
    """`bit_depth` is the least that a 16-bit file is taken to hold; see `deep_images`."""
    with opened_image(path) as (image, file):
        orientation = checked_frame(image, path, stated, file)[1]
        return _turned(_to_rgb(image, bit_depth, file), orientation)


def upright_rgb(image: Image.Image, stated: Size | None = None, bit_depth: int = 0) -> Image.Image:
    """What `read_image` would give, for an image that the caller has opened or made."""
    file = getattr(image, "fp", None)
    orientation = frame_of(image, stated, file)[1]
    return _turned(_to_rgb(image, bit_depth, file), orientation)


def _turned(image: Image.Image, orientation: int) -> Image.Image:
    """A plain image with no metadata, so that nothing turns it a second time."""
    if orientation in _TURNS:
        image = image.transpose(_TURNS[orientation])
    elif image.info or type(image) is not Image.Image:
        image = image.copy()
    image.info = {}
    return image


def _to_rgb(image: Image.Image, bit_depth: int, file: IO[bytes] | None) -> Image.Image:
    if image.mode == "F":
        raise DetlibError("floating-point images have no known range; save them in 8 or 16 bits")
    if deep_images.is_deep(image):
        image = Image.fromarray(deep_images.to_8_bits(deep_images.values(image, file), bit_depth))
    if image.mode == "P":
        image = image.convert("RGBA")
    return image if image.mode == "RGB" else image.convert("RGB")


def to_tensor(image: Any) -> Tensor:
    """[3, H, W] uint8, laid out channels-last. The image is not turned."""
    if isinstance(image, Tensor):
        return image
    return torch.from_numpy(np.array(_to_rgb(image, 0, None))).permute(2, 0, 1)
