"""COCO's average precision: through hotcoco where it is installed, else through pycocotools.

A test holds the two equal.
"""

import contextlib
import importlib.util
import io
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from detlib.evaluation.lvis import judged_labels
from detlib.evaluation.results import Rows

hotcoco: Any = importlib.import_module("hotcoco") if importlib.util.find_spec("hotcoco") else None

_STANDARD_LIMIT = 100
_STANDARD_KEYPOINT_LIMIT = 20
_DEFAULT_SIGMA = 0.05


def coco_scores(
    dataset: Any, task: str, rows: Rows, limit: int = _STANDARD_LIMIT, sigmas: Sequence[float] = ()
) -> tuple[dict[str, float], dict[str, float]]:
    """The summary metrics, and the AP of each class that has objects. -1: nothing to score.

    In `rows`, `image_id` is an index into the dataset and `category_id` is a label. With ids of
    our own, repeated, zero or textual ids in the user's file cannot confuse pycocotools.
    """
    with contextlib.redirect_stdout(io.StringIO()):
        evaluator = _evaluator(ground_truth(dataset, task), rows, task)
        standard = _STANDARD_KEYPOINT_LIMIT if task == "keypoints" else _STANDARD_LIMIT
        evaluator.params.maxDets = [limit if limit > _STANDARD_LIMIT else standard]
        count = dataset.annotations.num_keypoints
        if task == "keypoints" and (sigmas or count != len(evaluator.params.kpt_oks_sigmas)):
            evaluator.params.kpt_oks_sigmas = np.array(sigmas or [_DEFAULT_SIGMA] * count)
        evaluator.evaluate()
        evaluator.accumulate()

    # IoU threshold x recall x class x size
    precision = evaluator.eval["precision"][..., 0]
    overall = precision[..., 0]
    metrics = {"AP": _mean(overall), "AP50": _mean(overall[0]), "AP75": _mean(overall[5])}
    for size, name in enumerate(evaluator.params.areaRngLbl[1:], 1):
        metrics[f"AP{name[0]}"] = _mean(precision[..., size])
    by_class = {name: _mean(overall[..., index]) for index, name in enumerate(dataset.classes)}
    return metrics, {name: value for name, value in by_class.items() if value >= 0}


def _evaluator(objects: dict[str, Any], rows: Rows, task: str) -> Any:
    if hotcoco is not None:
        fast = hotcoco.COCO(objects)
        return hotcoco.COCOeval(fast, fast.load_res(rows), task)
    truth = COCO()
    truth.dataset = objects
    truth.createIndex()
    # loadRes writes into the rows, and fails on none at all.
    return COCOeval(truth, truth.loadRes([dict(row) for row in rows]) if rows else COCO(), task)


def _mean(precision: Any) -> float:
    scored = precision[precision > -1]
    return float(np.mean(scored)) if scored.size else -1.0


def ground_truth(dataset: Any, task: str) -> dict[str, Any]:
    """As a COCO file, in which all that is to count neither way is a crowd."""
    data = dataset.annotations
    images = []
    objects: list[dict[str, Any]] = []
    for image, position in enumerate(dataset.indices.tolist()):
        width, height = data.sizes[position].tolist()
        images.append({"id": image, "width": width, "height": height})
        for index in data.objects(position).tolist():
            box, area = data.boxes[index].tolist(), float(data.areas[index])
            row: dict[str, Any] = {"image_id": image, "category_id": int(dataset.labels[index])}
            row |= {"bbox": box, "iscrowd": int(data.crowds[index] or data.unscored[index])}
            has_mask = data.masks.present[index]
            if math.isnan(area):
                area = _area(data.masks.coco(index), height, width) if has_mask else box[2] * box[3]
            if task == "keypoints":
                points = dataset.keypoints[index]
                row |= {
                    "keypoints": points.ravel().tolist(),
                    "num_keypoints": int((points[:, 2] > 0).sum()),
                }
            elif task == "segm" and has_mask:
                row["segmentation"] = data.masks.coco(index)
            elif task == "segm":  # Its mask is unknown, so masks inside its box are not judged.
                x, y, right, bottom = box[0], box[1], box[0] + box[2], box[1] + box[3]
                row |= {"segmentation": [[x, y, right, y, right, bottom, x, bottom]], "iscrowd": 1}
            row["area"] = area
            if data.categories[data.category_indices[index]].get("scored", True):
                objects.append(row)
            else:  # Whatever is found there counts neither way.
                labels = range(1, len(dataset.classes) + 1)
                objects += [row | {"category_id": label, "iscrowd": 1} for label in labels]
    if data.coverage:
        objects += _unlabelled_objects(dataset, images)
    for number, row in enumerate(objects, 1):
        row["id"] = number
    categories = [{"id": label, "name": name} for label, name in enumerate(dataset.classes, 1)]
    return {"info": {}, "images": images, "annotations": objects, "categories": categories}


def _unlabelled_objects(dataset: Any, images: list[dict[str, Any]]) -> Rows:
    """Where LVIS has labelled a class only in part, a crowd of it covers the image."""
    rows = []
    for image, judged in zip(images, judged_labels(dataset), strict=True):
        width, height = image["width"], image["height"]
        whole = {"image_id": image["id"], "iscrowd": 1, "area": width * height}
        whole["bbox"] = [-width, -height, 3 * width, 3 * height]
        whole["segmentation"] = {"size": [height, width], "counts": [0, width * height]}
        rows += [whole | {"category_id": label} for label in judged.incomplete]
    return rows


def _area(segmentation: Any, height: int, width: int) -> float:
    rle = coco_mask.frPyObjects(segmentation, height, width)
    return float(coco_mask.area(coco_mask.merge(rle) if isinstance(rle, list) else rle))
