"""Dicts within dicts."""

from collections.abc import Mapping
from typing import Any


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested sections as dotted keys."""
    flat = {}
    for name, value in tree.items():
        if isinstance(value, Mapping):
            flat.update(flatten(value, f"{prefix}{name}."))
        else:
            flat[prefix + name] = value
    return flat


def to_plain(tree: Mapping[str, Any]) -> dict[str, Any]:
    """Nested dicts, which `torch.load` takes with `weights_only=True`."""
    return {k: to_plain(v) if isinstance(v, Mapping) else v for k, v in tree.items()}
