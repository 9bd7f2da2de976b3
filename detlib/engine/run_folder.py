"""A training run's output folder: what it holds, claiming it, and the records in it."""

import contextlib
import errno
import itertools
import json
import logging
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from detlib.config import Config
from detlib.config.weights import read_weights
from detlib.errors import DetlibError
from detlib.pretrained.run_weights import BEST, last_checkpoint, periodic_checkpoints
from detlib.pretrained.weights_file import WeightsFile
from detlib.utils.files import LOG_FORMAT
from detlib.utils.outputs import Outputs

logger = logging.getLogger(__name__)


class _LogFile(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        if not isinstance(sys.exc_info()[1], OSError):  # On a full disk, the next save says so.
            super().handleError(record)


def checkpoint_to_resume(cfg: Config) -> WeightsFile | None:
    """The last checkpoint in OUTPUT_DIR. Weights that a new run would overwrite are an error."""
    folder = Path(cfg.OUTPUT_DIR)
    if latest := last_checkpoint(folder):
        weights = read_weights(latest)
        if weights.foreign:
            raise DetlibError(
                f"{folder.absolute()} holds a run of {weights.foreign.library}'s, which training "
                f"could overwrite. Choose a new OUTPUT_DIR, and start from MODEL.WEIGHT {latest}."
            )
        return weights
    found = [*periodic_checkpoints(folder), *folder.glob("model_final.pth")]
    if not (folder / "config.yml").is_file():
        found += folder.glob(BEST)
    elif found and (weights := read_weights(found[-1])).is_detlib:
        return weights  # The run was killed before it could write its pointer.
    if found:
        raise DetlibError(
            f"{folder.absolute()} holds {found[-1].name} from another run, which training could "
            "overwrite. Choose a new OUTPUT_DIR."
        )
    return None


def best_weights(cfg: Config) -> WeightsFile | None:
    path = Path(cfg.OUTPUT_DIR, BEST)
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
        for leftover in folder.glob(".model_*.pth.partial"):  # A run was killed while saving.
            leftover.unlink()
        package.setLevel(min(package.getEffectiveLevel(), logging.INFO))
        package.addHandler(handler)
        yield
    finally:
        package.removeHandler(handler)
        package.setLevel(level)
        with contextlib.suppress(OSError):  # A full disk has been reported already.
            handler.close()


def _lock(descriptor: int, folder: Path) -> None:
    """A POSIX lock ends with its process, however that ends, and workers do not inherit it."""
    try:
        import fcntl

        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (ImportError, OSError) as error:  # Windows and some network folders have no locks.
        if getattr(error, "errno", None) in (errno.EACCES, errno.EAGAIN):
            raise DetlibError(
                f"Another run is training in {folder.absolute()}. Choose another OUTPUT_DIR."
            ) from None


def write_records(cfg: Config, train_sets: list[Any]) -> None:
    """The settled config, the classes and the split, for people to read."""
    names, ids = train_sets[0].classes, train_sets[0].category_ids
    records = {
        "config.yml": cfg.dump(allow_unicode=True),
        "labels.json": json.dumps({i: names[label - 1] for label, i in ids.items()}) + "\n",
    }
    if held_out := cfg.sources.trained_on["held_out"]:
        sides = [
            {
                "data": source,
                "held_out": held,
                "trained_on": [dataset.get_img_info(i)["file_name"] for i in range(len(dataset))],
            }
            for source, held, dataset in zip(
                cfg.sources.trained_on["sources"], held_out, train_sets, strict=True
            )
        ]
        records["split.json"] = json.dumps(sides, indent=1) + "\n"
    outputs = Outputs(Path(cfg.OUTPUT_DIR))
    for usual, text in records.items():
        # A user's own file of that name stays, as it may be the very config that is running.
        others = (usual.replace(".", f".{number}.") for number in itertools.count(2))
        name = next(x for x in itertools.chain([usual], others) if outputs.is_free(x, "run"))
        if name != usual:
            logger.info("%s is not as detlib wrote it, so this run's is in %s", usual, name)
        outputs.claim({name: "run"})
        outputs.write(name, text.encode())
