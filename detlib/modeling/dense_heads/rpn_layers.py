"""The RPN's convolutional head."""

import torch
from torch import Tensor
from torch.nn import functional as F

from detlib.config import Config
from detlib.modeling.fusion import Fusing, is_untouched
from detlib.modeling.layers import Conv2d, from_weights, initialise
from detlib.modeling.registry import RPN_HEADS


@RPN_HEADS.register("SingleConvRPNHead")
class RPNHead(Fusing):
    def __init__(self, cfg: Config, in_channels: int, num_anchors: int) -> None:
        super().__init__()
        self.first: Conv2d | None = None
        if cfg.MODEL.RPN.TWO_CONVS:
            self.first = initialise(Conv2d(in_channels, in_channels, 3, padding=1), 0.01)
        self.conv = initialise(Conv2d(in_channels, in_channels, 3, padding=1), 0.01)
        self.cls_logits = initialise(Conv2d(in_channels, num_anchors, 1), 0.01)
        self.bbox_pred = initialise(Conv2d(in_channels, num_anchors * 4, 1), 0.01)
        self.num_anchors = num_anchors

    def can_fuse(self) -> bool:
        return all(is_untouched(layer, Conv2d) for layer in self.children())

    def forward(self, features: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        if self.fused:
            if self.first is not None:
                features = [self.first(feature, relu=True) for feature in features]
            if not torch.jit.is_scripting():
                if self.conv.runs_in_8_bits():  # Only a convolution reads integers as they are.
                    maps = [self.conv(feature, relu=True) for feature in features]
                    return [self.cls_logits(x) for x in maps], [self.bbox_pred(x) for x in maps]
            return self._fused_forward(features)
        else:
            if self.first is not None:
                features = [F.relu(self.first(feature)) for feature in features]
            hidden = [F.relu(self.conv(feature)) for feature in features]
            return [self.cls_logits(x) for x in hidden], [self.bbox_pred(x) for x in hidden]

    def _fused_forward(self, features: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        weight, bias = self._outputs(features[0].dtype)
        logits, deltas = [], []
        for feature in features:
            both = F.linear(self.conv(feature, relu=True).permute(0, 2, 3, 1), weight, bias)
            level_logits, level_deltas = self._split(both)
            logits.append(level_logits.permute(0, 3, 1, 2))
            deltas.append(level_deltas.permute(0, 3, 1, 2))
        return logits, deltas

    def forward_patches(self, patches: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs at the centres of [B, S, 9, C] patches: [B, S, A] and [B, S, A * 4]."""
        dtype, conv_bias = patches.dtype, self.conv.bias
        assert conv_bias is not None
        taps = self.conv.weight.permute(0, 2, 3, 1).flatten(1).to(dtype)
        hidden = F.relu(F.linear(patches.flatten(2), taps, conv_bias.to(dtype)))
        weight, bias = self._outputs(dtype)
        return self._split(F.linear(hidden, weight, bias))

    def _outputs(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Both 1x1 layers as one matrix, padded for tensor cores, to read the hidden map once."""
        if not torch.jit.is_scripting():
            return from_weights(self, [self.cls_logits, self.bbox_pred], None, self._join, dtype)
        return self._join(dtype)

    def _join(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        logit_bias, delta_bias = self.cls_logits.bias, self.bbox_pred.bias
        assert logit_bias is not None
        assert delta_bias is not None
        spare = -5 * self.num_anchors % 8
        weight = torch.cat([self.cls_logits.weight, self.bbox_pred.weight]).flatten(1)
        bias = torch.cat([logit_bias, delta_bias])
        return F.pad(weight, [0, 0, 0, spare]).to(dtype), F.pad(bias, [0, spare]).to(dtype)

    def _split(self, both: Tensor) -> tuple[Tensor, Tensor]:
        return both[..., : self.num_anchors], both[..., self.num_anchors : 5 * self.num_anchors]
