"""A dataset's labels, given in COCO's form, checked and held in flat arrays.

Arrays, unlike Python objects, are shared by the loader's workers without being copied.
"""

from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from detlib.errors import DataProblems, DetlibError, shortened
from detlib.formats.lvis import Coverage
from detlib.formats.mask_store import MaskStore
from detlib.formats.names import MAX_NAME_LENGTH, Names, class_name, is_background
from detlib.formats.objects import (
    MAX_COORDINATE,
    area_of,
    attributes_of,
    box_of,
    id_key,
    is_set,
    segmentation_of,
)
from detlib.formats.panoptic import PanopticLabels
from detlib.utils.memory import without_gc

MAX_OBJECTS_PER_IMAGE = 20_000
MAX_CATEGORIES = 50_000
MAX_KEYPOINTS = 1_000


class Annotations:
    """Images are sorted by id. `objects(i)` indexes the per-object arrays, in the file's order.

    Whatever is wrong goes into `problems`, so that all of it can be reported at once.
    """

    @without_gc()
    def __init__(
        self,
        contents: dict[str, Any],
        path: Path,
        fields: Sequence[str] = (),
        image_folder: Path | None = None,
    ) -> None:
        """Without an `image_folder`, the images are looked for around `path`."""
        self.path, self.image_folder = path, image_folder
        self.problems: list[str] = []
        self.panoptic: PanopticLabels | None = None
        self.coverage: list[Coverage] | None = None  # An LVIS file has this for each image.
        self.headers: dict[str, Any] = {}  # Those that the reader has needed, by file name.
        self._read_categories(contents["categories"])
        self._read_images(contents["images"])
        self._read_objects(contents["annotations"])
        self._check_objects()
        used = set(np.unique(self.category_indices).tolist())
        classes = [
            category["name"]
            for index, category in enumerate(self.categories)
            if index in used or not is_background(category["name"])
        ]
        self.names = Names(tuple(dict.fromkeys(classes)), self._keypoint_names)
        self.fields: dict[str, Any] = {}
        self.image_fields: dict[str, Any] = {}
        if fields and not self.problems:  # With no problems, no row has been left out.
            images = {id_key(row["id"]): row for row in contents["images"]}
            in_order = [images[id_key(image)] for image in self.image_ids]
            self._read_fields(fields, contents["annotations"], in_order)

    def objects(self, image: int) -> Any:
        return self._order[self._starts[image] : self._starts[image + 1]]

    def describe(self, index: int | np.integer) -> str:
        return f"annotation {shortened(self._ids[index])} of {self.file_names[self.images[index]]}"

    def raise_problems(self, more: Sequence[str] = ()) -> None:
        if self.problems or more:
            raise DataProblems({str(self.path): [*self.problems, *more]})

    def teaches(self) -> dict[str, Any]:
        """For boxes, masks and keypoints, which objects training could learn them from."""
        boxes = ~self.crowds & (self.boxes[:, 2:] > 0).all(1)
        first, last = self.boxes[:, None, :2], self.boxes[:, None, :2] + self.boxes[:, None, 2:]
        points = self.keypoints[..., :2]
        inside = ((points >= first) & (points <= last)).all(2) & (self.keypoints[..., 2] > 0)
        masks, keypoints = boxes & self.masks.present, boxes & inside.any(1)
        return {"boxes": boxes, "masks": masks, "keypoints": keypoints}

    def _distinct(self, rows: list[dict[str, Any]], kind: str, name: str) -> list[dict[str, Any]]:
        """Some tools repeat an entry for each use of it. One id with two names is a problem."""
        first: dict[Any, dict[str, Any]] = {}
        for row in rows:
            if first.setdefault(id_key(row["id"]), row)[name] != row[name]:
                self.problems.append(f"Two {kind} have the id {shortened(repr(row['id']))}.")
        return list(first.values())

    def _read_categories(self, rows: list[dict[str, Any]]) -> None:
        named = []
        for row in rows:
            name = row.get("name")
            if isinstance(name, str) and len(name) > MAX_NAME_LENGTH:
                raise DetlibError(
                    f"{self.path}: the class name {shortened(name, 60)} is over the limit of "
                    f"{MAX_NAME_LENGTH} characters."
                )
            has_name = isinstance(name, str | int | float) and class_name(name)
            if id_key(row.get("id")) is None or not has_name:
                raise DetlibError(
                    f"{self.path}: the category {shortened(row)} needs an `id` and a `name`."
                )
            keypoints = row.get("keypoints") or []
            if not isinstance(keypoints, list | tuple) or len(keypoints) > MAX_KEYPOINTS:
                raise DetlibError(
                    f"{self.path}: the `keypoints` of the category {class_name(name)} must be a "
                    f"list of at most {MAX_KEYPOINTS:,} names."
                )
            points = tuple(class_name(point)[:MAX_NAME_LENGTH] for point in keypoints)
            named.append({**row, "name": class_name(name), "keypoints": points})
        self.categories = self._distinct(named, "categories", "name")
        if not 0 < len(self.categories) <= MAX_CATEGORIES:
            raise DetlibError(
                f"{self.path} has {len(self.categories)} categories; it needs 1 to "
                f"{MAX_CATEGORIES:,}."
            )
        self._keypoint_names = next((c["keypoints"] for c in self.categories if c["keypoints"]), ())

    def _read_images(self, rows: list[dict[str, Any]]) -> None:
        images = []
        for row in rows:
            try:
                size = [int(float(row.get(side) or 0)) for side in ("width", "height")]
                name = row["file_name"]
                if id_key(row["id"]) is None or not isinstance(name, str) or "\0" in name:
                    raise TypeError
                if min(size) < 0 or max(size) > MAX_COORDINATE or len(name.encode()) > 4096:
                    raise ValueError
                images.append({"id": row["id"], "file_name": name, "size": size})
            except (KeyError, TypeError, ValueError, OverflowError):
                self.problems.append(
                    f"The image {shortened(row)} needs an id, a file_name and a valid size."
                )
        if not rows:
            self.problems.append("It lists no images.")
        images = self._distinct(images, "images", "file_name")
        images.sort(key=lambda row: (isinstance(id_key(row["id"]), str), id_key(row["id"])))
        self.image_ids = [row["id"] for row in images]
        self.file_names = [row["file_name"] for row in images]
        sizes = [row["size"] for row in images]  # A size of 0 is not known.
        self.sizes = np.array(sizes, np.int64).reshape(-1, 2)

    def _read_objects(self, rows: list[dict[str, Any]]) -> None:
        image_index = {id_key(identifier): n for n, identifier in enumerate(self.image_ids)}
        category_index = {id_key(row["id"]): n for n, row in enumerate(self.categories)}
        self.masks = MaskStore()
        self._ids: list[Any] = []
        numbers = array("d")
        keypoints: dict[int, Any] = {}
        self.num_keypoints = len(self._keypoint_names)
        for row in rows:
            image = image_index.get(id_key(row.get("image_id")))
            try:
                category = category_index.get(id_key(row.get("category_id")))
                if image is None or category is None:
                    field = "image_id" if image is None else "category_id"
                    raise DetlibError(f"its {field} {row.get(field)!r} is not in the file")
                segmentation = segmentation_of(row)
                values = (image, category, *_flags(row), area_of(row), *box_of(row, segmentation))
                points = None
                if row.get("keypoints"):
                    points = self._keypoints(row["keypoints"], category)
                self.masks.append(segmentation)
            except (TypeError, ValueError, KeyError, OverflowError, RecursionError) as error:
                name = "" if image is None else f" of {self.file_names[image]}"
                identifier = shortened(row.get("id"))
                self.problems.append(f"Annotation {identifier}{name}: {shortened(error, 400)}.")
                continue
            numbers.extend(values)
            if points is not None:
                keypoints[len(self._ids)] = points
            self._ids.append(row.get("id"))

        table = np.array(numbers).reshape(-1, 10)
        self.images, self.category_indices = table[:, :2].T.astype(np.int64)
        self.areas, self.boxes = table[:, 5], table[:, 6:]  # Boxes are x, y, width and height.
        columns = self.num_keypoints if keypoints else 0
        self.keypoints = np.zeros((len(table), columns, 3), np.float32)
        for index, points in keypoints.items():
            self.keypoints[index] = points * (points[:, 2:] > 0)
        self._order = np.argsort(self.images, kind="stable")
        self._starts = np.searchsorted(self.images[self._order], np.arange(len(self.sizes) + 1))
        self._broken_masks = self.masks.finish()

        # CVAT marks each painted mask as a crowd, because COCO's own RLE masks all are.
        crowds, ignored, from_cvat = table[:, 2:5].T > 0
        painted = crowds & self.masks.rle_sizes.any(1)
        if (self.masks.present & ~painted).any():
            painted &= from_cvat
        # Training leaves these out, and scoring neither asks for them nor minds finding them.
        self.crowds = (crowds & ~painted) | ignored
        self.unscored = np.zeros(len(table), bool)  # These are trained on, but scored as crowds.

    def _check_objects(self) -> None:
        for index in self._broken_masks:
            self.problems.append(
                f"The polygons of {self.describe(index)} are not finite, or are huge."
            )
        for index in np.flatnonzero(np.isnan(self.boxes[:, 0])).tolist():
            self.boxes[index] = 0 if index in self._broken_masks else self.masks.box(index)
        self._ignore_boxes_of_masks()
        if len(self.boxes) > 1 and 0 < self.boxes.max() <= 1:
            self.problems.append("All boxes lie between 0 and 1. COCO boxes are in pixels.")
        for crowded in np.flatnonzero(np.diff(self._starts) > MAX_OBJECTS_PER_IMAGE).tolist():
            self.problems.append(
                f"{self.file_names[crowded]} has more than the limit of "
                f"{MAX_OBJECTS_PER_IMAGE:,} objects."
            )

    def _ignore_boxes_of_masks(self) -> None:
        """An object may be labelled twice, with a box and with a mask, and must train its mask."""
        masked = self.masks.present & ~self.crowds
        bare = ~self.masks.present & ~self.crowds
        if masked.any() and bare.any():
            near = np.flatnonzero(np.isin(self.images, self.images[bare]))
            keys = np.column_stack([self.images, self.category_indices, self.boxes.round()])[near]
            numbers = np.unique(keys, axis=0, return_inverse=True)[1].ravel()
            self.crowds[near] |= bare[near] & np.isin(numbers, numbers[masked[near]])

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
            if column.dtype.kind not in "bif" or not np.isfinite(column).all():
                self.problems.append(
                    f"DATASETS.FIELDS names {name!r}, which must be a number, or a list of one "
                    "length, on every object or on every image."
                )
            else:
                column = column.astype(np.float32) if column.dtype.kind == "f" else column
                (self.image_fields if of_images else self.fields)[name] = column

    def _keypoints(self, values: Any, category: int) -> Any:
        """[K, 3], in the order of the file's first keypoint list."""
        points = np.array(values if isinstance(values, list) else [], np.float64)
        self.num_keypoints = self.num_keypoints or min(len(points) // 3, MAX_KEYPOINTS)
        fits = len(points) > 0 and points.shape == (3 * self.num_keypoints,)
        if not fits or not (np.abs(points) < MAX_COORDINATE).all():
            raise DetlibError(
                f"its keypoints must be x, y and visibility for each of {self.num_keypoints}"
            )
        own = self.categories[category]["keypoints"] or self._keypoint_names
        if own == self._keypoint_names:
            return points.reshape(-1, 3)
        if sorted(own) != sorted(self._keypoint_names):
            raise DetlibError(
                "its category has other keypoints than the first; all must share one set"
            )
        return points.reshape(-1, 3)[[own.index(name) for name in self._keypoint_names]]


def _flags(row: dict[str, Any]) -> tuple[bool, bool, bool]:
    """Whether it is marked as a crowd, whether it is to be ignored, and whether CVAT wrote it."""
    crowd, ignored = is_set(row.get("iscrowd")), is_set(row.get("ignore"))
    if "attributes" not in row:
        return crowd, ignored, False
    attributes = attributes_of(row)
    ignored = ignored or is_set(attributes.get("ignore")) or is_set(attributes.get("is_crowd"))
    return crowd, ignored, "occluded" in attributes
