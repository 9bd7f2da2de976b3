"""The box head and the instance heads, under upstream's names."""

import torch
from torch import Tensor, nn

from detlib.config import Config, conventions_of
from detlib.errors import DetlibError
from detlib.modeling.registry import BOX_HEADS, INSTANCE_HEADS
from detlib.modeling.roi_heads.pooler import Pooler
from detlib.modeling.roi_heads.rows import flat_rois, pick, targets_of, unflatten
from detlib.modeling.sampler import Samples
from detlib.modeling.selection import all_finite
from detlib.structures import Detections, Targets


class RoiHeads(nn.ModuleDict):
    """`box`, then any of `mask`, `keypoint` and the user's own. It runs all but the first.

    TorchScript can walk over modules but not look them up, so loops pass over `box` by `hasattr`.
    """

    def __init__(self, cfg: Config, in_channels: int) -> None:
        model = cfg.MODEL
        super().__init__({"box": BOX_HEADS[model.ROI_BOX_HEAD.NAME](cfg, in_channels)})
        for key, wanted, section in (
            ("mask", model.MASK_ON, model.ROI_MASK_HEAD),
            ("keypoint", model.KEYPOINT_ON, model.ROI_KEYPOINT_HEAD),
        ):
            if wanted:
                self[key] = INSTANCE_HEADS[section.NAME](cfg, in_channels)
                if section.SHARE_BOX_FEATURE_EXTRACTOR and hasattr(self[key], "feature_extractor"):
                    self[key].feature_extractor = self["box"].feature_extractor
        for name in model.ROI_HEADS.EXTRA_HEADS:
            if hasattr(self, name) or not name.isidentifier():
                raise DetlibError(f"MODEL.ROI_HEADS.EXTRA_HEADS cannot hold a head named {name!r}.")
            self[name] = INSTANCE_HEADS[name](cfg, in_channels)
        self.has_instance_heads = len(self) > 1
        conventions = conventions_of(cfg)
        for module in self.modules():
            if isinstance(module, Pooler):
                module.continuous, module.aligned = conventions.continuous, conventions.aligned

    def count_instances(self, samples: Samples, targets: Targets) -> Tensor:
        """The most ROIs that any instance head trains on."""
        count: Tensor | None = None
        for head in self.values():
            if hasattr(head, "trains_on"):
                own = head.trains_on(samples, targets).sum()  # type: ignore[operator]
                count = own if count is None else torch.maximum(count, own)
        return samples.objects.new_zeros([1])[0] if count is None else count

    def instance_losses(
        self, features: list[Tensor], samples: Samples, targets: Targets, size: int
    ) -> dict[str, Tensor]:
        """Each head gets `size` ROIs, which must be at least `count_instances`."""
        losses: dict[str, Tensor] = {}
        for head in self.values():
            if hasattr(head, "trains_on"):
                chosen = head.trains_on(samples, targets)  # type: ignore[operator]
                rois, rows = flat_rois(samples.boxes, chosen, size)
                matched = targets_of(rois, pick(samples.objects, rows), targets)
                losses.update(head.losses(features, rois, matched))  # type: ignore[operator]
        return losses

    def forward(self, features: list[Tensor], found: Detections) -> Detections:
        """`found`, with what the instance heads say about each detection."""
        outputs: dict[str, Tensor] = {}
        fields, finite = found.fields, found.finite
        if fields is not None:
            outputs.update(fields)
        if self.has_instance_heads:
            rois, rows = flat_rois(found.boxes, found.valid)
            labels = pick(found.labels, rows)
            for head in self.values():
                if hasattr(head, "trains_on"):
                    for name, values in head(features, rois, labels).items():
                        outputs[name] = unflatten(values, rows, found.valid)
                        finite = finite & all_finite(outputs[name])
        masks = outputs.pop("masks") if "masks" in outputs else None
        keypoints = outputs.pop("keypoints") if "keypoints" in outputs else None
        boxes, scores, labels, valid = found[:4]
        return Detections(boxes, scores, labels, valid, finite, masks, keypoints, outputs)
