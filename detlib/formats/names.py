"""The class and keypoint names of a dataset."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

MAX_NAME_LENGTH = 500


class Names(NamedTuple):
    classes: tuple[str, ...]
    keypoints: tuple[str, ...]
    stuff: tuple[str, ...] = ()


def class_name(value: Any) -> str:
    """Names that look the same are the same, and none can steer a terminal."""
    text = re.sub(r"\x1b\[[\d;]*m|[\x00-\x08\x0e-\x1f\x7f-\x9f\ud800-\udfff\ufeff]", "", str(value))
    return " ".join(unicodedata.normalize("NFC", text).split())


def is_background(name: str) -> bool:
    return name.strip("_ ").lower() == "background"


def declared_classes(dataset_class: Any) -> tuple[str, ...]:
    """Those in a dataset class's `CLASSES`, if it has them."""
    names = map(class_name, getattr(dataset_class, "CLASSES", ()))
    return tuple(name for name in names if not is_background(name))


def match_names(names: Iterable[str], known: Sequence[str]) -> dict[str, int]:
    """The index in `known` of each of `names` that is there.

    Letter case is ignored, unless either side has two names that differ in nothing else.
    """
    names = list(dict.fromkeys(names))
    exact = {name: index for index, name in enumerate(known)}
    folded = {name.casefold(): index for index, name in enumerate(known)}
    spellings = Counter(name.casefold() for name in [*names, *known])
    matches = {}
    for name in names:
        if name in exact:
            matches[name] = exact[name]
        elif name.casefold() in folded and spellings[name.casefold()] == 2:
            matches[name] = folded[name.casefold()]
    return matches
