"""What became of each detected box and each labelled one, at an IoU of 0.5.

Boxes are matched best first, so a detection's outcome is the same at any threshold that it reaches.
"""

import enum
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as coco_mask

from detlib.evaluation.results import Rows

DEFAULT_THRESHOLD = 0.5  # It is for weights that no validation has chosen one for.
MATCHING_IOU = 0.5
TOUCHING_IOU = 0.1
_PAIRS_AT_ONCE = 2**22  # It bounds the memory that a crowded image takes.


class Outcome(enum.IntEnum):
    """Of those that fit a detection, it has the first."""

    CORRECT = 0
    IGNORED = 1  # It lies on a crowd, and counts neither way.
    DUPLICATE = 2  # It matches an object that a better detection has found.
    WRONG_CLASS = 3  # It matches an object of another class.
    LOOSE_BOX = 4  # It touches an object of its class, but does not match it.
    BACKGROUND = 5


class Boxes(NamedTuple):
    images: NDArray[np.int64]
    labels: NDArray[np.int64]
    boxes: NDArray[np.float64]  # x, y, width and height.

    @classmethod
    def of(cls, rows: Rows) -> "Boxes":
        images = np.array([row["image_id"] for row in rows], np.int64)
        labels = np.array([row["category_id"] for row in rows], np.int64)
        return cls(images, labels, np.array([row["bbox"] for row in rows], float).reshape(-1, 4))

    def take(self, index: Any) -> "Boxes":
        return Boxes(*(column[index] for column in self))


class Curve(NamedTuple):
    """What keeping the detections down to each score gives."""

    scores: NDArray[np.float64]  # They are distinct, and fall.
    precision: NDArray[np.float64]
    recall: NDArray[np.float64]
    f1: NDArray[np.float64]


@dataclass(frozen=True)
class Matches:
    """Detections come best first. Those that are ignored, and crowds, are left out."""

    objects: Boxes
    found: Boxes
    scores: NDArray[np.float64]
    outcomes: NDArray[np.int64]
    targets: NDArray[np.int64]  # The object that each detection is about; -1 for background.

    def above(self, threshold: float) -> "Matches":
        kept = self.scores >= threshold
        columns = (self.scores[kept], self.outcomes[kept], self.targets[kept])
        return Matches(self.objects, self.found.take(kept), *columns)

    def missed(self) -> NDArray[np.bool_]:
        """The objects that no detection is about, so that no mistake is counted twice."""
        return ~np.isin(np.arange(len(self.objects.labels)), self.targets)

    def counts(self) -> dict[str, int]:
        counts = np.bincount(self.outcomes, minlength=len(Outcome)).tolist()
        named = {x.name.lower(): counts[x] for x in Outcome if x != Outcome.IGNORED}
        return {"objects": len(self.objects.labels), **named, "missed": int(self.missed().sum())}

    def confusions(self) -> dict[tuple[int, int], int]:
        """Counts by true label and detected label, where 0 is none.

        Each object counts once in its row, and each detection once in its column.
        """
        taken_for = np.zeros(len(self.objects.labels), np.int64)
        is_paired = np.zeros(len(self.scores), bool)
        for outcome in (Outcome.CORRECT, Outcome.WRONG_CLASS):
            candidates = np.flatnonzero(self.outcomes == outcome)
            candidates = candidates[taken_for[self.targets[candidates]] == 0]
            objects, firsts = np.unique(self.targets[candidates], return_index=True)
            taken_for[objects] = self.found.labels[candidates[firsts]]
            is_paired[candidates[firsts]] = True
        pairs = Counter(zip(self.objects.labels.tolist(), taken_for.tolist(), strict=True))
        pairs.update((0, label) for label in self.found.labels[~is_paired].tolist())
        return dict(pairs)


