"""Writing a dataset's results, scoring them, and checking the scores."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from detlib.errors import DetlibError, bullets
from detlib.evaluation.coco import coco_scores
from detlib.evaluation.results import Rows
from detlib.files import write_json

logger = logging.getLogger(__name__)


def evaluate(
    dataset: Any, results: Mapping[int, dict[str, Rows]], limit: int, folder: Path | None
) -> dict[str, Any]:
    """Score each image's `image_results`. The result files are on disk before scoring starts."""
    tasks: dict[str, Rows] = {}
    for index in sorted(results):
        for task, rows in results[index].items():
            # A class that the file does not list has no id there, and nothing to be scored on.
            tasks.setdefault(task, []).extend(
                {"image_id": index, **row}
                for row in rows
                if row["category_id"] in dataset.category_ids
            )
    if folder is not None:
        image_ids = [dataset.get_img_info(index)["id"] for index in range(len(dataset))]
        for task, rows in tasks.items():
            own_ids = [
                row
                | {
                    "image_id": image_ids[row["image_id"]],
                    "category_id": dataset.category_ids[row["category_id"]],
                }
                for row in rows
            ]
            write_json(folder / f"{task}.json", own_ids)

    metrics: dict[str, Any] = {}
    per_class = {}
    for task, rows in tasks.items():
        metrics[task], per_class[task] = coco_scores(dataset, task, rows, limit)
        scores = "  ".join(f"{name}: {value:.4f}" for name, value in metrics[task].items())
        logger.info("%s  %s  (up to %d detections an image)", task, scores, limit)
    return {**metrics, "per_class": per_class}


def check_expected_results(
    metrics: Mapping[str, Any], expected: Sequence[Any], sigma_tolerance: float
) -> None:
    failures = []
    for task, name, (mean, deviation) in expected:
        value, margin = metrics.get(task, {}).get(name), sigma_tolerance * deviation
        if value is None:
            failures.append(f"{task} {name} was not measured")
        elif abs(value - mean) > margin:
            failures.append(f"{task} {name} is {value:.4f}, not {mean:.4f} +- {margin:.4f}")
    if failures:
        raise DetlibError(f"TEST.EXPECTED_RESULTS is not met:{bullets(failures)}")
