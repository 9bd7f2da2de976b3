"""Optimizers and schedules."""

from detlib.solver.optimizer import OPTIMIZERS, make_optimizer
from detlib.solver.schedule import SCHEDULERS, WarmupCosineLR, WarmupMultiStepLR, make_lr_scheduler

__all__ = [
    "OPTIMIZERS",
    "SCHEDULERS",
    "WarmupCosineLR",
    "WarmupMultiStepLR",
    "make_lr_scheduler",
    "make_optimizer",
]
