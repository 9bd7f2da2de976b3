"""Comparing a run with a saved one."""

import json
from pathlib import Path
from typing import Any

from detlib.benchmark.report import label, table
from detlib.errors import DetlibError

_NOISE = 0.10


def read_baseline(path: Path) -> dict[str, Any]:
    try:
        saved = json.loads(path.read_bytes())
        return {
            "environment": dict(saved["environment"]),
            "config": dict(saved["config"]),
            "rows": [row for row in saved["rows"] if label(row) and row["step_ms"] > 0],
        }
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise DetlibError(f"{path} is not a file that --json wrote: {error!r}.") from error


def compare(before: dict[str, Any], now: dict[str, Any]) -> str:
    """Each step and stage beside the baseline's, then what else has changed."""
    now = json.loads(json.dumps(now))  # Tuples become lists, as they did in the baseline.
    earlier = {label(row): row for row in before["rows"]}
    lines = [["", "before ms", "now ms", "change", ""]]
    for row in now["rows"]:
        if old := earlier.get(label(row)):
            total = old["step_ms"]
            lines.append(_line(label(row), total, row["step_ms"], total))
            stages = row.get("stages", {})
            lines += [
                _line(name, old.get("stages", {}).get(name, 0.0), stages[name], total)
                for name in stages
            ]
    parts = [
        table(lines)
        if lines[1:]
        else "The baseline has no row with the same mode, batch size and DTYPE."
    ]
    for section in ("environment", "config"):
        old, new = before[section], now[section]
        changes = [
            f"  {key}: {old.get(key)} -> {new.get(key)}"
            for key in old | new
            if old.get(key) != new.get(key)
        ]
        parts.append(
            "\n".join([f"Changed in the {section}:", *changes])
            if changes
            else f"The {section} is the same."
        )
    return "\n".join(parts)


def _line(name: str, before: float, now: float, step: float) -> list[str]:
    """A change is flagged if it is beyond the noise, and is a noticeable part of the step."""
    matters = abs(now - before) > max(_NOISE * before, 0.02 * step)
    flag = ("SLOWER" if now > before else "faster") if matters else ""
    return [
        name,
        f"{before:.2f}",
        f"{now:.2f}",
        f"{now / before - 1:+.0%}" if before else "-",
        flag,
    ]
