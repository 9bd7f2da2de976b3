"""The weights files in a training run's folder."""

import os
from pathlib import Path, PureWindowsPath

from detlib.errors import DetlibError

POINTER = "last_checkpoint"
BEST = "model_best.pth"


def best_of_run(folder: Path) -> Path:
    """The weights that validated best, or the last ones if the run did not validate."""
    if (folder / BEST).is_file():
        return folder / BEST
    if last := last_checkpoint(folder):
        return last
    if (folder / "model_final.pth").is_file():
        return folder / "model_final.pth"
    raise DetlibError(f"The folder {folder} holds no checkpoint of a training run.")


def last_checkpoint(folder: str | os.PathLike[str]) -> Path | None:
    """The file that the folder's `last_checkpoint` names, even if the folder has moved."""
    pointer = Path(folder) / POINTER
    if not pointer.is_file():
        return None
    written = pointer.read_text(encoding="utf-8-sig", errors="replace").strip()
    for path in (pointer.with_name(PureWindowsPath(written).name or "-"), Path(written)):
        if os.path.isfile(path):
            return path
    raise DetlibError(
        f"{pointer} names {written!r}, which does not exist. Put a checkpoint's name in it, or "
        "choose a new OUTPUT_DIR."
    )


def periodic_checkpoints(folder: Path) -> list[Path]:
    """Oldest first."""
    return sorted(folder.glob(f"model_{'[0-9]' * 7}.pth"))
