"""The check by which a pickle is kept from running code."""

import pickle
from collections.abc import Mapping
from typing import Any


def allowed_global(allowed: Mapping[tuple[str, str], Any], module: str, name: str) -> Any:
    """What an unpickler's `find_class` returns. Anything that is not listed is refused."""
    try:
        return allowed[module, name]
    except KeyError:
        raise pickle.UnpicklingError(f"Unsupported global: {module}.{name}") from None
