"""A run's log lines, `metrics.jsonl` and TensorBoard events."""

import contextlib
import datetime
import json
import logging
import statistics
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from torch.utils.tensorboard import SummaryWriter

from detlib import distributed
from detlib.config import Config
from detlib.utils.files import write_text, writing
from detlib.utils.parallel import usable_cores

logger = logging.getLogger(__name__)

_STARVED = 0.2


class Progress:
    """Losses show the median since the last line, then the mean of this run in brackets."""

    def __init__(self, cfg: Config, start: int, device: torch.device) -> None:
        self.end, self.images_per_step = cfg.SOLVER.MAX_ITER, cfg.SOLVER.IMS_PER_BATCH
        self.device, self._workers = device, cfg.DATALOADER.NUM_WORKERS
        self.data_seconds = 0.0  # spent waiting for the loader since the last line
        self.events = None  # only one process reports
        if distributed.is_main_process():
            self._rows = Path(cfg.OUTPUT_DIR, "metrics.jsonl")
            self._forget_after(start)
            self.events = SummaryWriter(cfg.OUTPUT_DIR, purge_step=start + 1)
        self._starved_lines = 0
        self._totals: dict[str, list[float]] = defaultdict(lambda: [0.0, 0])
        self._clock = time.perf_counter()

    def log(self, iteration: int, steps: list[dict[str, float]], extra: dict[str, float]) -> None:
        """Report `steps`, the last of which is `iteration`. `extra` holds `lr`, and any others."""
        waited, self.data_seconds = self.data_seconds / len(steps), 0.0
        if self.events is None:
            return
        now = time.perf_counter()
        seconds, self._clock = (now - self._clock) / len(steps), now
        row: dict[str, Any] = {"iteration": iteration}
        fields = []
        for name in steps[0]:
            values = [step[name] for step in steps if abs(step[name]) < float("inf")]
            row[name] = statistics.median(values) if values else None  # JSON has no NaN
            if name.startswith("loss"):
                fields.append(self._field(name, row[name], sum(values), len(values)))
        fields.append(self._field("time", seconds, seconds * len(steps), len(steps)))
        fields.append(self._field("data", waited, waited * len(steps), len(steps)))
        row |= {**extra, "images_per_second": self.images_per_step / seconds, "data_time": waited}
        fields += [f"{name}: {value:.6g}" for name, value in extra.items()]
        fields.append(f"img/s: {row['images_per_second']:.1f}")
        if self.device.type == "cuda":
            # A graph's working memory counts as reserved, but not as allocated.
            row["reserved_mib"] = torch.cuda.max_memory_reserved(self.device) // 2**20
            fields.append(f"max mem reserved: {row['reserved_mib']} MiB")
        eta = datetime.timedelta(seconds=round(seconds * (self.end - iteration)))
        logger.info("eta: %s  iter: %d  %s", eta, iteration, "  ".join(fields))
        self._note_starvation(waited / seconds)

        with writing(self._rows), self._rows.open("a") as file:
            file.write(json.dumps(row) + "\n")
        for name, value in row.items():
            if name != "iteration" and value is not None:
                self.events.add_scalar(name, value, iteration)

    def skip_time(self, seconds: float) -> None:
        """Leave time spent on saving or validation out of the training rate."""
        self._clock += seconds

    def close(self) -> None:
        if self.events is not None:
            with contextlib.suppress(OSError):  # a full disk has been reported already
                self.events.close()

    def _note_starvation(self, share: float) -> None:
        """Speak on the second line running, as the first may only be the workers' start."""
        self._starved_lines = self._starved_lines + 1 if share > _STARVED else 0
        if self._starved_lines % 100 == 2:
            advice = "Store smaller images on a faster disk, or give the job more cores."
            if self._workers < usable_cores():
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
            lines = self._rows.read_text().splitlines(keepends=True)
            whole = [line for line in lines if line.endswith("}\n")]
            kept = [line for line in whole if json.loads(line)["iteration"] <= iteration]
            write_text(self._rows, "".join(kept))
