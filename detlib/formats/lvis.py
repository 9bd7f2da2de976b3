"""What an LVIS file has beyond a COCO one.

Its images are each labelled for only some of the classes. An image lists classes that it is known
not to show, and classes of which only some objects are labelled.
"""

from typing import Any, NamedTuple

from detlib.formats.objects import id_key

_ABSENT, _INCOMPLETE = "neg_category_ids", "not_exhaustive_category_ids"


class Coverage(NamedTuple):
    """One image's lists, as the file's own category ids."""

    absent: frozenset[Any]
    incomplete: frozenset[Any]


def is_lvis(images: list[dict[str, Any]]) -> bool:
    return bool(images) and all(isinstance(row.get(_ABSENT), list) for row in images)


def with_file_names(images: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The images are COCO's. Version 1 gives only their address, and 0.5 their name of 2014."""
    named = []
    for row in images:
        name, address = row.get("file_name"), row.get("coco_url")
        if isinstance(address, str) and (not name or str(name).startswith("COCO_")):
            row = row | {"file_name": "/".join(address.split("/")[-2:])}
        named.append(row)
    return named


def coverage_by_image(images: list[dict[str, Any]]) -> dict[Any, Coverage]:
    def ids(values: Any) -> frozenset[Any]:
        return frozenset(map(id_key, values if isinstance(values, list) else ()))

    return {id_key(x.get("id")): Coverage(ids(x[_ABSENT]), ids(x.get(_INCOMPLETE))) for x in images}
