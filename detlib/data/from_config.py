"""The datasets that a config names: read, checked, split and numbered."""

import copy
import logging
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from detlib.config import Config, detector_name, num_classes
from detlib.config.catalog import DatasetSpec, dataset_entries, holds_out, locate_dataset
from detlib.config.classes import HEADS, training_annotations
from detlib.config.resolver import resolve, resolved_with
from detlib.config.weights import describe_weights
from detlib.data import datasets as built_in
from detlib.data import record
from detlib.data.annotated_dataset import AnnotatedDataset
from detlib.data.copies import copies_of
from detlib.data.hold_out import choose_held_out, held_out_by_name
from detlib.data.user_dataset import UserDataset
from detlib.errors import DataProblems, DetlibError, bullets
from detlib.formats.image_checks import bit_depth_of
from detlib.pretrained.weights_file import WeightsFile

logger = logging.getLogger(__name__)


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
    if holds_out(cfg):
        for is_train, datasets in zip(splits, opened, strict=True):
            for dataset, names in zip(datasets, held_out_names(cfg), strict=True):
                _keep_side(dataset, names, is_train)
    return opened


def _open(cfg: Config, spec: DatasetSpec, is_train: bool, decode: bool = False) -> Any:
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
    if (is_train or holds_out(cfg)) and spec.in_catalog and spec.name.startswith("keypoints_coco_"):
        # Half of these images show nobody, and upstream's schedules count on their absence.
        dataset.keep_images_with((dataset.annotations.keypoints[..., 2] > 0).sum(1), 10)
        logger.info(
            "%s: using the %d images with 10 or more labelled keypoints", spec.name, len(dataset)
        )
    elif (is_train or holds_out(cfg)) and cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS:
        taught = dataset.annotations.teaches()["keypoints" if cfg.MODEL.KEYPOINT_ON else "boxes"]
        if (
            dataset.trainable & taught
        ).any():  # Otherwise, the checks that follow say what is wrong.
            dataset.keep_images_with(dataset.trainable & taught, 1)
    return dataset


def held_out_names(cfg: Config) -> list[list[str]]:
    """For each training set, the images to test on. A checkpoint's own split stands."""
    specs = [locate_dataset(cfg, entry) for entry in cfg.DATASETS.TRAIN]
    datasets, share = [_open(cfg, spec, True) for spec in specs], cfg.DATASETS.HOLD_OUT
    recorded = cfg.sources.recorded.get("held_out", ())
    if recorded is None:
        return [held_out_by_name(dataset, share) for dataset in datasets]
    if len(recorded) == len(datasets):
        present = {name for dataset in datasets for name in dataset.annotations.file_names}
        wanted = {name for names in recorded for name in names}
        if not wanted or wanted & present:
            return recorded
    key = ("held out", cfg.DATASETS.TRAIN, share)
    return cfg.sources.once(key, lambda: choose_held_out(datasets, share, seen_before(cfg)))


def seen_before(cfg: Config) -> NDArray[np.int64]:
    """The ids of the image files that the weights which this run starts from were trained on."""
    data = cfg.sources.recorded
    if not data and cfg.MODEL.WEIGHT:
        data = describe_weights(cfg).data
    return np.asarray(data.get("seen_files", ()), np.int64)


def _keep_side(dataset: AnnotatedDataset, held_out: list[str], is_train: bool) -> None:
    names, wanted = dataset.annotations.file_names, set(held_out)
    held = np.array([names[index] in wanted for index in dataset.indices], bool)
    if held.any():
        dataset.indices = dataset.indices[held != is_train]
        dataset.part = "" if is_train else "held_out"
    elif not is_train:
        dataset.part = "trained_on"
        logger.warning(
            "%s has too few images to hold any out, so the scores are those of training images.",
            dataset.annotations.path,
        )


def settle(cfg: Config, weights: WeightsFile | None = None) -> Config:
    """`resolve`, and also what only the opened training data can tell.

    That is the number of steps, if `SOLVER.MAX_ITER` is 0, and the depth of any 16-bit images.
    Nothing that is built from the result reads a file that has been read for it.
    """
    cfg = resolve(cfg, weights)
    solver, values = cfg.SOLVER, {}
    if solver.MAX_ITER and not training_annotations(cfg):
        return cfg
    datasets = open_datasets(cfg, is_train=True)
    if not solver.MAX_ITER:
        steps = math.ceil(solver.EPOCHS * sum(map(len, datasets)) / solver.IMS_PER_BATCH)
        values["SOLVER.MAX_ITER"] = max(solver.MIN_ITER, steps)
    if cfg.is_left_alone("INPUT.BIT_DEPTH"):
        built_in_sets = [x for x in datasets if isinstance(x, AnnotatedDataset)]
        deep = [path for x in built_in_sets for path in x.paths[x.is_deep].tolist()]
        key = ("bit depth", cfg.DATASETS.TRAIN)
        values["INPUT.BIT_DEPTH"] = cfg.sources.once(key, lambda: bit_depth_of(deep))
    return resolved_with(cfg, values) if values else cfg


