"""Finding keypoints inside each box."""

from torch import Tensor, nn
from torch.nn import functional as F

from detlib import ops
from detlib.config import Config
from detlib.modeling.layers import initialise
from detlib.modeling.registry import ROI_KEYPOINT_FEATURE_EXTRACTORS, ROI_KEYPOINT_PREDICTOR
from detlib.modeling.roi_heads.conv_extractor import ConvExtractor
from detlib.modeling.roi_heads.pooler import flat_rois, pick, unflatten
from detlib.modeling.sampler import Samples
from detlib.structures import Detections, Targets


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


class KeypointHead(nn.Module):
    def __init__(self, feature_extractor: nn.Module, predictor: nn.Module) -> None:
        super().__init__()
        self.feature_extractor, self.predictor = feature_extractor, predictor

    def trains_on(self, samples: Samples, targets: Targets) -> Tensor:
        """The positive samples whose object has a labelled keypoint inside its box."""
        points, boxes = targets.keypoints[..., :2], targets.boxes[:, :, None]
        inside = ((points >= boxes[..., :2]) & (points <= boxes[..., 2:])).all(3)
        labelled = (inside & (targets.keypoints[..., 2] > 0)).any(2)
        return samples.positive & ops.take(labelled, samples.objects)

    def loss(self, features: list[Tensor], samples: Samples, targets: Targets, size: int) -> Tensor:
        rois, rows = flat_rois(samples.boxes, self.trains_on(samples, targets), size)
        logits = self.predictor(self.feature_extractor(features, rois)).float()
        if targets.keypoints.size(2) == 0:  # a batch without objects does not know how many
            return logits.sum() * 0
        keypoints = pick(ops.take(targets.keypoints.flatten(2), samples.objects), rows)
        cells, valid = ops.keypoint_cells(
            keypoints.view(-1, logits.size(1), 3), rois.boxes, logits.size(2)
        )
        valid = (valid & rois.valid[:, None]).flatten()
        errors = F.cross_entropy(logits.flatten(2).flatten(0, 1), cells.flatten(), reduction="none")
        return ops.masked_sum(errors, valid) / valid.sum().clamp(min=1)

    def forward(self, features: list[Tensor], detections: Detections) -> Tensor:
        """x, y and logit, [B, D, K, 3]."""
        rois, rows = flat_rois(detections.boxes, detections.valid)
        logits = self.predictor(self.feature_extractor(features, rois))
        return unflatten(ops.heatmap_peaks(logits, rois.boxes), rows, detections.valid)
