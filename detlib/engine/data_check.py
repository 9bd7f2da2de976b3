"""Checking datasets without training, and drawing some of their labels."""

import logging
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from detlib.config import Config, resolve
from detlib.config.catalog import dataset_names
from detlib.data.copies import copies_of
from detlib.data.from_config import open_splits, with_classes
from detlib.data.record import identity_of, source_of
from detlib.errors import DetlibError, bullets
from detlib.utils.outputs import Outputs
from detlib.visualization.dataset_samples import as_jpeg, labelled_picture, spread

logger = logging.getLogger(__name__)


def check_data(cfg: Config, output: Path, samples: int = 8) -> None:
    """Training's checks with every image decoded; `output` gets `samples` pictures of each set."""
    if not cfg.DATASETS.TRAIN and not cfg.DATASETS.TEST:
        raise DetlibError("Name a dataset to check, or a config file that does.")
    cfg = cfg.clone()
    cfg.set_values({"DATASETS.HOLD_OUT": 0, "MODEL.WEIGHT": "", "MODEL.DEVICE": "cpu"})
    # All labels are checked and drawn, whichever heads the model has.
    labels = cfg.derive({"MODEL.MASK_ON": True, "MODEL.KEYPOINT_ON": True})
    splits = [True, False] if cfg.DATASETS.TRAIN else [False]
    groups = open_splits(labels, splits, decode=True)
    cfg = resolve(cfg)
    outputs, pictures, origins = Outputs(output, moves="results"), {}, {}
    for is_train, datasets in zip(splits, groups, strict=True):
        for name, dataset in zip(dataset_names(cfg, is_train), datasets, strict=True):
            _summarise(name, with_classes(cfg, dataset))
            folder, origin = f"{'train' if is_train else 'test'}/{name}", identity_of(dataset)
            for number, index in enumerate(spread(len(dataset), max(0, samples)), 1):
                stem = Path(dataset.get_img_info(index)["file_name"].replace("\\", "/")).stem
                picture = f"{folder}/{number}-{stem[:50]}.jpg"
                pictures[picture], origins[picture] = (dataset, index), origin
    if len(groups) == 2:
        _report_overlap(*groups)
    outputs.claim(origins)
    for picture, (dataset, index) in pictures.items():
        outputs.write(picture, as_jpeg(labelled_picture(dataset, index)))
    logger.info("The data can be used. Pictures of its labels are in %s", output.absolute())


def _summarise(name: str, dataset: Any) -> None:
    data, counts = dataset.annotations, Counter(dataset.labels.tolist())
    classes = [f"{text}: {counts[label]}" for label, text in enumerate(dataset.classes, 1)]
    logger.info(
        "%s: %d images, %d of them without objects; %d objects, %d with a mask and %d with "
        "keypoints. By class:%s",
        name,
        len(data.sizes),
        len(data.sizes) - len(np.unique(data.images)),
        len(data.boxes),
        data.masks.present.sum(),
        data.keypoints.any((1, 2)).sum(),
        bullets(classes, 100),
    )


def _report_overlap(trained: list[Any], tested: list[Any]) -> None:
    for dataset, items in zip(tested, copies_of(trained, tested), strict=True):
        if len(items):
            logger.warning(
                "%d test images of %s, or copies of them, are also trained on:%s",
                len(items),
                source_of(dataset),
                bullets([dataset.get_img_info(item)["file_name"] for item in items]),
            )
