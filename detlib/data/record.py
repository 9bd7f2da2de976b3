"""What a checkpoint and a result record of their data, so that a change or an overlap shows."""

import hashlib
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detlib.config import Config
from detlib.data.annotated_dataset import AnnotatedDataset
from detlib.formats.annotations import Annotations

_ODD = np.uint64(0x9E3779B97F4A7C15)


def _hash_rows(table: NDArray[Any]) -> NDArray[np.uint64]:
    hashes = np.ones(len(table), np.uint64)
    for column in table.T:
        hashes = (hashes ^ (column.astype(np.float64) + 0.0).view(np.uint64)) * _ODD
        hashes ^= hashes >> np.uint64(29)
    return hashes


def sum_by_image(data: Annotations, table: NDArray[Any]) -> NDArray[np.int64]:
    """For each image, a hash of its objects' rows of `table`, in whichever order they come."""
    sums = np.zeros(len(data.sizes), np.uint64)
    np.add.at(sums, data.images, _hash_rows(table))
    return sums.view(np.int64)


def labelled_image_ids(dataset: Any) -> NDArray[np.int64]:
    """For each item, a number that changes with its pixels or its labels, and not with its name.

    Of a user's own class, only what `get_img_info` says is known without reading every item.
    """
    if not isinstance(dataset, AnnotatedDataset):
        infos = map(dataset.get_img_info, range(len(dataset)))
        keys = ((str(x["file_name"]).rpartition("/")[2], x["width"], x["height"]) for x in infos)
        return np.array([zlib.crc32("{} {} {}".format(*k).encode()) for k in keys], np.int64)
    data = dataset.annotations
    names = np.array([zlib.crc32(category["name"].encode()) for category in data.categories])
    weights = np.arange(1, 3 * data.keypoints.shape[1] + 1)
    columns = [names[data.category_indices], dataset.trainable, data.boxes, data.masks.summaries()]
    columns.append(data.keypoints.reshape(len(data.boxes), len(weights)) @ weights)
    columns += [values.reshape(len(values), -1).sum(1) for values in data.fields.values()]
    return (sum_by_image(data, np.column_stack(columns)) ^ dataset.digests)[dataset.indices]


def file_ids(datasets: Sequence[Any]) -> NDArray[np.int64]:
    """For each item of the built-in formats, a number that only copies of its file share."""
    known = [x.digests[x.indices] for x in datasets if isinstance(x, AnnotatedDataset)]
    return np.concatenate([np.zeros(0, np.int64), *known])


def identity_of(dataset: Any) -> str:
    return hashlib.sha256(np.sort(labelled_image_ids(dataset)).tobytes()).hexdigest()[:16]


def source_of(dataset: Any) -> str:
    if isinstance(dataset, AnnotatedDataset):
        return str(dataset.annotations.path)
    return type(dataset.source).__name__


def describe_test_set(cfg: Config, dataset: Any) -> dict[str, Any]:
    """What scores say of their data, and how much of it the weights are known to have seen."""
    seen = (cfg.sources.trained_on or cfg.sources.recorded).get("seen_files", ())
    repeated = int(np.isin(file_ids([dataset]), seen).sum())
    if getattr(dataset, "part", "") == "trained_on":
        repeated = len(dataset)
    return {
        "data": source_of(dataset),
        "data_id": identity_of(dataset),
        "images": len(dataset),
        "images_trained_on": repeated,
    }


def overlap_note(source: Mapping[str, Any]) -> str:
    """What stands beside each score that is too good to be believed."""
    if not source["images_trained_on"]:
        return ""
    return f"  ({source['images_trained_on']} of these {source['images']} images were trained on)"
