"""From images of any size to their detections, in order and in bounded memory."""

import collections
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from torch import Tensor

from detlib.config import Config, conventions_of
from detlib.data.loader import Batch
from detlib.data.transforms import inference_input
from detlib.errors import BadImage
from detlib.inference.batching import detect_batches
from detlib.inference.inputs import is_path
from detlib.inference.tiles import Tiling
from detlib.precision import Strategy
from detlib.structures import BoxList, Detections, Images, pack_images, to_image_list
from detlib.structures.image_list import round_up
from detlib.utils.parallel import ordered_map

_THREADS = 4
_WAITING_BATCHES = 8  # So many batches' worth of images may wait for others of their shape.

Item = TypeVar("Item")
_Prepared = tuple[Tensor, tuple[int, int]]  # The resized pixels, and the original size.


def _path_or_number(number: int, item: Any) -> str:
    return str(item) if is_path(item) else f"number {number}"


class Pipeline:
    """Reads and resizes in threads, batches by shape, and cuts tiles if `TEST.TILE` is set."""

    def __init__(
        self, cfg: Config, step: Callable[[Images], Detections], strategy: Strategy
    ) -> None:
        self._cfg, self._step, self._strategy = cfg, step, strategy
        self._transform, self._batch_size = inference_input(cfg)

    def __call__(
        self,
        items: Iterable[Item],
        read: Callable[[Item], Tensor],
        name_of: Callable[[int, Item], str] = _path_or_number,
    ) -> Iterator[BoxList | BadImage]:
        """For each item, detections in the pixels that `read` gives, or why it cannot be read.

        `name_of` takes an item's number and the item, and says what an error should call it.
        """
        if self._cfg.TEST.TILE:
            return self._tiled(items, read, name_of)
        return self._whole(items, read)

    def _whole(
        self, items: Iterable[Item], read: Callable[[Item], Tensor]
    ) -> Iterator[BoxList | BadImage]:
        sizes: dict[int, tuple[int, int]] = {}
        done: dict[int, BoxList | BadImage] = {}

        def resized() -> Iterator[tuple[int, Tensor]]:
            for index, item in enumerate(self._prepared(items, read)):
                if isinstance(item, BadImage):
                    done[index] = item
                else:
                    pixels, sizes[index] = item
                    yield index, pixels

        following = 0
        batches, conventions = self._batches(resized()), conventions_of(self._cfg)
        for index, found in detect_batches(self._step, self._strategy, batches, conventions):
            done[index] = found.resize(sizes.pop(index))
            while following in done:
                yield done.pop(following)
                following += 1
        yield from done.values()  # These are the errors that came after the last detections.

    def _tiled(
        self,
        items: Iterable[Item],
        read: Callable[[Item], Tensor],
        name_of: Callable[[int, Item], str],
    ) -> Iterator[BoxList | BadImage]:
        """Large images are read one at a time, and tiles of several may share a batch."""
        waiting: collections.deque[Tiling | BadImage] = collections.deque()

        def tiles() -> Iterator[Tensor]:
            for number, item in enumerate(items, 1):
                try:
                    pixels = read(item)
                    size = pixels.size(2), pixels.size(1)
                    tiling = Tiling(size, self._cfg.TEST.TILE, name_of(number, item))
                except BadImage as error:
                    waiting.append(error)
                    continue
                waiting.append(tiling)
                for left, top, right, bottom in tiling.windows:
                    yield pixels[:, top:bottom, left:right]

        parts: list[Any] = []
        for found in self._whole(tiles(), lambda tile: tile):
            while isinstance(first := waiting[0], BadImage):
                waiting.popleft()
                yield first
            parts.append(found)
            if len(parts) == len(first.windows):
                waiting.popleft()
                yield first.join(parts)
                parts = []
        yield from (error for error in waiting if isinstance(error, BadImage))

    def _batches(self, images: Iterable[tuple[int, Tensor]]) -> Iterator[Batch]:
        """Batches of equal padded shape, from numbered images."""
        multiple, size = self._cfg.DATALOADER.SIZE_DIVISIBILITY, self._batch_size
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

    def _prepared(
        self, items: Iterable[Item], read: Callable[[Item], Tensor]
    ) -> Iterator[_Prepared | BadImage]:
        """Decode and resize in threads, a little ahead of the model."""

        def prepare(item: Item) -> _Prepared | BadImage:
            try:
                pixels = read(item)
            except BadImage as error:
                return error
            return self._transform(pixels, seed=0)[0], (pixels.size(2), pixels.size(1))

        if isinstance(items, Sequence) and len(items) == 1:
            yield prepare(items[0])
            return
        with ThreadPoolExecutor(_THREADS) as pool:
            yield from ordered_map(pool, prepare, items, ahead=4 * _THREADS)
