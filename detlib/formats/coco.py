"""A COCO JSON file, or an LVIS one."""

import json
from collections.abc import Sequence
from pathlib import Path
from types import GenericAlias
from typing import Any, TypedDict

import msgspec

from detlib.errors import DetlibError
from detlib.formats import lvis
from detlib.formats.annotations import Annotations
from detlib.formats.objects import id_key
from detlib.formats.panoptic import PanopticLabels, is_panoptic
from detlib.formats.unread import advice_on
from detlib.utils.memory import without_gc

MAX_FILE_BYTES = 4 * 2**30  # COCO's largest is under an eighth of this


_OBJECT_KEYS = (
    "id", "image_id", "category_id", "bbox", "area", "iscrowd", "keypoints", "attributes", "ignore",
    "rotation", "segments_info", "file_name",
)  # fmt: skip


@without_gc()
def read_coco(path: Path, fields: Sequence[str] = (), panoptic: Path | None = None) -> Annotations:
    """`fields` are further keys of its objects or images to keep.

    The file may be a panoptic one, or go with the `panoptic` one. Objects come from the instances
    file that lies beside a panoptic one, if there is one, because their masks may overlap there.
    """
    contents, labels = _read_contents(path, fields), None
    if panoptic is not None:
        labels = PanopticLabels(_read_contents(panoptic, ()), panoptic)
    elif is_panoptic(contents):
        labels = PanopticLabels(contents, path)
        instances = path.with_name(path.name.replace("panoptic", "instances"))
        if instances != path and instances.is_file():
            contents = _read_contents(instances, fields)
        else:
            things = [row for row in labels.categories if row["isthing"]]
            contents = contents | {"annotations": labels.objects(), "categories": things}
    coverage = None
    if lvis.is_lvis(contents["images"]):
        coverage = lvis.coverage_by_image(contents["images"])
        contents["images"] = lvis.with_file_names(contents["images"])
    annotations = Annotations(contents, path, fields)
    if coverage is not None:
        annotations.coverage = [coverage[id_key(image)] for image in annotations.image_ids]
    if labels is not None:
        labels.check_covers(annotations.image_ids)
        annotations.panoptic = labels
        annotations.names = annotations.names._replace(stuff=labels.stuff)
    return annotations


def _read_contents(path: Path, fields: Sequence[str]) -> dict[str, Any]:
    """The file's contents, with `images`, `annotations` and `categories` as lists of dicts."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ValueError(f"it is over the limit of {MAX_FILE_BYTES // 2**30} GiB; split it")
        contents = _parse(path.read_bytes(), fields)
    except (OSError, ValueError, RecursionError) as error:
        raise DetlibError(advice_on(path) or f"Cannot read {path} as JSON: {error}") from error
    if not isinstance(contents, dict):
        raise _not_coco(path, "it is not a JSON object")
    if contents.get("annotations") is None:
        contents["annotations"] = []  # COCO's test sets have none.
    for key in ("images", "annotations", "categories"):
        rows = contents.get(key)
        if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
            raise _not_coco(path, f"it has no `{key}` list")
    return contents


def _not_coco(path: Path, reason: str) -> DetlibError:
    return DetlibError(advice_on(path) or f"{path} is not a COCO annotation file: {reason}.")


def _parse(data: bytes, fields: Sequence[str]) -> Any:
    """Polygons are nine tenths of a file; left as text for now, they never all become floats."""
    typed_dict: Any = TypedDict  # mypy takes only a literal list of keys.
    keys = dict.fromkeys([*_OBJECT_KEYS, *fields], Any) | {"segmentation": msgspec.Raw}
    objects = GenericAlias(list, typed_dict("Object", keys, total=False))
    lists = {"images": Any, "categories": Any, "annotations": objects}
    try:
        return msgspec.json.decode(data, type=typed_dict("Contents", lists, total=False))
    except (msgspec.DecodeError, UnicodeError):  # Python's reader is laxer, and names the line.
        return json.loads(data)
