"""A font in which a caption can be read, in whichever script it is."""

import contextlib
import functools
import threading
from typing import Any

from anyascii import anyascii
from PIL import ImageFont

# Pillow finds these by name in the font folders of Linux, macOS and Windows.
_SYSTEM_FONTS = (
    "DejaVuSans.ttf", "NotoSans-Regular.ttf", "NotoSansCJK-Regular.ttc", "Arial Unicode.ttf",
    "arial.ttf", "msyh.ttc", "malgun.ttf", "Nirmala.ttf",
)  # fmt: skip
_NO_GLYPH = "\U0010ffff"
_LONGEST = 80


def legible(caption: str, size: int) -> tuple[str, Any]:
    """The text to draw, and its font. A script that no font here has is spelt in Latin letters."""
    caption = " ".join(caption.split())
    if len(caption) > _LONGEST:
        caption = f"{caption[: _LONGEST - 13]}...{caption[-10:]}"
    if not caption.isascii():
        for name in _SYSTEM_FONTS:
            if all(_has_glyph(name, letter) for letter in caption):
                return caption, _font(name, size, threading.get_ident())
    return anyascii(caption), _font("", size, threading.get_ident())


@functools.lru_cache(64)
def _font(name: str, size: int, thread: int) -> Any:
    """Each thread has its own, as FreeType asks. With no name, it is Pillow's own font."""
    return ImageFont.truetype(name, size) if name else ImageFont.load_default(size)


@functools.cache
def _has_glyph(name: str, letter: str) -> bool:
    if not _is_installed(name):
        return False
    font = _font(name, 16, threading.get_ident())
    return bytes(font.getmask(letter)) != bytes(font.getmask(_NO_GLYPH))


@functools.cache
def _is_installed(name: str) -> bool:
    with contextlib.suppress(OSError):
        return ImageFont.truetype(name) is not None
    return False
