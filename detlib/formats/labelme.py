"""A folder of LabelMe files, one for each image."""

import base64
import io
import json
import logging
import math
import os
from collections import Counter
from pathlib import Path, PureWindowsPath
from typing import Any

import msgspec
import numpy as np
from PIL import Image, ImageDraw

from detlib.errors import DataProblems, DetlibError, shortened
from detlib.formats.annotations import Annotations
from detlib.formats.images import MAX_PIXELS, image_suffixes
from detlib.formats.names import class_name
from detlib.formats.pictures import lookup_key, read_bytes, report_unpaired
from detlib.formats.unread import looks_like
from detlib.structures.rle import masks_by_value
from detlib.utils.memory import without_gc
from detlib.utils.paths import Finder, folded, walk

logger = logging.getLogger(__name__)

_IGNORED = "__ignore__"
_CIRCLE_POINTS = 64
_WITHOUT_AREA = ("line", "linestrip", "point", "points")


class _Shape(msgspec.Struct):
    label: str
    points: list[tuple[float, float]]
    shape_type: str | None = None  # The first versions knew only polygons.
    group_id: int | str | None = None
    mask: str | None = None


class _File(msgspec.Struct, rename="camel"):
    shapes: list[_Shape]
    image_path: str | None = None
    image_width: int | None = None
    image_height: int | None = None


@without_gc()
def read_labelme(folder: Path, images: Path | None = None) -> Annotations:
    """Shapes with one label and one group id are one object."""
    root, files = images or folder, list(walk(folder))
    pictures = [x for x in (walk(images) if images else files) if _is_picture(x)]
    pairing = _Pairing(pictures)
    rows: dict[Path, dict[str, Any]] = {}
    objects, problems, passed_over = [], [], Counter[str]()
    for path in files:
        if path.suffix.lower() != ".json":
            continue
        # A file with an image's name holds its labels, even if it is too damaged to look like it.
        if not pairing.has_name_of(path) and not looks_like(path, "LabelMe"):
            continue
        try:
            file = msgspec.convert(json.loads(read_bytes(path)), _File, strict=False)
            picture = pairing.picture_of(path, file.image_path or "")
            if picture in rows:
                raise ValueError(f"its image {picture} has another LabelMe file too")
            name = _name_in(root, picture)
            objects += [row | {"image_id": name} for row in _objects(file, passed_over)]
            rows[picture] = {"width": file.image_width, "height": file.image_height}
        except (
            OSError,
            ValueError,
            RecursionError,
            OverflowError,
            Image.DecompressionBombError,
        ) as error:
            problems.append(f"{path}: {shortened(error, 400)}.")
    if problems:
        raise DataProblems({str(folder): problems})
    if passed_over:
        kinds = ", ".join(f"{count} {kind}" for kind, count in passed_over.items())
        logger.warning("%s: shapes with no area are left out: %s", folder, kinds)

    # Pictures in other folders, such as drawings of the labels, are no part of the dataset.
    used = {picture.parent for picture in rows}
    unlabelled = [x for x in pictures if x.parent in used and x not in rows]
    report_unpaired(folder, len(unlabelled))
    names = {x: _name_in(root, x) for x in [*rows, *unlabelled]}
    listed = [{"id": name, "file_name": name, **rows.get(x, {})} for x, name in names.items()]
    return Annotations(_numbered(folder, listed, objects), folder, image_folder=root)


def _is_picture(path: Path) -> bool:
    return path.suffix.lower() in image_suffixes()


def _name_in(root: Path, picture: Path) -> str:
    return (picture.relative_to(root) if picture.is_relative_to(root) else picture).as_posix()


class _Pairing:
    """Files are often moved or renamed together, which leaves the `imagePath` in them stale."""

    def __init__(self, pictures: list[Path]) -> None:
        self._finder = Finder()
        self._by_place = {lookup_key(picture): picture for picture in pictures}
        counts = Counter(folded(picture.stem) for picture in pictures)
        self._by_stem = {folded(x.stem): x for x in pictures if counts[folded(x.stem)] == 1}

    def has_name_of(self, file: Path) -> bool:
        return self._namesake(file) is not None

    def _namesake(self, file: Path) -> Path | None:
        return self._by_place.get(lookup_key(file)) or self._by_stem.get(folded(file.stem))

    def picture_of(self, file: Path, stated: str) -> Path:
        named = file.parent.joinpath(*PureWindowsPath(stated).parts)
        named = self._finder.find(os.path.normpath(named))
        exists = _is_picture(named) and os.path.isfile(named)
        if exists and folded(named.stem) == folded(file.stem):
            return named
        if picture := self._namesake(file):
            return picture
        if exists:
            return named
        raise ValueError(
            f"its image {stated} is missing. Put it beside the file, or name the images' folder "
            "like this: labels::path/to/images"
        )


