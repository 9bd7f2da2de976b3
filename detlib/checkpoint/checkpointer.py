"""Saving and restoring a run."""

import contextlib
import dataclasses
import logging
import operator
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from detlib.checkpoint.class_rows import with_rows_by_name
from detlib.checkpoint.optimizer_state import (
    load_optimizer_state,
    load_scheduler_state,
    optimizer_state,
    scheduler_state,
)
from detlib.checkpoint.plain_values import for_disk
from detlib.checkpoint.weights import load_weights
from detlib.config import Config, resolve
from detlib.config.weights import read_weights
from detlib.errors import DetlibError, NonFiniteError
from detlib.precision import Strategy
from detlib.pretrained.checkpoint_format import FORMAT_VERSION
from detlib.pretrained.containers import load_contents
from detlib.pretrained.run_weights import POINTER, last_checkpoint, periodic_checkpoints
from detlib.pretrained.weights_file import WeightsFile
from detlib.utils.files import atomic_write, write_text
from detlib.utils.nested import flatten, to_plain

logger = logging.getLogger(__name__)

_OWN_KEYS = {
    "format_version",
    "precision",
    "config",
    "classes",
    "data",
    "optimizer",
    "scheduler",
    "trained_weights",
    "threshold",
}


@contextlib.contextmanager
def damaged_state(source: object) -> Iterator[None]:
    """Saved states have no fixed form to check beforehand, so a wrong one shows when it is used."""
    try:
        yield
    except DetlibError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise DetlibError(
            f"The training state in {source} is not sound ({error!r}). Its weights can still start "
            "a new run, as MODEL.WEIGHT."
        ) from error


def _save(contents: dict[str, Any], file: IO[bytes]) -> None:
    checksums = torch.serialization.get_crc32_options()
    try:
        torch.serialization.set_crc32_options(True)  # They show damage, when it is loaded.
        torch.save(contents, file)
    except RuntimeError as error:  # Behind it, torch hides a failed write.
        raise error.__context__ or error from None
    finally:
        torch.serialization.set_crc32_options(checksums)


