"""Measuring speed beside float32 and a peer."""

from detlib.benchmark.run import Options, run_benchmark

__all__ = ["Options", "run_benchmark"]
