"""Writing a dataset's results, scoring them, and checking the scores."""

import io
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
import torch

from detlib.config import Config, detection_limit
from detlib.data import PascalVOCDataset
from detlib.errors import DetlibError, bullets
from detlib.evaluation import lvis
from detlib.evaluation.coco import coco_scores, ground_truth
from detlib.evaluation.mistakes import Matches, match
from detlib.evaluation.panoptic import panoptic_json, panoptic_scores, picture_names
from detlib.evaluation.proposals import proposal_recall
from detlib.evaluation.results import Rows
from detlib.evaluation.voc import voc_scores
from detlib.utils.memory import without_gc

logger = logging.getLogger(__name__)

RESULT_FILES = (
    "bbox.json",
    "segm.json",
    "keypoints.json",
    "box_proposals.pth",
    "result.txt",
    "panoptic.json",
)
_CLASSES_LOGGED = 200
Write = Callable[[str, bytes], None]  # It takes a file's name and its contents.


@without_gc()
def evaluate(
    cfg: Config,
    dataset: Any,
    results: Mapping[int, dict[str, Any]],
    write: Write | None = None,
    note: str = "",
    with_matches: Callable[[Matches], None] | None = None,
) -> dict[str, Any]:
    """Score each image's `image_results`, and log the scores with `note` beside each.

    `write` is given the `RESULT_FILES`, before scoring starts where that is possible.
    `with_matches` is given what became of each box.
    """
    if any("box_proposal" in result for result in results.values()):
        return _evaluate_proposals(
            dataset, {i: results[i]["box_proposal"] for i in sorted(results)}, write, note
        )
    tasks = _rows_by_task(dataset, results)
    if write is not None:
        _write_results(dataset, tasks, write)

    metrics: dict[str, Any] = {}
    per_class, limit, data = {}, detection_limit(cfg), dataset.annotations
    if cfg.TEST.TILE:  # The model's limit holds for each tile.
        limit = max([limit, *(len(result["bbox"]) for result in results.values())])
    else:
        _note_crowded_images(dataset, limit)
    if data.coverage:
        limit, judged = max(limit, lvis.LIMIT), lvis.judged_labels(dataset)
        tasks = {task: lvis.scored_rows(rows, judged, limit) for task, rows in tasks.items()}
    labelled = {"bbox": True, "segm": data.masks.any, "keypoints": data.keypoints.any()}
    for task, rows in tasks.items():
        if not labelled[task]:
            logger.info("%s is not scored, as the dataset has no such labels", task)
            continue
        metrics[task], per_class[task] = coco_scores(
            dataset, task, rows, limit, cfg.TEST.KEYPOINT_SIGMAS
        )
        if data.coverage:
            metrics[task] |= lvis.by_frequency(dataset, per_class[task])
        bound = "" if task == "keypoints" else f"  (up to {limit} detections an image)"
        _log(task, metrics[task], bound + note)
    if merged := {i: results[i]["panoptic"] for i in sorted(results) if "panoptic" in results[i]}:
        if write is not None:
            names = picture_names(dataset)
            for index, result in merged.items():
                write(names[index], result["png"])
            write("panoptic.json", msgspec.json.encode(panoptic_json(dataset, merged)))
        metrics["panoptic"], per_class["panoptic"] = panoptic_scores(dataset, merged)
        _log("panoptic", metrics["panoptic"], note)
    if isinstance(dataset, PascalVOCDataset):
        metrics["voc"], per_class["voc"] = voc_scores(dataset, tasks["bbox"])
        _log("voc", metrics["voc"], note)
        if write is not None:
            lines = [
                f"{name}: {value:.4f}\n"
                for name, value in (metrics["voc"] | per_class["voc"]).items()
            ]
            write("result.txt", ("".join(lines) + note.strip()).encode())
    _log_classes(per_class)
    if with_matches is not None and "bbox" in tasks:
        with_matches(match(ground_truth(dataset, "bbox")["annotations"], tasks["bbox"]))
    return {**metrics, "per_class": per_class}


def _rows_by_task(dataset: Any, results: Mapping[int, dict[str, Any]]) -> dict[str, Rows]:
    tasks: dict[str, Rows] = {}
    for index in sorted(results):
        for task, rows in results[index].items():
            if task == "panoptic":
                continue
            # A class that the file does not list has no id there, and nothing to be scored on.
            known = (row for row in rows if row["category_id"] in dataset.category_ids)
            tasks.setdefault(task, []).extend({"image_id": index, **row} for row in known)
    return tasks


def _log_classes(per_class: Mapping[str, Mapping[str, float]]) -> None:
    lines = []
    for name in dict.fromkeys(name for by_class in per_class.values() for name in by_class):
        scores = [
            f"{task} {values[name]:.4f}" for task, values in per_class.items() if name in values
        ]
        lines.append(f"{name}: {'  '.join(scores)}")
    if lines:
        logger.info("By class:%s", bullets(lines, _CLASSES_LOGGED))


def _note_crowded_images(dataset: Any, limit: int) -> None:
    data = dataset.annotations
    counts = np.bincount(data.images[~data.crowds], minlength=len(data.sizes))
    if crowded := int((counts[getattr(dataset, "indices", slice(None))] > limit).sum()):
        logger.warning(
            "%d test images have more objects than the %d that this model may detect, which lowers "
            "its scores. Raise MODEL.ROI_HEADS.DETECTIONS_PER_IMG, or TEST.DETECTIONS_PER_IMG for "
            "a one-stage model.",
            crowded,
            limit,
        )


def _write_results(dataset: Any, tasks: dict[str, Rows], write: Write) -> None:
    images = [dataset.get_img_info(index)["id"] for index in range(len(dataset))]
    categories = dataset.category_ids
    for task, rows in tasks.items():
        own_ids = [
            row
            | {"image_id": images[row["image_id"]], "category_id": categories[row["category_id"]]}
            for row in rows
        ]
        write(f"{task}.json", msgspec.json.encode(own_ids))


def _evaluate_proposals(
    dataset: Any, proposals: dict[int, Any], write: Write | None, note: str
) -> dict[str, Any]:
    if write is not None:
        file = io.BytesIO()
        torch.save(
            {dataset.get_img_info(i)["id"]: torch.tensor(p) for i, p in proposals.items()}, file
        )
        write("box_proposals.pth", file.getvalue())
    recall = proposal_recall(dataset, {index: rows[:, :4] for index, rows in proposals.items()})
    _log("box_proposal", recall, note)
    return {"box_proposal": recall, "per_class": {"box_proposal": {}}}


def _log(task: str, metrics: dict[str, float], note: str = "") -> None:
    logger.info("%s  %s%s", task, "  ".join(f"{k}: {v:.4f}" for k, v in metrics.items()), note)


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
