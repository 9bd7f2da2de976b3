"""Optimizer and schedule."""

from detlib.solver.optimizer import make_optimizer
from detlib.solver.schedule import WarmupCosineLR, WarmupMultiStepLR, make_lr_scheduler

__all__ = ["WarmupCosineLR", "WarmupMultiStepLR", "make_lr_scheduler", "make_optimizer"]
