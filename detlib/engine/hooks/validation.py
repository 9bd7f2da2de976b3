"""Watching a run on its test sets: losses, scores, pictures and the best weights."""

import logging
import math
import statistics
from pathlib import Path
from typing import Any

import numpy as np
from torch.optim.lr_scheduler import ReduceLROnPlateau

from detlib.config import Config
from detlib.engine.hooks.base import Hook
from detlib.engine.hooks.progress import Progress
from detlib.engine.run import Run
from detlib.engine.tester import Scores, Tester
from detlib.pretrained.weights_file import WeightsFile

logger = logging.getLogger(__name__)

_HEADLINES = {"box_proposal": "AR@1000", "voc": "mAP"}  # Other tasks go by their AP.


def validation_period(cfg: Config) -> int:
    solver = cfg.SOLVER
    if solver.TEST_PERIOD or not solver.VALIDATIONS:
        return int(solver.TEST_PERIOD)
    return math.ceil(solver.MAX_ITER / solver.VALIDATIONS)


def mean_score(scores: Scores) -> float:
    """The mean AP over tasks and test sets."""
    return float(
        statistics.mean(
            metrics[task][_HEADLINES.get(task, "AP")]
            for metrics in scores.values()
            for task in metrics["per_class"]
        )
    )


class Validation(Hook):
    """It runs in eval mode and each step is seeded anew, so training is left as it was.

    It comes after the step's checkpoint, so a run that resumes there validates again.
    """

    def __init__(self, tester: Tester, progress: Progress, best: WeightsFile | None) -> None:
        """`best` is the folder's `model_best.pth`, if it has one."""
        self.tester, self._progress = tester, progress
        self.period = validation_period(tester.cfg)
        self.best, self._done_at = -1.0, 0
        if best is not None and best.entries.get("validation", {}).get("datasets") == self._data():
            self.best = best.entries["validation"]["score"]

    def before_train(self, run: Run) -> None:
        if run.iteration > self._done_at and not run.stopping:
            self.after_step(run)

    def after_step(self, run: Run) -> None:
        if run.is_multiple_of(self.period) and run.iteration < run.cfg.SOLVER.MAX_ITER:
            with run.not_training():
                if not run.losses.bad_in_a_row:
                    self.validate(run, None)

    def validate(self, run: Run, output: Path | None) -> Scores:
        """With `output`, the results are written there too."""
        with run.with_tested_weights():
            scores = self.tester.run(output, stopping=lambda: bool(run.signals))
            if not scores or run.iteration == self._done_at:
                return scores
            for name, metrics in scores.items():
                losses = self.tester.losses(name) if self.period else {}
                self._write_events(name, metrics, losses, run.iteration)
        run.score, self._done_at = mean_score(scores), run.iteration
        if self.period and run.score > self.best:
            self.best = run.score
            logger.info("The best validation score so far: %.4f", run.score)
            record = {"score": run.score, "datasets": self._data()}
            run.checkpointer.save_weights(
                "model_best", run.tested_weights(), iteration=run.iteration, validation=record
            )
        if isinstance(run.scheduler, ReduceLROnPlateau):
            run.scheduler.step(run.score if run.scheduler.mode == "max" else 1 - run.score)
        run.notify("after_validation", scores)
        return scores

    def state_dict(self) -> dict[str, Any]:
        return {"done_at": self._done_at}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._done_at = state["done_at"]

    def _data(self) -> list[Any]:
        return [[name, len(dataset)] for name, dataset in self.tester.datasets.items()]

    def _write_events(
        self, name: str, metrics: dict[str, Any], losses: dict[str, float], iteration: int
    ) -> None:
        events = self._progress.events
        if events is None:
            return
        values = dict(losses)
        for task, by_class in metrics["per_class"].items():
            values |= {f"{task}/{key}": value for key, value in metrics[task].items()}
            values |= {f"{task}_by_class/{key}": value for key, value in by_class.items()}
        for key, value in values.items():
            if value >= 0:  # A score of -1 means that there was nothing to score.
                events.add_scalar(f"{name}/{key}", value, iteration)
        for number, picture in enumerate(self.tester.pictures[name], 1):
            pixels = np.asarray(picture.reduce(2))
            events.add_image(f"{name}/{number}", pixels, iteration, dataformats="HWC")
