"""detlib: a detection trainer in which half precision pays."""

import importlib
import pkgutil
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from detlib.graphs import GraphRunner
    from detlib.inference import Predictor

__version__ = "0.1.0"
__all__ = ["GraphRunner", "Predictor", "__version__"]

_HOMES = {"GraphRunner": "detlib.graphs", "Predictor": "detlib.inference"}
_PACKAGES = {module.name for module in pkgutil.iter_modules(__path__)} - {"__main__"}


def __getattr__(name: str) -> Any:
    """Import on first use, so that `detlib --help` need not wait for torch."""
    if name in _PACKAGES:
        return importlib.import_module(f"detlib.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'detlib' has no attribute {name!r}")
