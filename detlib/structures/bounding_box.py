"""One image's boxes and their fields: the form in which they enter and leave the library."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from detlib.errors import DetlibError
from detlib.ops import box_area, to_continuous, to_inclusive
from detlib.structures.conventions import UPSTREAM, Conventions

FLIP_LEFT_RIGHT = 0
FLIP_TOP_BOTTOM = 1


def flip_axis(method: int) -> int:
    """0 for x and 1 for y."""
    if method not in (FLIP_LEFT_RIGHT, FLIP_TOP_BOTTOM):
        raise DetlibError(f"transpose takes 0 (horizontal) or 1 (vertical), not {method!r}.")
    return int(method)


class BoxList:
    """Boxes in inclusive pixels (width = x2 - x1 + 1) on an image of `size` (width, height).

    `mode` is "xyxy" or "xywh". A field has one entry for each box. Fields with a geometry of
    their own, such as masks, follow the boxes through `resize`, `transpose` and `crop`.
    `image_fields` describe the whole image; no transform changes the tensors among them.
    """

    conventions: Conventions = UPSTREAM  # They say how it is resized, and how its masks are pasted.

    def __init__(self, bbox: Any, image_size: Sequence[int], mode: str = "xyxy") -> None:
        bbox = torch.as_tensor(bbox, dtype=torch.float32)
        self.bbox = bbox.reshape(0, 4) if bbox.numel() == 0 else bbox
        if self.bbox.dim() != 2 or self.bbox.size(1) != 4:
            raise DetlibError(f"Boxes must be N x 4, not {list(bbox.shape)}.")
        if mode not in ("xyxy", "xywh"):
            raise DetlibError(f"A BoxList's mode is 'xyxy' or 'xywh', not {mode!r}.")
        self.size = (image_size[0], image_size[1])
        self.mode = mode
        self.extra_fields: dict[str, Any] = {}
        self.image_fields: dict[str, Any] = {}

    def add_field(self, field: str, field_data: Any) -> None:
        self.extra_fields[field] = field_data

    def get_field(self, field: str) -> Any:
        return self.extra_fields[field]

    def has_field(self, field: str) -> bool:
        return field in self.extra_fields

    def fields(self) -> list[str]:
        return list(self.extra_fields)

    def copy_with_fields(
        self, fields: str | Sequence[str], skip_missing: bool = False
    ) -> "BoxList":
        result = BoxList(self.bbox, self.size, self.mode)
        result.image_fields, result.conventions = dict(self.image_fields), self.conventions
        for field in [fields] if isinstance(fields, str) else fields:
            if self.has_field(field) or not skip_missing:
                result.add_field(field, self.get_field(field))
        return result

    def following(self, conventions: Conventions) -> "BoxList":
        """The same boxes and fields, which from now on move by these conventions."""

        def change(field: Any) -> Any:
            if hasattr(field, "conventions"):
                field = copy.copy(field)
                field.conventions = conventions
            return field

        result = self._derive(self.bbox, self.size, self.mode, change)
        result.conventions = conventions
        return result

    def convert(self, mode: str) -> "BoxList":
        if mode == self.mode:
            return self
        corner, rest = self.bbox[:, :2], self.bbox[:, 2:]
        rest = rest - corner + 1 if mode == "xywh" else corner + (rest - 1).clamp(min=0)
        return self._derive(torch.cat([corner, rest], 1), self.size, mode, lambda field: field)

    def resize(self, size: Sequence[int]) -> "BoxList":
        """The same boxes on the image resized to `size` (width, height)."""
        continuous = self.conventions.continuous
        # The libraries with continuous boxes scale in float64, and ties among anchors show it.
        corners = self._corners().double() if continuous else self._corners()
        ratios = corners.new_tensor([size[0] / self.size[0], size[1] / self.size[1]] * 2)
        if continuous:
            corners = to_inclusive(to_continuous(corners).mul(ratios).float())
        else:
            corners = corners * ratios
        return self._moved(corners, size, "resize", size)

    def transpose(self, method: int) -> "BoxList":
        """Flip horizontally (0) or vertically (1): x becomes width - 1 - x."""
        axis, boxes = flip_axis(method), self._corners().clone()
        boxes[:, axis::2] = self.size[axis] - boxes[:, axis::2].flip(1) - 1
        return self._moved(boxes, self.size, "transpose", method)

    def crop(self, box: Sequence[int]) -> "BoxList":
        """The boxes as seen through the window (left, top, right, bottom)."""
        size = (box[2] - box[0], box[3] - box[1])
        boxes = (self._corners() - self.bbox.new_tensor([box[0], box[1]] * 2)).clamp(min=0)
        return self._moved(boxes.minimum(self.bbox.new_tensor(size * 2)), size, "crop", box)

    def clip_to_image(self, remove_empty: bool = True) -> "BoxList":
        """Clip in place; with `remove_empty`, return only the boxes that keep an extent."""
        boxes = self._corners().clamp(min=0).minimum(self.bbox.new_tensor(self.size * 2) - 1)
        self.bbox = BoxList(boxes, self.size).convert(self.mode).bbox
        return self[(boxes[:, 2:] > boxes[:, :2]).all(1)] if remove_empty else self

    def area(self) -> Tensor:
        return box_area(self.bbox) if self.mode == "xyxy" else self.bbox[:, 2] * self.bbox[:, 3]

    def to(self, *args: Any, **kwargs: Any) -> "BoxList":
        """Move to a device. Boxes stay float32, and labels integers, whatever dtype is named."""
        device = self.bbox.to(*args, **kwargs).device
        return self._derive(
            self.bbox.to(device),
            self.size,
            self.mode,
            lambda field: field.to(device) if hasattr(field, "to") else field,
        )

    def __getitem__(self, item: Any) -> "BoxList":
        index = torch.arange(len(self), device=self.bbox.device)[item].reshape(-1)

        def select(field: Any) -> Any:
            return [field[i] for i in index.tolist()] if isinstance(field, list) else field[index]

        return self._derive(self.bbox[index], self.size, self.mode, select)

    def __len__(self) -> int:
        return len(self.bbox)

    def __repr__(self) -> str:
        return f"BoxList({len(self)} boxes, size={self.size}, {self.mode}, fields={self.fields()})"

    def _corners(self) -> Tensor:
        return self.convert("xyxy").bbox

    def _moved(self, corners: Tensor, size: Sequence[int], method: str, argument: Any) -> "BoxList":
        def move(field: Any) -> Any:
            has_geometry = hasattr(field, "crop")  # Tensors have a resize and a transpose too.
            return getattr(field, method)(argument) if has_geometry else field

        moved = self._derive(corners, size, "xyxy", move)
        moved.image_fields = {name: move(field) for name, field in self.image_fields.items()}
        return moved.convert(self.mode)

    def _derive(
        self, boxes: Tensor, size: Sequence[int], mode: str, change: Callable[[Any], Any]
    ) -> "BoxList":
        derived = BoxList(boxes, size, mode)
        derived.extra_fields = {name: change(field) for name, field in self.extra_fields.items()}
        derived.image_fields, derived.conventions = dict(self.image_fields), self.conventions
        return derived
