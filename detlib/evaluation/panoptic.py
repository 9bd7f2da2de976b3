"""Panoptic quality (Kirillov et al., 2019), and results in COCO's panoptic format."""

import io
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import PurePath
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from detlib.formats.names import match_names
from detlib.formats.panoptic import Segments, rows_of
from detlib.structures.panoptic import Panoptic


def panoptic_result(merged: Panoptic) -> dict[str, Any]:
    """Its segments, and its ids as the format's PNG, which is also small enough to keep."""
    colours = merged.ids.numpy().astype("<u4").view(np.uint8).reshape(*merged.ids.shape, 4)
    encoded = io.BytesIO()
    Image.fromarray(colours[..., :3]).save(encoded, "PNG", compress_level=1)
    return {"png": encoded.getvalue(), "segments": merged.segments}


def picture_names(dataset: Any) -> list[str]:
    """Where each item's PNG goes. Images that share a name get their number too."""
    stems = [PurePath(dataset.get_img_info(i)["file_name"]).stem[:100] for i in range(len(dataset))]
    if len({stem.casefold() for stem in stems}) < len(stems):
        stems = [f"{number}-{stem}" for number, stem in enumerate(stems, 1)]
    return [f"panoptic/{stem}.png" for stem in stems]


def category_indices(dataset: Any) -> dict[tuple[bool, int], int]:
    """For `isthing` and a label of the model's, the index among the panoptic file's categories."""
    indices = {}
    for isthing, names in ((True, dataset.classes), (False, dataset.stuff)):
        rows = enumerate(dataset.annotations.panoptic.categories)
        own = {row["name"]: index for index, row in rows if row["isthing"] == isthing}
        for name, place in match_names(own, names).items():
            indices[isthing, place + 1] = own[name]
    return indices


def panoptic_json(dataset: Any, results: Mapping[int, dict[str, Any]]) -> dict[str, Any]:
    categories, indices = dataset.annotations.panoptic.categories, category_indices(dataset)
    names, rows = picture_names(dataset), []
    for image, result in results.items():
        segments = [
            {"id": x["id"], "category_id": categories[indices[key]]["id"], "area": x["area"]}
            | ({"score": x["score"]} if x["isthing"] else {})
            for x in result["segments"]
            if (key := (x["isthing"], x["label"])) in indices
        ]
        row = {
            "image_id": dataset.get_img_info(image)["id"],
            "file_name": PurePath(names[image]).name,
        }
        rows.append(row | {"segments_info": segments})
    return {"annotations": rows}


def panoptic_scores(
    dataset: Any, results: Mapping[int, dict[str, Any]]
) -> tuple[dict[str, float], dict[str, float]]:
    """PQ, SQ and RQ over all classes, things and stuff; and the PQ of each class that occurs."""
    labels, indices = dataset.annotations.panoptic, category_indices(dataset)
    count = len(labels.categories)

    def of_image(image: int) -> NDArray[np.float64]:
        info, result = dataset.get_img_info(image), results[image]
        truth = labels.segments(info["id"], (info["width"], info["height"]))
        ids = np.asarray(Image.open(io.BytesIO(result["png"])), np.int64) @ (1, 256, 65536)
        found = [indices.get((x["isthing"], x["label"]), -1) for x in result["segments"]]
        return _count(truth, ids, np.array(found, np.int64), count)

    with ThreadPoolExecutor() as pool:
        overlap, right, wrong, missed = sum(pool.map(of_image, results), np.zeros((4, count)))
    occurs = right + wrong + missed > 0
    divisor = np.maximum(right + (wrong + missed) / 2, 0.5)
    values = {"PQ": overlap / divisor, "SQ": overlap / np.maximum(right, 1), "RQ": right / divisor}
    things = np.array([row["isthing"] for row in labels.categories])
    metrics = {
        name + ending: float(column[chosen].mean()) if chosen.any() else -1.0
        for ending, chosen in (("", occurs), ("_th", occurs & things), ("_st", occurs & ~things))
        for name, column in values.items()
    }
    by_class = {
        labels.categories[i]["name"]: float(values["PQ"][i]) for i in np.flatnonzero(occurs)
    }
    return metrics, by_class


def _count(
    truth: Segments, ids: NDArray[np.int64], found: NDArray[np.int64], classes: int
) -> NDArray[np.float64]:
    """[4, classes]: the summed IoU, and the segments that are right, wrong and missed.

    `found` holds the category of each predicted segment, in the order of their ids; -1 if unknown.
    """
    _, categories, crowds = truth.table.T
    shape = (len(categories) + 1, len(found) + 1)
    pairs = np.bincount((rows_of(truth) * shape[1] + ids).ravel(), minlength=shape[0] * shape[1])
    pairs = pairs.reshape(shape)
    shared, on_void = pairs[:-1, 1:], pairs[-1, 1:]
    true_areas, areas = pairs[:-1].sum(1), pairs[:, 1:].sum(0)
    iou = shared / np.maximum(true_areas[:, None] + areas - shared - on_void, 1)
    matched = (iou > 0.5) & (categories[:, None] == found) & (crowds[:, None] == 0)
    # Of a category's crowds only the last listed excuses a segment, as in the official scorer.
    last_crowds = {int(categories[row]): row for row in np.flatnonzero(crowds)}
    on_crowd = [
        shared[last_crowds[c], i] if c in last_crowds else 0 for i, c in enumerate(found.tolist())
    ]
    wrong = ~matched.any(0) & (on_void + np.array(on_crowd) <= areas / 2) & (found >= 0)
    missed = ~matched.any(1) & (crowds == 0)
    weights = (iou * matched).sum(1), matched.any(1), missed
    overlap, right, missed = (np.bincount(categories, x, classes) for x in weights)
    return np.stack([overlap, right, np.bincount(found[wrong], minlength=classes), missed])
