"""Average recall of region proposals."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from detlib import ops
from detlib.structures import BoxList

_AREAS = {"": (0, np.inf), "s": (0, 32**2), "m": (32**2, 96**2), "l": (96**2, np.inf)}
_THRESHOLDS = torch.arange(10) * 0.05 + 0.5


def proposal_recall(dataset: Any, proposals: Mapping[int, Any]) -> dict[str, float]:
    """AR over IoU 0.5 to 0.95, by size, for each image's best 100 and 1,000 [N, 4] proposals."""
    data = dataset.annotations
    areas = np.where(np.isnan(data.areas), data.boxes[:, 2] * data.boxes[:, 3], data.areas)
    overlaps: dict[str, list[float]] = {f"AR{s}@{n}": [] for n in (100, 1000) for s in _AREAS}
    for image, boxes in proposals.items():
        objects = data.objects(dataset.indices[image])
        objects = objects[~data.crowds[objects]]
        truth = BoxList(data.boxes[objects], (0, 0), "xywh").convert("xyxy").bbox
        iou = ops.box_iou(torch.as_tensor(boxes[:1000]), truth)
        for size, (least, most) in _AREAS.items():
            wanted = torch.as_tensor((areas[objects] >= least) & (areas[objects] <= most))
            for limit in (100, 1000):
                overlaps[f"AR{size}@{limit}"] += _best_pairs(iou[:limit, wanted])
    return {
        name: (torch.tensor(values)[:, None] >= _THRESHOLDS).float().mean().item()
        if values
        else -1.0
        for name, values in overlaps.items()
    }


def _best_pairs(overlaps: Tensor) -> list[float]:
    """An IoU for each object, pairing greedily; a proposal serves only one."""
    iou, values = overlaps.numpy().copy(), [0.0] * overlaps.size(1)
    for _ in range(min(iou.shape)):
        proposal, item = divmod(int(iou.argmax()), iou.shape[1])
        values[item] = float(iou[proposal, item])
        iou[proposal], iou[:, item] = -1, -1
    return values
