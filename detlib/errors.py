"""The errors that a user can put right. The command line prints them without a traceback."""

import difflib
from collections.abc import Iterable, Sequence

_PROBLEMS_SHOWN = 20


class DetlibError(ValueError):
    """Bad input or a bad setting; the message names the cause."""


class NonFiniteError(DetlibError):
    """The network produced NaN or infinity."""


def suggest(name: str, known: Iterable[str]) -> str:
    """A "Did you mean" sentence with a leading space, or nothing if no name is close."""
    by_lower = {candidate.lower(): candidate for candidate in known}
    close = difflib.get_close_matches(name.lower(), by_lower, n=1, cutoff=0.7)
    return f" Did you mean {by_lower[close[0]]}?" if close else ""


def bullets(items: Sequence[str]) -> str:
    """An indented list for a message, cut short when it is long."""
    lines = [f"\n  - {item}" for item in items[:_PROBLEMS_SHOWN]]
    if len(items) > _PROBLEMS_SHOWN:
        lines.append(f"\n  ... and {len(items) - _PROBLEMS_SHOWN} more")
    return "".join(lines)


class Interrupted(Exception):
    """Training was asked to stop, and has saved its progress."""

    def __init__(self, signal: int, iteration: int) -> None:
        super().__init__(f"Stopped at iteration {iteration}. Run the same command to resume.")
        self.signal = signal
