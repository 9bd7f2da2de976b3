"""Checkpoints and weights."""

from detlib.checkpoint.checkpointer import DetectronCheckpointer, last_checkpoint
from detlib.checkpoint.weights import load_weights

__all__ = ["DetectronCheckpointer", "last_checkpoint", "load_weights"]