class DetectronCheckpointer:
    """Saves a model with its config, classes, precision and optimizer, and loads them again.

    With a `strategy`, the order is `load`, then `strategy.prepare`, then `restore_precision`.
    """

    def __init__(
        self,
        cfg: Config,
        model: nn.Module,
        optimizer: Optimizer | None = None,
        scheduler: Any = None,
        save_dir: str | os.PathLike[str] = "",
        save_to_disk: bool | None = None,
        strategy: Strategy | None = None,
    ) -> None:
        self.cfg = resolve(cfg)
        self.model, self.optimizer, self.scheduler = model, optimizer, scheduler
        self.save_dir = os.path.expanduser(save_dir)
        self.save_to_disk, self.strategy = save_to_disk, strategy
        self._precision: dict[str, Any] = {}

    def save(self, name: str, tested: Mapping[str, Tensor] | None = None, **extra: Any) -> None:
        """Write `name`.pth, and only then point `last_checkpoint` at it and drop old ones.

        `tested` weights, such as averages, take the place of the model's own for all but resuming.
        """
        if tested:
            own = self._model_state()
            extra["trained_weights"] = {key: own[key] for key in tested}
        if self.optimizer is not None:
            extra["optimizer"] = optimizer_state(self.optimizer, self.model)
        if self.scheduler is not None and (state := scheduler_state(self.scheduler)):
            extra["scheduler"] = state
        if path := self.save_weights(name, tested, **extra):
            write_text(path.with_name(POINTER), str(path))
            if keep := self.cfg.SOLVER.KEEP_CHECKPOINTS:
                # Higher numbers are from before a user pointed the run back; never ours to drop.
                older = [p for p in periodic_checkpoints(path.parent) if p.name <= path.name]
                for old in older[:-keep]:
                    old.unlink()

    def save_weights(
        self, name: str, tested: Mapping[str, Tensor] | None = None, **extra: Any
    ) -> Path | None:
        """Write `name`.pth with all that testing needs. A run does not resume from it."""
        if not self.save_dir or self.save_to_disk is False:
            return None
        path = Path(self.save_dir) / f"{name}.pth"
        with atomic_write(path) as file:
            self.write(file, path, tested, **extra)
        logger.info("Saved %s", path)
        return path

    def write(
        self, file: IO[bytes], path: Path, tested: Mapping[str, Tensor] | None = None, **extra: Any
    ) -> None:
        """Write a checkpoint into an open file, which errors call `path`."""
        contents = {
            "format_version": FORMAT_VERSION,
            "model": {**self._model_state(), **(tested or {})},
            "precision": self.strategy.state_dict() if self.strategy else {},
            "config": to_plain(self.cfg),
            "classes": list(self.cfg.MODEL.CLASS_NAMES),
            "iteration": self.scheduler.last_epoch if self.scheduler else 0,
            "data": self.cfg.sources.trained_on,
            **extra,
        }
        contents = for_disk(contents)
        for key, tensor in contents["model"].items():
            if not tensor.isfinite().all():
                raise NonFiniteError(f"{path} was not written: {key} holds NaN or infinity.")
        _save(contents, file)

    def record_threshold(self, name: str, threshold: float) -> None:
        """Add it to a checkpoint that was saved before its validation, for safety's sake."""
        if self.save_dir and self.save_to_disk is not False:
            path = Path(self.save_dir) / f"{name}.pth"
            contents = load_contents(path)[0]
            if contents.get("threshold") != threshold:
                with atomic_write(path) as file:
                    _save(contents | {"threshold": threshold}, file)

    def _model_state(self) -> dict[str, Tensor]:
        return self.strategy.model_state() if self.strategy else self.model.state_dict()

    def load(
        self, f: str | os.PathLike[str] | None = None, use_latest: bool = True
    ) -> dict[str, Any]:
        """Resume from the folder's last checkpoint and return its extras, such as `iteration`.

        If there is none, or not `use_latest`, take the weights alone from `f`, to start from.
        """
        latest = last_checkpoint(self.save_dir) if use_latest and self.save_dir else None
        if latest is not None:
            return self.resume(read_weights(latest))
        if f:
            self.start_from(read_weights(os.fspath(f), self.cfg))
        return {}

    def start_from(self, weights: WeightsFile) -> None:
        self._check_conventions(weights)
        weights = with_rows_by_name(weights, self.model.state_dict(), self.cfg)
        load_weights(self.model, weights, complete=False)

    def resume(self, weights: WeightsFile) -> dict[str, Any]:
        self._check_conventions(weights)
        classes = self.cfg.MODEL.CLASS_NAMES
        if weights.classes and classes and weights.classes != classes:
            raise DetlibError(
                f"{weights.path} was trained on other classes ({', '.join(weights.classes)}). "
                "To fine-tune it, name it in MODEL.WEIGHT and use a new OUTPUT_DIR."
            )
        trained = weights.tensors | weights.entries.get("trained_weights", {})
        load_weights(self.model, dataclasses.replace(weights, tensors=trained), complete=True)
        with damaged_state(weights.path):
            if self.optimizer is not None and "optimizer" in weights.entries:
                load_optimizer_state(self.optimizer, self.model, weights.entries["optimizer"])
            if self.scheduler is not None:
                iteration = operator.index(weights.entries.get("iteration", 0))
                load_scheduler_state(self.scheduler, weights.entries.get("scheduler"), iteration)
        self._precision = weights.precision
        self.cfg.sources.recorded = weights.data
        return {key: value for key, value in weights.entries.items() if key not in _OWN_KEYS}

    def restore_precision(self) -> None:
        """Give the prepared strategy the resumed run's state, such as its loss scale."""
        if self.strategy is not None and self._precision:
            self.strategy.load_state_dict(self._precision)

    def _check_conventions(self, weights: WeightsFile) -> None:
        values = flatten(self.cfg)
        wanted = flatten(self.cfg.derive(weights.conventions))
        if differing := [key for key in weights.conventions if values[key] != wanted[key]]:
            raise DetlibError(
                f"{weights.path} needs another {', '.join(differing)} than the model was built "
                "with. Set MODEL.WEIGHT to this file before building the model."
            )
