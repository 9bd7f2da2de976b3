"""Calling the padded model with per-image inputs and outputs, as upstream's users do."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from detlib.config import conventions_of
from detlib.errors import DetlibError
from detlib.structures import (
    BoxList,
    Images,
    pack_images,
    pack_targets,
    paste_masks,
    to_image_list,
    unpack_detections,
)
from detlib.utils.tensors import map_tensors

if TYPE_CHECKING:
    from detlib.modeling.detectors.base import Detector


def call_with_boxlists(
    model: "Detector", images: Any, targets: Sequence[BoxList] | None
) -> dict[str, Tensor] | list[BoxList]:
    device = model.normalizer.like_weights.device
    images = to_image_list(images).to(device)
    if not (images.tensors.is_floating_point() or images.tensors.dtype == torch.uint8):
        raise DetlibError(
            f"Images must be uint8 (raw RGB) or floats (normalised), not {images.tensors.dtype}."
        )
    if model.training:
        if targets is None or len(targets) != len(images.image_sizes):
            raise DetlibError(
                "In training mode the model needs a BoxList for each image. "
                "Call model.eval() to detect."
            )
        packed = map_tensors(lambda x: x.to(device, non_blocking=True), pack_targets(targets))
        return model.losses(pack_images(images), packed)

    results = unpack_detections(
        model.detect(pack_images(images)), images.image_sizes, conventions_of(model.cfg)
    )
    for result in results:
        if model.proposals_only:
            result.add_field("objectness", result.get_field("scores"))
        if model.paste_threshold is not None:
            masks = paste_masks(result, model.paste_threshold)
            result.add_field("mask", masks[:, None].to(device))
    return results


class ScriptedForward:
    """A scripted detector's `forward`, behind the same conversions as the eager one's."""

    def __init__(self, scripted: Any) -> None:
        self._scripted, self._method = scripted, scripted.forward

    def __call__(self, images: Any, targets: Any = None) -> Any:
        if isinstance(images, Images):
            return self._method(images, targets)
        return call_with_boxlists(self._scripted, images, targets)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._method, name)
