"""A COCO file, checked and held in flat arrays.

Arrays, unlike Python objects, are shared by the loader's workers without being copied.
"""

import math
from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from detlib.errors import DataProblems, DetlibError
from detlib.formats.mask_store import MaskStore
from detlib.formats.names import names_of, segmentation_of
from detlib.utils.memory import without_gc

MAX_OBJECTS_PER_IMAGE = 20_000


def _key(identifier: Any) -> Any:
    """Ids compare by value, however they are spelt: 7, 7.0 and "7" are one id."""
    if type(identifier) is int:
        return identifier
    if isinstance(identifier, str):
        text = identifier.strip()
        return int(text) if text.isdecimal() and str(int(text)) == text else text
    return identifier if isinstance(identifier, float) else None


class Annotations:
    """Images are sorted by id. `objects(i)` indexes the per-object arrays, in the file's order.

    Whatever is wrong goes into `problems`, so that all of it can be reported at once.
    """

    @without_gc()
    def __init__(self, contents: dict[str, Any], path: Path, fields: Sequence[str] = ()) -> None:
        self.path = path
        self.problems: list[str] = []
        self.categories = contents["categories"]
        self.names = names_of(contents)
        self._read_images(contents["images"])
        self._read_objects(contents["annotations"])
        self.fields: dict[str, Any] = {}
        self.image_fields: dict[str, Any] = {}
        if fields and not self.problems:  # With no problems, no row has been left out.
            images = {_key(row["id"]): row for row in contents["images"]}
            in_order = [images[_key(image)] for image in self.image_ids]
            self._read_fields(fields, contents["annotations"], in_order)

    def objects(self, image: int) -> Any:
        return self._order[self._starts[image] : self._starts[image + 1]]

    def describe(self, index: int | np.integer) -> str:
        return f"annotation {self._ids[index]} of {self.file_names[self.images[index]]}"

    def raise_problems(self, more: Sequence[str] = ()) -> None:
        if self.problems or more:
            raise DataProblems({str(self.path): [*self.problems, *more]})

    def _index(self, rows: list[dict[str, Any]], kind: str) -> dict[Any, int]:
        index: dict[Any, int] = {}
        for position, row in enumerate(rows):
            if index.setdefault(_key(row["id"]), position) != position:
                self.problems.append(f"Two {kind} have the id {row['id']!r}.")
        return index

    def _read_images(self, rows: list[dict[str, Any]]) -> None:
        images = []
        for row in rows:
            try:
                size = [int(float(row.get(side) or 0)) for side in ("width", "height")]
                if _key(row["id"]) is None or not isinstance(row["file_name"], str):
                    raise TypeError
                images.append({**row, "size": size})
            except (KeyError, TypeError, ValueError, OverflowError):
                self.problems.append(f"The image {row} needs an id, a file_name and a valid size.")
        if not rows:
            self.problems.append("It lists no images.")
        images.sort(key=lambda row: (isinstance(_key(row["id"]), str), _key(row["id"])))
        self._image_index = self._index(images, "images")
        self.image_ids = [row["id"] for row in images]
        self.file_names = [row["file_name"] for row in images]
        sizes = [row["size"] for row in images]  # 0: unknown
        self.sizes = np.array(sizes, np.int64).reshape(-1, 2)

    def _read_objects(self, rows: list[dict[str, Any]]) -> None:
        category_index = self._index(self.categories, "categories")
        self.masks = MaskStore()
        self._ids: list[Any] = []
        numbers = array("d")
        keypoints: dict[int, Any] = {}
        self.num_keypoints = len(self.names.keypoints)
        for row in rows:
            image = self._image_index.get(_key(row.get("image_id")))
            try:
                category = category_index.get(_key(row.get("category_id")))
                if image is None or category is None:
                    field = "image_id" if image is None else "category_id"
                    raise DetlibError(f"its {field} {row.get(field)!r} is not in the file")
                area = float(row["area"] if row.get("area") not in (None, "") else "nan")
                crowd = row.get("iscrowd") not in (None, 0, "0", "", "false", "False")
                segmentation = segmentation_of(row)
                box = _box(row.get("bbox"), segmentation)
                points = (
                    self._keypoints(row["keypoints"], category) if row.get("keypoints") else None
                )
                self.masks.append(segmentation)
            except (TypeError, ValueError, KeyError, OverflowError) as error:
                name = "" if image is None else f" of {self.file_names[image]}"
                self.problems.append(f"Annotation {row.get('id')}{name}: {error}.")
                continue
            numbers.extend((image, category, crowd, area, *box))
            if points is not None:
                keypoints[len(self._ids)] = points
            self._ids.append(row.get("id"))

        table = np.array(numbers).reshape(-1, 8)
        self.images, self.category_indices = table[:, :2].T.astype(np.int64)
        self.crowds, self.areas, self.boxes = table[:, 2] > 0, table[:, 3], table[:, 4:]  # xywh
        columns = self.num_keypoints if keypoints else 0
        self.keypoints = np.zeros((len(table), columns, 3), np.float32)
        for index, points in keypoints.items():
            self.keypoints[index] = points * (points[:, 2:] > 0)
        self._order = np.argsort(self.images, kind="stable")
        self._starts = np.searchsorted(self.images[self._order], np.arange(len(self.sizes) + 1))
        for index in self.masks.finish():
            self.problems.append(
                f"The polygons of {self.describe(index)} are not finite, or are huge."
            )
        for index in np.flatnonzero(np.isnan(self.boxes[:, 0])).tolist():
            self.boxes[index] = self.masks.box(index)
        if len(self.boxes) > 1 and 0 < self.boxes.max() <= 1:
            self.problems.append("All boxes lie between 0 and 1. COCO boxes are in pixels.")
        for crowded in np.flatnonzero(np.diff(self._starts) > MAX_OBJECTS_PER_IMAGE).tolist():
            self.problems.append(
                f"{self.file_names[crowded]} has more than the limit of "
                f"{MAX_OBJECTS_PER_IMAGE:,} objects."
            )

    def _read_fields(
        self, names: Sequence[str], objects: list[dict[str, Any]], images: list[dict[str, Any]]
    ) -> None:
        for name in names:
            of_images = all(name in row for row in images)
            rows = images if of_images else objects
            values = [row.get(name, attributes_of(row).get(name)) for row in rows]
            try:
                column = np.array(values)
            except ValueError:  # The lists differ in length.
                column = np.array(None)
            if column.dtype.kind not in "biuf" or not np.isfinite(column).all():
                self.problems.append(
                    f"DATASETS.FIELDS names {name!r}, which must be a number, or a list of one "
                    "length, on every object or on every image."
                )
            else:
                column = column.astype(np.float32) if column.dtype.kind == "f" else column
                (self.image_fields if of_images else self.fields)[name] = column

    def _keypoints(self, values: Any, category: int) -> Any:
        """[K, 3], in the order of the file's first keypoint list."""
        points = np.array(values, np.float32)
        self.num_keypoints = self.num_keypoints or len(points) // 3
        if points.shape != (3 * self.num_keypoints,) or not np.isfinite(points).all():
            raise DetlibError(
                f"its keypoints must be x, y and visibility for each of {self.num_keypoints}"
            )
        own = tuple(map(str, self.categories[category].get("keypoints") or self.names.keypoints))
        if own == self.names.keypoints:
            return points.reshape(-1, 3)
        if sorted(own) != sorted(self.names.keypoints):
            raise DetlibError(
                "its category has other keypoints than the first; all must share one set"
            )
        return points.reshape(-1, 3)[[own.index(name) for name in self.names.keypoints]]


def attributes_of(row: dict[str, Any]) -> dict[str, Any]:
    """CVAT puts what COCO has no key for into `attributes`."""
    attributes = row.get("attributes")
    return attributes if isinstance(attributes, dict) else {}


def _box(values: Any, segmentation: Any) -> tuple[float, float, float, float]:
    """x, y, width and height; NaN if they are to come from the mask."""
    if not values and segmentation:
        return (math.nan,) * 4
    try:
        x, y, width, height = map(float, values)
    except (TypeError, ValueError):
        raise DetlibError(f"its bbox must be [x, y, width, height], not {values!r}") from None
    if not (width >= 0 and height >= 0 and math.isfinite(x + y + width + height)):
        raise DetlibError(f"its bbox {values} has a negative or non-finite size")
    return x, y, width, height
