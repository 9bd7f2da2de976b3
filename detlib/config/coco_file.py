"""Reading a COCO JSON file, and its class names."""

import gc
import json
import unicodedata
from pathlib import Path
from typing import Any

from detlib.errors import DetlibError

# The resolver wants only the names, and COCO's own file takes seconds to parse.
_class_names: dict[tuple[Path, int, int], tuple[str, ...]] = {}


def read_coco_file(path: Path) -> dict[str, Any]:
    """The file's contents, with `images`, `annotations` and `categories` as lists of dicts."""
    collecting = gc.isenabled()
    gc.disable()  # parsing makes millions of objects and no garbage
    try:
        contents = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise DetlibError(f"Cannot read {path} as JSON: {error}") from error
    finally:
        if collecting:
            gc.enable()
    if not isinstance(contents, dict):
        raise DetlibError(f"{path} is not a COCO annotation file: it is not a JSON object.")
    if contents.get("annotations") is None:
        contents["annotations"] = []  # as in COCO's test sets
    for key in ("images", "annotations", "categories"):
        rows = contents.get(key)
        if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
            raise DetlibError(f"{path} is not a COCO annotation file: it has no `{key}` list.")
    if not contents["categories"]:
        raise DetlibError(f"{path} lists no categories.")
    for category in contents["categories"]:
        if category.get("id") is None or category.get("name") is None:
            raise DetlibError(f"{path}: the category {category} needs an `id` and a `name`.")
        category["name"] = unicodedata.normalize("NFC", str(category["name"])).strip()
    _class_names[_identity(path)] = tuple(dict.fromkeys(c["name"] for c in contents["categories"]))
    return contents


def coco_class_names(path: Path) -> tuple[str, ...]:
    """The distinct category names, in the file's order."""
    if _identity(path) not in _class_names:
        read_coco_file(path)
    return _class_names[_identity(path)]


def _identity(path: Path) -> tuple[Path, int, int]:
    status = path.stat()
    return path.resolve(), status.st_mtime_ns, status.st_size
