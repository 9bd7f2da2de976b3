"""Benchmark results as text."""

from collections.abc import Sequence
from typing import Any

Row = dict[str, Any]

_COLUMNS = [
    ("mode", "mode", ""),
    ("batch", "batch_size", "d"),
    ("library", "library", ""),
    ("DTYPE", "dtype", ""),
    ("observed", "observed", ""),
    ("img/s", "images_per_second", ".2f"),
    ("x float32", "vs_float32", ".2f"),
    ("x peer", "vs_peer", ".2f"),
    ("step ms", "step_ms", ".1f"),
    ("first ms", "first_call_ms", ".0f"),
    ("GiB", "peak_gib", ".2f"),
    ("GPU busy", "gpu_busy", ".0%"),
    ("tensor cores", "tensor_core_share", ".0%"),
    ("loss", "loss", ".3f"),
    ("box ROIs", "box_rois", ".0f"),
    ("instance ROIs", "mask_rois", ".1f"),
    ("detections", "detections", ".1f"),
]


def label(row: Row) -> str:
    return f"{row['mode']} {row['batch_size']} {row['library']} {row['dtype']}"


def table(lines: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.rjust, line, widths)) for line in lines)


def add_ratios(rows: Sequence[Row]) -> None:
    """Compare each of our rows with our float32, and with the peer in the same dtype."""
    for row in rows:
        for other in rows:
            if row["library"] == "detlib" and all(
                row[k] == other[k] for k in ("mode", "batch_size")
            ):
                ratio = row["images_per_second"] / other["images_per_second"]
                if other["library"] != "detlib":
                    if other["observed"] == row["observed"]:
                        row["vs_peer"] = ratio
                elif other["dtype"] == "float32":
                    row["vs_float32"] = ratio


def rates_table(rows: Sequence[Row]) -> str:
    columns = [c for c in _COLUMNS if any(row.get(c[1]) is not None for row in rows)]
    cells = [
        ["-" if row.get(key) is None else format(row[key], style) for _, key, style in columns]
        for row in rows
    ]
    return table([[title for title, _, _ in columns], *cells])


def stages_table(rows: Sequence[Row], order: Sequence[str]) -> str:
    rows = [row for row in rows if "stages" in row]
    lines = [["ms a step", *(f"{row['mode']} {row['batch_size']}" for row in rows)]]
    lines.append(["", *(row["dtype"] for row in rows)])
    for name in order:
        if any(name in row["stages"] for row in rows):
            lines.append(
                [name, *(f"{r['stages'][name]:.2f}" if name in r["stages"] else "-" for r in rows)]
            )
    return table(lines)


def scaling_lines(rows: Sequence[Row]) -> list[str]:
    text = (
        "{ranks} processes: {images_per_second:.2f} img/s at loss {loss:.3f}, efficiency "
        "{efficiency:.0%}. A step takes {alone_ms:.1f} ms alone, {sharing_ms:+.1f} ms for sharing "
        "the machine and waiting for the slowest, and {reduction_ms:+.1f} ms for "
        "gradient reduction."
    )
    return [f"{label(row)} on {text.format(**row['scaling'])}" for row in rows if "scaling" in row]
