"""The training loop."""

import logging
import time
import traceback
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from detlib import distributed
from detlib.checkpoint import DetectronCheckpointer
from detlib.config import Config
from detlib.data.loader import Batch, Loader, on_device
from detlib.data.sampling import derive_seed
from detlib.engine.health import Health
from detlib.engine.progress import Progress
from detlib.engine.signals import stop_signals
from detlib.engine.step import TrainStep
from detlib.engine.validation import Validation, validation_period
from detlib.errors import DetlibError, Interrupted, is_out_of_memory
from detlib.solver import WarmupMultiStepLR
from detlib.utils.devices import seed_device

logger = logging.getLogger(__name__)


class Trainer:
    """Runs from the scheduler's iteration to `MAX_ITER`.

    All randomness is seeded from `SEED` and the iteration, so a resumed run needs no saved
    random state, and validation cannot disturb training.
    """

    def __init__(
        self,
        cfg: Config,
        step: TrainStep,
        loader: Loader,
        scheduler: WarmupMultiStepLR,
        checkpointer: DetectronCheckpointer,
        progress: Progress,
        validation: Validation | None = None,
    ) -> None:
        self.cfg, self.step, self.loader, self.scheduler = cfg, step, loader, scheduler
        self.checkpointer, self.progress, self.validation = checkpointer, progress, validation
        self.strategy = step.strategy
        self.iteration = self._saved = scheduler.last_epoch
        self.health = Health(
            cfg.SOLVER.MAX_ITER,
            int(self.strategy.metrics()["skipped_steps"]),
            lambda index: str(loader.dataset.get_img_info(index).get("file_name", index)),
        )
        self._on_device: list[tuple[Tensor, list[int]]] = []  # steps not yet read back
        self._unlogged: list[dict[str, float]] = []
        self._save_due = False

    def run(self) -> None:
        batches = on_device(self.loader, self.strategy.device)
        try:
            with stop_signals() as signals:
                while self.iteration < self.cfg.SOLVER.MAX_ITER:
                    self._train_step(self._next_parts(batches, signals))
                    self._periodic_work(signals)
                self.checkpointer.save("model_final", iteration=self.iteration)
                if received := max(distributed.all_gather(signals)):
                    raise Interrupted(received[0], self.iteration)
        except (MemoryError, RuntimeError) as error:
            if is_out_of_memory(error) and not distributed.is_active():  # others would not join
                traceback.clear_frames(error.__traceback__)
                self._save_progress()
            raise
        finally:
            batches.close()

    def _next_parts(self, batches: Iterator[Batch], signals: list[int]) -> list[Batch]:
        """The next batch, unless any process has a reason to stop: then all save and stop."""
        start = time.perf_counter()
        parts: list[Batch] = []
        stop: Exception | None = None
        try:
            parts = [next(batches) for _ in range(self.step.passes)]
        except Exception as error:  # a bad image, a dead worker, or a user's dataset
            stop = error
        self.progress.data_seconds += time.perf_counter() - start
        if signals:
            stop = Interrupted(signals[0], self.iteration)
        if distributed.any_rank(stop is not None):
            self._save_progress()
            reasons = distributed.all_gather(str(stop or ""))  # also waits for the save
            raise stop or DetlibError(f"Another process stopped: {max(reasons)}")
        return parts

    def _train_step(self, parts: list[Batch]) -> None:
        def seeded() -> Iterator[Any]:
            for number, part in enumerate(parts, 1 + distributed.get_rank() * len(parts)):
                seed_device(
                    self.strategy.device, derive_seed(self.cfg.SEED, self.iteration, number)
                )
                yield part.images, part.targets

        values = self.step(seeded())
        self.iteration += 1
        self.scheduler.seek(self.iteration)
        values = torch.cat([values, self.strategy.metrics()["skipped_steps"][None]])
        self._on_device.append((values, [index for part in parts for index in part.indices]))

    def _periodic_work(self, signals: list[int]) -> None:
        solver = self.cfg.SOLVER
        last = self.iteration == solver.MAX_ITER
        if last or self._due(solver.LOG_PERIOD):
            self._log()
        self._save_due |= self._due(solver.CHECKPOINT_PERIOD)
        validating = self._due(validation_period(self.cfg)) and not last
        if self._save_due or validating:
            self._read_back()
            start = time.perf_counter()
            if self._save_due:
                self._save_progress()
            try:
                if validating and self.validation and not self.health.bad_losses:
                    self.validation.run(self.iteration, None, lambda: bool(signals))
            except Exception:  # such as a test image that is cut short
                self._save_progress()
                raise
            self.progress.skip_time(time.perf_counter() - start)

    def _due(self, period: int) -> bool:
        return period > 0 and self.iteration % period == 0

    def _read_back(self) -> None:
        """The only place where the loop waits for finished steps."""
        if not self._on_device:
            return
        vectors, images = zip(*self._on_device, strict=True)
        self._on_device = []
        # Every process judges the same means, so all stop together.
        tables, images_by_rank = zip(
            *distributed.all_gather((torch.stack(vectors).tolist(), images)), strict=True
        )
        images = tuple(
            [i for rank in step for i in rank] for step in zip(*images_by_rank, strict=True)
        )
        first = self.iteration - len(vectors) + 1
        for offset, (*numbers, skipped) in enumerate(
            torch.tensor(tables).double().mean(0).tolist()
        ):
            values = dict(zip(self.step.names, numbers, strict=True))
            values = {"loss": sum(v for k, v in values.items() if k.startswith("loss")), **values}
            self.health.check(first + offset, values, int(skipped), images[offset])
            self._unlogged.append(values)

    def _log(self) -> None:
        self._read_back()
        extra = {"lr": float(self.scheduler.get_lr()[0])}
        precision = {name: float(value) for name, value in self.strategy.metrics().items()}
        if self.cfg.AMP_VERBOSE or precision["skipped_steps"]:
            extra |= precision
        self.progress.data_seconds = max(distributed.all_gather(self.progress.data_seconds))
        self.progress.log(self.iteration, self._unlogged, extra)
        self._unlogged = []

    def _save_progress(self) -> None:
        """Save, unless the latest loss is not finite: then wait to see if the run recovers."""
        self._read_back()
        if self.iteration > self._saved and not self.health.bad_losses:
            self.checkpointer.save(f"model_{self.iteration:07d}", iteration=self.iteration)
            self._saved, self._save_due = self.iteration, False