def match(truth: Rows, rows: Rows) -> Matches:
    """`truth` is the objects of a COCO file, and `rows` is box results."""
    scores = np.array([row["score"] for row in rows], float)
    order = np.argsort(-scores, kind="stable")
    found, objects = Boxes.of(rows).take(order), Boxes.of(truth)
    crowds = np.array([row["iscrowd"] for row in truth], bool)
    detections, labelled, ious = _overlaps(found, objects, crowds)
    is_same, is_crowd = found.labels[detections] == objects.labels[labelled], crowds[labelled]
    is_match = ious >= MATCHING_IOU

    outcomes, targets = np.full(len(rows), Outcome.BACKGROUND), np.full(len(rows), -1)
    for outcome, fits in (
        (Outcome.LOOSE_BOX, is_same & ~is_crowd),
        (Outcome.WRONG_CLASS, ~is_same & ~is_crowd & is_match),
        (Outcome.DUPLICATE, is_same & ~is_crowd & is_match),
        (Outcome.IGNORED, is_same & is_crowd & is_match),
    ):
        chosen, firsts = np.unique(detections[fits], return_index=True)
        outcomes[chosen], targets[chosen] = outcome, labelled[fits][firsts]
    fits, taken, last = is_same & ~is_crowd & is_match, set(), -1
    for detection, target in zip(detections[fits].tolist(), labelled[fits].tolist(), strict=True):
        if detection != last and target not in taken:
            outcomes[detection], targets[detection], last = Outcome.CORRECT, target, detection
            taken.add(target)

    kept, renumbered = outcomes != Outcome.IGNORED, np.append(np.cumsum(~crowds) - 1, -1)
    columns = (scores[order][kept], outcomes[kept], renumbered[targets[kept]])
    return Matches(objects.take(~crowds), found.take(kept), *columns)


def _overlaps(found: Boxes, objects: Boxes, crowds: NDArray[np.bool_]) -> tuple[Any, Any, Any]:
    """The detection, object and IoU of each pair that touches; by detection, the closest first."""
    pairs = [(np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0))]
    labelled = _by_image(objects.images)
    for image, all_own in _by_image(found.images).items():
        if image not in labelled:
            continue
        others = labelled[image]
        step = max(1, _PAIRS_AT_ONCE // len(others))
        for start in range(0, len(all_own), step):
            own = all_own[start : start + step]
            ious = coco_mask.iou(found.boxes[own], objects.boxes[others], crowds[others])
            rows, columns = np.nonzero(ious >= TOUCHING_IOU)
            pairs.append((own[rows], others[columns], ious[rows, columns]))
    detections, targets, ious = map(np.concatenate, zip(*pairs, strict=True))
    order = np.lexsort((-ious, detections))
    return detections[order], targets[order], ious[order]


def _by_image(images: NDArray[np.int64]) -> dict[int, NDArray[np.int64]]:
    order = np.argsort(images, kind="stable")
    present, firsts = np.unique(images[order], return_index=True)
    return dict(zip(present.tolist(), np.split(order, firsts[1:]), strict=False))


def curve_of(parts: Sequence[Matches]) -> Curve:
    """Over all classes, and all of these test sets together."""
    scores = np.concatenate([part.scores for part in parts])
    order = np.argsort(-scores, kind="stable")
    is_correct = np.concatenate([part.outcomes == Outcome.CORRECT for part in parts])[order]
    lasts = np.flatnonzero(np.diff(scores[order], append=-np.inf))
    correct, kept = np.cumsum(is_correct)[lasts], lasts + 1
    objects = sum(len(part.objects.labels) for part in parts)
    f1 = 2 * correct / (kept + objects)
    return Curve(scores[order][lasts], correct / kept, correct / max(1, objects), f1)


def best_threshold(curve: Curve) -> float | None:
    """The middle of the thresholds that give the best F1; None if no detection is correct."""
    if not curve.f1.any():
        return None
    best = int(curve.f1.argmax())
    kept, dropped = np.append(curve.scores, 0.0)[best : best + 2].tolist()
    roundings = (round((kept + dropped) / 2, digits) for digits in range(2, 10))
    return next((value for value in roundings if dropped < value <= kept), kept)


def summarise(matches: Matches, threshold: float | None) -> dict[str, Any]:
    """The counts at `threshold` or, with none, at the best one for these matches."""
    curve = curve_of([matches])
    best = best_threshold(curve)
    chosen = next(x for x in (threshold, best, DEFAULT_THRESHOLD) if x is not None)
    found = {"best_threshold": best, "best_f1": float(curve.f1.max(initial=0))}
    return {"threshold": chosen, **matches.above(chosen).counts(), **found}
