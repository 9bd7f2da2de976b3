"""Detections as COCO result rows."""

from typing import Any

import torch

from detlib.evaluation.panoptic import panoptic_result
from detlib.structures import BoxList, encode_masks
from detlib.structures.panoptic import MergeRules, merge

Rows = list[dict[str, Any]]


def image_results(detections: BoxList, mask_threshold: float = 0.5) -> dict[str, Rows]:
    """Rows by task for one image, whose `detections` are at its original size.

    `category_id` holds the model's label, and there is no `image_id` yet.
    """
    labels, scores = (detections.get_field(name).tolist() for name in ("labels", "scores"))
    columns = {"bbox": ("bbox", detections.convert("xywh").bbox.tolist())}
    if detections.has_field("mask"):
        columns["segm"] = ("segmentation", encode_masks(detections, mask_threshold))
    if detections.has_field("keypoints"):
        columns["keypoints"] = (
            "keypoints",
            detections.get_field("keypoints").keypoints.flatten(1).tolist(),
        )
    return {
        task: [
            {"category_id": label, key: value, "score": score}
            for label, value, score in zip(labels, values, scores, strict=True)
        ]
        for task, (key, values) in columns.items()
    }


def panoptic_results(
    detections: BoxList, mask_threshold: float, rules: MergeRules
) -> dict[str, Any]:
    """`image_results`, and the merged segments."""
    merged = panoptic_result(merge(detections, rules, mask_threshold))
    return {**image_results(detections, mask_threshold), "panoptic": merged}


def proposal_results(proposals: BoxList) -> dict[str, Any]:
    """An RPN's boxes and objectness, [N, 5]: too many to be a dict each."""
    return {
        "box_proposal": torch.cat(
            [proposals.bbox, proposals.get_field("scores")[:, None]], 1
        ).numpy()
    }
