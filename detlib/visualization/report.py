"""A test's `report.html`: one file, with no script, that loads nothing."""

from collections import Counter
from collections.abc import Mapping
from typing import Any
from xml.etree.ElementTree import Element

from detlib.data.record import overlap_note
from detlib.evaluation.mistakes import MATCHING_IOU, TOUCHING_IOU, Matches, Outcome, curve_of
from detlib.visualization.markup import document, table, tag
from detlib.visualization.report_charts import confusion_matrix, threshold_chart
from detlib.visualization.worst_images import worst_images

_TASKS = {"bbox": "Box", "segm": "Mask", "keypoints": "Keypoint", "voc": "VOC"}
_TASKS |= {"panoptic": "Panoptic", "box_proposal": "Proposal"}
_KINDS = {
    "correct": ("Correct", f"It has an object's class, and an IoU of {MATCHING_IOU} or more."),
    "wrong_class": ("Wrong class", "The box fits an object of another class."),
    "loose_box": ("Loose box", f"The class is right; the IoU is {TOUCHING_IOU} to {MATCHING_IOU}."),
    "duplicate": ("Duplicate", "A better detection has found the same object."),
    "background": ("Background", "It is none of those: a false box, or an unlabelled object."),
    "missed": ("Missed", "An object that none of those detections is about."),
}
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #111; background: #fff;
  max-width: 1100px; margin: 2em auto; padding: 0 1em }
h1, p, figcaption { overflow-wrap: anywhere }
h2 { margin-top: 1.8em }
.scrolls { overflow: auto; max-height: 85vh }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .2em .8em; border-bottom: 1px solid #ddd; text-align: right }
th:first-child, .kinds td:last-child, .kinds th:last-child { text-align: left }
tbody th { font-weight: normal; max-width: 24em; overflow-wrap: break-word }
thead th { position: sticky; top: 0; background: #fff }
.matrix th, .matrix td { border: 1px solid #ddd; padding: .15em .4em; font-size: 13px }
.matrix td { text-align: center; min-width: 1.6em }
.matrix th { vertical-align: bottom; text-align: center; white-space: nowrap; overflow: hidden }
.matrix span { writing-mode: vertical-rl; rotate: 180deg; max-height: 14em; overflow: hidden }
svg[role] { max-width: 700px; font-size: 13px }
.images { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(100%, 440px), 1fr));
  gap: 1.5em }
figure { margin: 0 }
figure svg { width: 100%; max-height: 520px }
figcaption b { display: block }
rect { fill: none; stroke-width: 2.5; vector-effect: non-scaling-stroke; pointer-events: all }
rect.correct { stroke: #00e0a0; stroke-width: 1.5 }
rect.false { stroke: #ff3b30 }
rect.missed { stroke: #ffd60a; stroke-dasharray: 7 4 }
figure text { stroke: #000; stroke-width: .22em; stroke-linejoin: round; paint-order: stroke }
text.false { fill: #ff9a94 }
text.missed { fill: #ffd60a }
"""


def report_page(
    name: str, dataset: Any, metrics: Mapping[str, Any], matches: Matches | None
) -> bytes:
    """`metrics` are those of `metrics.json`. A model of proposals has no `matches`."""
    source = metrics["source"]
    body = [
        tag("h1", f"Test on {name}"),
        tag("p", f"{source['images']} images of {source['data']}{overlap_note(source)}"),
        tag("p", f"Weights: {source.get('weights', 'a model in memory')}"),
        tag("h2", "Scores"),
        _scores(metrics),
    ]
    if matches is not None:
        body += _mistakes(dataset, metrics, matches)
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width"),
        tag("title", f"Test on {name}"),
        tag("style", _STYLE),
    )
    return document(tag("html", head, tag("body", *body), lang="en"))


def _percent(value: float) -> str:
    return f"{100 * value:.1f}" if value >= 0 else "\u2013"


def _scores(metrics: Mapping[str, Any]) -> Element:
    tasks = list(metrics["per_class"])
    keys = list(dict.fromkeys(key for task in tasks for key in metrics[task]))
    rows = [[_TASKS[x], *(_percent(metrics[x].get(key, -1)) for key in keys)] for x in tasks]
    return table(["%", *keys], rows)


def _mistakes(dataset: Any, metrics: Mapping[str, Any], matches: Matches) -> list[Element]:
    summary = metrics["mistakes"]
    threshold, best = summary["threshold"], summary["best_threshold"]
    kept = matches.above(threshold)
    advice = "No detection is correct, at any threshold."
    if best is not None:
        advice = f"Here F1 is best at {best:g}, where it is {_percent(summary['best_f1'])}%."
    if best != threshold and best is not None:
        advice += f" The counts below are for {threshold:g}, which validation chose."
    kinds = [[name, str(summary[key]), meaning] for key, (name, meaning) in _KINDS.items()]
    figures = worst_images(dataset, kept)
    legend = "Red boxes are false, dashed yellow ones were missed, and thin green ones are correct."
    return [
        tag("h2", "Threshold"),
        tag("p", advice),
        threshold_chart(curve_of([matches]), threshold),
        tag("h2", f"Mistakes at {threshold:g}"),
        tag("p", f"There are {summary['objects']} objects and {len(kept.scores)} detections."),
        tag("div", table(["Kind", "Count", "Meaning"], kinds), class_="kinds"),
        tag("h2", "Classes"),
        _classes(dataset, metrics["per_class"], kept),
        tag("h2", "Confusion matrix"),
        tag("p", "A row is what was labelled, and a column is what was detected."),
        confusion_matrix(kept.confusions(), dataset.classes),
        tag("h2", "Worst images"),
        tag("p", legend if figures else "No image has a mistake."),
        tag("div", *figures, class_="images"),
    ]


def _classes(dataset: Any, per_class: Mapping[str, Any], kept: Matches) -> Element:
    """The weakest class comes first."""
    objects, found = Counter(kept.objects.labels.tolist()), Counter(kept.found.labels.tolist())
    correct = Counter(kept.found.labels[kept.outcomes == Outcome.CORRECT].tolist())
    labels = {name: label for label, name in enumerate(dataset.classes, 1)}
    names = {name for by_class in per_class.values() for name in by_class}
    names |= {dataset.classes[label - 1] for label in found}
    rows = []
    for name in sorted(names, key=lambda name: (per_class["bbox"].get(name, 2), name)):
        label = labels.get(name, 0)  # Stuff has none.
        shares = [correct[label] / x[label] if x[label] else -1 for x in (found, objects)]
        scores = [by_class.get(name, -1) for by_class in per_class.values()]
        rows.append([name, str(objects[label]), *map(_percent, [*scores, *shares])])
    heads = ["PQ" if task == "panoptic" else f"{_TASKS[task]} AP" for task in per_class]
    return table(["Class", "Objects", *heads, "Precision", "Recall"], rows)
