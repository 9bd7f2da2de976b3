"""The datasets that a config names: read, checked, split and numbered."""

import copy
import hashlib
import logging
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from detlib.config import Config, detector_name, num_classes
from detlib.config.catalog import DatasetSpec, dataset_entries, holds_out, locate_dataset
from detlib.config.resolver import resolve, resolved_with
from detlib.data import datasets as built_in
from detlib.data.annotated_dataset import AnnotatedDataset
from detlib.data.user_dataset import UserDataset
from detlib.errors import DataProblems, DetlibError
from detlib.pretrained.weights_file import WeightsFile

logger = logging.getLogger(__name__)

_FEWEST_TO_SPLIT = 10


def open_datasets(cfg: Config, is_train: bool) -> list[Any]:
    """Read and check `DATASETS.TRAIN` or `DATASETS.TEST`. The config need not be resolved."""
    return open_splits(cfg, [is_train])[0]


def open_splits(cfg: Config, splits: Sequence[bool], decode: bool = False) -> list[list[Any]]:
    """`open_datasets` for each `is_train` in `splits`, with one error for all their problems."""
    if any(splits) and not cfg.DATASETS.TRAIN:
        raise DetlibError("DATASETS.TRAIN is empty. Set it to a COCO JSON file or a catalog name.")
    specs = [[locate_dataset(cfg, e) for e in dataset_entries(cfg, split)] for split in splits]
    for spec in (spec for group in specs for spec in group):
        spec.check()
    problems: dict[str, list[str]] = {}

    def attempt(spec: DatasetSpec, is_train: bool) -> Any:
        try:
            return _open(cfg, spec, is_train, decode)
        except DataProblems as error:
            problems.update(error.problems)
        except DetlibError as error:
            if not problems:
                raise
            problems[spec.entry] = [str(error)]

    opened = [
        [attempt(s, split) for s in group] for split, group in zip(splits, specs, strict=True)
    ]
    if problems:
        raise DataProblems(problems, complete=decode)
    return opened


def _open(cfg: Config, spec: DatasetSpec, is_train: bool, decode: bool) -> Any:
    if not isinstance(spec.factory, str):
        if holds_out(cfg):
            raise DetlibError(
                f"DATASETS.HOLD_OUT cannot split {spec.name}, which is a class of your own. "
                "Set DATASETS.TEST, or DATASETS.HOLD_OUT 0."
            )
        key = ("dataset", spec.entry, spec.factory)
        return copy.copy(cfg.sources.once(key, lambda: UserDataset(spec.factory, spec.args)))

    def open_and_check() -> AnnotatedDataset:
        factory = getattr(built_in, spec.factory)
        return factory(**spec.args, decode=decode, annotations=spec.annotations(cfg))

    # Each use gets a copy of its own, in which to choose images and number classes.
    key = ("dataset", spec.entry, (decode, cfg.DATASETS.FIELDS))
    dataset = copy.copy(cfg.sources.once(key, open_and_check))
    dataset.with_masks, dataset.with_keypoints = cfg.MODEL.MASK_ON, cfg.MODEL.KEYPOINT_ON
    if is_train:
        cfg.sources.once(("gaps reported", spec.entry), dataset.report_training_gaps)
    if is_train and spec.in_catalog and spec.name.startswith("keypoints_coco_"):
        # Half of these images show nobody, and upstream's schedules count on their absence.
        dataset.keep_images_with((dataset.annotations.keypoints[..., 2] > 0).sum(1), 10)
        logger.info(
            "%s: using the %d images with 10 or more labelled keypoints", spec.name, len(dataset)
        )
    if holds_out(cfg):
        _split(dataset, cfg.DATASETS.HOLD_OUT, is_train)
    return dataset


def _split(dataset: AnnotatedDataset, share: float, is_train: bool) -> None:
    """An image's name alone decides its side, so it keeps that side when the file grows."""
    names = dataset.annotations.file_names
    held = np.array([_draw(names[index]) < share for index in dataset.indices], bool)
    if len(held) >= _FEWEST_TO_SPLIT and 0 < held.sum() < len(held):
        dataset.indices = dataset.indices[held != is_train]
        dataset.part = "" if is_train else "held_out"
    elif not is_train:
        dataset.part = "trained_on"
        logger.warning(
            "%s has too few images to hold any out, so the scores are those of training images.",
            dataset.annotations.path,
        )


def _draw(name: str) -> float:
    """From 0 to 1. Roboflow's augmented copies of one photograph differ only after `.rf.`."""
    photograph = name.replace("\\", "/").partition(".rf.")[0]
    digest = hashlib.sha256(photograph.encode(errors="replace")).digest()
    return int.from_bytes(digest[:4], "big") / 2**32


def settle(cfg: Config, weights: WeightsFile | None = None) -> Config:
    """`resolve`, and with `SOLVER.MAX_ITER 0` also the number of steps that suits the data.

    Nothing that is built from the result reads a file that has been read for it.
    """
    cfg = resolve(cfg, weights)
    solver = cfg.SOLVER
    if solver.MAX_ITER:
        return cfg
    images = sum(map(len, open_datasets(cfg, is_train=True)))
    steps = max(solver.MIN_ITER, math.ceil(solver.EPOCHS * images / solver.IMS_PER_BATCH))
    return resolved_with(cfg, {"SOLVER.MAX_ITER": steps})


def check_trainable(cfg: Config, training_sets: Sequence[Any]) -> None:
    """For a resolved config. A head that nothing trains would still predict, at random."""
    if all(isinstance(dataset, AnnotatedDataset) for dataset in training_sets):
        found = [dataset.annotations for dataset in training_sets]
        if not any(len(data.boxes) for data in found):
            raise DetlibError(f"{found[0].path} has no annotations, so there is nothing to learn.")
        for key, things, present in (
            ("MASK_ON", "masks", any(data.masks.any for data in found)),
            ("KEYPOINT_ON", "keypoints", any(data.keypoints.any() for data in found)),
        ):
            if cfg.MODEL[key] and not present:
                raise DetlibError(
                    f"MODEL.{key} is True, but the training data has no {things}. "
                    f"Set MODEL.{key} False to train without them."
                )


def with_classes(cfg: Config, dataset: Any) -> Any:
    """Number a dataset's classes and keypoints as a resolved config does."""
    model = cfg.MODEL
    if isinstance(dataset, UserDataset):
        dataset.use_classes(
            model.CLASS_NAMES or [str(label) for label in range(1, num_classes(cfg))]
        )
    elif isinstance(dataset, AnnotatedDataset):
        if model.CLASS_NAMES and detector_name(cfg) != "ProposalNetwork":
            dataset.use_classes(model.CLASS_NAMES)
        if model.KEYPOINT_ON:
            dataset.use_keypoints(model.KEYPOINT_NAMES, model.ROI_KEYPOINT_HEAD.NUM_CLASSES)
    return dataset
