"""Loaders from a config."""

import bisect
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import ConcatDataset

from detlib import distributed
from detlib.config import Config, resolve
from detlib.data.annotated_dataset import AnnotatedDataset
from detlib.data.augmentation import Augmentation
from detlib.data.from_config import (
    check_trainable,
    open_datasets,
    record_training_data,
    settle,
    with_classes,
)
from detlib.data.loader import BatchMaker, Loader
from detlib.data.sampling import (
    BatchPlan,
    aspect_buckets,
    derive_seed,
    equal_shape_batches,
    repeat_factors,
    training_batches,
)
from detlib.data.transforms import build_transforms, inference_input
from detlib.errors import DetlibError
from detlib.graphs import detectors_can_be_captured
from detlib.structures.image_list import round_up

_LVIS_REPEAT_THRESHOLD = 0.001


class Concatenated(ConcatDataset[Any]):
    def get_img_info(self, index: int) -> dict[str, Any]:
        part = bisect.bisect_right(self.cumulative_sizes, index)
        dataset: Any = self.datasets[part]
        return dataset.get_img_info(index - (self.cumulative_sizes[part - 1] if part else 0))


def image_sizes(dataset: Any) -> NDArray[np.int64]:
    """[N, 2] heights and widths."""
    infos = map(dataset.get_img_info, range(len(dataset)))
    return np.array([(info["height"], info["width"]) for info in infos], np.int64)


def training_loader(
    cfg: Config,
    datasets: Sequence[Any],
    start_iter: int = 0,
    *,
    passes: int = 1,
    packed: bool = True,
    bucketed: bool = False,
    shard: tuple[int, int] = (0, 1),
    augment: Augmentation = None,
) -> Loader:
    """The batches from `start_iter` to `MAX_ITER`, each split into `passes` equal parts.

    With a `shard` (rank, processes), the batch is first split among the processes.
    `bucketed` pads to the few shapes that CUDA graphs need, not to each batch's largest image.
    """
    datasets = [with_classes(cfg, dataset) for dataset in datasets]
    dataset = datasets[0] if len(datasets) == 1 else Concatenated(datasets)
    transform, sizes = build_transforms(cfg, True), image_sizes(dataset)
    total, end = cfg.SOLVER.IMS_PER_BATCH, cfg.SOLVER.MAX_ITER
    rank, share = shard[0], total // shard[1]
    if total % (shard[1] * passes):
        raise DetlibError(
            f"SOLVER.IMS_PER_BATCH is {total}, which does not divide among {shard[1]} processes "
            f"with SOLVER.ACCUMULATE_STEPS {passes}."
        )
    grouping = cfg.DATALOADER.ASPECT_RATIO_GROUPING
    buckets = aspect_buckets(sizes, 2 * total if grouping else len(sizes) + 1)
    repeats = _repeats(cfg, datasets)

    @functools.cache
    def canvas(bucket: int, min_size: int, zoom: float) -> tuple[int, int]:
        members = np.unique(sizes[buckets == bucket], axis=0).tolist()
        height, width = np.max([transform.shape(h, w, min_size) for h, w in members], 0).tolist()
        return math.ceil(height * zoom), math.ceil(width * zoom)

    def plans() -> Iterator[BatchPlan]:
        batches = enumerate(training_batches(buckets, total, cfg.SEED, repeats))
        for iteration, batch in itertools.islice(batches, start_iter, end):
            all_seeds = transform.seeds_of_like_zoom(derive_seed(cfg.SEED, iteration), total)
            step = share // passes
            for start in range(rank * share, (rank + 1) * share, step):
                seeds = all_seeds[start : start + step]
                at_least = (0, 0)
                if bucketed:
                    at_least = canvas(buckets[batch[0]], *max(map(transform.room_for, seeds)))
                yield BatchPlan(batch[start : start + step], seeds, at_least)

    multiple = cfg.DATALOADER.SIZE_DIVISIBILITY
    maker = BatchMaker(
        dataset, transform, multiple, packed, True, bucketed, augment, cfg.INPUT.COPY_PASTE
    )
    return _loader(cfg, maker, plans, max(0, end - start_iter) * passes)


def _repeats(cfg: Config, datasets: Sequence[Any]) -> NDArray[np.float64] | None:
    threshold = cfg.DATALOADER.REPEAT_THRESHOLD
    if threshold < 0:
        is_lvis = any(isinstance(x, AnnotatedDataset) and x.annotations.coverage for x in datasets)
        threshold = _LVIS_REPEAT_THRESHOLD if is_lvis else 0
    if not threshold:
        return None
    images, labels, count = [], [], 0
    for dataset in datasets:
        data = dataset.annotations
        item_of = np.full(len(data.sizes), -1)
        item_of[dataset.indices] = np.arange(count, count + len(dataset))
        used = (item_of[data.images] >= 0) & ~data.crowds
        images.append(item_of[data.images[used]])
        labels.append(dataset.labels[used])
        count += len(dataset)
    return repeat_factors(np.concatenate(images), np.concatenate(labels), count, threshold)


def inference_loader(
    cfg: Config,
    dataset: Any,
    *,
    packed: bool = True,
    labelled: bool = False,
    shard: tuple[int, int] = (0, 1),
) -> Loader:
    """Every image once, over all shards. `TEST.IMS_PER_BATCH` is their total.

    Packed batches have targets only if `labelled`.
    """
    transform, size = build_transforms(cfg, False), cfg.TEST.IMS_PER_BATCH
    if packed and not labelled:
        transform, size = inference_input(cfg)
    multiple = cfg.DATALOADER.SIZE_DIVISIBILITY
    shapes = [transform.shape(height, width) for height, width in image_sizes(dataset).tolist()]
    padded = [(round_up(height, multiple), round_up(width, multiple)) for height, width in shapes]
    batches = equal_shape_batches(padded, max(1, size // shard[1]))
    plans = [BatchPlan(batch, batch) for batch in batches[shard[0] :: shard[1]]]
    maker = BatchMaker(with_classes(cfg, dataset), transform, multiple, packed, labelled)
    return _loader(cfg, maker, lambda: plans, len(plans))


def _loader(cfg: Config, maker: BatchMaker, plans: Any, length: int) -> Loader:
    pin = maker.packed and cfg.MODEL.DEVICE.startswith("cuda")
    return Loader(maker, plans, length, cfg.DATALOADER.NUM_WORKERS, pin)


def make_data_loader(
    cfg: Config,
    is_train: bool = True,
    is_distributed: bool = False,
    start_iter: int = 0,
    is_for_period: bool = False,
    augment: Augmentation = None,
) -> Any:
    """One loader for training, or a list with one for each test set.

    A batch is (ImageList of uint8 RGB, a BoxList for each image, their indices). With
    `is_for_period`, it is the loader of the one test set, not in a list.
    """
    datasets = open_datasets(cfg, is_train)
    shard = distributed.shard() if is_distributed else (0, 1)
    if is_train:
        cfg = settle(cfg)
        check_trainable(cfg, datasets)
        record_training_data(cfg, datasets)
        graphs = cfg.MODEL.CUDA_GRAPHS and detectors_can_be_captured(torch.device(cfg.MODEL.DEVICE))
        return training_loader(
            cfg, datasets, start_iter, packed=False, bucketed=graphs, shard=shard, augment=augment
        )
    cfg = resolve(cfg)
    loaders = [inference_loader(cfg, dataset, packed=False, shard=shard) for dataset in datasets]
    if is_for_period and len(loaders) != 1:
        raise DetlibError(f"is_for_period needs one test set, and there are {len(loaders)}.")
    return loaders[0] if is_for_period else loaders
