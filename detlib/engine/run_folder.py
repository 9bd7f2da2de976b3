"""A training run's output folder: claiming it, and deciding whether it holds this same run."""

import contextlib
import errno
import logging
import os
import signal
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from detlib.config import Config
from detlib.config.node import flatten
from detlib.config.weights import WeightsFile
from detlib.errors import DetlibError, bullets

logger = logging.getLogger(__name__)

LOG_FORMAT = "%(asctime)s %(name)s %(levelname)s: %(message)s"
_TRAINING_KEYS = ("SOLVER.", "MODEL.", "INPUT.", "DATASETS.TRAIN", "SEED", "DTYPE")
_FAMILY_KEYS = ("MODEL.MASK_ON", "MODEL.KEYPOINT_ON", "MODEL.RPN_ONLY", "MODEL.RETINANET_ON")
_MACHINE_KEYS = ("MODEL.DEVICE", "MODEL.CUDA_GRAPHS", "SOLVER.ACCUMULATE_STEPS")


@contextlib.contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Create the folder, keep other runs out of it, and copy the log to its `log.txt`."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        handler = logging.FileHandler(folder / "log.txt", encoding="utf-8")
    except OSError as error:
        raise DetlibError(f"Cannot write to OUTPUT_DIR {folder}: {error.strerror}.") from error
    handler.setFormatter(logging.Formatter(LOG_FORMAT))
    package = logging.getLogger("detlib")
    level = package.level
    try:
        assert handler.stream is not None
        _lock(handler.stream.fileno(), folder)
        package.setLevel(min(package.getEffectiveLevel(), logging.INFO))
        package.addHandler(handler)
        yield
    finally:
        package.removeHandler(handler)
        package.setLevel(level)
        handler.close()


def _lock(descriptor: int, folder: Path) -> None:
    """A POSIX lock ends with its process, however that ends, and workers do not inherit it."""
    try:
        import fcntl

        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (ImportError, OSError) as error:  # Windows and some network folders have no such locks
        if getattr(error, "errno", None) in (errno.EACCES, errno.EAGAIN):
            raise DetlibError(
                f"Another run is training in {folder.absolute()}. Choose another OUTPUT_DIR."
            ) from None


def check_same_run(cfg: Config, checkpoint: WeightsFile) -> None:
    """Log what has changed since `checkpoint`, or refuse if this is really another run."""
    before, now = checkpoint.config, flatten(cfg)
    changed = [key for key in before if key != "OUTPUT_DIR" and now.get(key) != before[key]]
    lines = {key: f"{key}: {before[key]!r} -> {now.get(key)!r}" for key in changed}
    finished = checkpoint.entries.get("iteration", 0) >= cfg.SOLVER.MAX_ITER

    def starts_another_run(key: str) -> bool:
        if finished:  # nothing is left to train, so the change would be ignored
            return key.startswith(_TRAINING_KEYS) and key not in _MACHINE_KEYS
        if key == "MODEL.WEIGHT":
            return _other_start(now[key], before[key], checkpoint)
        return key in _FAMILY_KEYS

    conflicts = [key for key in changed if starts_another_run(key)]
    if conflicts:
        raise DetlibError(
            f"{checkpoint.path.parent} already holds a {'finished ' * finished}run with other "
            f"settings:{bullets([lines[key] for key in conflicts])}\n"
            f"Choose a new OUTPUT_DIR{', or raise SOLVER.MAX_ITER to train on' * finished}."
        )
    if changed:
        logger.info("Changed since the checkpoint:%s", bullets(list(lines.values())))


def _other_start(now: str, before: str, checkpoint: WeightsFile) -> bool:
    """Whether MODEL.WEIGHT names new weights, not the old ones moved or the checkpoint itself."""
    is_checkpoint = os.path.exists(now) and os.path.samefile(now, checkpoint.path)
    moved = Path(now).name == Path(before).name and not os.path.exists(before)
    return bool(now) and not is_checkpoint and not moved


@contextlib.contextmanager
def stop_signals() -> Iterator[list[int]]:
    """Collect a first SIGTERM or Ctrl-C in the list yielded; a second has its usual effect."""
    received: list[int] = []
    if threading.current_thread() is not threading.main_thread():
        yield received
        return
    previous = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    owner = os.getpid()

    def note(number: int, _: Any) -> None:
        if os.getpid() == owner:
            received.append(number)
            signal.signal(number, previous[signal.Signals(number)])

    for number in previous:
        signal.signal(number, note)
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
