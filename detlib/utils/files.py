"""Writing files so that a crash never leaves half of one."""

import contextlib
import json
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from detlib.errors import DetlibError

LOG_FORMAT = "%(asctime)s %(name)s %(levelname)s: %(message)s"
PathLike = str | os.PathLike[str]


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Names the file in an error, which the system's own does not."""
    try:
        yield
    except OSError as error:
        raise DetlibError(f"Cannot write {path}: {error.strerror or error}.") from error


@contextlib.contextmanager
def atomic_write(path: Path, shared: bool = False, durable: bool = True) -> Iterator[IO[bytes]]:
    """A binary file that replaces `path` only once it is whole and on the disk.

    If `shared`, other processes may be writing the same file. Unless `durable`, there is no wait
    for the disk, which suits many small files that can be made again.
    """
    is_long = len(os.fsencode(path.name)) > 200  # A name may have 255 bytes at most.
    partial = path.with_name(f".{uuid.uuid4().hex if shared or is_long else path.name}.partial")
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                yield file
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            partial.replace(path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode())


def write_json(path: Path, value: Any, indent: int | None = None) -> None:
    write_text(path, json.dumps(value, indent=indent) + "\n")
