"""Dynamic loss scaling and the count of skipped steps, kept on the device."""

from typing import Any

import torch
from torch import Tensor

# apex's and GradScaler's schedule, with bounds so that a broken run cannot drive it to 0.
_INITIAL = 2.0**16
_GROWTH_INTERVAL = 2000
BOUNDS = (2.0**-10, 2.0**24)


class LossScale:
    """Halves on an overflow and doubles after a run of clean steps; stays 1 unless `dynamic`."""

    def __init__(self, device: torch.device, dynamic: bool) -> None:
        self.dynamic = dynamic
        self.value = torch.full((), _INITIAL if dynamic else 1.0, device=device)
        self.clean_steps = torch.zeros((), dtype=torch.int64, device=device)
        self.skipped_steps = torch.zeros_like(self.clean_steps)

    def update(self, overflow: Tensor) -> None:
        self.skipped_steps.add_(overflow)
        if self.dynamic:
            self.clean_steps.add_(1).mul_(~overflow)
            grow = self.clean_steps >= _GROWTH_INTERVAL
            self.value.mul_(1 + grow - 0.5 * overflow).clamp_(*BOUNDS)
            self.clean_steps.mul_(~grow)

    def state_dict(self) -> dict[str, Any]:
        state = {"skipped_steps": int(self.skipped_steps)}
        if self.dynamic:
            return {**state, "loss_scale": float(self.value), "clean_steps": int(self.clean_steps)}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.skipped_steps.fill_(state.get("skipped_steps", 0))
        if self.dynamic and "loss_scale" in state:
            self.value.fill_(state["loss_scale"])
            self.clean_steps.fill_(state["clean_steps"])
