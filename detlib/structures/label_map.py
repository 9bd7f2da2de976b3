"""One image's semantic labels: a class for each pixel."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from detlib.structures.bounding_box import flip_axis

SEMANTIC = "semantic"  # This is its name among the image fields.
IGNORED = 255


class LabelMap:
    """`labels` is [H, W] uint8: 0 for any object, stuff classes from 1, and `IGNORED`."""

    def __init__(self, labels: Any) -> None:
        self.labels = torch.as_tensor(labels, dtype=torch.uint8)

    def resize(self, size: Sequence[int]) -> "LabelMap":
        picture = Image.fromarray(self.labels.numpy())
        return LabelMap(np.array(picture.resize((size[0], size[1]), Image.Resampling.NEAREST)))

    def transpose(self, method: int) -> "LabelMap":
        return LabelMap(self.labels.flip(1 - flip_axis(method)))

    def crop(self, box: Sequence[int]) -> "LabelMap":
        """What lies outside the image is ignored."""
        window = Image.new("L", (int(box[2] - box[0]), int(box[3] - box[1])), IGNORED)
        window.paste(Image.fromarray(self.labels.numpy()), (-int(box[0]), -int(box[1])))
        return LabelMap(np.array(window))
