"""The feature extractor that masks and keypoints both use."""

from torch import Tensor, nn
from torch.nn import functional as F

from detlib.config import Config
from detlib.modeling.fusion import Fusing, is_untouched
from detlib.modeling.layers import Conv2d
from detlib.modeling.norms import MakeNorm, conv_block
from detlib.modeling.roi_heads.pooler import Pooler
from detlib.structures import Rois


class ConvExtractor(Fusing, nn.ModuleDict):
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
            block = conv_block(self.out_channels, channels, 3, "he", dilation=dilation, norm=norm)
            self[f"{prefix}{number}"], self.out_channels = block, channels

    def can_fuse(self) -> bool:
        return all(is_untouched(x, Conv2d) for name, x in self.items() if name != "pooler")

    def forward(self, features: list[Tensor], rois: Rois) -> Tensor:
        x = self["pooler"](features, rois)
        for layer in self.values():
            if not hasattr(layer, "scales"):  # Only the pooler has them.
                if self.fused:  # noqa: SIM108  (TorchScript would compile both sides)
                    x = layer(x, relu=True)
                else:
                    x = F.relu(layer(x))
        return x
