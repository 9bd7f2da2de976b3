"""One image's keypoints."""

import copy
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from detlib.errors import DetlibError
from detlib.ops import scale_keypoints
from detlib.structures.bounding_box import flip_axis
from detlib.structures.conventions import UPSTREAM, Conventions

_PARTS = ("eye", "ear", "shoulder", "elbow", "wrist", "hip", "knee", "ankle")
PERSON_NAMES = ("nose", *(f"{side}_{part}" for part in _PARTS for side in ("left", "right")))

_MIRRORS = (
    {"left": "right", "right": "left", "l": "r", "r": "l"},
    {"top": "bottom", "bottom": "top"},
)


def mirror_order(names: Sequence[str], axis: int = 0) -> list[int] | None:
    """Which keypoint each becomes in a mirror, judged by their names; None if those do not tell."""
    words = [
        tuple(w.lower() for w in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|[^\W_]+", n))
        for n in names
    ]
    # Turned upside down, a rectangle swaps its top and bottom, but a body its left and right.
    upright = axis == 1 and any(word in _MIRRORS[1] for name in words for word in name)
    mirrored = [tuple(_MIRRORS[upright].get(word, word) for word in name) for name in words]
    if (
        len(set(words)) < len(words)
        or set(mirrored) != set(words)
        or (mirrored == words and len(words) != 1)
    ):
        return None
    return [words.index(name) for name in mirrored]


class Keypoints:
    """`keypoints` is [N, K, 3]: x, y and visibility, where 0 means not labelled."""

    names: Sequence[str] = ()
    conventions: Conventions = UPSTREAM

    def __init__(
        self, keypoints: Any, size: Sequence[int], names: Sequence[str] | None = None
    ) -> None:
        self.names = names or self.names
        points = torch.as_tensor(keypoints, dtype=torch.float32)
        self.keypoints = (
            points
            if points.dim() == 3
            else points.reshape(len(points), -1 if len(points) else len(self.names), 3)
        )
        self.size = (size[0], size[1])
        self.extra_fields: dict[str, Tensor] = {}

    def add_field(self, field: str, field_data: Tensor) -> None:
        self.extra_fields[field] = field_data

    def get_field(self, field: str) -> Tensor:
        return self.extra_fields[field]

    def can_flip(self, method: int) -> bool:
        return mirror_order(self.names, method) is not None

    def resize(self, size: Sequence[int]) -> "Keypoints":
        ratios = self.keypoints.new_tensor([size[0] / self.size[0], size[1] / self.size[1]])
        shift = self.conventions.keypoint_shift
        return self._derive(scale_keypoints(self.keypoints, ratios, shift), size)

    def transpose(self, method: int) -> "Keypoints":
        axis, order = flip_axis(method), mirror_order(self.names, method)
        if order is None:
            raise DetlibError(f"The keypoint names {self.names} do not say which swap in a mirror.")
        points = self.keypoints[:, order]
        points[..., axis] = self.size[axis] - points[..., axis] - 1
        return self._derive(points * (points[..., 2:] > 0), self.size, lambda x: x[:, order])

    def crop(self, box: Sequence[int]) -> "Keypoints":
        """Keypoints outside the window become unlabelled."""
        size = (box[2] - box[0], box[3] - box[1])
        points = self.keypoints - self.keypoints.new_tensor([box[0], box[1], 0])
        inside = ((points[..., :2] >= 0) & (points[..., :2] < points.new_tensor(size))).all(
            2, keepdim=True
        )
        return self._derive(points * (inside & (points[..., 2:] > 0)), size)

    def to(self, device: Any) -> "Keypoints":
        return self._derive(self.keypoints.to(device), self.size, lambda x: x.to(device))

    def __getitem__(self, item: Any) -> "Keypoints":
        item = [item] if isinstance(item, int) else item
        return self._derive(self.keypoints[item], self.size, lambda x: x[item])

    def __len__(self) -> int:
        return len(self.keypoints)

    def _derive(
        self,
        keypoints: Tensor,
        size: Sequence[int],
        change: Callable[[Tensor], Tensor] = lambda field: field,
    ) -> "Keypoints":
        derived = copy.copy(self)
        derived.keypoints, derived.size = keypoints, (size[0], size[1])
        derived.extra_fields = {name: change(field) for name, field in self.extra_fields.items()}
        return derived


class PersonKeypoints(Keypoints):
    """COCO's seventeen."""

    names = PERSON_NAMES
