"""The test images with the most mistakes, with those marked."""

import base64
from collections import Counter
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np

from detlib.errors import BadImage
from detlib.evaluation.mistakes import Matches, Outcome
from detlib.visualization.dataset_samples import as_jpeg, shown_image
from detlib.visualization.markup import tag

IMAGES = 12
_MOST_CAPTIONS = 40  # More would hide the picture. Each box still has its caption as a tooltip.
_MOST_BOXES = 2000


def worst_images(dataset: Any, matches: Matches) -> list[Element]:
    missed = matches.missed()
    wrong = matches.found.images[matches.outcomes != Outcome.CORRECT]
    mistakes = np.bincount(np.concatenate([wrong, matches.objects.images[missed]]))
    worst = np.argsort(-mistakes, kind="stable")[:IMAGES].tolist()
    return [_figure(dataset, index, matches, missed) for index in worst if mistakes[index]]


def _figure(dataset: Any, index: int, matches: Matches, missed: Any) -> Element:
    info, objects, found = dataset.get_img_info(index), matches.objects, matches.found
    marks = []  # Each has its kind, its box and its caption.
    counts: Counter[str] = Counter()
    for row in np.flatnonzero(missed & (objects.images == index)).tolist():
        name = dataset.classes[objects.labels[row] - 1]
        marks.append(("missed", objects.boxes[row], f"{name}: missed"))
        counts["missed"] += 1
    for row in np.flatnonzero(found.images == index).tolist():
        caption = f"{dataset.classes[found.labels[row] - 1]} {matches.scores[row]:.2f}"
        kind = Outcome(matches.outcomes[row]).name.lower().replace("_", " ")
        if kind == "correct":
            marks.append(("correct", found.boxes[row], caption))
        else:
            marks.append(("false", found.boxes[row], f"{caption}: {kind}"))
            counts[kind] += 1
    marks.sort(key=lambda mark: mark[0] == "correct")

    width, height = info["width"], info["height"]
    letter = max(width / 38, height / 40)
    parts = [_picture(dataset, index, width, height)]
    for kind, (x, y, across, down), caption in reversed(marks[:_MOST_BOXES]):
        place = {
            "x": f"{x:.1f}",
            "y": f"{y:.1f}",
            "width": f"{across:.1f}",
            "height": f"{down:.1f}",
        }
        parts.append(tag("rect", tag("title", caption), class_=kind, **place))
    for kind, (x, y, _, down), caption in marks[:_MOST_CAPTIONS]:
        if kind != "correct":
            left = max(0, min(x, width - 0.55 * letter * len(caption)))
            line = (
                min(max(letter, y + down + 1.2 * letter if kind == "missed" else y), height)
                - letter / 4
            )
            parts.append(tag("text", caption, class_=kind, x=f"{left:.1f}", y=f"{line:.1f}"))
    drawing = tag("svg", *parts, viewBox=f"0 0 {width} {height}", font_size=f"{letter:.1f}")
    summary = ", ".join(f"{count} {kind}" for kind, count in counts.items())
    return tag("figure", drawing, tag("figcaption", tag("b", str(info["file_name"])), summary))


def _picture(dataset: Any, index: int, width: int, height: int) -> Element:
    try:
        encoded = base64.b64encode(as_jpeg(shown_image(dataset[index][0]))).decode()
    except BadImage as error:  # It has gone since it was tested, which must not cost the scores.
        return tag("title", str(error))
    address = f"data:image/jpeg;base64,{encoded}"
    return tag("image", href=address, width=width, height=height, preserveAspectRatio="none")
