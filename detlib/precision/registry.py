"""Finding a strategy by name."""

import re
from collections.abc import Callable
from importlib.metadata import entry_points
from typing import TypeVar

import torch

from detlib.errors import DetlibError, suggest
from detlib.precision.base import Strategy
from detlib.registry import Registry
from detlib.utils.devices import cpu_has_bfloat16, resolve_device

_ENTRY_POINTS = "detlib.precision"
# These Turing cards report the same capability as those with tensor cores.
_NO_TENSOR_CORES = r"GTX 16|MX[45]|T(400|500|550|600|1000|1200|2000)"
_STRATEGIES = Registry[type[Strategy]]("DTYPE")
Subclass = TypeVar("Subclass", bound=type[Strategy])


def register(name: str) -> Callable[[Subclass], Subclass]:
    """A class decorator that makes a `Strategy` subclass available as `DTYPE name`."""
    if name == "auto":
        raise DetlibError("The name 'auto' is reserved.")
    return _STRATEGIES.register(name)


def names(training: bool = False) -> list[str]:
    """Every strategy, or those for `training`, with any that installed packages offer."""
    found = dict.fromkeys([*_STRATEGIES, *(e.name for e in entry_points(group=_ENTRY_POINTS))])
    return [x for x in found if not training or x not in _STRATEGIES or _STRATEGIES[x].trains]


def default_name(device: torch.device) -> str:
    """What `auto` means for a new run. GPUs before capability 8 only emulate bfloat16."""
    if device.type != "cuda":
        return "bfloat16" if device.type == "cpu" and cpu_has_bfloat16() else "float32"
    capability = torch.cuda.get_device_capability(device)
    if capability >= (8, 0):
        return "bfloat16"
    lacking = re.search(_NO_TENSOR_CORES, torch.cuda.get_device_name(device))
    return "float16" if capability >= (7, 0) and not lacking else "float32"


def build(name: str = "auto", device: str | torch.device = "auto") -> Strategy:
    """The named strategy, for one model on `device`; an error if it cannot run there."""
    device = resolve_device(device)
    name = default_name(device) if name == "auto" else name
    if name not in names():
        raise DetlibError(
            f"Unknown DTYPE {name!r}.{suggest(name, names())} "
            f"Valid values: auto, {', '.join(names())}."
        )
    if name not in _STRATEGIES:
        loaded = entry_points(group=_ENTRY_POINTS)[name].load()
        _STRATEGIES.setdefault(name, loaded)  # Importing it may have registered it.
    strategy = _STRATEGIES[name].create(device)
    strategy.name = name
    return strategy
