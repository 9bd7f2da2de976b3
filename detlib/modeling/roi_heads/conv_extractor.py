"""The feature extractor that masks and keypoints both use."""

from torch import Tensor, nn

from detlib.config import Config
from detlib.modeling.norms import MakeNorm, conv_block
from detlib.modeling.roi_heads.pooler import Pooler
from detlib.structures import Rois


class ConvExtractor(nn.ModuleDict):
    """Pooling, then a 3 x 3 convolution and a ReLU for each of the head's `CONV_LAYERS`."""

    def __init__(
        self,
        head: Config,
        in_channels: int,
        prefix: str,
        dilation: int = 1,
        norm: MakeNorm | None = None,
    ) -> None:
        super().__init__({"pooler": Pooler.from_config(head)})
        self.out_channels = in_channels
        for number, channels in enumerate(head.CONV_LAYERS, 1):
            block = conv_block(
                self.out_channels, channels, 3, "he", dilation=dilation, norm=norm, relu=True
            )
            self[f"{prefix}{number}"], self.out_channels = block, channels

    def forward(self, features: list[Tensor], rois: Rois) -> Tensor:
        x = self["pooler"](features, rois)
        for layer in self.values():
            if not hasattr(layer, "scales"):
                x = layer(x)
        return x
