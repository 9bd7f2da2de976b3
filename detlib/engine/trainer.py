"""The training loop."""

import logging
import time
from collections.abc import Callable, Iterator
from pathlib import Path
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
from detlib.engine.run_folder import stop_signals
from detlib.engine.steps import TrainStep
from detlib.errors import DetlibError, Interrupted
from detlib.solver import WarmupMultiStepLR

logger = logging.getLogger(__name__)


def seed_device(device: torch.device, seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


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
        validate: Callable[[], dict[str, dict[str, Any]]] | None = None,
    ) -> None:
        self.cfg, self.step, self.loader, self.scheduler = cfg, step, loader, scheduler
        self.checkpointer, self.validate = checkpointer, validate
        self.strategy = step.strategy
        self.iteration = self._saved = scheduler.last_epoch
        solver = cfg.SOLVER
        self.progress = Progress(
            Path(cfg.OUTPUT_DIR) if distributed.is_main_process() else None,
            self.iteration,
            solver.MAX_ITER,
            solver.IMS_PER_BATCH,
            self.strategy.device,
        )
        self.health = Health(
            solver.MAX_ITER,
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
                    self._periodic_work()
                self.checkpointer.save("model_final", iteration=self.iteration)
        finally:
            batches.close()
            self.progress.close()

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

    def _periodic_work(self) -> None:
        solver = self.cfg.SOLVER
        last = self.iteration == solver.MAX_ITER
        if last or self._due(solver.LOG_PERIOD):
            self._log()
        self._save_due |= self._due(solver.CHECKPOINT_PERIOD)
        validating = self._due(solver.TEST_PERIOD) and not last
        if self._save_due or validating:
            self._read_back()
            start = time.perf_counter()
            if self._save_due:
                self._save_progress()
            if validating and self.validate:
                self.progress.log_validation(self.iteration, self.validate())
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
