"""The padded tensors that the model works on. Boxes are float32 x1, y1, x2, y2, inclusive."""

from typing import NamedTuple

from torch import Tensor


class Images(NamedTuple):
    pixels: Tensor  # [B, 3, H, W]: raw RGB if uint8, else normalised; padded right and below
    sizes: Tensor  # [B, 2]: each image's true height and width


class Targets(NamedTuple):
    boxes: Tensor  # [B, G, 4]
    labels: Tensor  # [B, G], from 1
    valid: Tensor  # [B, G]: false in the padding
    edges: Tensor  # [E, 5]: all objects' outlines, as `ops.rasterize` describes
    edge_ranges: Tensor  # [B, G, 2]: each object's rows of `edges`; empty if it has no mask
    keypoints: Tensor  # [B, G, K, 3]: x, y and visibility; K is 0 if there are none
    fields: dict[str, Tensor]  # [B, G, ...]: a user's own, 0 in the padding
    image_fields: dict[str, Tensor]  # [B, ...]


# The last two may be left out. TorchScript refuses an empty dict as a default in the class itself.
Targets.__new__.__defaults__ = ({}, {})


class Rois(NamedTuple):
    """Boxes from a whole batch, in one list."""

    boxes: Tensor  # [N, 4]
    images: Tensor  # [N]: the batch entry that each belongs to
    valid: Tensor  # [N]


class RoiTargets(NamedTuple):
    """For each of N ROIs, what `Targets` says of the object that it was matched to."""

    boxes: Tensor  # [N, 4]
    labels: Tensor  # [N]
    edges: Tensor  # [E, 5]
    edge_ranges: Tensor  # [N, 2]
    keypoints: Tensor  # [N, K, 3]
    fields: dict[str, Tensor]  # [N, ...]: the object's fields, and those of its image


class Detections(NamedTuple):
    """Each image's detections, best first, then padding."""

    boxes: Tensor  # [B, D, 4]
    scores: Tensor  # [B, D]
    labels: Tensor  # [B, D]
    valid: Tensor  # [B, D]
    finite: Tensor  # []: false if the network produced NaN or infinity on the way
    masks: Tensor | None = None  # [B, D, M, M]: probabilities within the box
    keypoints: Tensor | None = None  # [B, D, K, 3]: x, y and logit
    fields: dict[str, Tensor] | None = None  # [B, D, ...]: a user's own
    image_fields: dict[str, Tensor] | None = None  # [B, ...]
