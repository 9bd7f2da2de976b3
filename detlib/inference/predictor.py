"""Detecting objects in a user's own images."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from detlib.config.families import conventions_of, merge_rules
from detlib.data.loader import Batch
from detlib.data.transforms import inference_input
from detlib.errors import BadImage
from detlib.inference.batching import detect_batches
from detlib.inference.inputs import image_files, is_one_image, is_path, pixels_of
from detlib.inference.loading import find_trained, load_trained, report_precision
from detlib.inference.result import Prediction
from detlib.inference.step import inference_step
from detlib.structures import pack_images, to_image_list
from detlib.structures.image_list import round_up
from detlib.utils.files import PathLike
from detlib.utils.parallel import ordered_map

_THREADS = 4
_WAITING_BATCHES = 8  # So many batches' worth of images may wait for others of their shape.
_Prepared = tuple[Tensor, tuple[int, int]]  # The resized pixels, and the original size.


class Predictor:
    """`Predictor(checkpoint)(images)`: detections, in the precision that the checkpoint recorded.

    `checkpoint` may be a run's folder, for its best weights. An image is a path, a PIL image, or a
    uint8 RGB array (H x W x 3) or tensor (3 x H x W).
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
        self.classes, self.source = trained.classes, trained.source
        self.precision = report_precision(self.cfg, self.strategy)
        self.step = inference_step(self.cfg, self.model, self.strategy)
        self._transform, self._batch_size = inference_input(self.cfg)

    def __call__(self, images: Any, progress: bool | None = None) -> Any:
        """A `Prediction` for one image; a list for a folder or several images.

        `progress` shows a bar; by default one appears on a terminal if the work takes a while.
        """
        if is_one_image(images):
            return next(self.stream([images]))
        items = [images] if is_path(images) else images
        if isinstance(items, Sequence):
            items = [found for item in items for found in _expanded(item)]
        total = len(items) if hasattr(items, "__len__") else None
        hidden = None if progress is None else not progress
        delay = 0 if progress else 1
        return list(tqdm(self.stream(items), total=total, unit="img", disable=hidden, delay=delay))

    def stream(self, images: Iterable[Any]) -> Iterator[Prediction]:
        """Predictions in the order of `images`, however many there are, in bounded memory.

        A file that cannot be read raises `BadImage`, after the predictions of all before it.
        """
        for outcome in self.outcomes(images):
            if isinstance(outcome, BadImage):
                raise outcome
            yield outcome

    def outcomes(self, images: Iterable[Any]) -> Iterator[Prediction | BadImage]:
        """Like `stream`, but a file that cannot be read has its error in its place."""
        threshold = self.cfg.MODEL.ROI_MASK_HEAD.POSTPROCESS_MASKS_THRESHOLD
        sizes: dict[int, tuple[int, int]] = {}
        done: dict[int, Prediction | BadImage] = {}

        def resized() -> Iterator[tuple[int, Tensor]]:
            for index, item in enumerate(self._prepared(images)):
                if isinstance(item, BadImage):
                    done[index] = item
                else:
                    pixels, sizes[index] = item
                    yield index, pixels

        following = 0
        batches, conventions = self._batches(resized()), conventions_of(self.cfg)
        for index, found in detect_batches(self.step, self.strategy, batches, conventions):
            found = found.resize(sizes.pop(index))
            done[index] = Prediction(
                found, self.classes, threshold, self.cfg.INPUT.BIT_DEPTH, merge_rules(self.cfg)
            )
            while following in done:
                yield done.pop(following)
                following += 1
        yield from done.values()  # These are the errors that came after the last prediction.

    def _batches(self, images: Iterable[tuple[int, Tensor]]) -> Iterator[Batch]:
        """Batches of equal padded shape, from numbered images."""
        multiple, size = self.cfg.DATALOADER.SIZE_DIVISIBILITY, self._batch_size
        waiting: dict[tuple[int, ...], dict[int, Tensor]] = {}

        def batch(shape: tuple[int, ...]) -> Batch:
            group = waiting.pop(shape)
            return Batch(
                pack_images(to_image_list(list(group.values()), multiple)), None, list(group)
            )

        for index, pixels in images:
            shape = tuple(round_up(side, multiple) for side in pixels.shape[1:])
            waiting.setdefault(shape, {})[index] = pixels
            if len(waiting[shape]) == size:
                yield batch(shape)
            oldest = next(iter(waiting), None)
            if oldest and index - next(iter(waiting[oldest])) >= size * _WAITING_BATCHES:
                yield batch(oldest)
        while waiting:
            yield batch(next(iter(waiting)))

    def _prepared(self, images: Iterable[Any]) -> Iterator[_Prepared | BadImage]:
        """Decode and resize in threads, a little ahead of the model."""
        depth = self.cfg.INPUT.BIT_DEPTH

        def prepare(image: Any) -> _Prepared | BadImage:
            try:
                pixels = pixels_of(image, depth)
            except BadImage as error:
                return error
            return self._transform(pixels, seed=0)[0], (pixels.size(2), pixels.size(1))

        if isinstance(images, Sequence) and len(images) == 1:
            yield prepare(images[0])
            return
        # A video reader may refill the same frame for its next item, so each is copied first.
        own = (x if is_path(x) else pixels_of(x, depth).clone() for x in images)
        with ThreadPoolExecutor(_THREADS) as pool:
            yield from ordered_map(pool, prepare, own, ahead=4 * _THREADS)


def _expanded(item: Any) -> Sequence[Any]:
    return image_files(item) if is_path(item) else [item]
