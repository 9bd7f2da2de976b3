"""Running a trained detector on images."""

from detlib.inference.predictor import Predictor
from detlib.inference.result import Prediction

__all__ = ["Prediction", "Predictor"]
