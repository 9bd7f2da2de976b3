"""The detector: one model for eager execution, CUDA graphs and TorchScript."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from detlib import ops
from detlib.modeling.boundary import ScriptedForward, call_with_boxlists
from detlib.modeling.normalizer import Normalizer
from detlib.modeling.roi_heads import RoiHeads
from detlib.modeling.rpn.rpn import RPN, AnchorOutputs
from detlib.modeling.sampler import Samples
from detlib.modeling.selection import all_finite
from detlib.structures import Detections, Images, Rois, Targets


class Sampled(NamedTuple):
    """A training step, up to the choice of ROIs."""

    features: list[Tensor]
    sizes: Tensor
    targets: Targets
    anchor_outputs: AnchorOutputs
    samples: Samples
    instances: Tensor  # []: how many ROIs the mask head has to take
    most_instances: int  # the bound on that number, whatever the data


class GeneralizedRCNN(nn.Module):
    """Backbone, proposals and ROI heads, on padded tensors.

    A training step has three parts, so that a caller can read `Sampled.instances` from the
    device while `box_losses` runs, and size `instance_losses` to it.
    """

    def __init__(
        self,
        normalizer: Normalizer,
        backbone: nn.Module,
        rpn: RPN,
        roi_heads: RoiHeads,
        paste_threshold: float | None = None,
    ) -> None:
        super().__init__()
        self.normalizer, self.backbone, self.rpn = normalizer, backbone, rpn
        self.roi_heads = roi_heads
        self.paste_threshold = paste_threshold

    def forward(
        self, images: Images, targets: Targets | None = None
    ) -> dict[str, Tensor] | Detections:
        """Losses in training mode, else detections.

        Outside TorchScript it also takes an `ImageList` or image tensors, with a `BoxList` for
        each as targets, and then returns detections as a `BoxList` for each image.
        """
        if not torch.jit.is_scripting():  # TorchScript drops a false branch
            if not isinstance(images, Images):
                return self._call_with_boxlists(images, targets)
        if not self.training:
            return self.detect(images)
        assert targets is not None, "In training mode the model needs targets."
        sampled = self.sample(images, targets)
        return self.instance_losses(sampled, self.box_losses(sampled), None)

    @torch.jit.unused
    def _call_with_boxlists(self, images: Any, targets: Any) -> Any:
        return call_with_boxlists(self, images, targets)

    def adapt_scripted(self, scripted: nn.Module) -> None:
        """Let the scripted copy of this model be called with BoxLists too."""
        vars(scripted)["forward"] = ScriptedForward(scripted)

    @torch.jit.export
    def sample(self, images: Images, targets: Targets) -> Sampled:
        features = self._features(images)
        proposals, anchor_outputs = self.rpn(features, images.sizes)
        samples = self.roi_heads.box.sample(proposals, targets)
        instances, most = images.sizes.new_zeros([1])[0], 0
        if self.roi_heads.mask is not None:
            instances = self.roi_heads.mask.trains_on(samples, targets).sum()
            most = images.sizes.size(0) * self.roi_heads.box.sampler.most_positives(samples)
        return Sampled(features, images.sizes, targets, anchor_outputs, samples, instances, most)

    @torch.jit.export
    def box_losses(self, sampled: Sampled) -> dict[str, Tensor]:
        features, sizes, targets, anchor_outputs, samples, _, _ = sampled
        losses = self.roi_heads.box.losses(features, samples, targets)
        losses.update(self.rpn.losses(features, anchor_outputs, sizes, targets))
        return losses

    @torch.jit.export
    def instance_losses(
        self, sampled: Sampled, losses: dict[str, Tensor], size: int | None
    ) -> dict[str, Tensor]:
        """`losses` and the mask loss, on `size` ROIs: at least `sampled.instances`, or None."""
        losses = losses.copy()
        if self.roi_heads.mask is not None:
            if size is None:
                size = ops.rows_for(sampled.instances)
            losses["loss_mask"] = self.roi_heads.mask.loss(
                sampled.features, sampled.samples, sampled.targets, size
            )
        return losses

    @torch.jit.export
    def detect(self, images: Images) -> Detections:
        features = self._features(images)
        proposals, _ = self.rpn(features, images.sizes)
        found = self.roi_heads.box(features, proposals, images.sizes)
        if self.roi_heads.mask is not None:
            masks = self.roi_heads.mask(features, found)
            finite = found.finite & all_finite(masks)
            found = Detections(found.boxes, found.scores, found.labels, found.valid, finite, masks)
        return found

    @torch.jit.export
    def probe(self, images: Images) -> dict[str, Tensor]:
        """An output of the backbone and one of a head, to show the dtype that each runs in."""
        features = self._features(images)
        sizes = images.sizes
        rois = Rois(sizes.repeat(1, 2).float(), sizes[:, 0] * 0, sizes[:, 0] > 0)
        box = self.roi_heads.box.feature_extractor(features, rois)
        return {"backbone": features[0], "heads": self.roi_heads.box.predictor(box)[0]}

    def _features(self, images: Images) -> list[Tensor]:
        return list(self.backbone(self.normalizer(images)))
