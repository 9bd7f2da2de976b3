"""Keeping a checkpoint to what `torch.load(weights_only=True)` takes."""

import collections
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from detlib.errors import DetlibError

_PLAIN = (bool, int, float, str, bytes, type(None))


def for_disk(contents: Any) -> Any:
    """A copy with its tensors on the CPU. What could not be loaded again is an error now."""
    copies: dict[int, Tensor] = {}  # A tensor that stands twice is saved once.

    def plain(value: Any, place: str) -> Any:
        if isinstance(value, Tensor):
            if id(value) not in copies:
                copies[id(value)] = value.detach().cpu().contiguous()
            return copies[id(value)]
        if isinstance(value, np.generic | np.ndarray):
            return value.tolist()
        if type(value) in _PLAIN:
            return value
        if isinstance(value, Mapping):
            items = {plain(k, place): plain(v, f"{place}[{k!r}]") for k, v in value.items()}
            return collections.Counter(items) if isinstance(value, collections.Counter) else items
        for kind in (list, tuple, set):
            if isinstance(value, kind):
                return kind(plain(item, place) for item in value)
        raise DetlibError(
            f"{place} holds a {type(value).__name__}, which could not be loaded without running "
            "code. Keep to tensors, numbers, text, lists and dicts."
        )

    return plain(contents, "checkpoint")
