"""Checkpoints and weights."""

from detlib.checkpoint.checkpointer import DetectronCheckpointer
from detlib.checkpoint.weights import load_weights

__all__ = ["DetectronCheckpointer", "load_weights"]
