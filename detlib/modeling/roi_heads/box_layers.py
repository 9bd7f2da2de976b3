"""The built-in box feature extractors and predictors."""

from torch import Tensor, nn
from torch.nn import functional as F

from detlib.config import Config
from detlib.modeling.layers import Linear, initialise
from detlib.modeling.registry import ROI_BOX_FEATURE_EXTRACTORS, ROI_BOX_PREDICTOR
from detlib.modeling.roi_heads.pooler import Pooler
from detlib.structures import Rois


@ROI_BOX_FEATURE_EXTRACTORS.register("FPN2MLPFeatureExtractor")
class TwoLayerExtractor(nn.Module):
    def __init__(self, cfg: Config, in_channels: int) -> None:
        super().__init__()
        head = cfg.MODEL.ROI_BOX_HEAD
        self.pooler = Pooler.from_config(head)
        self.out_channels = width = head.MLP_HEAD_DIM
        self.fc6 = initialise(Linear(in_channels * head.POOLER_RESOLUTION**2, width), "uniform")
        self.fc7 = initialise(Linear(width, width), "uniform")

    def forward(self, features: list[Tensor], rois: Rois) -> Tensor:
        return F.relu(self.fc7(F.relu(self.fc6(self.pooler(features, rois)))))


@ROI_BOX_PREDICTOR.register("FPNPredictor")
class BoxPredictor(nn.Module):
    def __init__(self, cfg: Config, in_channels: int) -> None:
        super().__init__()
        classes = cfg.MODEL.ROI_BOX_HEAD.NUM_CLASSES
        self.cls_score = initialise(Linear(in_channels, classes), 0.01)
        self.bbox_pred = initialise(Linear(in_channels, classes * 4), 0.001)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.cls_score(x), self.bbox_pred(x)
