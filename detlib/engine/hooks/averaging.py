"""An exponential moving average of the weights."""

from typing import Any

import torch
from torch import Tensor

from detlib.engine.hooks.base import Hook
from detlib.engine.run import Run
from detlib.precision.flat import FlatLayout
from detlib.precision.kept_buffers import changing_buffers


class WeightAverage(Hook):
    """After n updates the decay is at most (1 + n) / (10 + n), so that short runs gain too."""

    def __init__(self, decay: float) -> None:
        self.decay = decay
        self._saved: dict[str, Any] = {}

    def before_train(self, run: Run) -> None:
        model, state = run.strategy.model, run.strategy.model_state()
        trained = {k for k, p in model.named_parameters(remove_duplicate=False) if p.requires_grad}
        changing = trained | changing_buffers(model).keys()
        names = [key for key, x in state.items() if key in changing and x.is_floating_point()]
        layout = FlatLayout([state[name] for name in names])
        self._flat = layout.zeros(torch.float32, run.strategy.device)
        self._averages = dict(zip(names, layout.views(self._flat), strict=True))
        self._now = torch.zeros_like(self._flat)  # Each update gathers the weights here.
        self._now_views = layout.views(self._now)
        start = state | self._saved.pop("averages", {})
        for name, average in self._averages.items():
            average.copy_(start[name])
        self._updates = self._flat.new_full((), self._saved.get("updates", 0), dtype=torch.int64)

    @torch.no_grad()
    def within_update(self, run: Run, skipped: Tensor) -> None:
        state = run.strategy.model_state()
        torch._foreach_copy_(self._now_views, [state[name] for name in self._averages])
        decay = ((1 + self._updates) / (10 + self._updates)).clamp(max=self.decay)
        self._flat.lerp_(self._now, torch.where(skipped, 0.0, 1 - decay))
        self._updates.add_(~skipped)

    def tested_weights(self) -> dict[str, Tensor]:
        return self._averages

    def state_dict(self) -> dict[str, Any]:
        return {"averages": self._averages, "updates": int(self._updates)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._saved = dict(state)
