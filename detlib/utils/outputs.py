"""The one rule for every result that detlib writes: nothing that a user could miss is replaced.

A file is replaced only if detlib wrote it, nobody has changed it since, and it came from the same
weights and inputs. A hidden journal in the output folder records that.
"""

import contextlib
import hashlib
import io
import itertools
import json
import logging
import os
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Literal

from detlib.errors import DetlibError, bullets
from detlib.utils.files import atomic_write, writing

logger = logging.getLogger(__name__)

JOURNAL = ".detlib-outputs"


def fingerprint(*values: object) -> str:
    """A short name for plain values."""
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:16]


class Outputs:
    """The files that a command writes into `folder`. Threads may share it.

    `moves` says what is moved to `earlier/<number>/` when it is in the way. All else is refused.
    """

    def __init__(
        self, folder: Path, moves: Literal["nothing", "results", "anything"] = "nothing"
    ) -> None:
        self.folder, self._moves = folder.expanduser(), moves
        self._claimed: dict[str, str] = {}
        self._lock = threading.Lock()
        journal = self.folder / JOURNAL
        lines = journal.read_bytes().splitlines() if os.path.isfile(journal) else []
        # Each line holds a file's key and its origin. A line that a crash has damaged matches none.
        self._origins = {key: origin for key, _, origin in (x.partition(b" ") for x in lines)}

    def origin_of(self, name: str) -> str | None:
        """Where an existing file came from; None if it is not as detlib wrote it."""
        path = self.folder / name
        if not self._origins or path.is_symlink() or not path.is_file():
            return None
        with path.open("rb") as file:
            origin = self._origins.get(_key(name, file))
        return None if origin is None else origin.decode(errors="replace")

    def is_free(self, name: str, origin: str) -> bool:
        return not os.path.lexists(self.folder / name) or self.origin_of(name) == origin

    def check(self, origins: Mapping[str, str]) -> list[str]:
        """Refuse what `claim` would refuse, and return what it would move."""
        taken = [name for name, origin in origins.items() if not self.is_free(name, origin)]
        foreign = [name for name in taken if self.origin_of(name) is None]
        if foreign and self._moves != "anything":
            raise self.refusal(foreign, "files that detlib did not write, or that have changed")
        if taken and self._moves == "nothing":
            raise self.refusal(taken, "results that came from other weights or other inputs")
        return taken

    def claim(self, origins: Mapping[str, str]) -> None:
        """Make way for these files, each with a `fingerprint` of what it comes from.

        Call it before the work, so that a refusal costs nothing.
        """
        if taken := self.check(origins):
            self._move_aside(taken)
        self._claimed.update(origins)

    def refusal(self, names: list[str], what: str) -> DetlibError:
        return DetlibError(
            f"{self.folder.absolute()} holds {what}:{bullets(names, 5)}\n"
            "They would be replaced. Choose another output, or move them away."
        )

    def write(self, name: str, contents: bytes, durable: bool = True) -> None:
        """Write a file that has been claimed. The journal comes first, in case of a crash."""
        self._note(name, _key(name, io.BytesIO(contents)))
        with atomic_write(self.folder / name, durable=durable) as file:
            file.write(contents)

    @contextlib.contextmanager
    def stream(self, name: str) -> Iterator[IO[bytes]]:
        """Like `write`, for a file that is too large to hold in memory."""
        with atomic_write(self.folder / name) as file:
            yield file
            file.flush()
            with open(file.name, "rb") as written:
                self._note(name, _key(name, written))

    def _note(self, name: str, key: bytes) -> None:
        origin = self._claimed[name].encode()
        with self._lock, writing(self.folder / name):
            if self._origins.get(key) != origin:
                self.folder.mkdir(parents=True, exist_ok=True)
                with (self.folder / JOURNAL).open("ab") as journal:
                    journal.write(b"\n" + key + b" " + origin)
                self._origins[key] = origin

    def write_json(self, name: str, value: object, indent: int | None = None) -> None:
        self.write(name, (json.dumps(value, indent=indent) + "\n").encode())

    def _move_aside(self, names: list[str]) -> None:
        places = (self.folder / "earlier" / str(number) for number in itertools.count(1))
        place = next(place for place in places if not os.path.lexists(place))
        for name in names:
            with writing(place / name):
                (place / name).parent.mkdir(parents=True, exist_ok=True)
                (self.folder / name).rename(place / name)
        logger.info("Earlier results have been moved to %s", place)


def _key(name: str, file: IO[bytes]) -> bytes:
    digest = hashlib.sha256(os.fsencode(name) + b"\0")
    while block := file.read(2**20):
        digest.update(block)
    return digest.hexdigest()[:24].encode()
