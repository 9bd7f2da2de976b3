"""Training, testing and predicting."""

from detlib.engine.graphs import GraphRunner
from detlib.engine.prediction import Prediction
from detlib.engine.predictor import Predictor
from detlib.engine.setup import load_config
from detlib.engine.testing import test
from detlib.engine.training import train

__all__ = ["GraphRunner", "Prediction", "Predictor", "load_config", "test", "train"]
