"""Running a model over batches."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from detlib.data.loader import Batch, on_device
from detlib.errors import NonFiniteError
from detlib.precision import Strategy
from detlib.structures import BoxList, Detections, Images, unpack_detections
from detlib.utils.devices import fetch_later


def detect_batches(
    step: Callable[[Images], Detections], strategy: Strategy, batches: Iterable[Batch]
) -> Iterator[tuple[int, BoxList]]:
    """Each image's index and detections, at input scale, on the CPU.

    The device works on one batch while the caller handles the one before.
    """

    def finish(indices: list[int], fetch: Callable[[], Any]) -> Iterable[tuple[int, BoxList]]:
        detections, sizes = fetch()
        try:
            return zip(indices, unpack_detections(detections, sizes.tolist()), strict=True)
        except NonFiniteError as error:
            raise NonFiniteError(
                f"The network's output is NaN or infinite under DTYPE {strategy.name} on "
                f"{strategy.device}. If DTYPE float32 works, the values do not fit this precision."
            ) from error

    pending = None
    for images, _, indices in on_device(batches, strategy.device):
        launched = indices, fetch_later((step(images), images.sizes), strategy.device)
        if pending:
            yield from finish(*pending)
        pending = launched
    if pending:
        yield from finish(*pending)
