"""Optimizer and schedule."""

from detlib.solver.optimizer import make_optimizer
from detlib.solver.schedule import WarmupMultiStepLR, make_lr_scheduler

__all__ = ["WarmupMultiStepLR", "make_lr_scheduler", "make_optimizer"]
