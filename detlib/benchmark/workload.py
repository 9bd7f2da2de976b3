"""The real batches that every contender is timed on."""

from typing import Any

import torch

from detlib.config import Config
from detlib.data.build import image_sizes, training_loader
from detlib.data.from_config import open_datasets, with_classes
from detlib.data.loader import Batch, Loader, on_device
from detlib.errors import DetlibError


class Selection(torch.utils.data.Subset[Any]):
    """Some of a dataset's images."""

    def get_img_info(self, index: int) -> dict[str, Any]:
        dataset: Any = self.dataset
        return dataset.get_img_info(self.indices[index])


def open_dataset(cfg: Config) -> Any:
    """The first training set, or else the first test set."""
    cfg = cfg.derive({"DATASETS.TRAIN": (cfg.DATASETS.TRAIN or cfg.DATASETS.TEST)[:1]})
    return open_datasets(cfg, is_train=True)[0]


def select_images(cfg: Config, dataset: Any, count: int) -> Selection:
    """The first `count` images with objects: landscape ones, if the dataset is mostly that."""
    sizes = image_sizes(with_classes(cfg, dataset))
    landscape = sizes[:, 1] > sizes[:, 0]
    chosen = []
    for index in range(len(dataset)):
        if (landscape[index] or landscape.mean() < 0.5) and len(dataset[index][1]):
            chosen.append(index)
            if len(chosen) == count:
                break
    if not chosen:
        raise DetlibError("The benchmark needs images with objects, and the dataset has none.")
    return Selection(dataset, chosen)


def make_loader(
    cfg: Config, images: Selection, mode: str, size: int, bucketed: bool, least: int = 1
) -> Loader:
    """About one pass over `images`, or `least` batches, batched and padded as in a real run."""
    cfg = cfg.clone()
    cfg.set_values(
        {"SOLVER.IMS_PER_BATCH": size, "SOLVER.MAX_ITER": max(least, len(images) // size)}
    )
    if mode == "infer":
        inputs = cfg.INPUT
        inputs.update(MIN_SIZE_TRAIN=(inputs.MIN_SIZE_TEST,), MAX_SIZE_TRAIN=inputs.MAX_SIZE_TEST)
    return training_loader(cfg, [images], bucketed=bucketed and mode == "train")


def resident(loader: Loader, device: torch.device) -> list[Batch]:
    """The loader's batches, already on the device, so that loading is not timed."""
    return list(on_device(loader, device))
