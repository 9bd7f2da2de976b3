"""Result files and metrics."""

from detlib.evaluation.report import check_expected_results, evaluate
from detlib.evaluation.results import image_results

__all__ = ["check_expected_results", "evaluate", "image_results"]
