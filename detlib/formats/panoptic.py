"""COCO's panoptic format: a JSON file, and a PNG of segment ids for each image."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from detlib.errors import BadImage, DetlibError, bullets, shortened
from detlib.formats.images import opened_image
from detlib.formats.names import class_name
from detlib.formats.objects import id_key, is_set
from detlib.structures.rle import masks_by_value
from detlib.utils.paths import Finder


class Segments(NamedTuple):
    """One image's ground truth."""

    ids: NDArray[np.int64]  # [H, W]; 0 is void.
    table: NDArray[
        np.int64
    ]  # [N, 3]: each segment's id, its category's index, and if it is a crowd.


class PanopticLabels:
    """The PNG files lie in the folder that has the JSON file's name."""

    def __init__(self, contents: dict[str, Any], path: Path) -> None:
        self.path, finder = path, Finder()
        self._files: dict[Any, str] = {}
        self._tables: dict[Any, NDArray[np.int64]] = {}
        try:
            self.categories = [
                {
                    "id": row["id"],
                    "name": class_name(row["name"]),
                    "isthing": is_set(row["isthing"]),
                }
                for row in contents["categories"]
            ]
            index_of = {id_key(row["id"]): index for index, row in enumerate(self.categories)}
            for row in contents["annotations"]:
                image = id_key(row["image_id"])
                self._files[image] = str(finder.find(path.with_suffix("") / row["file_name"]))
                table = [
                    (x["id"], index_of[id_key(x["category_id"])], is_set(x.get("iscrowd")))
                    for x in row["segments_info"]
                ]
                self._tables[image] = np.array(table, np.int64).reshape(-1, 3)
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            raise DetlibError(
                f"{path} is not a sound panoptic file ({shortened(repr(error))}). Its categories "
                "need an id, a name and `isthing`, and its segments an id and a listed category."
            ) from error
        self.stuff = tuple(row["name"] for row in self.categories if not row["isthing"])

    def check_covers(self, image_ids: list[Any]) -> None:
        missing = [
            self._files.get(id_key(image), f"that of image {image}")
            for image in image_ids
            if not Path(self._files.get(id_key(image), "")).is_file()
        ]
        if missing:
            raise DetlibError(
                f"{len(missing)} of the PNG files of {self.path} are missing:{bullets(missing)}"
            )

    def segments(self, image_id: Any, size: tuple[int, int] | None = None) -> Segments:
        """`size` is the width and height that the picture must have."""
        file = self._files[id_key(image_id)]
        with opened_image(file) as (image, _):
            if size is not None and image.size != size:
                raise BadImage(file, f"is not {size[0]}x{size[1]}, the size of its image")
            ids = np.asarray(image.convert("RGB"), np.int64) @ (1, 256, 65536)
        return Segments(ids, self._tables[id_key(image_id)])

    def objects(self) -> list[dict[str, Any]]:
        """The things, as the annotations of an instances file. It decodes every PNG."""

        def of_image(image: Any) -> list[dict[str, Any]]:
            ids, table = self.segments(image)
            masks = masks_by_value(ids)
            return [
                {"id": segment, "image_id": image, "category_id": self.categories[category]["id"]}
                | {"segmentation": masks[segment], "ignore": crowd}
                for segment, category, crowd in table.tolist()
                if self.categories[category]["isthing"] and segment in masks
            ]

        with ThreadPoolExecutor() as pool:
            return [row for rows in pool.map(of_image, self._files) for row in rows]


def is_panoptic(contents: dict[str, Any]) -> bool:
    return any("segments_info" in row for row in contents["annotations"][:1])


def rows_of(segments: Segments) -> NDArray[np.int64]:
    """[H, W]: each pixel's row of the table; its length where the pixel is void or unlisted."""
    listed = np.append(segments.table[:, 0], -1)
    order = np.argsort(listed)
    rows = order[np.searchsorted(listed[order], segments.ids).clip(max=len(order) - 1)]
    return np.where(listed[rows] == segments.ids, rows, len(segments.table))
