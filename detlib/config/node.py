"""A yacs node that reads values as people type them.

Text is converted to the type of the key it sets, so `1` suits a float, `true` a bool, `2024` a
string and `800` a tuple.
"""

import ast
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import EllipsisType
from typing import Any

import yaml
from yacs.config import CfgNode

from detlib.config.files import find_base, find_config_file, is_shipped, read_config_file
from detlib.config.sources import Sources
from detlib.errors import DetlibError, shortened, suggest
from detlib.utils.nested import flatten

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
    "MODEL.RETINANET.ANCHOR_SIZES": float,
    "MODEL.RPN.ANCHOR_SIZES": None,
    "SOLVER.STEPS": int,
    "TEST.BBOX_AUG.SCALES": int,
    "TEST.EXPECTED_RESULTS": None,
}


class Config(CfgNode):
    def merge_from_file(self, cfg_filename: str | os.PathLike[str]) -> None:
        """Merge a YAML file, after any that its `_BASE_` names. Bare names find shipped files."""
        self._merge_file(find_config_file(cfg_filename), ())

    def _merge_file(self, path: Path, children: tuple[Path, ...]) -> None:
        try:
            values = read_config_file(path)
            if name := str(values.pop("_BASE_", "")):
                base, chain = find_base(name, path), (*children, path.resolve())
                if base.resolve() in chain:
                    raise DetlibError(f"its _BASE_ leads back to {base}.")
                self._merge_file(base, chain)
            self.set_values(values, by_user=not is_shipped(path))
        except (OSError, yaml.YAMLError, DetlibError, RecursionError) as error:
            raise DetlibError(f"In the config file {path}: {error}") from error

    def merge_from_list(self, cfg_list: Sequence[Any]) -> None:
        if len(cfg_list) % 2:
            raise DetlibError(
                f"Overrides come as KEY VALUE pairs, but one has no value: {list(cfg_list)}."
            )
        self.set_values(dict(zip(cfg_list[::2], cfg_list[1::2], strict=True)))

    def set_values(self, values: Mapping[str, Any], by_user: bool = True) -> None:
        """Set dotted keys. As yacs's merges do, this also works on a frozen node."""
        for key, value in values.items():
            *sections, name = str(key).split(".")
            node: Any = self
            for section in sections:
                node = node.get(section) if isinstance(node, dict) else None
            if isinstance(node, CfgNode) and name not in node and node.is_new_allowed():
                node[name] = _literal(value)
            elif not isinstance(node, dict) or name not in node:
                raise DetlibError(f"Unknown config key {key}.{self._nearest(str(key))}")
            elif not isinstance(node[name], dict):
                node[name] = convert(key, value, node[name])
                if by_user:
                    self._ours.pop(key, None)
                else:
                    self._ours[key] = node[name]
            elif value != "":
                raise DetlibError(f"{key} is a section; set one of its keys, not {value!r}.")

    def is_left_alone(self, key: str) -> bool:
        """Whether a key still has the value that the defaults, or a shipped file, gave it."""
        return key in self._ours and self._ours[key] == flatten(self)[key]

    def mark_as_defaults(self) -> None:
        self._ours.update(flatten(self))

    @property
    def _ours(self) -> dict[str, Any]:
        return self.__dict__.setdefault("_values_not_from_the_user", {})

    def add_key(self, key: str, value: Any) -> None:
        """Set a dotted key to `value` as it is, making any sections that it needs."""
        *sections, name = key.split(".")
        node = self
        for section in sections:
            node = node.setdefault(section, Config())
            if not isinstance(node, dict):
                raise DetlibError(f"{key} cannot be a key, as {section} is not a section.")
        if isinstance(node.get(name), dict):
            raise DetlibError(f"{key} is a section, so it cannot hold {shortened(repr(value))}.")
        node[name] = value

    @property
    def sources(self) -> Sources:
        return self.__dict__.setdefault("_sources", Sources())

    def derive(self, values: Mapping[str, Any] | None = None) -> "Config":
        """A writable copy with `values` set. Unlike `clone`, it shares the files read so far."""
        copy = self.clone()
        copy.defrost()
        copy.__dict__["_sources"] = self.sources
        copy.set_values(values or {})
        return copy

    def _nearest(self, key: str) -> str:
        keys = list(flatten(self))
        same_name = [k for k in keys if k.split(".")[-1] == key.upper().split(".")[-1]]
        if len(same_name) == 1:
            return f" Did you mean {same_name[0]}?"
        return suggest(key, keys) or " A key of your own needs detlib.config.add_keys first."


def convert(key: str, value: Any, like: Any) -> Any:
    """`value` as the type of `like`, the key's present value."""
    if not isinstance(like, tuple | list):
        return _scalar(key, value, type(like)) if type(like) in _EXPECTED else _literal(value)
    kind = _ITEM_TYPES.get(key, type(like[0]) if like else None)
    items = _items(key, value, kind)
    if kind in _EXPECTED:
        return type(like)(_scalar(key, item, kind) for item in items)
    return type(like)(_literal(item) for item in items)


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


def _literal(value: Any) -> Any:
    """A value for a key that has no type to go by."""
    if isinstance(value, tuple | list):
        return type(value)(_literal(item) for item in value)
    try:
        parsed = ast.literal_eval(value) if isinstance(value, str) else value
    except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
        return value
    return value if isinstance(parsed, bytes | complex | set | EllipsisType) else parsed
