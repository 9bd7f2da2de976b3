"""Fitting a trained detector's last layers to other classes or keypoints, by name."""

import dataclasses
import logging
import math
import re
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from detlib.config import Config
from detlib.config.foreign_weights import foreign_class_names
from detlib.formats.names import match_names
from detlib.pretrained.weights_file import WeightsFile

logger = logging.getLogger(__name__)

_ROI_LAYER = re.compile(r"predictor\.(cls_score|bbox_pred|mask_fcn_logits)\.(weight|bias)$")
_RARE = math.log(0.01)  # A new class starts at this share of the probability that it is given.


def with_rows_by_name(
    weights: WeightsFile, state: Mapping[str, Tensor], cfg: Config
) -> WeightsFile:
    """`weights`, with the rows of each class moved to that class's place in the model.

    A new class gets the old ones' mean box and mask rows, and a score that starts low.
    """
    tensors = dict(weights.tensors)
    old, new = weights.classes, cfg.MODEL.CLASS_NAMES
    if weights.foreign and weights.foreign.classes == len(new) and not match_names(new, old):
        old = foreign_class_names(cfg, weights)  # It was most likely trained on this same data.
    if old and new and old != new:
        sources = _sources(old, new)
        one_stage = any(".cls_tower." in key for key in tensors)
        for key, tensor in weights.tensors.items():
            layer = _ROI_LAYER.search(key)
            is_agnostic = ".bbox_pred." in key and len(tensor) != 4 * (len(old) + 1)
            if ".bbox_pred." in key and key in state and len(state[key]) != 4 * (len(new) + 1):
                is_agnostic = True
            if layer and not is_agnostic and len(tensor) % (len(old) + 1) == 0:
                tensors[key] = _roi_rows(tensor, len(old), sources, layer[1] == "cls_score")
            elif one_stage and ".cls_logits." in key and len(tensor) % len(old) == 0:
                tensors[key] = _anchor_rows(tensor, len(old), sources)
        kept = [name for name, source in zip(new, sources, strict=True) if source is not None]
        logger.info("Classes that keep what they have learnt: %s", ", ".join(kept) or "none")

    old, new = tuple(weights.config.get("MODEL.KEYPOINT_NAMES", ())), cfg.MODEL.KEYPOINT_NAMES
    for key, tensor in weights.tensors.items():
        if ".kps_score_lowres." in key and key in state and old and new and old != new:
            axis = 0 if key.endswith("bias") else 1
            if tensor.size(axis) == len(old):
                rows = tensor.movedim(axis, 0)
                tensors[key] = _picked(rows, _sources(old, new), rows.mean(0)).movedim(0, axis)
    old, new = weights.stuff, cfg.MODEL.PANOPTIC.STUFF_NAMES
    for key, tensor in weights.tensors.items():
        if ".stuff_logits." in key and old and new and old != new:
            tensors[key] = _roi_rows(tensor, len(old), _sources(old, new), is_score=True)
    return dataclasses.replace(weights, tensors=tensors)


def _sources(old: Sequence[str], new: Sequence[str]) -> list[int | None]:
    matches = match_names(new, old)
    return [matches.get(name) for name in new]


def _picked(rows: Tensor, sources: list[int | None], fresh: Tensor) -> Tensor:
    return torch.stack([fresh if source is None else rows[source] for source in sources])


def _roi_rows(tensor: Tensor, classes: int, sources: list[int | None], is_score: bool) -> Tensor:
    """The background's rows come first."""
    rows = tensor.float().unflatten(0, (classes + 1, -1))
    fresh = rows[1:].mean(0)
    if is_score:
        fresh = rows[0] + _RARE if tensor.dim() == 1 else rows[0]
    return torch.cat([rows[:1], _picked(rows[1:], sources, fresh)]).flatten(0, 1)


def _anchor_rows(tensor: Tensor, classes: int, sources: list[int | None]) -> Tensor:
    """RetinaNet has a row for each anchor and class, and none for the background."""
    rows = tensor.float().unflatten(0, (-1, classes)).transpose(0, 1)
    fresh = torch.full_like(rows[0], _RARE if tensor.dim() == 1 else 0.0)
    return _picked(rows, sources, fresh).transpose(0, 1).flatten(0, 1)
