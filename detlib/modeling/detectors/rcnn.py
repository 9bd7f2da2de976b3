"""The detector: one model for eager execution, CUDA graphs and TorchScript."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from detlib import ops
from detlib.modeling.dense_heads.outputs import AnchorOutputs
from detlib.modeling.detectors.boxlist_calls import ScriptedForward, call_with_boxlists
from detlib.modeling.normalizer import Normalizer
from detlib.modeling.roi_heads import RoiHeads
from detlib.modeling.sampler import Samples
from detlib.modeling.selection import Candidates, DetectionSelector, all_finite
from detlib.structures import Detections, Images, Rois, Targets


class Sampled(NamedTuple):
    """A training step, up to the choice of ROIs."""

    features: list[Tensor]
    sizes: Tensor
    targets: Targets
    anchor_outputs: AnchorOutputs
    samples: Samples | None  # None without ROI heads
    rois: Tensor  # []: how many the box head takes
    instances: Tensor  # []: how many the mask or the keypoint head takes, whichever is more
    most_instances: int  # the bound on that number, whatever the data


class GeneralizedRCNN(nn.Module):
    """A backbone, a dense head (`rpn`: an RPN or RetinaNet) and any ROI heads, on padded tensors.

    A training step has three parts, so that a caller can read `Sampled.instances` from the
    device while `box_losses` runs, and size `instance_losses` to it.
    """

    def __init__(
        self,
        normalizer: Normalizer,
        backbone: nn.Module,
        rpn: Any,
        roi_heads: RoiHeads,
        selector: DetectionSelector,
        paste_threshold: float | None = None,
    ) -> None:
        super().__init__()
        self.normalizer, self.backbone, self.rpn = normalizer, backbone, rpn
        self.roi_heads, self.selector = roi_heads, selector
        self.paste_threshold = paste_threshold
        self.proposals_only = roi_heads.box is None and hasattr(rpn, "propose")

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
        return self.losses(images, targets)

    @torch.jit.unused
    def _call_with_boxlists(self, images: Any, targets: Any) -> Any:
        return call_with_boxlists(self, images, targets)

    def adapt_scripted(self, scripted: nn.Module) -> None:
        """Let the scripted copy of this model be called with BoxLists too."""
        vars(scripted)["forward"] = ScriptedForward(scripted)

    @torch.jit.export
    def losses(self, images: Images, targets: Targets) -> dict[str, Tensor]:
        sampled = self.sample(images, targets)
        return self.instance_losses(sampled, self.box_losses(sampled), None)

    @torch.jit.export
    def sample(self, images: Images, targets: Targets) -> Sampled:
        features = self._features(images)
        outputs = self.rpn(features)
        rois = instances = images.sizes.new_zeros([1])[0]
        chosen: Samples | None = None
        most = 0
        if self.roi_heads.box is not None:
            samples = self.roi_heads.box.sample(self.rpn.propose(outputs, images.sizes), targets)
            chosen, rois = samples, samples.valid.sum()
            bound = images.sizes.size(0) * self.roi_heads.box.sampler.most_positives(samples)
            if self.roi_heads.mask is not None:
                instances, most = self.roi_heads.mask.trains_on(samples, targets).sum(), bound
            if self.roi_heads.keypoint is not None:
                count = self.roi_heads.keypoint.trains_on(samples, targets).sum()
                instances, most = torch.maximum(instances, count), bound
        return Sampled(features, images.sizes, targets, outputs, chosen, rois, instances, most)

    @torch.jit.export
    def box_losses(self, sampled: Sampled) -> dict[str, Tensor]:
        features, targets, samples = sampled.features, sampled.targets, sampled.samples
        losses: dict[str, Tensor] = {}
        if self.roi_heads.box is not None:
            assert samples is not None
            losses.update(self.roi_heads.box.losses(features, samples, targets))
        losses.update(self.rpn.losses(features, sampled.anchor_outputs, sampled.sizes, targets))
        return losses

    @torch.jit.export
    def instance_losses(
        self, sampled: Sampled, losses: dict[str, Tensor], size: int | None
    ) -> dict[str, Tensor]:
        """`losses` and those of masks and keypoints, on `size` ROIs: `instances` or more."""
        features, targets, samples = sampled.features, sampled.targets, sampled.samples
        losses = losses.copy()
        if samples is not None and sampled.most_instances > 0:
            rows = ops.rows_for(sampled.instances) if size is None else size
            if self.roi_heads.mask is not None:
                losses["loss_mask"] = self.roi_heads.mask.loss(features, samples, targets, rows)
            if self.roi_heads.keypoint is not None:
                losses["loss_kp"] = self.roi_heads.keypoint.loss(features, samples, targets, rows)
        return losses

    @torch.jit.export
    def detect(self, images: Images) -> Detections:
        features = self._features(images)
        return self._finish(features, self._candidates(features, images.sizes))

    @torch.jit.export
    def candidates(self, images: Images) -> Candidates:
        """The first half of `detect`, for pooling over several views of an image."""
        return self._candidates(self._features(images), images.sizes)

    @torch.jit.export
    def detect_among(self, images: Images, candidates: Candidates) -> Detections:
        """The second half of `detect`."""
        return self._finish(self._features(images), candidates)

    @torch.jit.export
    def probe(self, images: Images) -> dict[str, Tensor]:
        """An output of the backbone and one of a head, to show the dtype that each runs in."""
        features, sizes = self._features(images), images.sizes
        if self.roi_heads.box is not None:
            rois = Rois(sizes.repeat(1, 2).float(), sizes[:, 0] * 0, sizes[:, 0] > 0)
            head = self.roi_heads.box.predictor(
                self.roi_heads.box.feature_extractor(features, rois)
            )[0]
        else:
            head = self.rpn(features).logits[0]
        return {"backbone": features[0], "heads": head}

    def _features(self, images: Images) -> list[Tensor]:
        x = self.normalizer(images)
        # Under autocast, a backbone that ends in a norm returns float32.
        return [feature.to(x.dtype) for feature in list(self.backbone(x))]

    def _candidates(self, features: list[Tensor], sizes: Tensor) -> Candidates:
        if self.roi_heads.box is not None:
            return self.roi_heads.box(features, self.rpn.propose(self.rpn(features), sizes), sizes)
        else:
            return self.rpn.candidates(self.rpn(features), sizes)

    def _finish(self, features: list[Tensor], candidates: Candidates) -> Detections:
        found = self.selector(candidates)
        boxes, scores, labels, valid, finite, masks, keypoints = found
        if self.roi_heads.mask is not None:
            masks = self.roi_heads.mask(features, found)
            finite = finite & all_finite(masks)
        if self.roi_heads.keypoint is not None:
            keypoints = self.roi_heads.keypoint(features, found)
            finite = finite & all_finite(keypoints)
        return Detections(boxes, scores, labels, valid, finite, masks, keypoints)
