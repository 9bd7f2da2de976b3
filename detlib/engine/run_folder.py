"""A training run's output folder: claiming it, and deciding whether it holds this same run."""

import contextlib
import errno
import logging
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from detlib.checkpoint.checkpointer import last_checkpoint, periodic_checkpoints
from detlib.config import Config, default_config
from detlib.config.checks import key_matches
from detlib.config.weights import read_weights
from detlib.errors import DetlibError, bullets
from detlib.pretrained.weights_file import WeightsFile
from detlib.utils.nested import flatten

logger = logging.getLogger(__name__)

LOG_FORMAT = "%(asctime)s %(name)s %(levelname)s: %(message)s"
_TRAINING_KEYS = ("SOLVER.", "MODEL.", "INPUT.", "DATASETS.TRAIN", "SEED", "DTYPE")
# What makes another model, even where the weights would still fit.
_MODEL_KEYS = (
    "MODEL.*_ON *.RPN_ONLY *.CONV_BODY *.ANCHOR_S* *.ASPECT_RATIOS *OCTAVE *.BBOX_REG_WEIGHTS "
    "*.POOLER_* *DILATION MODEL.FPN.* MODEL.GROUP_NORM.* *.FEATURE_EXTRACTOR *.PREDICTOR "
    "*.RPN_HEAD *.META_ARCHITECTURE *.NAME *.EXTRA_HEADS *.NORM"
)
_MACHINE_KEYS = ("MODEL.DEVICE", "MODEL.CUDA_GRAPHS", "SOLVER.ACCUMULATE_STEPS")


class _LogFile(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        if not isinstance(sys.exc_info()[1], OSError):  # on a full disk, the next save says so
            super().handleError(record)


def checkpoint_to_resume(cfg: Config) -> WeightsFile | None:
    """The last checkpoint in OUTPUT_DIR. Weights that a new run would overwrite are an error."""
    folder = Path(cfg.OUTPUT_DIR)
    if latest := last_checkpoint(folder):
        return read_weights(latest)
    found = [*periodic_checkpoints(folder), *folder.glob("model_final.pth")]
    if not (folder / "config.yml").is_file():
        found += folder.glob("model_best.pth")
    elif found and (weights := read_weights(found[-1])).is_detlib:
        return weights  # the run was killed before it could write its pointer
    if found:
        raise DetlibError(
            f"{folder.absolute()} holds {found[-1].name} from another run, which training could "
            "overwrite. Choose a new OUTPUT_DIR."
        )
    return None


def best_weights(cfg: Config) -> WeightsFile | None:
    path = Path(cfg.OUTPUT_DIR, "model_best.pth")
    return read_weights(path) if path.is_file() else None


@contextlib.contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Create the folder, keep other runs out of it, and copy the log to its `log.txt`."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        handler = _LogFile(folder / "log.txt", encoding="utf-8")
    except OSError as error:
        raise DetlibError(f"Cannot write to OUTPUT_DIR {folder}: {error.strerror}.") from error
    handler.setFormatter(logging.Formatter(LOG_FORMAT))
    package = logging.getLogger("detlib")
    level = package.level
    try:
        assert handler.stream is not None
        _lock(handler.stream.fileno(), folder)
        for leftover in folder.glob(".model_*.pth.partial"):  # of a run killed while saving
            leftover.unlink()
        package.setLevel(min(package.getEffectiveLevel(), logging.INFO))
        package.addHandler(handler)
        yield
    finally:
        package.removeHandler(handler)
        package.setLevel(level)
        with contextlib.suppress(OSError):  # a full disk has been reported already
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
    if before:  # Keys that came after the checkpoint was written stood at their defaults.
        before = flatten(default_config()) | before
    changed = [key for key in before if key != "OUTPUT_DIR" and now.get(key) != before[key]]
    lines = {key: f"{key}: {before[key]!r} -> {now.get(key)!r}" for key in changed}
    finished = checkpoint.entries.get("iteration", 0) >= cfg.SOLVER.MAX_ITER

    def starts_another_run(key: str) -> bool:
        if finished:  # nothing is left to train, so the change would be ignored
            return key.startswith(_TRAINING_KEYS) and key not in _MACHINE_KEYS
        if key == "MODEL.WEIGHT":
            return _other_start(now[key], before[key], checkpoint)
        return key_matches(key, _MODEL_KEYS)

    conflicts = [key for key in changed if starts_another_run(key)]
    if conflicts:
        kind = "a finished run" if finished else "a run"
        other_way = ", or raise SOLVER.MAX_ITER to train on" if finished else ""
        raise DetlibError(
            f"{checkpoint.path.parent} already holds {kind} with other settings:"
            f"{bullets([lines[key] for key in conflicts])}\nChoose a new OUTPUT_DIR{other_way}."
        )
    if changed:
        logger.info("Changed since the checkpoint:%s", bullets(list(lines.values())))


def _other_start(now: str, before: str, checkpoint: WeightsFile) -> bool:
    """Whether MODEL.WEIGHT names new weights, not the old ones moved or the checkpoint itself."""
    is_checkpoint = os.path.exists(now) and os.path.samefile(now, checkpoint.path)
    moved = Path(now).name == Path(before).name and not os.path.exists(before)
    return bool(now) and not is_checkpoint and not moved
