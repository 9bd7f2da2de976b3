"""Running a model over batches."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from detlib.data.loader import Batch, on_device
from detlib.errors import NonFiniteError
from detlib.precision import Strategy
from detlib.structures import BoxList, Detections, Images, unpack_detections
from detlib.structures.conventions import UPSTREAM, Conventions
from detlib.utils.devices import fetch_later


def detect_batches(
    step: Callable[[Images], Detections],
    strategy: Strategy,
    batches: Iterable[Batch],
    conventions: Conventions = UPSTREAM,
) -> Iterator[tuple[int, BoxList]]:
    """Each image's index and detections, at input scale, on the CPU.

    The device works on one batch while the caller handles the one before.
    """

    def finish(indices: list[int], fetch: Callable[[], Any]) -> Iterable[tuple[int, BoxList]]:
        detections, sizes = fetch()
        try:
            return zip(
                indices, unpack_detections(detections, sizes.tolist(), conventions), strict=False
            )
        except NonFiniteError as error:
            raise NonFiniteError(
                f"The network's output is NaN or infinite under DTYPE {strategy.name} on "
                f"{strategy.device}. If DTYPE float32 works, the values do not fit this precision."
            ) from error

    pending = None
    replayed: dict[torch.Size, int] = {}  # For each shape, the batch size that has a graph.
    for images, _, indices in on_device(batches, strategy.device):
        # A graph on a full batch is quicker than eager calls on part of one.
        shape, replays = images.pixels.shape[1:], getattr(step, "replays", 0)
        images = _filled_to(images, replayed.get(shape, 0))
        launched = indices, fetch_later((step(images), images.sizes), strategy.device)
        if getattr(step, "replays", 0) > replays:
            replayed[shape] = len(images.sizes)
        if pending:
            yield from finish(*pending)
        pending = launched
    if pending:
        yield from finish(*pending)


def _filled_to(images: Images, size: int) -> Images:
    """The batch with its last image repeated."""
    if size <= len(images.sizes):
        return images
    rows = torch.arange(size, device=images.sizes.device).clamp(max=len(images.sizes) - 1)
    pixels = images.pixels.permute(0, 2, 3, 1).index_select(0, rows).permute(0, 3, 1, 2)
    return Images(pixels, images.sizes.index_select(0, rows))