def _numbered(
    folder: Path, images: list[dict[str, Any]], objects: list[dict[str, Any]]
) -> dict[str, Any]:
    classes = sorted({row["category_id"] for row in objects} - {_IGNORED})
    if not classes:
        raise DetlibError(f"The LabelMe files in {folder} hold no object with an area.")
    ids = {name: number for number, name in enumerate(classes, 1)}
    categories: list[dict[str, Any]] = [{"id": n, "name": name} for name, n in ids.items()]
    rows = []
    for row in objects:
        if row["category_id"] == _IGNORED:  # Whatever is found there counts neither way.
            rows += [row | {"category_id": number, "ignore": True} for number in ids.values()]
        else:
            rows.append(row | {"category_id": ids[row["category_id"]]})
    return {"images": images, "annotations": rows, "categories": categories}


def _objects(file: _File, passed_over: Counter[str]) -> list[dict[str, Any]]:
    groups: dict[tuple[str, Any], list[_Shape]] = {}
    for number, shape in enumerate(file.shapes):
        if shape.shape_type in _WITHOUT_AREA:
            passed_over[shape.shape_type] += 1
        elif not class_name(shape.label):
            raise ValueError("a shape has no label")
        else:
            group = (number,) if shape.group_id is None else shape.group_id
            groups.setdefault((class_name(shape.label), group), []).append(shape)
    return [
        {"id": number, "category_id": label, **_geometry(shapes, file)}
        for number, ((label, _), shapes) in enumerate(groups.items(), 1)
    ]


def _geometry(shapes: list[_Shape], file: _File) -> dict[str, Any]:
    """A rectangle is a box, which says nothing of the object's outline."""
    outlined = [shape for shape in shapes if shape.shape_type != "rectangle"]
    if any(shape.shape_type == "mask" for shape in outlined):
        return {"segmentation": _painted(outlined, file)}
    if outlined:
        return {"segmentation": list(map(_polygon, outlined))}
    corners = np.array([point for shape in shapes for point in shape.points]).reshape(-1, 2)
    if len(corners) < 2:
        raise ValueError("a rectangle needs two corners")
    return {"bbox": [*corners.min(0).tolist(), *np.ptp(corners, axis=0).tolist()]}


def _polygon(shape: _Shape) -> list[float]:
    if shape.shape_type == "circle" and len(shape.points) == 2:
        angles = np.linspace(0, math.tau, _CIRCLE_POINTS, endpoint=False)
        spokes = np.stack([np.cos(angles), np.sin(angles)], 1) * math.dist(*shape.points)
        return (spokes + shape.points[0]).ravel().tolist()
    if shape.shape_type not in (None, "polygon", "rotation", "oriented_rectangle"):
        raise ValueError(f"a {shape.shape_type} of {len(shape.points)} points is no known shape")
    return [value for point in shape.points for value in point]


def _painted(shapes: list[_Shape], file: _File) -> dict[str, Any]:
    """A painted mask is a small PNG, whose top left corner is the shape's first point."""
    size = file.image_width or 0, file.image_height or 0
    if min(size) < 1 or size[0] * size[1] > MAX_PIXELS:
        raise ValueError("a painted mask needs a valid imageWidth and imageHeight")
    canvas = Image.new("1", size)
    for shape in shapes:
        if shape.shape_type != "mask":
            ImageDraw.Draw(canvas).polygon(_polygon(shape), 1)
            continue
        if not shape.mask or not shape.points:
            raise ValueError("a painted mask needs its `mask` and its `points`")
        with Image.open(io.BytesIO(base64.b64decode(shape.mask)), formats=["PNG"]) as patch:
            if patch.width * patch.height > MAX_PIXELS:
                raise ValueError("a painted mask is larger than any image")
            inside = Image.fromarray(np.asarray(patch.convert("L")) > 0)
        canvas.paste(1, (int(shape.points[0][0]), int(shape.points[0][1])), inside)
    empty = {"size": size[::-1], "counts": [size[0] * size[1]]}
    return masks_by_value(np.asarray(canvas)).get(1, empty)
