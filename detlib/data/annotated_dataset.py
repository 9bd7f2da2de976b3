"""Images with checked annotations: the dataset behind every built-in format."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from detlib.data.augmentation import augment
from detlib.errors import DetlibError, bullets
from detlib.formats.annotations import Annotations
from detlib.formats.image_checks import check_images
from detlib.formats.image_folder import find_images
from detlib.formats.images import read_image
from detlib.formats.names import match_names
from detlib.formats.panoptic import rows_of
from detlib.structures import BoxList, Keypoints, SegmentationMask
from detlib.structures.keypoint import PERSON_NAMES, mirror_order
from detlib.structures.label_map import IGNORED, SEMANTIC, LabelMap

logger = logging.getLogger(__name__)


class AnnotatedDataset(torch.utils.data.Dataset[tuple[Any, BoxList, int]]):
    """Items are (image, BoxList, index). Annotations and image headers are checked up front.

    Crowds and boxes without area are left out of the targets, but still count in evaluation.
    """

    def __init__(
        self,
        annotations: Annotations,
        root: Path | None,
        transforms: Callable[[Any, BoxList], tuple[Any, BoxList]] | None = None,
        decode: bool = False,
    ) -> None:
        """`decode` checks the whole of each image, and not only its header."""
        self.annotations = data = annotations
        self.transforms = transforms
        self.with_masks = self.with_keypoints = True
        self.stuff: tuple[str, ...] = ()  # The model's classes of stuff, if it has a semantic head.
        self.part = ""  # If the file's images were split, this names the side.
        self.bit_depth = 0  # The least that a 16-bit image is taken to hold.
        if not data.file_names:
            data.raise_problems()
        paths = find_images(data.path, root or data.image_folder, data.file_names)
        data.raise_problems(self._image_problems(paths, decode) or _misread_boxes(data))
        self.paths = np.array(paths)
        self.keypoints = data.keypoints  # In the model's order, once `use_keypoints` has run.

        corners = np.hstack([data.boxes[:, :2], data.boxes[:, :2] + data.boxes[:, 2:]])
        corners = corners.clip(0, np.tile(data.sizes[data.images], 2))
        self.has_area = (corners[:, 2:] > corners[:, :2]).all(1)
        # A tool may slip by a pixel or two, but not leave half of a box outside its image.
        self._overhangs = self.has_area & (
            (corners[:, 2:] - corners[:, :2]).prod(1) < data.boxes[:, 2:].prod(1) / 2
        )
        self.trainable: Any = self.has_area & ~data.crowds
        self.indices = np.arange(len(data.sizes))  # They place each item among the file's images.
        unnamed = PERSON_NAMES if data.num_keypoints == len(PERSON_NAMES) else ()
        self.keypoint_names = data.names.keypoints or unnamed
        self.use_classes(data.names.classes)

    def keep_images_with(self, amounts: Any, least: int) -> None:
        """Keep the images whose objects' `amounts` add up to `least` or more."""
        totals = np.bincount(self.annotations.images, amounts, len(self.annotations.sizes))
        self.indices = np.flatnonzero(totals >= least)

    def use_keypoints(self, names: Sequence[str], count: int) -> None:
        """Put the keypoints in the model's order, by name where both have names."""
        data, own = self.annotations, self.annotations.names.keypoints
        if not data.keypoints.size:
            return
        if data.num_keypoints != count or (
            names and data.names.keypoints and sorted(names) != sorted(own)
        ):
            raise DetlibError(
                f"{data.path} has the {data.num_keypoints} keypoints {own}, "
                f"but the model has {count}: {tuple(names)}."
            )
        if names and own and tuple(names) != own:
            self.keypoints = data.keypoints[:, [own.index(name) for name in names]]
        self.keypoint_names = tuple(names) or self.keypoint_names

    def use_classes(self, classes: Sequence[str]) -> None:
        """Number the labels by their names' places in `classes`, from 1."""
        data = self.annotations
        matches = match_names((category["name"] for category in data.categories), classes)
        label_of = {name: index + 1 for name, index in matches.items()}
        used = set(np.unique(data.category_indices).tolist())
        self.classes = tuple(classes)
        self.category_ids: dict[int, Any] = {}  # Each label has the file's own id.
        unknown = []
        for index, category in enumerate(data.categories):
            label = label_of.get(category["name"])
            if label is None:
                if index in used:
                    unknown.append(category["name"])
            elif index in used:  # Of two with one name, the one in use wins.
                self.category_ids[label] = category["id"]
            else:
                self.category_ids.setdefault(label, category["id"])
        if unknown:
            raise DetlibError(
                f"{data.path} has objects of classes that the model does not know:"
                f"{bullets(unknown)}\nThe model's classes are: {', '.join(classes)}."
            )
        by_category = np.array([label_of.get(c["name"], 0) for c in data.categories], np.int64)
        self.labels = by_category[data.category_indices]

    def use_stuff(self, names: Sequence[str]) -> None:
        """Give each item a `LabelMap`, whose stuff is numbered by `names`, from 1."""
        labels = self.annotations.panoptic
        if labels is None:
            return
        matches = match_names(labels.stuff, names)
        if unknown := [name for name in labels.stuff if name not in matches]:
            raise DetlibError(
                f"{labels.path} has stuff that the model does not know:{bullets(unknown)}"
            )
        self.stuff = tuple(names)
        self.stuff_labels = np.array(
            [0 if row["isthing"] else matches[row["name"]] + 1 for row in labels.categories]
        )

    def report_training_gaps(self) -> None:
        """Log the objects that training leaves out, or trains without a mask."""
        data = self.annotations
        gaps = {"have no area inside their image, and are left out": ~self.has_area & ~data.crowds}
        gaps["lie mostly outside their image, and are clipped to it"] = self._overhangs
        if self.with_masks and data.masks.any:
            gaps["have no mask, and train their box only"] = self.trainable & ~data.masks.present
        if (
            self.with_keypoints
            and data.keypoints.size
            and mirror_order(self.keypoint_names) is None
        ):
            logger.info(
                "%s: no keypoint names pair up as left and right, so its images are not flipped",
                data.path,
            )
        if data.keypoints.size and not self.with_keypoints:
            logger.info("%s has keypoints, which MODEL.KEYPOINT_ON True trains", data.path)
        for reason, affected in gaps.items():
            if affected.any():
                names = [data.describe(index) for index in np.flatnonzero(affected)]
                logger.warning(
                    "%s: %d objects %s:%s", data.path, len(names), reason, bullets(names)
                )

    def __len__(self) -> int:
        return len(self.indices)

    def get_img_info(self, index: int) -> dict[str, Any]:
        data, image = self.annotations, self.indices[index]
        width, height = data.sizes[image].tolist()
        name = data.file_names[image]
        return {"id": data.image_ids[image], "file_name": name, "width": width, "height": height}

    def __getitem__(self, index: int) -> tuple[Any, BoxList, int]:
        data, position = self.annotations, self.indices[index]
        size = tuple(data.sizes[position].tolist())
        image = read_image(Path(self.paths[position]), size, self.bit_depth)
        objects = data.objects(position)
        objects = objects[self.trainable[objects]]
        target = BoxList(data.boxes[objects], size, "xywh").convert("xyxy")
        target.add_field("labels", torch.from_numpy(self.labels[objects]))
        if self.with_masks and data.masks.any:
            outlines = [data.masks.edges(i) for i in objects]
            target.add_field("masks", SegmentationMask.from_outlines(outlines, size))
        if self.with_keypoints and data.keypoints.size:
            target.add_field(
                "keypoints", Keypoints(self.keypoints[objects], size, self.keypoint_names)
            )
        for name, values in data.fields.items():
            target.add_field(name, torch.from_numpy(values[objects]))
        for name, values in data.image_fields.items():
            target.image_fields[name] = torch.tensor(values[position])
        if self.stuff and data.panoptic is not None:
            segments = data.panoptic.segments(data.image_ids[position], size)
            by_row = np.append(self.stuff_labels[segments.table[:, 1]], IGNORED)
            target.image_fields[SEMANTIC] = LabelMap(by_row[rows_of(segments)])
        target = target.clip_to_image(remove_empty=False)
        return *augment(self.transforms, image, target), index

    def _image_problems(self, paths: list[str], decode: bool) -> list[str]:
        """Also fills in the sizes that the annotations do not give."""
        data, problems = self.annotations, []
        if data.headers and not decode:
            results = [data.headers[name] for name in data.file_names]
        else:
            results = check_images(paths, data.sizes.tolist(), decode)
        self.digests = np.zeros(len(paths), np.int64)
        self.is_deep = np.zeros(len(paths), bool)
        for position, result in enumerate(results):
            if isinstance(result, str):
                problems.append(result)
            else:
                data.sizes[position], self.digests[position], self.is_deep[position] = result
        rle_sizes = data.masks.rle_sizes
        for index in np.flatnonzero(
            rle_sizes.any(1) & (rle_sizes != data.sizes[data.images]).any(1)
        ):
            width, height = rle_sizes[index]
            problems.append(
                f"The RLE of {data.describe(index)} is {width}x{height}, not its image's size."
            )
        return problems


def _misread_boxes(data: Annotations) -> list[str]:
    """Two corners, read as a corner and a size, would train without an error and learn little."""
    starts, sides, sizes = data.boxes[:, :2], data.boxes[:, 2:], data.sizes[data.images]
    fit_as_corners = ((sides > starts) & (sides <= sizes + 1)).all(1)
    stick_out = (starts + sides > 1.05 * sizes).any(1)
    if len(starts) >= 10 and fit_as_corners.all() and stick_out.mean() > 0.25:
        return [
            f"{stick_out.mean():.0%} of the boxes stick out of their images, and none would if "
            "they were x1, y1, x2, y2. A COCO bbox is x, y, width, height."
        ]
    return []
