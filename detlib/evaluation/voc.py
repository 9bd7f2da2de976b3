"""Pascal VOC's 11-point average precision at IoU 0.5."""

from collections import defaultdict
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask

from detlib.evaluation.results import Rows


def voc_scores(dataset: Any, rows: Rows) -> tuple[dict[str, float], dict[str, float]]:
    """The mean, and the AP of each class that has objects. Difficult objects count neither way."""
    data = dataset.annotations
    by_label: dict[int, Rows] = defaultdict(list)
    for row in sorted(rows, key=lambda row: -row["score"]):
        by_label[row["category_id"]].append(row)
    found = np.zeros(len(data.boxes), bool)
    counted = np.isin(data.images, dataset.indices) & ~data.crowds
    by_class = {}
    for label, name in enumerate(dataset.classes, 1):
        total = (dataset.labels[counted] == label).sum()
        if not total:
            continue
        hits = []
        for row in by_label[label]:
            objects = data.objects(dataset.indices[row["image_id"]])
            objects = objects[dataset.labels[objects] == label]
            # Widths are already inclusive, so this IoU has the +1 exactly once.
            iou = coco_mask.iou([row["bbox"]], data.boxes[objects], [0] * len(objects))
            if not len(objects) or iou.max() < 0.5:
                hits.append(False)
            elif not data.crowds[best := objects[iou.argmax()]]:
                hits.append(not found[best])
                found[best] = True
        correct = np.cumsum(hits)
        precision = correct / np.arange(1, len(hits) + 1)
        points = [precision[10 * correct >= tenth * total].max(initial=0) for tenth in range(11)]
        by_class[name] = float(np.mean(points))
    return {"mAP": float(np.mean(list(by_class.values()))) if by_class else -1.0}, by_class
