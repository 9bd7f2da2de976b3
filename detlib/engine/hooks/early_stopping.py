"""Ending a run that has stopped getting better."""

import logging
from typing import Any

from detlib.engine.hooks.base import Hook
from detlib.engine.run import Run

logger = logging.getLogger(__name__)


class EarlyStopping(Hook):
    """Stops after `patience` validations in a row with no better score."""

    def __init__(self, patience: int) -> None:
        self.patience = patience
        self.best, self.waited = -1.0, 0
        self.data: list[str] = []  # What `best` was scored on.

    def before_train(self, run: Run) -> None:
        self._stop_if_due(run)

    def after_validation(self, run: Run, scores: dict[str, dict[str, Any]]) -> None:
        data = [metrics["source"]["data_id"] for metrics in scores.values()]
        if run.score > self.best or data != self.data:
            self.best, self.waited, self.data = run.score, 0, data
        else:
            self.waited += 1
        self._stop_if_due(run)

    def _stop_if_due(self, run: Run) -> None:
        if self.waited >= self.patience and run.iteration < run.cfg.SOLVER.MAX_ITER:
            logger.info("Stopping: %d validations have not beaten %.4f", self.waited, self.best)
            run.stop()

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "waited": self.waited, "data": self.data}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best, self.waited = state["best"], state["waited"]
        self.data = state["data"]
