"""Running batch plans in worker processes."""

import os
import pickle
import shutil
import signal
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from detlib.data.sampling import BatchPlan
from detlib.data.transforms import Transform
from detlib.errors import DetlibError
from detlib.structures import Images, Targets, map_tensors, pack_images, pack_targets, to_image_list

_SHARED = "/dev/shm"


class Batch(NamedTuple):
    images: Images
    targets: Targets | None
    indices: list[int]


class _ByValue:
    """Goes from a worker through its pipe, not shared memory, and arrives as what it holds."""

    def __init__(self, value: Any) -> None:
        self.pickled = pickle.dumps(value)

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self.pickled,)


def _for_sending(batch: Any) -> Any:
    """Each tensor in shared memory takes a file descriptor, and containers have only 64 MiB."""
    worker = torch.utils.data.get_worker_info()
    if worker is None or isinstance(batch, DetlibError):
        return batch
    packed = isinstance(batch, Batch)
    size = (batch.images.pixels if packed else batch[0].tensors).nbytes
    if os.path.isdir(_SHARED) and shutil.disk_usage(_SHARED).free < 4 * worker.num_workers * size:
        return _ByValue(batch)
    return batch if packed else (batch[0], _ByValue(batch[1]), batch[2])


@dataclass
class BatchMaker(torch.utils.data.Dataset[Any]):
    """Turns a plan into a `Batch` if `packed`, else into (ImageList, BoxLists, indices)."""

    dataset: Any
    transform: Transform
    size_divisibility: int
    packed: bool = True
    with_targets: bool = True
    bucketed: bool = False

    def __getitem__(self, plan: BatchPlan) -> Any:
        try:
            samples = [
                self._sample(index, seed)
                for index, seed in zip(plan.indices, plan.seeds, strict=True)
            ]
            pixels, targets = zip(*samples, strict=True)
            images = to_image_list(pixels, self.size_divisibility, plan.at_least)
            if not self.packed:
                return images, targets, tuple(plan.indices)
            packed = pack_targets(targets, self.bucketed) if self.with_targets else None
            return Batch(pack_images(images), packed, plan.indices)
        except DetlibError as error:
            return error  # raised here, it would reach the user wrapped in a traceback

    def _sample(self, index: int, seed: int) -> tuple[Any, Any]:
        image, target = self.dataset[index][:2]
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
        for batch in torch.utils.data.DataLoader(
            self.maker,
            batch_size=None,
            sampler=self.plans(),
            num_workers=min(self.workers, self.length, _usable_cores()),
            collate_fn=_for_sending,
            pin_memory=self.pin,
            worker_init_fn=_obey_only_the_parent,
            generator=torch.Generator(),  # leaves the global one alone
        ):
            if isinstance(batch, DetlibError):
                raise batch
            yield batch


def on_device(batches: Iterable[Batch], device: torch.device) -> Generator[Batch, None, None]:
    """Move batches to `device`. On a GPU the copy runs beside the step that is in flight."""
    if device.type != "cuda":
        yield from batches
        return
    copies = torch.cuda.Stream(device)
    for batch in batches:
        with torch.cuda.stream(copies):
            moved = map_tensors(lambda x: x.to(device, non_blocking=True), batch)
        torch.cuda.current_stream(device).wait_stream(copies)
        map_tensors(lambda x: x.record_stream(torch.cuda.current_stream(device)), moved)
        yield moved


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _obey_only_the_parent(_: int) -> None:
    """Terminals and schedulers signal every process. The trainer needs workers until it saves."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if not hasattr(signal, "sigwaitinfo"):
        return
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

    def wait() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != os.getppid():
            pass
        os._exit(0)

    threading.Thread(target=wait, daemon=True).start()
