"""Watching a run on its test sets: losses, scores, pictures and the best weights."""

import logging
import math
import statistics
from pathlib import Path
from typing import Any

import numpy as np
from torch.optim.lr_scheduler import ReduceLROnPlateau

from detlib.config import Config
from detlib.config.weights import read_weights
from detlib.data.record import overlap_note
from detlib.engine.hooks.base import Hook
from detlib.engine.hooks.progress import Progress
from detlib.engine.run import Run
from detlib.engine.tester import Scores, Tester
from detlib.inference.loading import settings_id
from detlib.pretrained.weights_file import WeightsFile
from detlib.utils.outputs import fingerprint

logger = logging.getLogger(__name__)

_HEADLINES = {
    "box_proposal": "AR@1000",
    "voc": "mAP",
    "panoptic": "PQ",
}  # Other tasks go by their AP.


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
        self._unscored: Path | None = None  # Best weights whose score came from another test.
        data = [source["data_id"] for source in tester.sources.values()]
        self._test_id = fingerprint(data, settings_id(tester.cfg))
        record = best.entries.get("validation", {}) if best else {}
        if record.get("test_id") == self._test_id:
            self.best = record.get("score", -1.0)
        elif best is not None:
            self._unscored = best.path
        # With no images to hold out, a score would only tell how well they have been memorised.
        parts = [getattr(dataset, "part", "") for dataset in tester.datasets.values()]
        self._keeps_best = bool(self.period or best) and set(parts) != {"trained_on"}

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
        if self._unscored is not None and not self._score_again(run, self._unscored):
            return {}
        with run.with_weights(run.tested_weights()):
            scores = self.tester.run(output, lambda: bool(run.signals), final=output is not None)
            if not scores or run.iteration == self._done_at:
                return scores
            for name, metrics in scores.items():
                losses = self.tester.losses(name) if self.period else {}
                self._write_events(name, metrics, losses, run.iteration)
        run.score, self._done_at = self._score(scores), run.iteration
        if self._keeps_best and run.score > self.best:
            self.best = run.score
            notes = "".join(map(overlap_note, self.tester.sources.values()))
            logger.info("The best validation score so far: %.4f%s", run.score, notes)
            record = {"score": run.score, "test_id": self._test_id, "data": self.tester.sources}
            run.checkpointer.save_weights(
                "model_best",
                run.tested_weights(),
                iteration=run.iteration,
                validation=record,
                threshold=self.tester.threshold,
            )
        if isinstance(run.scheduler, ReduceLROnPlateau):
            run.scheduler.step(run.score if run.scheduler.mode == "max" else 1 - run.score)
        run.notify("after_validation", scores)
        return scores

    def state_dict(self) -> dict[str, Any]:
        return {"done_at": self._done_at}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._done_at = state["done_at"]

    def _score(self, scores: Scores) -> float:
        return mean_score({k: v for k, v in scores.items() if k not in self.tester.final})

    def _score_again(self, run: Run, path: Path) -> bool:
        """Scores from different tests cannot be compared. Returns whether it ran to its end."""
        logger.info("The test has changed since %s was chosen, so that is scored again", path)
        with run.with_weights(read_weights(path).tensors):
            scores = self.tester.run(stopping=lambda: bool(run.signals), final=False)
        if scores:
            self.best, self._unscored = self._score(scores), None
        return bool(scores)

    def _write_events(
        self, name: str, metrics: dict[str, Any], losses: dict[str, float], iteration: int
    ) -> None:
        events = self._progress.events
        if events is None:
            return
        values = dict(losses)
        if repeated := metrics["source"]["images_trained_on"]:
            values["images_trained_on"] = repeated
        for task, by_class in metrics["per_class"].items():
            values |= {f"{task}/{key}": value for key, value in metrics[task].items()}
            values |= {f"{task}_by_class/{key}": value for key, value in by_class.items()}
        for key, value in values.items():
            if value >= 0:  # A score of -1 means that there was nothing to score.
                events.add_scalar(f"{name}/{key}", value, iteration)
        for number, picture in enumerate(self.tester.pictures[name], 1):
            pixels = np.asarray(picture.reduce(2))
            events.add_image(f"{name}/{number}", pixels, iteration, dataformats="HWC")
