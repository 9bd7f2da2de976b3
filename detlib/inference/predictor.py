"""Detecting objects in a user's own images."""

import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from tqdm import tqdm

from detlib.data.images import read_image, to_tensor
from detlib.data.loader import Batch
from detlib.data.transforms import inference_input
from detlib.errors import DetlibError
from detlib.inference.batching import detect_batches
from detlib.inference.loading import find_trained, load_trained, report_precision
from detlib.inference.result import Prediction
from detlib.inference.step import inference_step
from detlib.structures import pack_images, to_image_list
from detlib.structures.image_list import round_up
from detlib.utils.files import PathLike
from detlib.utils.parallel import ordered_map

_SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm"}
_THREADS = 4
_WAITING_BATCHES = 8  # how many batches' worth of images may wait for others of their shape


def image_files(path: PathLike) -> list[Path]:
    """The file itself, or a folder's images at any depth, sorted. Hidden files are passed over."""
    path = Path(path).expanduser()
    if not path.is_dir():
        if not path.exists():
            raise DetlibError(f"There is no image or folder at {path.absolute()}.")
        return [path]
    files = sorted(
        file
        for file in path.rglob("*")
        if file.suffix.lower() in _SUFFIXES
        and file.is_file()
        and not any(part.startswith(".") for part in file.relative_to(path).parts)
    )
    if not files:
        raise DetlibError(f"The folder {path.absolute()} holds no images.")
    return files


class Predictor:
    """`Predictor(checkpoint)(images)`: detections, in the precision that the checkpoint recorded.

    An image is a path, a PIL image, or a uint8 RGB array (H x W x 3) or tensor (3 x H x W).
    """

    def __init__(
        self,
        checkpoint: PathLike,
        config_file: PathLike | None = None,
        overrides: Sequence[Any] = (),
        *,
        dtype: str | None = None,
        device: str | torch.device | None = None,
    ) -> None:
        """`overrides` are KEY VALUE pairs; `dtype` and `device` are short for two of them."""
        overrides = [*overrides, *(("DTYPE", dtype) if dtype else ())]
        overrides += ["MODEL.DEVICE", str(device)] if device else []
        trained = load_trained(*find_trained(checkpoint, config_file, overrides))
        self.cfg, self.model, self.strategy = trained.cfg, trained.model, trained.strategy
        self.classes = trained.classes
        self.precision = report_precision(self.cfg, self.strategy)
        self.step = inference_step(self.cfg, self.model, self.strategy)
        self._transform, self._batch_size = inference_input(self.cfg)

    def __call__(self, images: Any, progress: bool | None = None) -> Any:
        """A `Prediction` for one image; a list for a folder or several images.

        `progress` shows a bar; by default one appears on a terminal if the work takes a while.
        """
        if _is_one_image(images):
            return next(self.stream([images]))
        items = [images] if isinstance(images, str | os.PathLike) else images
        if isinstance(items, Sequence):
            items = [found for item in items for found in _expanded(item)]
        total = len(items) if hasattr(items, "__len__") else None
        hidden = None if progress is None else not progress
        delay = 0 if progress else 1
        return list(tqdm(self.stream(items), total=total, unit="img", disable=hidden, delay=delay))

    def stream(self, images: Iterable[Any]) -> Iterator[Prediction]:
        """Predictions in the order of `images`, however many there are, in bounded memory."""
        threshold = self.cfg.MODEL.ROI_MASK_HEAD.POSTPROCESS_MASKS_THRESHOLD
        sizes: dict[int, tuple[int, int]] = {}
        done: dict[int, Prediction] = {}
        following = 0
        for index, found in detect_batches(self.step, self.strategy, self._batches(images, sizes)):
            done[index] = Prediction(found.resize(sizes.pop(index)), self.classes, threshold)
            while following in done:
                yield done.pop(following)
                following += 1

    def _batches(self, images: Iterable[Any], sizes: dict[int, tuple[int, int]]) -> Iterator[Batch]:
        """Batches of equal padded shape; each image's original size goes into `sizes`."""
        multiple, size = self.cfg.DATALOADER.SIZE_DIVISIBILITY, self._batch_size
        waiting: dict[tuple[int, ...], dict[int, Tensor]] = {}

        def batch(shape: tuple[int, ...]) -> Batch:
            group = waiting.pop(shape)
            return Batch(
                pack_images(to_image_list(list(group.values()), multiple)), None, list(group)
            )

        for index, (pixels, sizes[index]) in enumerate(self._prepared(images)):
            shape = tuple(round_up(side, multiple) for side in pixels.shape[1:])
            waiting.setdefault(shape, {})[index] = pixels
            if len(waiting[shape]) == size:
                yield batch(shape)
            oldest = next(iter(waiting), None)
            if oldest and index - next(iter(waiting[oldest])) >= size * _WAITING_BATCHES:
                yield batch(oldest)
        while waiting:
            yield batch(next(iter(waiting)))

    def _prepared(self, images: Iterable[Any]) -> Iterator[tuple[Tensor, tuple[int, int]]]:
        """Decode and resize in threads, a little ahead of the model."""

        def prepare(image: Any) -> tuple[Tensor, tuple[int, int]]:
            pixels = _pixels(image)
            return self._transform(pixels, seed=0)[0], (pixels.size(2), pixels.size(1))

        if isinstance(images, Sequence) and len(images) == 1:
            yield prepare(images[0])
            return
        # A video reader may refill the same frame for its next item, so each is copied first.
        own = (x if isinstance(x, str | os.PathLike) else _pixels(x).clone() for x in images)
        with ThreadPoolExecutor(_THREADS) as pool:
            yield from ordered_map(pool, prepare, own, ahead=4 * _THREADS)


def _is_one_image(value: Any) -> bool:
    if isinstance(value, str | os.PathLike):
        return not Path(value).expanduser().is_dir()
    if isinstance(value, np.ndarray | Tensor):
        return value.ndim != 4
    return isinstance(value, Image.Image | bytes) or not isinstance(value, Iterable)


def _expanded(item: Any) -> Sequence[Any]:
    return image_files(item) if isinstance(item, str | os.PathLike) else [item]


def _pixels(image: Any) -> Tensor:
    """[3, H, W] uint8 RGB on the CPU."""
    if isinstance(image, str | os.PathLike):
        return to_tensor(read_image(Path(image).expanduser()))
    if isinstance(image, Image.Image):
        return to_tensor(ImageOps.exif_transpose(image))
    if isinstance(image, Tensor) and image.dtype == torch.uint8 and image.dim() == 3:
        if image.size(0) in (1, 3) and image.numel():
            return image.cpu().expand(3, -1, -1)
    if isinstance(image, np.ndarray) and image.size:
        if image.dtype == np.uint8 and image.ndim == 3 and image.shape[2] in (1, 3, 4):
            channels = np.require(image[..., :3], requirements=["C", "W"])
            return torch.from_numpy(channels).permute(2, 0, 1).expand(3, -1, -1)
        if image.dtype in (np.uint8, np.uint16) and image.ndim == 2:
            return to_tensor(Image.fromarray(image))
    found = (
        f"{image.dtype} {list(image.shape)}" if hasattr(image, "shape") else type(image).__name__
    )
    raise DetlibError(
        "An image is a path, a PIL image, a uint8 RGB array (H x W x 3) or a uint8 RGB tensor "
        f"(3 x H x W), not {found}."
    )
