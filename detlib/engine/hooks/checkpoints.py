"""Saving at intervals."""

from detlib.engine.hooks.base import Hook
from detlib.engine.run import Run


class Checkpoints(Hook):
    def __init__(self, period: int) -> None:
        self.period, self._due = period, False

    def after_step(self, run: Run) -> None:
        if run.is_multiple_of(self.period):
            self._due = True
        if self._due:  # While the loss is not finite, it stays due.
            with run.not_training():
                self._due = not run.save()
