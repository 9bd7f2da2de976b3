"""YOLO's text files: a line for each object, in shares of the image's width and height."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from detlib.errors import BadImage, DataProblems, DetlibError, shortened
from detlib.formats.annotations import MAX_CATEGORIES, Annotations
from detlib.formats.image_checks import check_images
from detlib.formats.pictures import (
    CLASS_LISTS,
    lookup_key,
    pictures_in,
    read_lines,
    report_unpaired,
)
from detlib.formats.yolo_yaml import Legend, find_place, legend_near, legend_of
from detlib.utils.memory import without_gc
from detlib.utils.paths import Finder, files_ending

logger = logging.getLogger(__name__)

_OVERHANG = 0.5  # A box may stick out of its image, but a value beyond this is no share of it.


@without_gc()
def read_yolo(places: Sequence[Path], yaml_file: Path | None = None) -> Annotations:
    """Each of the `places` is a folder of images, or a text file that lists some."""
    finder, source = Finder(), places[0]
    pictures = list(dict.fromkeys(x for place in places for x in _pictures(place, finder)))
    if not pictures:
        raise DetlibError(f"{source} holds no images.")
    labels = _label_files(source, pictures, finder, complete=all(map(Path.is_dir, places)))
    if yaml_file is None:
        first = next(filter(None, labels))
        legend = legend_near([*first.parents[:3], source])
    else:
        legend = legend_of(yaml_file)

    root = Path(os.path.commonpath([picture.parent for picture in pictures]))
    headers = check_images(list(map(str, pictures)), [(0, 0)] * len(pictures))
    images: list[dict[str, Any]] = []
    objects: list[dict[str, Any]] = []
    problems: list[str] = []
    for picture, file, header in zip(pictures, labels, headers, strict=True):
        if isinstance(header, str):
            problems.append(header)
            continue
        name = picture.relative_to(root).as_posix()
        images.append(
            {"id": name, "file_name": name, "width": header.size[0], "height": header.size[1]}
        )
        if file is not None:
            objects += [
                x | {"image_id": name} for x in _objects(file, header.size, legend, problems)
            ]
    if problems:
        raise DataProblems({str(source): problems})

    if not legend.classes:
        logger.warning("No data.yaml or classes.txt names the classes of %s.", source)
    highest = max((row["category_id"] for row in objects), default=0)
    classes = legend.classes or {number: str(number) for number in range(highest + 1)}
    categories = [
        {"id": number, "name": name, "keypoints": legend.keypoints}
        for number, name in classes.items()
    ]
    contents = {"images": images, "annotations": objects, "categories": categories}
    annotations = Annotations(contents, source, image_folder=root)
    annotations.headers = {row["id"]: header for row, header in zip(images, headers, strict=True)}
    return annotations


def label_folders(image_folder: Path, finder: Finder) -> list[Path]:
    """Where labels may be: under `labels` in the place of the last `images`, or beside them."""
    parts = image_folder.parts
    found = [place for place, part in enumerate(parts) if part.lower() == "images"]
    if not found:
        return [finder.find(image_folder / "labels"), image_folder]
    return [finder.find(Path(*parts[: found[-1]], "labels", *parts[found[-1] + 1 :])), image_folder]


def _pictures(place: Path, finder: Finder) -> list[Path]:
    if place.is_dir():
        return pictures_in(place)
    pictures = []
    for line in filter(None, read_lines(place)):
        picture = find_place(line, list(place.parents[:2]), finder)
        if picture is None:
            raise BadImage(shortened(line), f"is listed in {place}, but is missing")
        pictures.append(picture)
    return pictures


def _label_files(
    source: Path, pictures: list[Path], finder: Finder, complete: bool
) -> list[Path | None]:
    """For each picture. If they are `complete` folders, every label file should have one."""
    files: dict[str, Path] = {}
    for folder in dict.fromkeys(picture.parent for picture in pictures):
        texts = (files_ending(place, {".txt"}) for place in label_folders(folder, finder))
        for file in next(filter(None, texts), []):
            if file.name.lower() not in CLASS_LISTS:
                files[str(folder / file.stem)] = files[lookup_key(folder / file.name)] = file
    labels = [files.get(str(x.with_suffix(""))) or files.get(lookup_key(x)) for x in pictures]
    if not any(labels):
        raise DetlibError(
            f"No image of {source} has a label file. YOLO keeps those of images/a.jpg in "
            "labels/a.txt, or in images/a.txt."
        )
    unused = sorted(set(files.values()).difference(labels)) if complete else []
    report_unpaired(source, labels.count(None), unused)
    return labels


def _objects(
    file: Path, size: tuple[int, int], legend: Legend, problems: list[str]
) -> list[dict[str, Any]]:
    try:
        lines = read_lines(file)
    except DetlibError as error:
        problems.append(str(error))
        return []
    objects, seen = [], set()
    for number, line in enumerate(lines, 1):
        if line and line not in seen:  # A line that is repeated is still one object.
            seen.add(line)
            try:
                objects.append({"id": f"on line {number}", **_object(line, size, legend)})
            except ValueError as error:
                problems.append(f"{file}, line {number}: {shortened(error)}.")
    return objects


def _object(line: str, size: tuple[int, int], legend: Legend) -> dict[str, Any]:
    try:
        label, *values = map(float, line.split())
    except ValueError:
        raise ValueError(f"expected numbers with spaces between them, not {line!r}") from None
    if label not in (legend.classes or range(MAX_CATEGORIES)):
        count = f"{len(legend.classes)} " if legend.classes else ""
        raise ValueError(f"{label:g} is not one of the {count}classes, which count from 0")
    row: dict[str, Any] = {"category_id": int(label)}
    is_polygon = not legend.keypoints and len(values) >= 6 and len(values) % 2 == 0
    expected = 4 + len(legend.keypoints) * legend.values_per_keypoint
    if not is_polygon and len(values) not in (4, expected):
        if legend.keypoints:
            raise ValueError(f"kpt_shape asks for {expected + 1} values, not {len(values) + 1}")
        raise ValueError(
            f"it has {len(values) + 1} values. A box has 5 and a polygon an odd number from 7; "
            "keypoints need a kpt_shape in data.yaml"
        )
    shape = values if is_polygon else values[:4]
    if not all(-_OVERHANG <= value <= 1 + _OVERHANG for value in shape):
        raise ValueError("coordinates must be shares of the image's size, from 0 to 1, not pixels")
    pixels = [value * size[place % 2] for place, value in enumerate(shape)]
    if is_polygon:
        return row | {"segmentation": [pixels]}
    x, y, width, height = pixels
    row["bbox"] = [x - width / 2, y - height / 2, width, height]
    if len(values) > 4:
        row["keypoints"] = _keypoints(values[4:], size, legend.values_per_keypoint)
    return row


def _keypoints(values: list[float], size: tuple[int, int], step: int) -> list[float]:
    """With no visibility, a point that is not labelled is negative, or lies at 0, 0."""
    points = []
    for start in range(0, len(values), step):
        x, y, *visibility = values[start : start + step]
        implied = 2.0 if min(x, y) >= 0 and max(x, y) > 0 else 0.0
        points += [x * size[0], y * size[1], *(visibility or [implied])]
    return points
