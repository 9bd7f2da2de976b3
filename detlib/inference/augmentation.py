"""Test-time augmentation: boxes pooled over scales and flips, then filtered once."""

from typing import Any

import torch
from torch import Tensor

from detlib.config import Config
from detlib.data.transforms import resize, resized_shape
from detlib.modeling.selection import Candidates
from detlib.precision import Strategy
from detlib.structures import Detections, Images


class AugmentedStep:
    """Takes one image at its original size, and returns detections in its pixels.

    Masks and keypoints are predicted for the final boxes, at the ordinary test size.
    """

    def __init__(self, cfg: Config, model: Any, strategy: Strategy) -> None:
        self.model, self.strategy = model, strategy
        settings = cfg.TEST.BBOX_AUG
        self.scales = [(cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST, settings.H_FLIP)]
        self.scales += [
            (size, settings.MAX_SIZE, settings.SCALE_H_FLIP) for size in settings.SCALES
        ]

    @torch.no_grad()
    def __call__(self, images: Images) -> Detections:
        ((height, width),) = images.sizes.tolist()
        original = images.pixels[0, :, :height, :width].cpu()
        views = [
            self._view(original, resized_shape(height, width, *scale[:2])) for scale in self.scales
        ]
        parts = []
        with self.strategy.autocast():
            for view, (_, _, also_flipped) in zip(views, self.scales, strict=True):
                for flip in (False, True)[: 1 + also_flipped]:
                    found = self.model.candidates(
                        Images(view.pixels.flip(3) if flip else view.pixels, view.sizes)
                    )
                    boxes = found.boxes.clone()
                    if flip:
                        boxes[..., ::2] = view.pixels.size(3) - 1 - boxes[..., ::2].flip(2)
                    parts.append((boxes * _ratios(view, views[0]), *found[1:]))
            *columns, finite = zip(*parts, strict=True)
            boxes, scores, labels = (torch.cat(column, 1) for column in columns)
            pooled = Candidates(boxes, scores, labels, torch.stack(finite).all())
            result = Detections(*self.model.detect_among(views[0], pooled))
        ratios = _ratios(views[0], images)
        if result.keypoints is not None:
            result.keypoints[..., :2] *= ratios[0, :2]
        return result._replace(boxes=result.boxes * ratios)

    def _view(self, original: Tensor, shape: tuple[int, int]) -> Images:
        device = self.strategy.device
        return Images(
            resize(original, shape)[None].to(device), torch.tensor([shape], device=device)
        )


def _ratios(source: Images, target: Images) -> Tensor:
    return (target.sizes / source.sizes).flip(1).repeat(1, 2)
