"""Replaying functions as CUDA graphs."""

from detlib.graphs.runner import GraphRunner, detectors_can_be_captured

__all__ = ["GraphRunner", "detectors_can_be_captured"]
