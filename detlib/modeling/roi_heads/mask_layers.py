"""The built-in mask feature extractors and predictors."""

import functools

import torch
from torch import Tensor, nn

from detlib import ops
from detlib.config import Config
from detlib.modeling.fusion import Fusing, is_untouched
from detlib.modeling.layers import Conv2d, from_weights, initialise
from detlib.modeling.norms import group_norm_maker
from detlib.modeling.registry import ROI_MASK_FEATURE_EXTRACTORS, ROI_MASK_PREDICTOR
from detlib.modeling.roi_heads.box_layers import Res5Extractor
from detlib.modeling.roi_heads.conv_extractor import ConvExtractor


@ROI_MASK_FEATURE_EXTRACTORS.register("MaskRCNNFPNFeatureExtractor")
def build_mask_extractor(cfg: Config, in_channels: int) -> nn.Module:
    head = cfg.MODEL.ROI_MASK_HEAD
    norm = group_norm_maker(cfg) if head.USE_GN else None
    return ConvExtractor(head, in_channels, "mask_fcn", head.DILATION, norm)


ROI_MASK_FEATURE_EXTRACTORS.register(
    "ResNet50Conv5ROIFeatureExtractor", functools.partial(Res5Extractor, section="ROI_MASK_HEAD")
)


@ROI_MASK_PREDICTOR.register("MaskRCNNConv1x1Predictor")
class PointwiseMaskPredictor(nn.Module):
    def __init__(self, cfg: Config, in_channels: int) -> None:
        super().__init__()
        self.mask_fcn_logits = initialise(
            Conv2d(in_channels, cfg.MODEL.ROI_BOX_HEAD.NUM_CLASSES, 1), "he"
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.mask_fcn_logits(x)


@ROI_MASK_PREDICTOR.register("MaskRCNNC4Predictor")
class MaskPredictor(Fusing):
    """A 2x2 stride-2 deconvolution, a ReLU and a 1x1 convolution."""

    def __init__(self, cfg: Config, in_channels: int) -> None:
        super().__init__()
        channels = cfg.MODEL.ROI_MASK_HEAD.CONV_LAYERS[-1]
        classes = cfg.MODEL.ROI_BOX_HEAD.NUM_CLASSES
        self.conv5_mask = initialise(nn.ConvTranspose2d(in_channels, channels, 2, 2), "he")
        self.mask_fcn_logits = initialise(Conv2d(channels, classes, 1), "he")

    def can_fuse(self) -> bool:
        upsampling = is_untouched(self.conv5_mask, nn.ConvTranspose2d)
        return upsampling and is_untouched(self.mask_fcn_logits, Conv2d)

    def forward(self, x: Tensor) -> Tensor:
        return self.mask_fcn_logits(self.conv5_mask(x).relu())

    def forward_class(self, x: Tensor, labels: Tensor) -> Tensor:
        count, _, height, width = x.shape
        taps, up_bias, weight, class_bias = self._prepared(x.dtype)
        hidden = ops.conv_relu(x, taps, up_bias, None, 1, 0, 1, 1)
        hidden = hidden.permute(0, 2, 3, 1).reshape(count, height * width * 4, weight.size(1))
        # In this order, the gradient of `hidden` comes out as `hidden` lies, and needs no copy.
        logits = torch.bmm(hidden, weight.index_select(0, labels).to(x.dtype)[:, :, None]).float()
        logits = logits + class_bias.index_select(0, labels)[:, None, None]
        logits = logits.view(count, height, width, 2, 2).transpose(2, 3)
        return logits.reshape(count, height * 2, width * 2)

    def _prepared(self, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        if not torch.jit.is_scripting():
            layers = [self.conv5_mask, self.mask_fcn_logits]
            return from_weights(self, layers, None, self._prepare, dtype)
        return self._prepare(dtype)

    def _prepare(self, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The deconvolution's taps do not overlap, so it is a 1x1 convolution to four times the
        channels, which fuses with its ReLU. Only the logits are then put in image order.
        """
        up_bias, class_bias = self.conv5_mask.bias, self.mask_fcn_logits.bias
        assert up_bias is not None
        assert class_bias is not None
        taps = self.conv5_mask.weight.permute(2, 3, 1, 0).flatten(0, 2)[:, :, None, None]
        weight = self.mask_fcn_logits.weight.flatten(1)
        return taps.to(dtype), up_bias.repeat(4).to(dtype), weight, class_bias
