"""Running batch plans in worker processes."""

import random
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from detlib.data.augmentation import Augmentation, augment, keeping_random_state, seed_everything
from detlib.data.copy_paste import copy_paste, takes_pasted_objects
from detlib.data.sampling import BatchPlan
from detlib.data.transforms import Transform
from detlib.data.workers import for_sending, started
from detlib.errors import DetlibError
from detlib.structures import Images, Targets, pack_images, pack_targets, to_image_list
from detlib.utils.devices import side_stream
from detlib.utils.parallel import usable_cores
from detlib.utils.signals import worker_setup
from detlib.utils.tensors import map_tensors


class Batch(NamedTuple):
    images: Images
    targets: Targets | None
    indices: list[int]


@dataclass
class BatchMaker(torch.utils.data.Dataset[Any]):
    """Turns a plan into a `Batch` if `packed`, else into (ImageList, BoxLists, indices)."""

    dataset: Any
    transform: Transform
    size_divisibility: int
    packed: bool = True
    with_targets: bool = True
    bucketed: bool = False
    augmentation: Augmentation = None
    paste_chance: float = 0.0

    def __getitem__(self, plan: BatchPlan) -> Any:
        try:
            with keeping_random_state():
                samples = list(map(self._sample, plan.indices, plan.seeds))
            pixels, targets = zip(*samples, strict=True)
            images = to_image_list(pixels, self.size_divisibility, plan.at_least)
            if not self.packed:
                return images, targets, tuple(plan.indices)
            canvas = images.tensors.shape[2:]
            packed = pack_targets(targets, self.bucketed, canvas) if self.with_targets else None
            return Batch(pack_images(images), packed, plan.indices)
        except DetlibError as error:
            return error  # Raised here, it would reach the user wrapped in a traceback.

    def _sample(self, index: int, seed: int) -> tuple[Any, Any]:
        sample, rng = self._transformed(index, seed), random.Random(seed + 2)
        if rng.random() < self.paste_chance and takes_pasted_objects(sample[1]):
            donor = self._transformed(rng.randrange(len(self.dataset)), rng.getrandbits(62))
            return copy_paste(sample, donor, rng)
        return sample

    def _transformed(self, index: int, seed: int) -> tuple[Any, Any]:
        seed_everything(seed)
        image, target = augment(self.augmentation, *self.dataset[index][:2])
        return self.transform(image, target, seed)


@dataclass
class Loader:
    """Iterates over the batches that `plans()` lists."""

    maker: BatchMaker
    plans: Callable[[], Iterable[BatchPlan]]
    length: int
    workers: int
    pin: bool

    @property
    def dataset(self) -> Any:
        return self.maker.dataset

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Any]:
        workers = min(self.workers, self.length, usable_cores())
        loader = torch.utils.data.DataLoader(
            self.maker,
            batch_size=None,
            sampler=self.plans(),
            num_workers=workers,
            collate_fn=for_sending,
            pin_memory=self.pin,
            worker_init_fn=worker_setup() if workers else None,
            generator=torch.Generator(),  # This leaves the global one alone.
        )
        for batch in started(loader):
            if isinstance(batch, DetlibError):
                raise batch
            yield batch


def on_device(batches: Iterable[Batch], device: torch.device) -> Generator[Batch, None, None]:
    """Move batches to `device`. On a GPU the copy runs beside the step that is in flight."""
    if device.type != "cuda":
        yield from batches
        return
    copies = side_stream(device, "batches")
    for batch in batches:
        with torch.cuda.stream(copies):
            moved = map_tensors(lambda x: x.to(device, non_blocking=True), batch)
        torch.cuda.current_stream(device).wait_stream(copies)
        map_tensors(lambda x: x.record_stream(torch.cuda.current_stream(device)), moved)
        yield moved
