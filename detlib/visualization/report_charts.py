"""The report's curves and its confusion matrix."""

from collections import Counter
from collections.abc import Sequence
from xml.etree.ElementTree import Element

import numpy as np

from detlib.evaluation.mistakes import Curve
from detlib.visualization.markup import tag

MOST_CLASSES = 25  # A matrix of more cannot be read.

_LEFT, _TOP, _WIDTH, _HEIGHT = 44, 30, 600, 260
_LINES = (("precision", "#0072b2"), ("recall", "#d55e00"), ("F1", "#000"))


def _x(threshold: float) -> str:
    return f"{_LEFT + _WIDTH * threshold:.1f}"


def _y(value: float) -> str:
    return f"{_TOP + _HEIGHT * (1 - value):.1f}"


def threshold_chart(curve: Curve, threshold: float) -> Element:
    """Precision, recall and F1 against the threshold, with the chosen one marked."""
    parts = []
    for value in np.linspace(0, 1, 6).tolist():
        parts += [
            tag(
                "path", d=f"M{_x(0)} {_y(value)}H{_x(1)}M{_x(value)} {_y(0)}V{_y(1)}", stroke="#ddd"
            ),
            tag("text", f"{value:.1f}", x=_x(-0.015), y=_y(value - 0.015), text_anchor="end"),
            tag("text", f"{value:.1f}", x=_x(value), y=_y(-0.07), text_anchor="middle"),
        ]
    steps = np.union1d(np.linspace(0, 1, 401), [threshold])
    # Above the best score nothing is detected, and there the lines end.
    rows = np.searchsorted(-curve.scores, -steps, "right") - 1
    steps, rows = steps[rows >= 0], rows[rows >= 0]
    for place, ((name, colour), values) in enumerate(zip(_LINES, curve[1:], strict=True)):
        points = " ".join(f"{_x(x)},{_y(y)}" for x, y in zip(steps, values[rows], strict=True))
        parts += [
            tag("polyline", points=points, fill="none", stroke=colour, stroke_width=2),
            tag("text", f"\u2014 {name}", x=_x(0.17 * place), y=_y(1.05), fill=colour),
        ]
    parts += [
        tag("path", d=f"M{_x(threshold)} {_y(0)}V{_y(1)}", stroke="#555", stroke_dasharray="4 4"),
        tag("text", "threshold", x=_x(0.5), y=_y(-0.15), text_anchor="middle"),
    ]
    frame = f"0 0 {_LEFT + _WIDTH + 20} {_TOP + _HEIGHT + 50}"
    return tag("svg", *parts, viewBox=frame, role="img", aria_label="Precision, recall and F1")


def confusion_matrix(counts: dict[tuple[int, int], int], classes: Sequence[str]) -> Element:
    """Beyond `MOST_CLASSES`, those with the fewest mistakes share a row and a column."""
    mistakes: Counter[int] = Counter()
    for (true, detected), count in counts.items():
        for label in {true, detected} - {0}:
            mistakes[label] += count * (true != detected)
    shown = sorted(label for label, _ in mistakes.most_common(MOST_CLASSES))
    names = {label: classes[label - 1] for label in shown}
    if len(mistakes) > len(shown):
        names[-1] = f"({len(mistakes) - len(shown)} other classes)"
    names[0] = "(nothing)"
    cells: Counter[tuple[int, ...]] = Counter()
    for pair, count in counts.items():
        cells[tuple(label if label in names else -1 for label in pair)] += count

    rows = [tag("tr", tag("th"), *(tag("th", tag("span", name)) for name in names.values()))]
    for true, name in names.items():
        total = max(1, sum(cells[true, detected] for detected in names))
        row = tag("tr", tag("th", name))
        for detected, other in names.items():
            count, colour = cells[true, detected], "0,158,115" if true == detected else "213,94,0"
            shade = f"background:rgba({colour},{0.1 + 0.6 * count / total:.2f})" if count else ""
            row.append(tag("td", str(count or ""), style=shade, title=f"{name} as {other}"))
        rows.append(row)
    return tag("div", tag("table", *rows, class_="matrix"), class_="scrolls")