def record_training_data(cfg: Config, datasets: Sequence[Any], tested: Sequence[Any] = ()) -> None:
    """Note what the checkpoints that follow are to say of their data.

    A `tested` image that is a copy of a training image counts as seen, whatever its bytes.
    """
    seen = np.union1d(record.file_ids(datasets), seen_before(cfg))
    for dataset, items in zip(tested, copies_of(datasets, tested), strict=True):
        seen = np.union1d(seen, record.file_ids([dataset])[items])
    ids = np.concatenate([record.labelled_image_ids(dataset) for dataset in datasets])
    cfg.sources.trained_on = {
        "sources": [record.source_of(dataset) for dataset in datasets],
        "labelled_images": torch.from_numpy(ids),
        "seen_files": torch.from_numpy(seen),
        "held_out": held_out_names(cfg) if holds_out(cfg) else [],
    }


def check_trainable(cfg: Config, training_sets: Sequence[Any]) -> None:
    """For a resolved config: count what will really be trained on, for each task and class."""
    if not all(isinstance(dataset, AnnotatedDataset) for dataset in training_sets):
        return
    labelled: Counter[str] = Counter()
    counts: dict[str, Counter[str]] = {kind: Counter() for kind in ("boxes", *HEADS)}
    for dataset in training_sets:
        data = with_classes(cfg, dataset).annotations
        if cfg.MODEL.PANOPTIC_ON and data.panoptic is None:
            raise DetlibError(
                f"MODEL.PANOPTIC_ON is True, but {data.path} has no stuff. Name a panoptic JSON "
                "file, or instances.json::images::panoptic.json."
            )
        used, names = np.isin(data.images, dataset.indices), np.array(["", *dataset.classes])
        labelled.update(_by_class(names, dataset.labels[used]))
        for kind, objects in (data.teaches() | {"boxes": True}).items():
            taught = dataset.labels[used & dataset.trainable & objects]
            counts[kind].update(_by_class(names, taught))
    path = training_sets[0].annotations.path
    if not labelled:
        raise DetlibError(f"{path} has no annotations, so there is nothing to learn.")
    if not counts["boxes"]:
        raise DetlibError(
            f"There is nothing to learn from {path}: each of its objects is a crowd, is marked "
            "to be ignored, or has no area inside its image."
        )
    for kind, (key, section) in HEADS.items():
        if cfg.MODEL[key] and not counts[kind]:
            raise DetlibError(
                f"MODEL.{key} is True, but the training data has no {kind}, other than on crowds. "
                f"Set MODEL.{key} False to train without them."
            )
        if cfg.MODEL[key] and (skipped := cfg.MODEL[section].SKIPPED_CLASSES):
            logger.info("These classes have no %s, and will get none:%s", kind, bullets(skipped))
    if untrained := [name for name in training_sets[0].classes if not counts["boxes"][name]]:
        logger.info("These classes have no object to train on:%s", bullets(untrained))


def _by_class(names: NDArray[Any], labels: NDArray[np.int64]) -> dict[str, int]:
    present, counts = np.unique(labels, return_counts=True)
    return dict(zip(names[present].tolist(), counts.tolist(), strict=True))


def with_classes(cfg: Config, dataset: Any) -> Any:
    """Number a dataset's classes and keypoints as a resolved config does."""
    model, dataset.bit_depth = cfg.MODEL, cfg.INPUT.BIT_DEPTH
    if isinstance(dataset, UserDataset):
        dataset.use_classes(
            model.CLASS_NAMES or [str(label) for label in range(1, num_classes(cfg))]
        )
    elif isinstance(dataset, AnnotatedDataset):
        if model.CLASS_NAMES and detector_name(cfg) != "ProposalNetwork":
            dataset.use_classes(model.CLASS_NAMES)
        if model.KEYPOINT_ON:
            dataset.use_keypoints(model.KEYPOINT_NAMES, model.ROI_KEYPOINT_HEAD.NUM_CLASSES)
        if model.PANOPTIC_ON:
            dataset.use_stuff(model.PANOPTIC.STUFF_NAMES)
    return dataset
