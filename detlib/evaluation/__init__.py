"""Result files and metrics."""

from detlib.evaluation.results import image_results
from detlib.evaluation.scoring import check_expected_results, evaluate

__all__ = ["check_expected_results", "evaluate", "image_results"]
