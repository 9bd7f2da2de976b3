"""The built-in box feature extractors and predictors."""

from collections import OrderedDict

from torch import Tensor, nn
from torch.nn import functional as F

from detlib.config import Config
from detlib.modeling.backbone.resnet import build_stage
from detlib.modeling.fusion import ConvStack, Fusing, is_untouched
from detlib.modeling.layers import Linear, initialise
from detlib.modeling.norms import conv_block, group_norm_maker
from detlib.modeling.registry import ROI_BOX_FEATURE_EXTRACTORS, ROI_BOX_PREDICTOR
from detlib.modeling.roi_heads.pooler import Pooler
from detlib.structures import Rois


def _dense(cfg: Config, inputs: int, normed: bool) -> nn.Module:
    width = cfg.MODEL.ROI_BOX_HEAD.MLP_HEAD_DIM
    layer = initialise(Linear(inputs, width, bias=not normed), "uniform")
    return nn.Sequential(layer, group_norm_maker(cfg)(width)) if normed else layer


class DenseExtractor(Fusing):
    """Has a linear layer `fc6` over each ROI's whole map."""

    def can_fuse(self) -> bool:
        """Our own linear layer takes the maps as they lie in memory, with no copy."""
        layer = self.get_submodule("fc6")
        return is_untouched(layer[0] if type(layer) is nn.Sequential else layer, Linear)

    def first_layer(self, maps: Tensor) -> Tensor:
        return F.relu(self.fc6(maps if self.fused else maps.flatten(1)))  # type: ignore[operator]


@ROI_BOX_FEATURE_EXTRACTORS.register("FPN2MLPFeatureExtractor")
class TwoLayerExtractor(DenseExtractor):
    def __init__(self, cfg: Config, in_channels: int) -> None:
        super().__init__()
        head = cfg.MODEL.ROI_BOX_HEAD
        self.pooler, self.out_channels = Pooler.from_config(head), head.MLP_HEAD_DIM
        self.fc6 = _dense(cfg, in_channels * head.POOLER_RESOLUTION**2, head.USE_GN)
        self.fc7 = _dense(cfg, self.out_channels, head.USE_GN)

    def forward(self, features: list[Tensor], rois: Rois) -> Tensor:
        return F.relu(self.fc7(self.first_layer(self.pooler(features, rois))))


@ROI_BOX_FEATURE_EXTRACTORS.register("FPNXconv1fcFeatureExtractor")
class XconvExtractor(DenseExtractor):
    def __init__(self, cfg: Config, in_channels: int) -> None:
        super().__init__()
        head = cfg.MODEL.ROI_BOX_HEAD
        self.pooler, self.out_channels = Pooler.from_config(head), head.MLP_HEAD_DIM
        self.xconvs = ConvStack()
        norm = group_norm_maker(cfg) if head.USE_GN else None
        for _ in range(head.NUM_STACKED_CONVS):
            block = conv_block(
                in_channels, head.CONV_HEAD_DIM, 3, 0.01, dilation=head.DILATION, norm=norm
            )
            # Upstream numbers the layers straight through, with each norm and ReLU.
            self.xconvs.extend(block if isinstance(block, nn.Sequential) else [block])
            self.xconvs.append(nn.ReLU())
            in_channels = head.CONV_HEAD_DIM
        self.fc6 = _dense(cfg, in_channels * head.POOLER_RESOLUTION**2, normed=False)

    def forward(self, features: list[Tensor], rois: Rois) -> Tensor:
        return self.first_layer(self.xconvs(self.pooler(features, rois)))


@ROI_BOX_FEATURE_EXTRACTORS.register("ResNet50Conv5ROIFeatureExtractor")
class Res5Extractor(nn.Module):
    """A ResNet's last stage, run on each ROI."""

    def __init__(self, cfg: Config, in_channels: int, section: str = "ROI_BOX_HEAD") -> None:
        super().__init__()
        self.pooler = Pooler.from_config(cfg.MODEL[section])
        stage = build_stage(cfg, 3, 3, in_channels, cfg.MODEL.RESNETS.RES5_DILATION)
        self.head = nn.Sequential(OrderedDict(layer4=stage))
        self.out_channels = cfg.MODEL.RESNETS.RES2_OUT_CHANNELS * 8

    def forward(self, features: list[Tensor], rois: Rois) -> Tensor:
        return self.head(self.pooler(features, rois))


@ROI_BOX_PREDICTOR.register("FPNPredictor")
@ROI_BOX_PREDICTOR.register("FastRCNNPredictor")
class BoxPredictor(nn.Module):
    """Takes a vector for each ROI, or a map, which it averages."""

    def __init__(self, cfg: Config, in_channels: int) -> None:
        super().__init__()
        classes = cfg.MODEL.ROI_BOX_HEAD.NUM_CLASSES
        boxes = 2 if cfg.MODEL.CLS_AGNOSTIC_BBOX_REG else classes
        self.cls_score = initialise(Linear(in_channels, classes), 0.01)
        self.bbox_pred = initialise(Linear(in_channels, boxes * 4), 0.001)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if x.dim() == 4:
            x = x.mean([2, 3])
        return self.cls_score(x), self.bbox_pred(x)
