"""What happens around the training steps. All of it is done by hooks."""

from detlib.engine.hooks.averaging import WeightAverage
from detlib.engine.hooks.base import Hook
from detlib.engine.hooks.checkpoints import Checkpoints
from detlib.engine.hooks.early_stopping import EarlyStopping
from detlib.engine.hooks.progress import Progress
from detlib.engine.hooks.validation import Validation

__all__ = ["Checkpoints", "EarlyStopping", "Hook", "Progress", "Validation", "WeightAverage"]
