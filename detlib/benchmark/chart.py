"""A picture of where the time goes."""

import io
from collections.abc import Sequence
from pathlib import Path

from detlib.benchmark.report import Row
from detlib.benchmark.time_by_stage import ORDER
from detlib.errors import DetlibError

try:
    from matplotlib import colormaps
    from matplotlib.figure import Figure
except ImportError as error:
    raise DetlibError("--chart needs matplotlib: pip install matplotlib") from error


def check_chart_path(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise DetlibError(f"--chart writes a .png, .svg or .pdf file, not {path}.")


def draw_chart(rows: Sequence[Row], device: str, suffix: str) -> bytes:
    """A panel for each mode and batch size, with a bar for each DTYPE and the peer."""
    settings = list(dict.fromkeys((row["mode"], row["batch_size"]) for row in rows))
    figure = Figure(figsize=(8, 1.3 + 0.7 * len(settings) + 0.3 * len(rows)), layout="constrained")
    handles = {}
    for axes, setting in zip(
        figure.subplots(len(settings), squeeze=False)[:, 0], settings, strict=True
    ):
        for row in (row for row in rows if (row["mode"], row["batch_size"]) == setting):
            name, left = f"{row['library']} {row['dtype']}", 0.0
            for stage, length in row.get("stages", {"whole step": row["step_ms"]}).items():
                colour = colormaps["tab20"](ORDER.index(stage)) if stage in ORDER else "silver"
                bar = axes.barh(name, length, left=left, color=colour)
                left += length
                if length > 0.01 * row["step_ms"]:
                    handles[stage] = bar
            axes.text(left, name, f" {row['images_per_second']:.3g} img/s", va="center")
        axes.invert_yaxis()
        axes.set_xlim(0, axes.dataLim.x1 * 1.18)
        axes.spines[["top", "right"]].set_visible(False)
        axes.set_title("{}, batch {} (ms a step)".format(*setting), loc="left", fontsize=10)
    figure.suptitle(device, parse_math=False)
    figure.legend(handles.values(), handles, loc="outside lower center", ncols=5, frameon=False)
    encoded = io.BytesIO()
    figure.savefig(encoded, format=suffix[1:].lower(), dpi=100)
    return encoded.getvalue()
