"""A run's log lines, `metrics.jsonl` and TensorBoard events."""

import contextlib
import datetime
import json
import logging
import math
import statistics
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from torch.utils.tensorboard import SummaryWriter

from detlib import distributed
from detlib.config import Config
from detlib.engine.hooks.base import Hook
from detlib.engine.run import Run
from detlib.utils.files import write_text, writing
from detlib.utils.parallel import usable_cores

logger = logging.getLogger(__name__)

_STARVED = 0.2


class Progress(Hook):
    """Losses show the median since the last line, then the mean of this run in brackets."""

    def __init__(self, cfg: Config, device: torch.device) -> None:
        self.cfg, self.device = cfg, device
        self.events: SummaryWriter | None = None  # Only the main process has one.
        self._rows = Path(cfg.OUTPUT_DIR, "metrics.jsonl")
        self._starved_lines = 0
        self._totals: dict[str, list[float]] = defaultdict(lambda: [0.0, 0])

    def before_train(self, run: Run) -> None:
        if run.is_main:
            self._forget_after(run.iteration)
            self.events = SummaryWriter(self.cfg.OUTPUT_DIR, purge_step=run.iteration + 1)
        self._last_times = _times(run)

    def after_step(self, run: Run) -> None:
        solver = self.cfg.SOLVER
        if not run.is_multiple_of(solver.LOG_PERIOD) and run.iteration < solver.MAX_ITER:
            return
        steps = run.losses.take_rows()
        before, self._last_times = self._last_times, _times(run)
        seconds = (self._last_times[0] - before[0]) / len(steps)
        waited = max(distributed.all_gather((self._last_times[1] - before[1]) / len(steps)))

        row: dict[str, Any] = {"iteration": run.iteration}
        fields = []
        for name in steps[0]:
            values = [step[name] for step in steps if math.isfinite(step[name])]
            row[name] = statistics.median(values) if values else None  # JSON has no NaN.
            if name not in run.step.count_names:
                fields.append(self._field(name, row[name], sum(values), len(values)))
        fields.append(self._field("time", seconds, seconds * len(steps), len(steps)))
        fields.append(self._field("data", waited, waited * len(steps), len(steps)))
        settings = self._settings(run)
        row |= settings | {"images_per_second": solver.IMS_PER_BATCH / seconds, "data_time": waited}
        fields += [f"{name}: {value:.6g}" for name, value in settings.items()]
        fields.append(f"img/s: {row['images_per_second']:.1f}")
        if self.device.type == "cuda":
            # A graph's working memory counts as reserved, but not as allocated.
            row["reserved_mib"] = torch.cuda.max_memory_reserved(self.device) // 2**20
            fields.append(f"max mem reserved: {row['reserved_mib']} MiB")
        if run.is_main:
            eta = datetime.timedelta(seconds=round(seconds * (solver.MAX_ITER - run.iteration)))
            logger.info("eta: %s  iter: %d  %s", eta, run.iteration, "  ".join(fields))
            self._note_starvation(waited / seconds)
            self._write(row)
        run.notify("after_log", row)

    def after_train(self, run: Run) -> None:
        if self.events is not None:
            with contextlib.suppress(OSError):  # A full disk has been reported already.
                self.events.close()

    def _settings(self, run: Run) -> dict[str, float]:
        settings = {"lr": float(run.optimizer.param_groups[0]["lr"])}
        precision = {name: float(value) for name, value in run.strategy.metrics().items()}
        if self.cfg.AMP_VERBOSE or precision["skipped_steps"]:
            settings |= precision
        return settings

    def _write(self, row: dict[str, Any]) -> None:
        with writing(self._rows), self._rows.open("a") as file:
            file.write(json.dumps(row) + "\n")
        for name, value in row.items():
            if self.events is not None and name != "iteration" and value is not None:
                self.events.add_scalar(name, value, row["iteration"])

    def _note_starvation(self, share: float) -> None:
        """Speak on the second line running, as the first may only be the workers' start."""
        self._starved_lines = self._starved_lines + 1 if share > _STARVED else 0
        if self._starved_lines % 100 == 2:
            advice = "Store smaller images on a faster disk, or give the job more cores."
            if usable_cores() > self.cfg.DATALOADER.NUM_WORKERS:
                advice = "Raise DATALOADER.NUM_WORKERS, or store smaller images on a faster disk."
            logger.warning(
                "The %s is waiting for data %.0f%% of the time. %s",
                "GPU" if self.device.type == "cuda" else "model",
                100 * share,
                advice,
            )

    def _field(self, name: str, recent: float | None, total: float, count: int) -> str:
        totals = self._totals[name]
        totals[:] = totals[0] + total, totals[1] + count
        mean = totals[0] / totals[1] if totals[1] else float("nan")
        return f"{name}: {float('nan') if recent is None else recent:.4f} ({mean:.4f})"

    def _forget_after(self, iteration: int) -> None:
        """Drop the rows of steps that were lost with a crash, and are about to be redone."""
        if self._rows.is_file():
            kept = []
            for line in self._rows.read_bytes().splitlines():
                # A crash can leave half a line, or a run of zero bytes.
                with contextlib.suppress(ValueError, TypeError, KeyError):
                    row = json.loads(line.strip(b"\0"))
                    if row["iteration"] <= iteration:
                        kept.append(json.dumps(row) + "\n")
            write_text(self._rows, "".join(kept))


def _times(run: Run) -> tuple[float, float]:
    """Two clocks: one that runs during training, and one while it waits for data."""
    return time.perf_counter() - run.other_seconds, run.data_seconds
