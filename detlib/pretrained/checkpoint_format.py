"""What a detlib checkpoint holds beside its weights, and how older formats become today's."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, TypedDict

import msgspec
import torch
from torch import Tensor

from detlib.errors import DetlibError, shortened

FORMAT_VERSION = 2

Count = Annotated[int, msgspec.Meta(ge=0, lt=2**53)]
_Finite = Annotated[float, msgspec.Meta(gt=-1e30, lt=1e30)]


class _Precision(TypedDict, total=False):
    strategy: str
    skipped_steps: Count
    loss_scale: Annotated[float, msgspec.Meta(gt=0, lt=1e30)]
    clean_steps: Count
    ranges: dict[str, dict[str, tuple[_Finite, _Finite]]]


class _Validation(TypedDict, total=False):
    score: float


class _Data(TypedDict, total=False):
    sources: list[str]
    held_out: list[list[str]] | None  # For each training set; None where names alone decide.


class _Optional(TypedDict, total=False):
    classes: list[str]
    iteration: Count
    precision: _Precision
    validation: _Validation
    threshold: _Finite | None
    data: _Data
    optimizer: dict[str, Any]
    hooks: dict[str, dict[Any, Any]]
    trained_weights: dict[str, Any]


class _Entries(_Optional):
    format_version: Annotated[int, msgspec.Meta(ge=1)]
    config: dict[str, Any]


def current_entries(path: Path, entries: dict[str, Any]) -> dict[str, Any]:
    """The entries, checked, and as the present format would have them."""
    version = entries["format_version"]
    if type(version) is int and version > FORMAT_VERSION:
        raise DetlibError(
            f"{path} has checkpoint format {version}; this detlib reads up to {FORMAT_VERSION}. "
            "Upgrade detlib."
        )
    try:
        known = {key: entries[key] for key in _Entries.__annotations__ if key in entries}
        msgspec.convert(known, _Entries)
        _check_config(entries["config"])
        for key in ("labelled_images", "seen_files"):
            ids = entries.get("data", {}).get(key, torch.zeros(0).long())
            if not isinstance(ids, Tensor) or ids.dtype != torch.int64 or ids.dim() != 1:
                raise ValueError(f"`data.{key}` is not a list of whole numbers")
    except (ValueError, RecursionError) as error:
        raise DetlibError(f"{path} is not a sound detlib checkpoint: {shortened(error)}.") from None
    check_tensors(path, entries.get("trained_weights", {}))
    return _from_format_1(entries) if version == 1 else entries


def _check_config(section: Mapping[Any, Any]) -> None:
    for key, value in section.items():
        if not isinstance(key, str) or isinstance(value, Tensor):
            raise ValueError(f"its config has the entry {key!r}, which is not a name and a value")
        if isinstance(value, Mapping):
            _check_config(value)
        elif key in ("MODEL", "BACKBONE", "INPUT"):
            raise ValueError(f"{key} in its config is not a section")


def _from_format_1(entries: dict[str, Any]) -> dict[str, Any]:
    """Spell out what format 1 took for granted, where that is not today's default."""
    config = entries["config"]
    config.setdefault("MODEL", {}).setdefault("BACKBONE", {})["PYRAMID"] = "fpn"
    config.setdefault("INPUT", {})["BIT_DEPTH"] = 16
    return entries | {"data": {"held_out": None}}


def check_tensors(path: Path, tensors: Mapping[Any, Any]) -> None:
    for key, tensor in tensors.items():
        is_dense = isinstance(tensor, Tensor) and tensor.layout == torch.strided
        if not isinstance(key, str) or not is_dense or tensor.is_complex() or tensor.is_meta:
            raise DetlibError(
                f"{path} is not a sound weights file: its entry {shortened(repr(key))} is not a "
                "name with an ordinary tensor."
            )
