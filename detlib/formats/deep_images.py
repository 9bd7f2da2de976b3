"""Images of more than 8 bits. Cameras put 10, 12 or 14 into a 16-bit file, and do not say so."""

import sys
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

DEPTHS = (8, 10, 12, 14, 16)
_OTHER_BYTE = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


def is_deep(image: Image.Image) -> bool:
    return image.mode.startswith("I") or _raw_mode(image)[-4:-1] == ";16"


def _raw_mode(image: Image.Image) -> str:
    """How a colour image that has not been decoded yet lies in its file, such as "RGB;16B"."""
    tiles = getattr(image, "tile", None)
    if not tiles or image.format not in ("PNG", "TIFF") or image.mode not in ("RGB", "RGBA"):
        return ""
    arguments = tiles[0].args
    mode = str(arguments if isinstance(arguments, str) else arguments[0])
    return mode if mode.startswith("RGB") else ""


def values(image: Image.Image, file: IO[bytes] | None) -> NDArray[np.uint16]:
    """[H, W] or [H, W, 3]. The image must be deep."""
    if image.mode.startswith("I"):
        return np.asarray(image).clip(0, 65535).astype(np.uint16)
    # Pillow keeps only the high byte of a colour. Told the wrong byte order, it keeps the low one.
    mode = _raw_mode(image)
    swapped = mode[:-1] + _OTHER_BYTE[mode[-1]]

    def decoded(raw_mode: str) -> NDArray[np.uint16]:
        assert file is not None
        again: Any = Image.open(file)
        for number, tile in enumerate(again.tile):
            arguments = raw_mode if isinstance(tile.args, str) else (raw_mode, *tile.args[1:])
            again.tile[number] = tile._replace(args=arguments)
        return np.asarray(again)[..., :3].astype(np.uint16)

    return decoded(mode) * np.uint16(256) + decoded(swapped)


def depth_of(pixels: NDArray[Any]) -> int:
    """The fewest bits, of the usual numbers, that hold the brightest value."""
    brightest = int(pixels.max(initial=0))
    return next(depth for depth in DEPTHS if brightest < 2**depth)


def to_8_bits(pixels: NDArray[np.uint16], least_depth: int) -> NDArray[np.uint8]:
    """Given a dataset's depth as the least, its dark images are scaled like its bright ones."""
    step = (2 ** max(least_depth, depth_of(pixels)) - 1) / 255
    return (pixels / np.float32(step)).round().astype(np.uint8)
