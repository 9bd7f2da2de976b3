"""Telling a passing overflow from a run that has broken."""

import math
from collections.abc import Callable

from detlib.errors import NonFiniteError

_BAD_LOSSES = 3
# The loss scale needs 26 halvings to fall from its first value to its floor.
_SKIPPED_STEPS = 40


class Health:
    """Steps with a non-finite gradient change nothing, so the weights are safe while it watches."""

    def __init__(self, max_iter: int, skipped_steps: int, describe: Callable[[int], str]) -> None:
        """`describe` names an image, given its index."""
        self._limit, self._describe = min(_BAD_LOSSES, max_iter), describe
        self._skipped_total = skipped_steps
        self._skipped = 0
        self.bad_losses = 0  # in a row, up to the latest step
        self._first = ""

    def check(
        self, iteration: int, values: dict[str, float], skipped: int, images: list[int]
    ) -> None:
        """`skipped` is the strategy's count of skipped steps after this one."""
        self._skipped = self._skipped + 1 if skipped > self._skipped_total else 0
        self._skipped_total = skipped
        broken = [name for name, value in values.items() if not math.isfinite(value)]
        self.bad_losses = self.bad_losses + 1 if broken else 0
        if self.bad_losses == 1 or (self._skipped == 1 and not broken):
            terms = ", ".join(name for name in broken if name != "loss") or "the gradients"
            names = ", ".join(map(self._describe, images))
            self._first = f"iteration {iteration}, in {terms}, on the images {names}"
        if self.bad_losses >= self._limit or self._skipped >= _SKIPPED_STEPS:
            raise NonFiniteError(
                f"Training stopped: values have been NaN or infinite since {self._first}. "
                "Nothing was saved after that. Lower SOLVER.BASE_LR, lengthen "
                "SOLVER.WARMUP_ITERS, or set SOLVER.CLIP_GRAD_NORM."
            )
