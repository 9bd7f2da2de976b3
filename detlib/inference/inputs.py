"""The kinds of thing that a user can predict on."""

import logging
import os
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from detlib.errors import DetlibError
from detlib.formats import deep_images, video
from detlib.formats.images import image_suffixes, read_image, to_tensor, upright_rgb
from detlib.utils.files import PathLike
from detlib.utils.paths import walk

logger = logging.getLogger(__name__)


def image_files(path: PathLike, videos: bool = False) -> list[Path]:
    """The file itself, or a folder's images at any depth, sorted. Hidden files are passed over.

    With `videos`, those count too, where PyAV is there to read them.
    """
    path = Path(path).expanduser()
    if not path.is_dir():
        if not path.exists():
            raise DetlibError(f"There is no image or folder at {path.absolute()}.")
        return [path]
    suffixes = (
        image_suffixes() | video.SUFFIXES
        if videos and video.can_read_videos()
        else image_suffixes()
    )
    files, others = [], Counter[str]()
    for file in walk(path):
        if file.suffix.lower() in suffixes:
            files.append(file)
        else:
            others[file.suffix.lower() or "with no suffix"] += 1
    kinds = ", ".join(f"{count} {suffix}" for suffix, count in others.most_common(10))
    if videos and others.keys() & video.SUFFIXES:
        kinds += " (videos need PyAV: pip install av)"
    if not files:
        detail = f", only other files: {kinds}" if others else ""
        raise DetlibError(f"The folder {path.absolute()} holds no images{detail}.")
    if others:
        logger.info("Passing over %d other files in %s: %s", others.total(), path, kinds)
    return files


def is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def is_one_image(value: Any) -> bool:
    if is_path(value):
        return not Path(value).expanduser().is_dir()
    if isinstance(value, np.ndarray | Tensor):
        return value.ndim != 4
    return isinstance(value, Image.Image | bytes) or not isinstance(value, Iterable)


def pixels_of(image: Any, bit_depth: int) -> Tensor:
    """[3, H, W] uint8 RGB on the CPU."""
    if is_path(image):
        if video.is_video(Path(image)):
            raise DetlibError(f"{image} is a video, whose frames Predictor.video gives.")
        return to_tensor(read_image(Path(image).expanduser(), None, bit_depth))
    if isinstance(image, Image.Image):
        return to_tensor(upright_rgb(image, None, bit_depth))
    if isinstance(image, Tensor) and image.dtype == torch.uint8 and image.dim() == 3:
        if image.size(0) in (1, 3) and image.numel():
            return image.cpu().expand(3, -1, -1)
    if isinstance(image, np.ndarray) and image.size and image.dtype in (np.uint8, np.uint16):
        channels = image[..., None] if image.ndim == 2 else image
        if channels.ndim == 3 and channels.shape[2] in (1, 3, 4):
            channels = channels[..., :3]
            if image.dtype == np.uint16:
                channels = deep_images.to_8_bits(channels, bit_depth)
            channels = np.require(channels, requirements=["C", "W"])
            return torch.from_numpy(channels).permute(2, 0, 1).expand(3, -1, -1)
    found = (
        f"{image.dtype} {list(image.shape)}" if hasattr(image, "shape") else type(image).__name__
    )
    raise DetlibError(
        "An image is a path, a PIL image, a uint8 or uint16 RGB array (H x W x 3) or a uint8 RGB "
        f"tensor (3 x H x W), not {found}."
    )
