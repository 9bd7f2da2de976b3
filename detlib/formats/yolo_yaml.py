"""A YOLO dataset's `data.yaml`: its classes, its keypoints and where its splits are."""

import os
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, NamedTuple

import msgspec
import yaml

from detlib.errors import DetlibError, shortened
from detlib.formats.annotations import MAX_CATEGORIES, MAX_KEYPOINTS
from detlib.formats.pictures import find_class_list, read_bytes, read_class_list, read_lines
from detlib.structures.keypoint import PERSON_NAMES, mirror_order
from detlib.utils.paths import Finder, entries, files_ending

SUFFIXES = (".yaml", ".yml")
_KeypointCount = Annotated[int, msgspec.Meta(ge=1, le=MAX_KEYPOINTS)]
_Places = str | list[str]


class _File(msgspec.Struct):
    names: list[str] | dict[int, str] | str = ""
    nc: Annotated[int, msgspec.Meta(ge=0, le=MAX_CATEGORIES)] = 0
    path: str = ""
    train: _Places = ""
    val: _Places = ""
    valid: _Places = ""
    validation: _Places = ""
    test: _Places = ""
    kpt_shape: tuple[_KeypointCount, Annotated[int, msgspec.Meta(ge=2, le=3)]] | None = None
    kpt_names: list[str] | dict[str, list[str]] = []
    flip_idx: list[int] = []


class Legend(NamedTuple):
    """What the numbers in a label file mean."""

    classes: dict[int, str]  # It is empty if nothing names them.
    keypoints: tuple[str, ...] = ()
    values_per_keypoint: int = 0


def find_yaml(folder: Path) -> Path | None:
    """The folder's dataset file. Other YAML files, such as a run's settings, name no classes."""
    files = [path for path in files_ending(folder, SUFFIXES) if _names_classes(path)]
    usual = [path for path in files if path.stem.lower() in ("data", "dataset")]
    if len(usual or files) > 1:
        found = ", ".join(path.name for path in files[:8])
        raise DetlibError(f"Name the YAML file to use in {folder}: {found}.")
    return next(iter(usual or files), None)


def legend_near(folders: list[Path]) -> Legend:
    """From the first of these folders that has a YAML file or a list of classes."""
    for folder in folders:
        if file := find_yaml(folder):
            return legend_of(file)
        if file := find_class_list([folder]):
            return Legend(dict(enumerate(read_class_list(file))))
    return Legend({})


def legend_of(path: Path) -> Legend:
    file = _read(path)
    names = file.names
    if isinstance(names, str):  # Early versions name a file that holds them.
        listed = find_place(names, [path.parent], Finder()) if names else None
        if names and listed is None:
            raise DetlibError(f"{path}: `names` must be a list, not {shortened(names)}.")
        names = read_class_list(listed) if listed else list(map(str, range(file.nc)))
    classes = dict(enumerate(names)) if isinstance(names, list) else dict(sorted(names.items()))
    if file.nc and file.nc != len(classes):
        raise DetlibError(f"{path} has nc: {file.nc}, but names {len(classes)} classes.")
    if file.kpt_shape is None:
        return Legend(classes)
    return Legend(classes, _keypoint_names(path, file, file.kpt_shape[0]), file.kpt_shape[1])


def splits_of(path: Path) -> dict[str, tuple[Path, ...]]:
    """The image folders, or lists of images, of each split that is on disk."""
    file, finder = _read(path), Finder()
    roots = [path.parent]
    if file.path and (root := finder.find(path.parent / _posix(file.path))).is_dir():
        roots.insert(0, root)
    given = {"train": file.train, "val": file.val or file.valid or file.validation}
    splits: dict[str, tuple[Path, ...]] = {}
    missing = []
    for name, value in (given | {"test": file.test}).items():
        listed = list(filter(None, [value] if isinstance(value, str) else value))
        found = [find_place(entry, roots, finder) for entry in listed]
        places = tuple(place for place in found if place is not None)
        if len(places) < len(listed) and not _may_be_absent(name, listed, path.parent):
            missing += [entry for entry, place in zip(listed, found, strict=True) if not place]
        elif places and places not in splits.values():  # Many files repeat `train` as `val`.
            splits[name] = places
    if missing:
        raise DetlibError(
            f"{path} names {shortened(missing[0])}, which is not there. Correct its `path`, or put "
            "the file in the dataset's own folder."
        )
    if not splits:
        raise DetlibError(f"{path} names no images. A YOLO dataset has `train` and `names`.")
    return splits


def _may_be_absent(split: str, given: list[str], folder: Path) -> bool:
    """A test split is often not downloaded. Roboflow lists an empty split, but makes no folder."""
    if split == "test":
        return len(given) == 1
    if split != "val" or given != ["../valid/images"]:
        return False
    is_renamed = any(x.name.lower().startswith("val") and x.is_dir() for x in entries(folder))
    return not is_renamed


def find_place(entry: str, roots: list[Path], finder: Finder) -> Path | None:
    """Paths are often those of another machine, so ever shorter ends of them are tried too.

    Roboflow writes `../train/images` for a folder that lies beside the file, so that comes first.
    """
    given = PurePosixPath(_posix(entry))
    parts = [part for part in given.parts if part not in ("/", "..")]
    candidates = [Path(given)] if Path(given).is_absolute() else []
    candidates += [root.joinpath(*parts) for root in roots] + [root / given for root in roots]
    # The last part alone, such as `images`, could as well belong to another split.
    for start in range(1, len(parts) - 1):
        candidates += [root.joinpath(*parts[start:]) for root in roots]
    found = (finder.find(os.path.normpath(candidate)) for candidate in candidates)
    return next(filter(os.path.exists, found), None)


def _posix(entry: str) -> str:
    if "\0" in entry or len(entry) > 4096:
        raise DetlibError(f"{shortened(repr(entry))} is not a path.")
    return os.path.expanduser(entry.replace("\\", "/"))


def _names_classes(path: Path) -> bool:
    if not path.is_file():
        return False
    is_usual = path.stem.lower() == "data"
    return is_usual or any(line.startswith(("names:", "nc:")) for line in read_lines(path))


def _read(path: Path) -> _File:
    try:
        # Every value is read as text, so that a class may be called `no`, `null` or `007`.
        contents: Any = yaml.load(read_bytes(path), yaml.BaseLoader)
        if isinstance(contents, dict):
            contents = {k: v for k, v in contents.items() if v not in ("", "null", "~")}
        return msgspec.convert(contents, _File, strict=False)
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise DetlibError(f"Cannot read {path} as a YOLO dataset: {shortened(error)}") from error


def _keypoint_names(path: Path, file: _File, count: int) -> tuple[str, ...]:
    """Names that pair up as left and right where `flip_idx` does, so that images are flipped."""
    flips, given = file.flip_idx, file.kpt_names
    names = next(iter(given.values()), []) if isinstance(given, dict) else given
    if flips and (
        sorted(flips) != list(range(count)) or [flips[i] for i in flips] != sorted(flips)
    ):
        raise DetlibError(f"{path}: `flip_idx` must swap its {count} keypoints in pairs.")
    if len(names) == count:
        return tuple(names)
    if count == len(PERSON_NAMES) and flips in ([], mirror_order(PERSON_NAMES)):
        return PERSON_NAMES
    names = []
    for index, other in enumerate(flips or range(count)):
        side = "point" if other == index else "left" if index < other else "right"
        names.append(f"{side}_{min(index, other) + 1}")
    return tuple(names)
