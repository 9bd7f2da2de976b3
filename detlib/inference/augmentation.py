"""Test-time augmentation: boxes pooled over scales and flips, then filtered once."""

import torch
from torch import Tensor

from detlib import ops
from detlib.config import Config, conventions_of
from detlib.data.resizing import resize, resized_shape
from detlib.errors import DetlibError
from detlib.modeling import Detector
from detlib.modeling.detectors.base import PoolsViews, pools_views
from detlib.modeling.selection import Candidates
from detlib.precision import Strategy
from detlib.structures import Detections, Images


class AugmentedStep:
    """Takes one image at its original size, and returns detections in its pixels.

    Masks and keypoints are predicted for the final boxes, at the ordinary test size.
    """

    def __init__(self, cfg: Config, model: Detector, strategy: Strategy) -> None:
        if not pools_views(model, strategy.model):
            raise DetlibError(
                "TEST.BBOX_AUG needs a detector with `candidates` and `detect_among`, and "
                f"{type(strategy.model).__name__} has only `detect`."
            )
        self.model: PoolsViews = model
        self.strategy = strategy
        settings, self.conventions = cfg.TEST.BBOX_AUG, conventions_of(cfg)
        self.scales = [(cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST, settings.H_FLIP)]
        self.scales += [
            (size, settings.MAX_SIZE, settings.SCALE_H_FLIP) for size in settings.SCALES
        ]

    @torch.no_grad()
    def __call__(self, images: Images) -> Detections:
        ((height, width),) = images.sizes.tolist()
        original = images.pixels[0, :, :height, :width].cpu()
        views = [
            self._view(original, resized_shape(height, width, *scale[:2], self.conventions.sizing))
            for scale in self.scales
        ]
        parts = []
        with self.strategy.autocast():
            for view, (_, _, also_flipped) in zip(views, self.scales, strict=True):
                for flip in (False, True) if also_flipped else (False,):
                    found = self.model.candidates(
                        Images(view.pixels.flip(3) if flip else view.pixels, view.sizes)
                    )
                    boxes = found.boxes.clone()
                    if flip:
                        boxes[..., ::2] = view.pixels.size(3) - 1 - boxes[..., ::2].flip(2)
                    boxes = ops.scale_boxes(
                        boxes, _ratios(view, views[0]), self.conventions.continuous
                    )
                    parts.append(Candidates(boxes, *found[1:]))
            result = Detections(*self.model.detect_among(views[0], _pooled(parts)))
        ratios = _ratios(views[0], images)
        if result.keypoints is not None:
            shift = self.conventions.keypoint_shift
            result = result._replace(
                keypoints=ops.scale_keypoints(result.keypoints, ratios[0, :2], shift)
            )
        return result._replace(
            boxes=ops.scale_boxes(result.boxes, ratios, self.conventions.continuous)
        )

    def _view(self, original: Tensor, shape: tuple[int, int]) -> Images:
        device = self.strategy.device
        return Images(
            resize(original, shape, self.conventions.antialias)[None].to(device),
            torch.tensor([shape], device=device),
        )


def _ratios(source: Images, target: Images) -> Tensor:
    return (target.sizes / source.sizes).flip(1).repeat(1, 2)


def _pooled(parts: list[Candidates]) -> Candidates:
    boxes, scores, labels, finite, fields = zip(*parts, strict=True)
    return Candidates(
        torch.cat(boxes, 1),
        torch.cat(scores, 1),
        torch.cat(labels, 1),
        torch.stack(finite).all(),
        {name: torch.cat([part[name] for part in fields], 1) for name in fields[0] or ()},
    )
