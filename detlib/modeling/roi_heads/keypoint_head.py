"""Finding keypoints inside each box."""

from torch import Tensor, nn
from torch.nn import functional as F

from detlib import ops
from detlib.config import Config, conventions_of
from detlib.modeling.layers import initialise
from detlib.modeling.registry import (
    INSTANCE_HEADS,
    ROI_KEYPOINT_FEATURE_EXTRACTORS,
    ROI_KEYPOINT_PREDICTOR,
)
from detlib.modeling.roi_heads.conv_extractor import ConvExtractor
from detlib.modeling.roi_heads.instance_head import InstanceHead, SkippedClasses, build_extractor
from detlib.modeling.sampler import Samples
from detlib.structures import Rois, RoiTargets, Targets


@ROI_KEYPOINT_FEATURE_EXTRACTORS.register("KeypointRCNNFeatureExtractor")
def build_keypoint_extractor(cfg: Config, in_channels: int) -> nn.Module:
    return ConvExtractor(cfg.MODEL.ROI_KEYPOINT_HEAD, in_channels, "conv_fcn")


@ROI_KEYPOINT_PREDICTOR.register("KeypointRCNNPredictor")
class KeypointPredictor(nn.Module):
    def __init__(self, cfg: Config, in_channels: int) -> None:
        super().__init__()
        keypoints = cfg.MODEL.ROI_KEYPOINT_HEAD.NUM_CLASSES
        self.kps_score_lowres = initialise(
            nn.ConvTranspose2d(in_channels, keypoints, 4, 2, 1), "he"
        )

    def forward(self, x: Tensor) -> Tensor:
        return F.interpolate(self.kps_score_lowres(x).float(), scale_factor=2.0, mode="bilinear")


@INSTANCE_HEADS.register("KeypointHead")
class KeypointHead(InstanceHead):
    def __init__(self, cfg: Config, in_channels: int) -> None:
        super().__init__()
        section = cfg.MODEL.ROI_KEYPOINT_HEAD
        extractor = build_extractor(cfg, section, ROI_KEYPOINT_FEATURE_EXTRACTORS, in_channels)
        self.feature_extractor = extractor
        self.predictor = ROI_KEYPOINT_PREDICTOR[section.PREDICTOR](cfg, extractor.out_channels)
        self.skipped = SkippedClasses(cfg, section)
        conventions = conventions_of(cfg)
        self.continuous, self.shift = conventions.continuous, conventions.keypoint_shift
        self.normalises = conventions.keypoint_scores

    def frames(self, boxes: Tensor) -> Tensor:
        """What the heatmaps of these boxes span, in the coordinates of keypoints."""
        return ops.to_continuous(boxes) - self.shift if self.continuous else boxes

    def trains_on(self, samples: Samples, targets: Targets) -> Tensor:
        """The positive samples whose object has a labelled keypoint inside its box."""
        points, boxes = targets.keypoints[..., :2], self.frames(targets.boxes)[:, :, None]
        inside = ((points >= boxes[..., :2]) & (points <= boxes[..., 2:])).all(3)
        labelled = (inside & (targets.keypoints[..., 2] > 0)).any(2)
        return samples.positive & ops.take(labelled, samples.objects)

    def losses(self, features: list[Tensor], rois: Rois, targets: RoiTargets) -> dict[str, Tensor]:
        logits = self.predictor(self.feature_extractor(features, rois)).float()
        if targets.keypoints.size(1) == 0:  # A batch without objects does not know how many.
            return {"loss_kp": logits.sum() * 0}
        cells, valid = ops.keypoint_cells(
            targets.keypoints, self.frames(rois.boxes), logits.size(2)
        )
        errors = F.cross_entropy(logits.flatten(2).flatten(0, 1), cells.flatten(), reduction="none")
        return {"loss_kp": ops.masked_mean(errors, (valid & rois.valid[:, None]).flatten())}

    def forward(self, features: list[Tensor], rois: Rois, labels: Tensor) -> dict[str, Tensor]:
        logits = self.predictor(self.feature_extractor(features, rois))
        if self.normalises:
            logits = logits.float().flatten(2).log_softmax(2).view(logits.shape)
        peaks = ops.heatmap_peaks(logits, self.frames(rois.boxes))
        return {"keypoints": self.skipped(peaks, labels)}
