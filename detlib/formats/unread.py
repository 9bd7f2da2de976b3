"""Telling formats apart at a glance, and naming those that detlib does not read."""

import contextlib
import itertools
import re
from pathlib import Path

from detlib.formats.images import image_suffixes, tail_of
from detlib.utils.paths import entries

READ = "COCO or LVIS JSON, YOLO, LabelMe, Pascal VOC, and images with PNG masks"

_GLANCE = 2**16  # So many bytes are looked at, at each end of a file.
_CONVERT = "Convert it to COCO, for instance with FiftyOne or Datumaro."
_EXPORT = "Export it again as COCO."
_UNPACK = "Unpack it, and name the folder."

# What the ends of a file hold.
_SIGNS = {
    "COCO": rb'"(images|annotations)"\s*:\s*\[',
    "LabelMe": rb'"(shapes|imagePath|imageData)"\s*:',
}
_BY_CONTENTS = {
    _SIGNS["LabelMe"]: ("one LabelMe file", "Name the folder that holds them all."),
    rb'"(original_width|from_name|file_upload)"\s*:': ("Label Studio's own JSON", _EXPORT),
    rb'"(_via_\w+|shape_attributes)"\s*:': ("VGG Image Annotator's JSON", _EXPORT),
    rb'"coordinates"\s*:\s*\{': ("Create ML's JSON", _EXPORT),
    rb'"(classTitle|geometryType|geometry_config)"\s*:': ("Supervisely's JSON", _EXPORT),
    rb'"(dm_format_version|label_id)"\s*:': ("Datumaro's JSON", _EXPORT),
    rb'"box2d"\s*:': ("Scalabel's JSON, as BDD100K has it", _CONVERT),
    rb'"FeatureCollection"': ("GeoJSON", _CONVERT),
    rb"<annotations[\s>]": ("CVAT's own XML", _EXPORT),
    rb'^\[\s*\{[^{}]*"score"\s*:': ("a list of COCO results", "Name the file of labels."),
}
_BY_SUFFIX = {
    ".csv": ("CSV, as Open Images, TensorFlow and RetinaNet have it", _CONVERT),
    ".tfrecord": ("TensorFlow's TFRecord", _CONVERT),
    ".record": ("TensorFlow's TFRecord", _CONVERT),
    ".parquet": ("Parquet", _CONVERT),
    ".jsonl": ("JSON Lines", _CONVERT),
    ".ndjson": ("JSON Lines", _CONVERT),
    ".mat": ("MATLAB's format", _CONVERT),
} | dict.fromkeys([".zip", ".tar", ".tgz", ".gz", ".7z", ".rar"], ("an archive", _UNPACK))
_BY_NAME = {
    "label_2": ("KITTI's format", _CONVERT),
    "labeltxt": ("DOTA's format", _CONVERT),
    "_annotations.txt": ("Keras YOLO's one text file", _EXPORT),
    "gt.txt": ("MOTChallenge's format", _CONVERT),
    "gtfine": ("Cityscapes' format", "Name it as cityscapes_mask_instance_train."),
    "segmentationclass": ("semantic masks", "Give each object a value of its own in `masks`."),
}
_ENTRIES_TRIED = 2000


def looks_like(path: Path, format: str) -> bool:
    return re.search(_SIGNS[format], _ends_of(path)) is not None


def advice_on(path: Path) -> str:
    """A message that names the format of a file, or of a folder's files; empty if none is known."""
    inner = entries(path)
    below = itertools.chain.from_iterable(map(entries, inner[:_ENTRIES_TRIED]))
    # Images come by the thousand, and what is particular is among the rest.
    files = (
        x for x in itertools.chain([path], inner, below) if x.suffix.lower() not in image_suffixes()
    )
    for file in itertools.islice(files, _ENTRIES_TRIED):
        if found := _format_of(file):
            return f"{file} is {found[0]}, which detlib does not read. {found[1]} It reads {READ}."
    return ""


def _format_of(path: Path) -> tuple[str, str] | None:
    if found := _BY_NAME.get(path.name.lower()) or _BY_SUFFIX.get(path.suffix.lower()):
        return found
    ends = _ends_of(path) if path.suffix.lower() in (".json", ".xml") else b""
    return next((found for sign, found in _BY_CONTENTS.items() if re.search(sign, ends)), None)


def _ends_of(path: Path) -> bytes:
    """Without its zeros, ASCII text in UTF-16 reads as it does in UTF-8."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        return (file.read(_GLANCE) + tail_of(file, _GLANCE)).replace(b"\0", b"")
    return b""
