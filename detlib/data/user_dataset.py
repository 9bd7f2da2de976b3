"""A user's own dataset class, which need only give (image, BoxList, index) and `get_img_info`."""

import functools
import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from pycocotools import mask as coco_mask

from detlib.config.user_code import CatalogImports
from detlib.data.augmentation import augment
from detlib.errors import DetlibError
from detlib.formats.annotations import Annotations
from detlib.formats.images import upright_rgb
from detlib.formats.names import declared_classes, match_names
from detlib.structures import BoxList
from detlib.structures.packing import masks_of


class UserDataset(torch.utils.data.Dataset[tuple[Any, BoxList, int]]):
    """Labels count from 1, in the order of the class's `CLASSES` if it has them."""

    def __init__(self, factory: Any, args: dict[str, Any]) -> None:
        if "transforms" in inspect.signature(factory).parameters:
            # The config's own transforms come afterwards, in the loader.
            args = {**args, "transforms": functools.partial(augment, args.get("transforms"))}
        self.bit_depth = 0
        self._imports = CatalogImports()  # It must be unpickled before `source`.
        self.source = factory(**args)
        self._name = type(self.source).__name__
        self._own_classes = declared_classes(factory)
        self.indices = np.arange(len(self.source))
        self.use_classes(self._own_classes)

    def use_classes(self, classes: Sequence[str]) -> None:
        matches = match_names(self._own_classes or classes, classes)
        if unknown := set(self._own_classes) - matches.keys():
            raise DetlibError(
                f"The model does not know the classes {sorted(unknown)} of {self._name}."
            )
        self.classes = tuple(classes)
        labels = [matches[name] + 1 for name in self._own_classes or classes]
        self._label_of = torch.tensor([0, *labels])
        self.category_ids = {label: own for own, label in enumerate(labels, 1)}

    def __len__(self) -> int:
        return len(self.source)

    def get_img_info(self, index: int) -> dict[str, Any]:
        return {"id": index, "file_name": f"item {index}", **self.source.get_img_info(index)}

    def __getitem__(self, index: int) -> tuple[Any, BoxList, int]:
        image, target = self.source[index][:2]
        if isinstance(image, Image.Image):
            image = upright_rgb(image, target.size, self.bit_depth)
        target = target.copy_with_fields(target.fields()).convert("xyxy")
        labels = torch.as_tensor(target.get_field("labels") if len(target) else []).long()
        if not ((labels >= 1) & (labels < len(self._label_of))).all():
            raise DetlibError(
                f"Item {index} of {self._name} has the labels {labels.unique().tolist()}; "
                f"they must be from 1 to {len(self._label_of) - 1}."
            )
        if not (target.bbox.isfinite().all() and (target.convert("xywh").bbox[:, 2:] > 0).all()):
            raise DetlibError(
                f"Item {index} of {self._name} has a box without a positive, finite size."
            )
        target.add_field("labels", self._label_of[labels])
        return image, target, index

    @functools.cached_property
    def annotations(self) -> Annotations:
        """The ground truth, for scoring. Building it reads every item once."""
        images, objects = [], []
        for index in range(len(self)):
            info = self.get_img_info(index)
            target = self[index][1].resize((info["width"], info["height"]))
            images.append({**info, "id": index, "file_name": str(info["file_name"])})
            masks = masks_of(target) if len(target) and target.has_field("masks") else None
            for number, box in enumerate(target.convert("xywh").bbox.tolist()):
                row = {
                    "image_id": index,
                    "category_id": int(target.get_field("labels")[number]),
                    "bbox": box,
                }
                if masks is not None:
                    row["segmentation"] = coco_mask.encode(
                        np.asfortranarray(masks[number].get_mask_tensor())
                    )
                if target.has_field("keypoints"):
                    row["keypoints"] = (
                        target.get_field("keypoints").keypoints[number].flatten().tolist()
                    )
                objects.append(row)
        categories = [{"id": label, "name": name} for label, name in enumerate(self.classes, 1)]
        contents = {"images": images, "annotations": objects, "categories": categories}
        annotations = Annotations(contents, Path(self._name))
        annotations.raise_problems()
        return annotations

    @property
    def keypoints(self) -> Any:
        return self.annotations.keypoints

    @property
    def labels(self) -> Any:
        return self.annotations.category_indices + 1
