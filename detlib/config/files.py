"""Finding a config file and reading it as dotted keys and unconverted text."""

import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from detlib.errors import DetlibError, suggest

MAX_FILE_BYTES = 2**20
_MAX_NODES = 200_000  # YAML aliases let a small file expand without end


def shipped_configs() -> Path:
    package = Path(__file__).resolve().parents[1]
    return package / "configs" if (package / "configs").is_dir() else package.parent / "configs"


def is_shipped(path: Path) -> bool:
    return path.resolve().is_relative_to(shipped_configs())


def find_config_file(name: str | os.PathLike[str]) -> Path:
    path = Path(os.path.expanduser(name))
    shipped = shipped_configs()
    for candidate in (path, shipped / path, shipped.parent / path):
        if os.path.isfile(candidate):
            return candidate
    names = [file.relative_to(shipped).as_posix() for file in shipped.rglob("*.yaml")]
    raise DetlibError(
        f"No config file at {path.absolute()}, and no shipped config has that name."
        f"{suggest(path.name, names)}"
    )


def find_base(name: str, child: Path) -> Path:
    """Beside `child`, else among the shipped configs; never in the working directory."""
    beside = child.parent / name
    own = os.path.isfile(beside) and not beside.samefile(child)
    return beside if own else find_config_file(shipped_configs() / name)


def read_config_file(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise DetlibError("it is over the limit of 1 MiB. Is it really a config?")
    root = yaml.compose(path.read_bytes(), yaml.BaseLoader)
    if root is None:
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise DetlibError("expected `KEY: value` lines.")
    if next(itertools.islice(_nodes(root), _MAX_NODES, None), None):
        raise DetlibError(f"it expands to more than the limit of {_MAX_NODES:,} values.")
    values: dict[str, Any] = {}
    for key, value in _entries(root):
        if values.setdefault(key, value) != value:
            raise DetlibError(f"{key} is set twice, to {values[key]!r} and {value!r}.")
    return values


def _nodes(root: yaml.Node) -> Iterator[yaml.Node]:
    waiting = [root]
    for node in waiting:
        if isinstance(node, yaml.CollectionNode):
            pairs = isinstance(node, yaml.MappingNode)
            children = [value for _, value in node.value] if pairs else node.value
            waiting += children
            yield from children


def _entries(node: yaml.Node, prefix: str = "") -> Iterator[tuple[str, Any]]:
    own = list(_own_entries(node, prefix))
    yield from own
    # By YAML's rule for `<<`, a mapping's own keys win, and then the first of those merged in.
    taken = {key for key, _ in own}
    for merged in (value for key, value in node.value if key.value == "<<"):
        for part in merged.value if isinstance(merged, yaml.SequenceNode) else [merged]:
            if not isinstance(part, yaml.MappingNode):
                raise DetlibError(f"`<<` on line {part.start_mark.line + 1} needs a mapping.")
            entries = [entry for entry in _entries(part, prefix) if entry[0] not in taken]
            taken.update(key for key, _ in entries)
            yield from entries


def _own_entries(node: yaml.Node, prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in node.value:
        if not isinstance(key, yaml.ScalarNode):
            raise DetlibError(f"the key on line {key.start_mark.line + 1} is not a plain name.")
        if key.value == "<<":
            continue
        if isinstance(value, yaml.MappingNode):
            yield from _entries(value, f"{prefix}{key.value}.")
        else:
            yield f"{prefix}{key.value}", yaml.BaseLoader("").construct_document(value)
