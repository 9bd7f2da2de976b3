"""LVIS's rules, by which an image is scored only on the classes that it was labelled for."""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from detlib.evaluation.results import Rows
from detlib.formats.objects import id_key

LIMIT = 300  # So many detections of an image count, over all of its classes together.
_FREQUENCIES = ("r", "c", "f")  # A class is rare, common or frequent.


class Judged(NamedTuple):
    """One image's labels."""

    known: set[int]  # It has objects of these classes, or is known to have none.
    incomplete: set[int]  # Of these, a detection that matches no object counts neither way.


def judged_labels(dataset: Any) -> list[Judged]:
    """For each item of a dataset that has LVIS's lists."""
    data, judged = dataset.annotations, []
    label_of = {id_key(own): label for label, own in dataset.category_ids.items()}
    for position in dataset.indices.tolist():
        absent, incomplete = (
            {label_of[own] for own in ids if own in label_of} for ids in data.coverage[position]
        )
        present = set(dataset.labels[data.objects(position)].tolist())
        judged.append(Judged(present | absent, incomplete))
    return judged


def scored_rows(rows: Rows, judged: list[Judged], limit: int) -> Rows:
    """Each image's best rows, without those of classes that nobody looked for in it."""
    by_image: dict[int, Rows] = defaultdict(list)
    for row in rows:
        by_image[row["image_id"]].append(row)
    return [
        row
        for image, own in by_image.items()
        for row in sorted(own, key=lambda row: -row["score"])[:limit]
        if row["category_id"] in judged[image].known
    ]


def by_frequency(dataset: Any, by_class: dict[str, float]) -> dict[str, float]:
    """APr, APc and APf. -1: nothing to score."""
    frequency = {row["id"]: row.get("frequency") for row in dataset.annotations.categories}
    groups: dict[str, list[float]] = {letter: [] for letter in _FREQUENCIES}
    for label, own in dataset.category_ids.items():
        name = dataset.classes[label - 1]
        if name in by_class and frequency[own] in _FREQUENCIES:
            groups[frequency[own]].append(by_class[name])
    return {
        f"AP{key}": float(np.mean(values)) if values else -1.0 for key, values in groups.items()
    }
