"""Reading a value as people type it, as the type of the key that it sets."""

import ast
import math
from collections.abc import Sequence
from types import EllipsisType
from typing import Any

import yaml

from detlib.errors import DetlibError, shortened

_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True}
_BOOLEANS |= {"false": False, "no": False, "off": False, "0": False}
_LARGEST = 2**53  # A float holds every whole number below this.
_EXPECTED = {bool: "True or False", int: "a whole number", float: "a number", str: "text"}

# What a sequence holds, where its default does not show it. None: anything.
_ITEM_TYPES: dict[str, type | None] = {
    "DATASETS.TRAIN": str,
    "DATASETS.TEST": str,
    "DATASETS.FIELDS": str,
    "MODEL.ROI_MASK_HEAD.SKIPPED_CLASSES": str,
    "MODEL.ROI_KEYPOINT_HEAD.SKIPPED_CLASSES": str,
    "MODEL.ROI_HEADS.EXTRA_HEADS": str,
    "MODEL.CLASS_NAMES": str,
    "MODEL.KEYPOINT_NAMES": str,
    "TEST.KEYPOINT_SIGMAS": float,
    "MODEL.RETINANET.ANCHOR_SIZES": None,
    "MODEL.CASCADE.BBOX_REG_WEIGHTS": None,
    "MODEL.FROM_WEIGHTS": str,
    "MODEL.PANOPTIC.STUFF_NAMES": str,
    "MODEL.RPN.ANCHOR_SIZES": None,
    "TEST.KEYPOINT_OKS_SIGMAS": float,
    "SOLVER.STEPS": int,
    "TEST.BBOX_AUG.SCALES": int,
    "TEST.EXPECTED_RESULTS": None,
}


def convert(key: str, value: Any, like: Any) -> Any:
    """`value` as the type of `like`, the key's present value."""
    if not isinstance(like, tuple | list):
        return _scalar(key, value, type(like)) if type(like) in _EXPECTED else literal(value)
    kind = _ITEM_TYPES.get(key, type(like[0]) if like else None)
    items = _items(key, value, kind)
    if kind in _EXPECTED:
        return type(like)(_scalar(key, item, kind) for item in items)
    return type(like)(literal(item) for item in items)


def _items(key: str, value: Any, kind: type | None) -> Sequence[Any]:
    if not isinstance(value, str):
        return value if isinstance(value, tuple | list) else [value]
    text = value.strip()
    if text and kind is str and text[0] not in "([\"'":
        return [text]  # It is one name or path, which may hold commas.
    inner = text[1:-1] if text[:1] + text[-1:] in ("()", "[]") else text
    try:
        if kind is str:
            # Backslashes are parts of paths here, and escape nothing.
            inner = inner.replace("\\", "\\\\") if '"' in inner else inner
            return list(yaml.load(f"[{inner}]", yaml.BaseLoader))
        return list(yaml.load(f"[{inner}]".replace("(", "[").replace(")", "]"), yaml.BaseLoader))
    except (yaml.YAMLError, RecursionError):
        raise DetlibError(f"{key} must be a list such as (a, b), not {value!r}.") from None


def _scalar(key: str, value: Any, kind: Any) -> Any:
    try:
        if isinstance(value, tuple | list | dict):
            raise ValueError
        if kind is str:
            if "\0" in str(value) or len(str(value).encode(errors="surrogateescape")) > 4096:
                raise ValueError
            if key.endswith(("_NAMES", "SKIPPED_CLASSES")):  # A class may be called anything.
                return str(value)
            text = "" if value in (None, "None", "null", "~") else str(value)
            quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "\"'"
            return text[1:-1] if quoted else text
        if kind is bool:
            return _BOOLEANS[str(value).strip().lower()]
        number = float(value)
        if isinstance(value, bool) or not math.isfinite(number) or kind(number) != number:
            raise ValueError
    except (KeyError, TypeError, ValueError, OverflowError):
        shown = shortened(repr(value))
        raise DetlibError(f"{key} must be {_EXPECTED[kind]}, not {shown}.") from None
    if kind is int and abs(number) >= _LARGEST:
        raise DetlibError(f"{key} must be below {_LARGEST:,}, not {shortened(value)}.")
    return kind(number)


def literal(value: Any) -> Any:
    """A value for a key that has no type to go by."""
    if isinstance(value, tuple | list):
        return type(value)(literal(item) for item in value)
    try:
        parsed = ast.literal_eval(value) if isinstance(value, str) else value
    except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
        return value
    return value if isinstance(parsed, bytes | complex | set | EllipsisType) else parsed
