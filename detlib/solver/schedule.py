"""Learning-rate schedules. Ours follow from the config and the iteration alone."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from detlib.config import Config
from detlib.data.from_config import settle
from detlib.registry import Registry


class WarmupMultiStepLR(LRScheduler):
    """A warm-up, then a factor of `gamma` at each milestone."""

    def __init__(
        self,
        optimizer: Optimizer,
        milestones: Sequence[int],
        gamma: float = 0.1,
        warmup_factor: float = 1.0 / 3,
        warmup_iters: int = 500,
        warmup_method: str = "linear",
        last_epoch: int = -1,
    ) -> None:
        self.milestones, self.gamma = list(milestones), gamma
        self.warmup_factor, self.warmup_iters = warmup_factor, warmup_iters
        self.warmup_method = warmup_method
        # These stay plain numbers, even where the rate is a tensor.
        for group in optimizer.param_groups:
            group.setdefault("initial_lr", float(group["lr"]))
        super().__init__(optimizer, last_epoch)

    def factor(self, completed: int) -> float:
        """The share of the base rate used after `completed` steps."""
        factor = self._decay(completed)
        if completed < self.warmup_iters:
            progress = completed / self.warmup_iters if self.warmup_method == "linear" else 0.0
            factor *= self.warmup_factor + (1 - self.warmup_factor) * progress
        return factor

    def _decay(self, completed: int) -> float:
        return self.gamma ** sum(milestone <= completed for milestone in self.milestones)

    def get_lr(self) -> list[Any]:
        return [base * self.factor(self.last_epoch) for base in self.base_lrs]

    def seek(self, completed: int) -> None:
        """Set the rates for the step that follows `completed` steps."""
        self.last_epoch = completed
        self._last_lr = self.get_lr()
        for group, rate in zip(self.optimizer.param_groups, self._last_lr, strict=True):
            if isinstance(group["lr"], float | int):
                group["lr"] = rate
            else:
                group["lr"].fill_(rate)


class WarmupCosineLR(WarmupMultiStepLR):
    """The same warm-up, and half a cosine that reaches 0 after `steps`."""

    def __init__(self, optimizer: Optimizer, steps: int, **warmup: Any) -> None:
        self.steps = steps
        super().__init__(optimizer, (), **warmup)

    def _decay(self, completed: int) -> float:
        return (1 + math.cos(math.pi * min(1, completed / self.steps))) / 2


# (cfg, optimizer). Any of torch's schedulers, which training steps after each update.
SCHEDULERS = Registry[Callable[[Config, Optimizer], LRScheduler]]("SOLVER.DECAY")


def _warmup(cfg: Config) -> dict[str, Any]:
    return {
        "warmup_factor": cfg.SOLVER.WARMUP_FACTOR,
        "warmup_iters": cfg.SOLVER.WARMUP_ITERS,
        "warmup_method": cfg.SOLVER.WARMUP_METHOD,
    }


@SCHEDULERS.register("steps")
def _steps(cfg: Config, optimizer: Optimizer) -> LRScheduler:
    return WarmupMultiStepLR(optimizer, cfg.SOLVER.STEPS, cfg.SOLVER.GAMMA, **_warmup(cfg))


@SCHEDULERS.register("cosine")
def _cosine(cfg: Config, optimizer: Optimizer) -> LRScheduler:
    return WarmupCosineLR(optimizer, cfg.SOLVER.MAX_ITER, **_warmup(cfg))


def make_lr_scheduler(cfg: Config, optimizer: Optimizer) -> Any:
    """The scheduler that `SOLVER.DECAY` names. The config is settled first if it has no length."""
    if not cfg.SOLVER.MAX_ITER and cfg.SOLVER.DECAY != "steps":
        cfg = settle(cfg)
    return SCHEDULERS[cfg.SOLVER.DECAY](cfg, optimizer)
