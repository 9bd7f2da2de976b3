"""A yacs node that reads values as people type them.

Text is converted to the type of the key it sets, so `1` suits a float, `true` a bool, `2024` a
string and `800` a tuple.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from yacs.config import CfgNode

from detlib.config import detectron2
from detlib.config.files import find_base, find_config_file, is_shipped, read_config_file
from detlib.config.sources import Sources
from detlib.config.values import convert, literal
from detlib.errors import DetlibError, shortened, suggest
from detlib.utils.nested import flatten


class Config(CfgNode):
    def merge_from_file(self, cfg_filename: str | os.PathLike[str]) -> None:
        """Merge a YAML file, after any that its `_BASE_` names. Bare names find shipped files."""
        self.__dict__.pop("_detectron2", None)
        self._merge_file(find_config_file(cfg_filename), ())

    def _merge_file(self, path: Path, children: tuple[Path, ...]) -> None:
        try:
            values = read_config_file(path)
            if name := str(values.pop("_BASE_", "")):
                base, chain = find_base(name, path), (*children, path.resolve())
                if base.resolve() in chain:
                    raise DetlibError(f"its _BASE_ leads back to {base}.")
                self._merge_file(base, chain)
            if detectron2.is_detectron2_config(values):
                self.__dict__.setdefault("_detectron2", {})
            if "_detectron2" in self.__dict__:
                values = self._from_detectron2(
                    values, lambda key: not detectron2.is_detectron2_key(key)
                )
            self.set_values(values, by_user=not is_shipped(path))
        except (OSError, yaml.YAMLError, DetlibError, RecursionError) as error:
            raise DetlibError(f"In the config file {path}: {error}") from error

    def merge_from_list(self, cfg_list: Sequence[Any]) -> None:
        if len(cfg_list) % 2:
            raise DetlibError(
                f"Overrides come as KEY VALUE pairs, but one has no value: {list(cfg_list)}."
            )
        values = dict(zip(cfg_list[::2], cfg_list[1::2], strict=True))
        if "_detectron2" in self.__dict__:  # Its keys work too, unless they are also ours.
            values = self._from_detectron2(values, lambda key: True)
        self.set_values(values)

    def _from_detectron2(
        self, values: Mapping[str, Any], stays: Callable[[str], bool]
    ) -> dict[str, Any]:
        """What `values` change, in our keys. A key of ours that `stays` is passed on as it is."""
        known, earlier = flatten(self), self.__dict__["_detectron2"]
        own = {key: value for key, value in values.items() if key in known and stays(key)}
        given = self.__dict__["_detectron2"] = earlier | {
            k: values[k] for k in values if k not in own
        }
        before = detectron2.translate(earlier)[0] if earlier else {}
        after = detectron2.translate(given)[0]
        return {key: x for key, x in after.items() if key not in before or before[key] != x} | own

    def foreign_problems(self) -> list[str]:
        """What detlib cannot honour in a file of detectron2's. An override may yet mend it."""
        given = self.__dict__.get("_detectron2")
        return detectron2.translate(given)[1] if given else []

    def set_values(self, values: Mapping[str, Any], by_user: bool = True) -> None:
        """Set dotted keys. As yacs's merges do, this also works on a frozen node."""
        for key, value in values.items():
            *sections, name = str(key).split(".")
            node: Any = self
            for section in sections:
                node = node.get(section) if isinstance(node, dict) else None
            if isinstance(node, CfgNode) and name not in node and node.is_new_allowed():
                node[name] = literal(value)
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
