"""Finding files whatever the letter case of their names, as Windows and macOS do."""

import contextlib
import os
import unicodedata
from collections.abc import Collection, Iterator
from pathlib import Path


def folded(name: str) -> str:
    """It is the same for names that differ only in letter case, or in how accents are stored."""
    return unicodedata.normalize("NFC", name).casefold()


class Finder:
    """Lists each folder at most once. A name that is spelt exactly right always wins."""

    def __init__(self) -> None:
        self._listings: dict[Path, dict[str, str]] = {}

    def find(self, path: str | Path) -> Path:
        """The existing path that `path` means, or else `path` itself."""
        path = Path(path)
        if os.path.exists(path) or path.parent == path:
            return path
        folder = self.find(path.parent)
        if folder not in self._listings:
            self._listings[folder] = {folded(entry.name): entry.name for entry in entries(folder)}
        name = path.name
        if not os.path.exists(folder / name):
            name = self._listings[folder].get(folded(name), name)
        return folder / name


def find_path(path: str | Path) -> Path:
    return Finder().find(path)


def entries(folder: Path) -> list[Path]:
    """What a folder holds, sorted, without hidden files. Anything but a folder holds nothing."""
    with contextlib.suppress(OSError, ValueError):
        return sorted(folder / name for name in os.listdir(folder) if not name.startswith("."))
    return []


def files_ending(folder: Path, suffixes: Collection[str]) -> list[Path]:
    """`suffixes` are in lower case, with their dots."""
    return [path for path in entries(folder) if path.suffix.lower() in suffixes]


def walk(folder: Path, seen: set[Path] | None = None) -> Iterator[Path]:
    """The files at any depth, sorted. Links are followed, and each folder is entered once."""
    seen = set() if seen is None else seen
    if folder.resolve() in seen:
        return
    seen.add(folder.resolve())
    for path in entries(folder):
        if path.is_dir():
            yield from walk(path, seen)
        else:
            yield path


def absolute(path: str | Path) -> Path:
    return Path(os.path.expanduser(path)).absolute()
