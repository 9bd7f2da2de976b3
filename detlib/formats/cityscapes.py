"""Cityscapes' own folders."""

import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from detlib.errors import DetlibError
from detlib.formats.annotations import Annotations
from detlib.formats.images import opened_image
from detlib.structures.rle import masks_by_value

# The labels that have instances. Their ids in the dataset run from 24.
CLASSES = (
    "person", "rider", "car", "truck", "bus", "caravan", "trailer", "train", "motorcycle",
    "bicycle",
)  # fmt: skip
_FIRST_ID = 24
# The dataset's own scripts leave these classes, and objects of fewer pixels, out of the scores.
_NOT_SCORED = ("caravan", "trailer")
_SMALLEST_SCORED = 100


def read_cityscapes(
    images: Path, labels: Path, split: str, mode: str, mini: int | None
) -> Annotations:
    """`mode` "poly" reads the polygons, and "mask" the instance images. Groups become crowds.

    With `mini`, only that many images, evenly spread.
    """
    files = sorted((images / split).glob("*/*_leftImg8bit.png"))
    if not files:
        raise DetlibError(f"{images / split} holds no <city>/*_leftImg8bit.png files.")
    files = files[:: max(1, len(files) // mini)][:mini] if mini else files

    def read(file: Path) -> list[dict[str, Any]]:
        ending = "gtFine_polygons.json" if mode == "poly" else "gtFine_instanceIds.png"
        path = labels / split / file.parent.name / file.name.replace("leftImg8bit.png", ending)
        try:
            return _instances(_drawn_polygons(path, file) if mode == "poly" else _read_ids(path))
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise DetlibError(f"Cannot read {path}: {error!r}") from error

    with ThreadPoolExecutor() as pool:
        objects = [
            {**row, "id": number, "image_id": image}
            for image, rows in enumerate(pool.map(read, files), 1)
            for number, row in enumerate(rows, 1)
        ]
    contents = {
        "images": [
            {"id": n, "file_name": f.relative_to(images).as_posix()} for n, f in enumerate(files, 1)
        ],
        "annotations": objects,
        "categories": [{"id": n, "name": name} for n, name in enumerate(CLASSES, _FIRST_ID)],
    }
    annotations = Annotations(contents, labels / split, image_folder=images)
    annotations.unscored = annotations.areas < _SMALLEST_SCORED
    for category in annotations.categories:
        category["scored"] = category["name"] not in _NOT_SCORED
    return annotations


def _drawn_polygons(path: Path, picture: Path) -> Any:
    """The instance image, drawn as the dataset's scripts draw it: later polygons hide earlier."""
    contents = json.loads(path.read_bytes())
    with opened_image(picture) as (image, _):
        canvas = Image.new("I", image.size)
    pen, counts = ImageDraw.Draw(canvas), Counter[str]()
    for row in contents["objects"]:
        if row.get("deleted") or row["label"] == "license plate":  # A plate hides no car.
            continue
        name, value = row["label"].removesuffix("group"), 0
        if name in CLASSES:
            value = _FIRST_ID + CLASSES.index(name)
            if name == row["label"]:
                value, counts[name] = value * 1000 + counts[name], counts[name] + 1
        if len(row["polygon"]) > 1:
            pen.polygon([tuple(point) for point in row["polygon"]], value)
    return np.asarray(canvas)


def _read_ids(path: Path) -> Any:
    with opened_image(path) as (image, _):
        return np.asarray(image)


def _instances(ids: Any) -> list[dict[str, Any]]:
    """A pixel holds label * 1000 + instance, or the bare label in a group."""
    rows = []
    for value, mask in masks_by_value(ids).items():
        label = value // 1000 if value >= 1000 else value
        if 0 <= label - _FIRST_ID < len(CLASSES):
            area = int(mask["counts"][1::2].sum())
            rows.append(
                {"category_id": label, "ignore": value < 1000, "segmentation": mask, "area": area}
            )
    return rows
