"""Training and testing."""

from detlib.config import load_config
from detlib.data import settle
from detlib.engine.hooks import Hook
from detlib.engine.run import Run
from detlib.engine.step import TrainStep
from detlib.engine.tester import Tester, test
from detlib.engine.train_run import train

__all__ = ["Hook", "Run", "Tester", "TrainStep", "load_config", "settle", "test", "train"]
