"""Reading a COCO JSON file, and the names in it."""

import json
import re
import unicodedata
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import msgspec

from detlib.errors import DetlibError
from detlib.utils.memory import without_gc

MAX_FILE_BYTES = 4 * 2**30  # COCO's largest is under an eighth of this
MAX_CATEGORIES = 50_000


class Names(NamedTuple):
    classes: tuple[str, ...]
    keypoints: tuple[str, ...]
    lacks: frozenset[str] = frozenset()  # of "masks" and "keypoints", what no object has


class _Object(TypedDict, total=False):
    id: Any
    image_id: Any
    category_id: Any
    bbox: Any
    area: Any
    iscrowd: Any
    keypoints: Any
    segmentation: msgspec.Raw


class _Contents(TypedDict, total=False):
    images: Any
    categories: Any
    annotations: list[_Object]


# The resolver wants only the names, and COCO's own file takes seconds to parse.
_names: dict[tuple[Path, int, int], Names] = {}


@without_gc()
def read_coco_file(path: Path) -> dict[str, Any]:
    """The file's contents, with `images`, `annotations` and `categories` as lists of dicts."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ValueError(f"it is over the limit of {MAX_FILE_BYTES // 2**30} GiB; split it")
        contents = _parse(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise DetlibError(f"Cannot read {path} as JSON: {error}") from error
    if not isinstance(contents, dict):
        raise DetlibError(f"{path} is not a COCO annotation file: it is not a JSON object.")
    if contents.get("annotations") is None:
        contents["annotations"] = []  # as in COCO's test sets
    for key in ("images", "annotations", "categories"):
        rows = contents.get(key)
        if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
            raise DetlibError(f"{path} is not a COCO annotation file: it has no `{key}` list.")
    if not 0 < len(contents["categories"]) <= MAX_CATEGORIES:
        count = len(contents["categories"])
        raise DetlibError(f"{path} lists {count} categories; it needs 1 to {MAX_CATEGORIES:,}.")
    for category in contents["categories"]:
        name = category.get("name")
        if category.get("id") is None or name is None or not class_name(name):
            raise DetlibError(f"{path}: the category {category} needs an `id` and a `name`.")
        category["name"] = class_name(name)
    _names[_identity(path)] = names_of(contents)
    return contents


def _parse(data: bytes) -> Any:
    """Polygons are nine tenths of a file; left as text for now, they never all become floats."""
    try:
        return msgspec.json.decode(data, type=_Contents)
    except msgspec.DecodeError:  # Python's reader is laxer, and its errors give the line
        return json.loads(data)


def segmentation_of(row: dict[str, Any]) -> Any:
    value = row.get("segmentation")
    return msgspec.json.decode(value) if isinstance(value, msgspec.Raw) else value


def class_name(value: Any) -> str:
    """Names that look the same are the same, and none can steer a terminal."""
    text = re.sub(r"\x1b\[[\d;]*m|[\x00-\x08\x0e-\x1f\x7f-\x9f\ud800-\udfff]", "", str(value))
    return " ".join(unicodedata.normalize("NFC", text).split())


def is_background(name: str) -> bool:
    return name.strip("_ ").lower() == "background"


def declared_classes(dataset_class: Any) -> tuple[str, ...]:
    """Those in a dataset class's `CLASSES`, if it has them."""
    names = map(class_name, getattr(dataset_class, "CLASSES", ()))
    return tuple(name for name in names if not is_background(name))


def names_of(contents: dict[str, Any]) -> Names:
    """Distinct class names in the file's order, the first keypoint list, and what it lacks.

    A category named background is a class only if objects belong to it.
    """
    classes = []
    for category in contents["categories"]:
        users = (
            str(row.get("category_id")) == str(category["id"]) for row in contents["annotations"]
        )
        if not is_background(category["name"]) or any(users):
            classes.append(category["name"])
    keypoints = next((c["keypoints"] for c in contents["categories"] if c.get("keypoints")), ())
    rows = contents["annotations"]
    present = {
        "masks": any(segmentation_of(row) not in (None, "", [], [[]]) for row in rows),
        "keypoints": any(row.get("keypoints") for row in rows),
    }
    lacks = frozenset(kind for kind, found in present.items() if not found)
    return Names(tuple(dict.fromkeys(classes)), tuple(map(str, keypoints)), lacks)


def names_in(path: Path) -> Names:
    if _identity(path) not in _names:
        read_coco_file(path)
    return _names[_identity(path)]


def _identity(path: Path) -> tuple[Path, int, int]:
    status = path.stat()
    return path.resolve(), status.st_mtime_ns, status.st_size
