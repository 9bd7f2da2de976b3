"""The errors that a user can put right. The command line prints them without a traceback."""

import difflib
import os
import shlex
from collections.abc import Iterable, Sequence

_PROBLEMS_SHOWN = 20
_LONGEST_ITEM = 1000


class DetlibError(ValueError):
    """Bad input or a bad setting; the message names the cause."""


class NonFiniteError(DetlibError):
    """The network produced NaN or infinity."""


class BadImage(DetlibError):
    """An image file cannot be used."""

    def __init__(self, path: str | os.PathLike[str], reason: str) -> None:
        super().__init__(os.fspath(path), reason)
        self.path, self.reason = os.fspath(path), reason

    def __str__(self) -> str:
        return f"The image {self.path} {self.reason}."


class BadVideo(DetlibError):
    """A video file cannot be read, or not to its end."""


class DataProblems(DetlibError):
    """Everything that is wrong with some datasets, by dataset."""

    def __init__(self, problems: dict[str, list[str]], complete: bool = False) -> None:
        super().__init__(problems, complete)
        self.problems, self.complete = problems, complete

    def __str__(self) -> str:
        parts = []
        for source, found in self.problems.items():
            listed = bullets(found, len(found) if self.complete else _PROBLEMS_SHOWN)
            count = "1 problem" if len(found) == 1 else f"{len(found)} problems"
            parts.append(f"{source} has {count}:{listed}")
        if not self.complete and max(map(len, self.problems.values())) > _PROBLEMS_SHOWN:
            parts.append("`detlib check-data` lists them all.")
        return "\n".join(parts)


def is_out_of_memory(error: BaseException) -> bool:
    """torch has a class for it on a GPU, and only these words on a CPU."""
    words = ("out of memory", "can't allocate memory")
    return isinstance(error, MemoryError) or any(part in str(error) for part in words)


def suggest(name: str, known: Iterable[str]) -> str:
    """A "Did you mean" sentence with a leading space, or nothing if no name is close."""
    name = name[:200]
    by_lower = {candidate.lower(): candidate for candidate in known}
    close = difflib.get_close_matches(name.lower(), by_lower, n=1, cutoff=0.7)
    return f" Did you mean {by_lower[close[0]]}?" if close else ""


def shortened(value: object, length: int = 200) -> str:
    """`value` as text that a terminal can show, with its middle left out if it is long."""
    text = str(value).encode(errors="backslashreplace").decode()
    if len(text) <= length:
        return text
    return f"{text[: length // 2]} ... {text[-length // 2 :]}"


def bullets(items: Sequence[str], shown: int = _PROBLEMS_SHOWN) -> str:
    """An indented list for a message, cut short when it is long."""
    lines = [f"\n  - {shortened(item, _LONGEST_ITEM)}" for item in items[:shown]]
    if len(items) > shown:
        lines.append(f"\n  ... and {len(items) - shown} more")
    return "".join(lines)


class Interrupted(Exception):
    """A command was asked to stop, and has saved its progress."""

    def __init__(self, signal: int, place: str) -> None:
        super().__init__(f"Stopped at {place}. Run the same command to resume.")
        self.signal = signal


class ChangedData(DetlibError):
    """A run's folder holds weights from other data. `overrides` start a new run from them."""

    def __init__(self, message: str, overrides: Sequence[str]) -> None:
        super().__init__(message, overrides)
        self.message, self.overrides = message, overrides

    def __str__(self) -> str:
        return f"{self.message} To fine-tune it on this data, add: {shlex.join(self.overrides)}"
