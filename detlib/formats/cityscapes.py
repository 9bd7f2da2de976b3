"""Cityscapes' own folders, read into COCO's form."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from detlib.errors import DetlibError
from detlib.formats.annotations import Annotations

# The labels that have instances. Their ids in the dataset run from 24.
CLASSES = (
    "person", "rider", "car", "truck", "bus", "caravan", "trailer", "train", "motorcycle",
    "bicycle",
)  # fmt: skip
_FIRST_ID = 24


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
            return _polygons(path) if mode == "poly" else _instances(path)
        except (OSError, ValueError, KeyError) as error:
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
    return Annotations(contents, labels / split)


def _polygons(path: Path) -> list[dict[str, Any]]:
    return [
        {
            "category_id": _FIRST_ID + CLASSES.index(name),
            "iscrowd": name != row["label"],
            "segmentation": [[value for point in row["polygon"] for value in point]],
        }
        for row in json.loads(path.read_bytes())["objects"]
        if (name := row["label"].removesuffix("group")) in CLASSES and not row.get("deleted")
    ]


def _instances(path: Path) -> list[dict[str, Any]]:
    """A pixel holds label * 1000 + instance, or the bare label in a group."""
    with Image.open(path) as image:
        ids, size = np.asarray(image).T.ravel(), [image.height, image.width]
    bounds = np.r_[0, np.flatnonzero(ids[1:] != ids[:-1]) + 1, ids.size]
    values, rows = ids[bounds[:-1]], []
    for value in np.unique(values).tolist():
        label = value // 1000 if value >= 1000 else value
        if 0 <= label - _FIRST_ID < len(CLASSES):
            runs = np.flatnonzero(values == value)
            counts = np.diff(
                np.stack([bounds[runs], bounds[runs + 1]], 1).ravel(), prepend=0, append=ids.size
            )
            rows.append(
                {
                    "category_id": label,
                    "iscrowd": value < 1000,
                    "segmentation": {"size": size, "counts": counts},
                }
            )
    return rows
