"""What the predictor found in one image."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from detlib.evaluation import image_results
from detlib.formats.images import upright_rgb
from detlib.structures import BoxList, paste_masks
from detlib.structures.panoptic import MergeRules, Panoptic, merge, semantic_labels
from detlib.structures.pasting import mask_patches
from detlib.structures.rle import compressed, masks_by_value
from detlib.visualization.overlay import draw, draw_stuff

_BUILT_IN_FIELDS = ("scores", "labels", "mask", "keypoints")


class Prediction:
    """Detections in the original image's pixels, best first, on the CPU.

    `boxes` is [N, 4]: x1, y1, x2, y2, inclusive. `labels` count from 1. `size` is width, height.
    `keypoints` is [N, K, 3]: x, y and the peak's logit; None if the model has no such head.
    `fields` and `image_fields` hold what a head or a detector of your own adds.
    """

    def __init__(
        self,
        detections: BoxList,
        classes: Sequence[str],
        mask_threshold: float,
        bit_depth: int = 0,
        rules: MergeRules | None = None,
    ) -> None:
        order = detections.get_field("scores").argsort(descending=True, stable=True)
        self.boxlist = detections[order]
        self.size = detections.size
        self.boxes: Tensor = self.boxlist.bbox
        self.scores: Tensor = self.boxlist.get_field("scores")
        self.labels: Tensor = self.boxlist.get_field("labels")
        self.keypoints: Tensor | None = None
        if detections.has_field("keypoints"):
            points = self.boxlist.get_field("keypoints")
            self.keypoints = torch.cat(
                [points.keypoints[..., :2], points.get_field("logits")[..., None]], 2
            )
        names = [name for name in self.boxlist.fields() if name not in _BUILT_IN_FIELDS]
        self.fields: dict[str, Tensor] = {name: self.boxlist.get_field(name) for name in names}
        self.image_fields: dict[str, Tensor] = self.boxlist.image_fields
        self.class_names = [classes[i - 1] if classes else str(i) for i in self.labels.tolist()]
        self._mask_threshold, self._bit_depth = mask_threshold, bit_depth
        self._settings = classes, mask_threshold, bit_depth, rules
        self._rules = rules

    def __len__(self) -> int:
        return len(self.boxes)

    def __repr__(self) -> str:
        return f"Prediction({', '.join(self._captions()) or 'nothing'})"

    def above(self, score: float) -> "Prediction":
        """The detections that score at least `score`."""
        return Prediction(self.boxlist[self.scores >= score], *self._settings)

    def resized(self, size: tuple[int, int]) -> "Prediction":
        """The same detections on the image resized to `size`."""
        return Prediction(self.boxlist.resize(size), *self._settings)

    @functools.cached_property
    def masks(self) -> Tensor | None:
        """[N, H, W] booleans, made on first use; None if the model has no mask head."""
        if not self.boxlist.has_field("mask"):
            return None
        return paste_masks(self.boxlist, self._mask_threshold)

    @functools.cached_property
    def semantic(self) -> Tensor | None:
        """[H, W] uint8: 0 for any object, and stuff from 1; None unless the model is panoptic."""
        return semantic_labels(self.boxlist) if self._rules else None

    @functools.cached_property
    def panoptic(self) -> Panoptic | None:
        """One segment for each pixel, each also with its `class_name`; or None, as `semantic`."""
        if self._rules is None:
            return None
        merged = merge(self.boxlist, self._rules, self._mask_threshold)
        for x in merged.segments:
            x["class_name"] = (
                self.class_names[x["index"]] if x["isthing"] else self._rules.stuff[x["label"] - 1]
            )
        return merged

    def panoptic_json(self) -> list[dict[str, Any]]:
        """The segments of `panoptic`, each with its RLE."""
        if self.panoptic is None:
            return []
        masks = masks_by_value(self.panoptic.ids.numpy())
        return [x | {"segmentation": compressed(masks[x["id"]])} for x in self.panoptic.segments]

    def to_json(self) -> list[dict[str, Any]]:
        """A dict for each detection, with COCO's `bbox` (x, y, width, height) and RLE."""
        rows: list[dict[str, Any]] = [{"class_name": name} for name in self.class_names]
        for task_rows in image_results(self.boxlist, self._mask_threshold).values():
            for row, result in zip(rows, task_rows, strict=True):
                row["label"] = result.pop("category_id")
                row.update(result)
        for name, values in self.fields.items():
            for row, value in zip(rows, values.tolist(), strict=True):
                row.setdefault(name, value)
        return rows

    def to_row(self) -> dict[str, Any]:
        """All that `detlib predict` records of one image or frame."""
        row = {"width": self.size[0], "height": self.size[1], "detections": self.to_json()}
        return row if self.panoptic is None else row | {"panoptic": self.panoptic_json()}

    def draw(self, image: Image.Image) -> Image.Image:
        """A copy of `image`, upright as the model saw it, with the detections on it."""
        image = upright_rgb(image, None, self._bit_depth)
        if self.panoptic is not None:
            image = draw_stuff(image, self.panoptic)
        has_masks = self.boxlist.has_field("mask")
        patches = mask_patches(self.boxlist, self._mask_threshold) if has_masks else ()
        return draw(image, self.boxlist, self._captions(), patches)

    def _captions(self) -> list[str]:
        pairs = zip(self.class_names, self.scores.tolist(), strict=True)
        return [f"{name} {score:.2f}" for name, score in pairs]
