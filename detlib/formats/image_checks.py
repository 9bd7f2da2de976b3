"""Checking many image files quickly, from their headers."""

import functools
import os
import zlib
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import IO, NamedTuple

from detlib.errors import BadImage
from detlib.formats import deep_images
from detlib.formats.images import Size, checked_frame, opened_image, tail_of
from detlib.utils.parallel import usable_cores
from detlib.utils.paths import Finder

_DEPTH_SAMPLES = 32
_COMPRESSED = ("AVIF", "JPEG", "JPEG2000", "MPO", "PNG", "WEBP")


class Header(NamedTuple):
    size: Size
    digest: int  # It is the same for copies of a file, and differs otherwise.
    is_deep: bool


def check_images(
    paths: list[str], stated: Sequence[Sequence[int]], decode: bool = False
) -> list[Header | str]:
    """Each image's header, or what is wrong with that or, with `decode`, anywhere in the file.

    A `stated` size of 0 is unknown. A path whose letter case is wrong is corrected in `paths`.
    """
    finder = Finder()
    for index, path in enumerate(paths):
        if not os.path.exists(path):
            paths[index] = str(finder.find(path))
    check, chunk = functools.partial(_check, decode=decode), 20 if decode else 1000
    if len(paths) < 5 * chunk:
        return list(map(check, paths, stated))
    with ProcessPoolExecutor(min(16, usable_cores())) as pool:  # Pillow parses in Python.
        return list(pool.map(check, paths, stated, chunksize=chunk))


def _check(path: str, stated: Sequence[int], decode: bool) -> Header | str:
    size = (stated[0], stated[1]) if all(stated) else None
    try:
        with opened_image(path) as (image, file):
            if image.mode == "F":
                raise BadImage(path, "holds floats, of no known range; save it in 8 or 16 bits")
            is_deep = deep_images.is_deep(image)
            size = checked_frame(image, path, size, file)[0]
            if decode:
                image.load()
            return Header(size, _digest(file, image.format in _COMPRESSED), is_deep)
    except BadImage as error:
        return str(error)


def _digest(file: IO[bytes], is_compressed: bool) -> int:
    """The length and a checksum.

    In a compressed file, any change shifts all that follows, so its middle and its end will do.
    """
    length = file.seek(0, os.SEEK_END)
    if is_compressed:
        file.seek(length // 2)
        return length << 32 | zlib.crc32(file.read(1024) + tail_of(file, 1024))
    file.seek(0)
    checksum = 0
    while block := file.read(2**20):
        checksum = zlib.crc32(block, checksum)
    return length << 32 | checksum


def bit_depth_of(paths: Sequence[str]) -> int:
    """The greatest depth among some of these deep images; 0 if there are none."""
    depth = 0
    for path in paths[:: max(1, len(paths) // _DEPTH_SAMPLES)]:
        with opened_image(path) as (image, file):
            depth = max(depth, deep_images.depth_of(deep_images.values(image, file)))
    return depth
