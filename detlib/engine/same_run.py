"""Whether a folder holds this same run: the same model, settings and data."""

import contextlib
import itertools
import logging
import os
from collections import Counter
from pathlib import Path

from detlib.config import Config, default_config
from detlib.config.catalog import holds_out
from detlib.config.checks import key_matches
from detlib.errors import ChangedData, DetlibError, bullets
from detlib.pretrained.weights_file import WeightsFile
from detlib.utils.files import write_text
from detlib.utils.nested import flatten

logger = logging.getLogger(__name__)

_TRAINING_KEYS = ("SOLVER.", "MODEL.", "INPUT.", "DATASETS.TRAIN", "SEED", "DTYPE")
# What makes another model, even where the weights would still fit.
_MODEL_KEYS = (
    "MODEL.*_ON *.RPN_ONLY *.CONV_BODY *.ANCHOR_S* *.ASPECT_RATIOS *OCTAVE *.BBOX_REG_WEIGHTS "
    "*.POOLER_* *DILATION MODEL.FPN.* MODEL.GROUP_NORM.* *.FEATURE_EXTRACTOR *.PREDICTOR "
    "*.RPN_HEAD *.META_ARCHITECTURE *.NAME *.EXTRA_HEADS *.NORM *.CONVENTIONS *.CASCADE.*"
)
_MACHINE_KEYS = ("MODEL.DEVICE", "MODEL.CUDA_GRAPHS", "MODEL.COMPILE", "SOLVER.ACCUMULATE_STEPS")


def check_same_data(cfg: Config, checkpoint: WeightsFile) -> None:
    """Refuse other images or labels. Their names, their order and their folder may change."""
    if "labelled_images" not in checkpoint.data:
        return
    before = Counter(checkpoint.data["labelled_images"].tolist())
    now = Counter(cfg.sources.trained_on["labelled_images"].tolist())
    gone, new = (before - now).total(), (now - before).total()
    if not gone and not new:
        return
    folder = checkpoint.path.parent
    # An image that stopped the run must be repaired or removed, and may not be the only one.
    stopped_by_damage = _damage_note(folder, checkpoint.entries.get("iteration", 0)).exists()
    if stopped_by_damage and new <= gone <= max(3, before.total() // 50):
        logger.info("%d images have been repaired, and %d removed", new, gone - new)
        return
    folders = (f"{folder.absolute()}_{number}" for number in itertools.count(2))
    unused = next(name for name in folders if not os.path.exists(name))
    raise ChangedData(
        f"{folder.absolute()} holds a run on other data: of its {before.total()} training images, "
        f"{gone} are gone or have other pixels or labels now, and {new} of the present "
        f"{now.total()} are new or changed.",
        ["MODEL.WEIGHT", str(folder.absolute()), "OUTPUT_DIR", unused],
    )


def note_damaged_image(cfg: Config, iteration: int, path: str) -> None:
    with contextlib.suppress(DetlibError):  # The image is the news, and not a full disk.
        write_text(_damage_note(Path(cfg.OUTPUT_DIR), iteration), ascii(path))


def _damage_note(folder: Path, iteration: int) -> Path:
    return folder / f".damaged_image_at_{iteration}"


def check_same_run(cfg: Config, checkpoint: WeightsFile) -> None:
    """Log what has changed since `checkpoint`, or refuse if this is really another run."""
    before, now = checkpoint.config, flatten(cfg)
    if before:  # Keys that came after the checkpoint was written stood at their defaults.
        before = flatten(default_config()) | before
    changed = [key for key in before if key != "OUTPUT_DIR" and now.get(key) != before[key]]
    lines = {key: f"{key}: {before[key]!r} -> {now.get(key)!r}" for key in changed}
    finished = checkpoint.entries.get("iteration", 0) >= cfg.SOLVER.MAX_ITER

    def starts_another_run(key: str) -> bool:
        if key == "DATASETS.TRAIN" and "labelled_images" in checkpoint.data:
            return False  # Its contents have been compared.
        if key == "DATASETS.HOLD_OUT":
            return holds_out(cfg) and before[key] > 0 and not before["DATASETS.TEST"]
        if finished:  # Nothing is left to train, so the change would be ignored.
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
    own = (checkpoint.path, checkpoint.path.parent)
    is_checkpoint = os.path.exists(now) and any(os.path.samefile(now, path) for path in own)
    moved = Path(now).name == Path(before).name and not os.path.exists(before)
    return bool(now) and not is_checkpoint and not moved
