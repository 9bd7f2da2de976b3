"""The class and keypoint names of a dataset."""

import re
import unicodedata
from typing import Any, NamedTuple

import msgspec


class Names(NamedTuple):
    classes: tuple[str, ...]
    keypoints: tuple[str, ...]
    lacks: frozenset[str] = frozenset()  # of "masks" and "keypoints", what no object has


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
