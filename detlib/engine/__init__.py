"""Training and testing."""

from detlib.config import load_config
from detlib.engine.tester import test
from detlib.engine.train_run import train

__all__ = ["load_config", "test", "train"]
