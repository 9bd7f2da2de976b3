"""Each step's losses: read from the device in bulk, and watched for a run that has broken."""

import math
from typing import Any

import torch
from torch import Tensor

from detlib import distributed
from detlib.engine.step import TrainStep
from detlib.errors import NonFiniteError

_BAD_LOSSES = 3
_SKIPPED_STEPS = 40  # The loss scale needs 26 halvings to fall from its first value to its floor.


class LossRecord:
    """A step with a non-finite gradient changes nothing, so the weights are safe until it looks."""

    def __init__(self, step: TrainStep, dataset: Any, max_iter: int, iteration: int) -> None:
        self._step, self._dataset = step, dataset
        self._iteration = iteration  # That of the last step that has been read back.
        self._most_bad = min(_BAD_LOSSES, max_iter)
        self._on_device: list[tuple[Tensor, list[int]]] = []
        self._rows: list[dict[str, float]] = []
        self._skipped_total = int(step.strategy.metrics()["skipped_steps"])
        self._skipped_in_a_row = 0
        self.bad_in_a_row = 0
        self._first_bad = ""

    def add(self, values: Tensor, images: list[int]) -> None:
        skipped = self._step.strategy.metrics()["skipped_steps"]
        self._on_device.append((torch.cat([values, skipped[None]]), images))

    def take_rows(self) -> list[dict[str, float]]:
        """The steps since the last call: their total `loss`, each loss, and any counts."""
        self.read_back()
        rows, self._rows = self._rows, []
        return rows

    def read_back(self, alone: bool = False) -> None:
        """The only place where training waits for finished steps.

        Unless `alone`, every process judges the same means, so all stop together.
        """
        if not self._on_device:
            return
        vectors, images = zip(*self._on_device, strict=True)
        self._on_device = []
        own = torch.stack(vectors).tolist(), images
        everyone = [own] if alone else distributed.all_gather(own)
        tables, images_by_rank = zip(*everyone, strict=True)
        means = torch.tensor(tables).double().mean(0).tolist()
        names = self._step.loss_names + self._step.count_names
        for offset, (*numbers, skipped) in enumerate(means):
            total = sum(numbers[: len(self._step.loss_names)])
            row = {"loss": total, **dict(zip(names, numbers, strict=True))}
            row["loss"] = total  # One of the terms may have that name too.
            self._iteration += 1
            self._check(row, int(skipped), [i for rank in images_by_rank for i in rank[offset]])
            self._rows.append(row)

    def _check(self, row: dict[str, float], skipped_total: int, images: list[int]) -> None:
        was_skipped, self._skipped_total = skipped_total > self._skipped_total, skipped_total
        self._skipped_in_a_row = self._skipped_in_a_row + 1 if was_skipped else 0
        broken = [name for name in self._step.loss_names if not math.isfinite(row[name])]
        self.bad_in_a_row = self.bad_in_a_row + 1 if broken else 0
        if self.bad_in_a_row == 1 or (self._skipped_in_a_row == 1 and not broken):
            terms = ", ".join(broken) or "the gradients"
            names = ", ".join(str(self._dataset.get_img_info(i)["file_name"]) for i in images)
            self._first_bad = f"iteration {self._iteration}, in {terms}, on the images {names}"
        if self.bad_in_a_row >= self._most_bad or self._skipped_in_a_row >= _SKIPPED_STEPS:
            raise NonFiniteError(
                f"Training stopped: values have been NaN or infinite since {self._first_bad}. "
                "Nothing was saved after that. Lower SOLVER.BASE_LR, lengthen "
                "SOLVER.WARMUP_ITERS, or set SOLVER.CLIP_GRAD_NORM."
            )
