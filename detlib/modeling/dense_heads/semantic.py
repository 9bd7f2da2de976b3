"""Panoptic FPN's semantic head: a class for each pixel."""

from torch import Tensor, nn
from torch.nn import functional as F

from detlib.config import Config
from detlib.modeling.layers import Conv2d, initialise
from detlib.modeling.norms import conv_block, group_norm_maker
from detlib.structures.label_map import IGNORED

_LEVELS = 4  # They are P2 to P5.


def enlarged(x: Tensor, factor: int) -> Tensor:
    """Bilinear. CUDA autocast would return float32."""
    size = [x.size(2) * factor, x.size(3) * factor]
    return F.interpolate(x, size, mode="bilinear").to(x.dtype)


class _Branch(nn.ModuleList):
    """Takes one level to P2's resolution, doubling it after each block."""

    def __init__(self, cfg: Config, in_channels: int, level: int) -> None:
        super().__init__()
        self.doubles, channels = level > 0, cfg.MODEL.PANOPTIC.CONV_DIM
        for _ in range(max(1, level)):
            self.append(conv_block(in_channels, channels, 3, "he", norm=group_norm_maker(cfg)))
            in_channels = channels

    def forward(self, x: Tensor) -> Tensor:
        for block in self:
            x = F.relu(block(x))
            if self.doubles:
                x = enlarged(x, 2)
        return x


class SemanticHead(nn.Module):
    def __init__(self, cfg: Config, in_channels: int) -> None:
        super().__init__()
        settings = cfg.MODEL.PANOPTIC
        self.branches = nn.ModuleList(_Branch(cfg, in_channels, n) for n in range(_LEVELS))
        self.stuff_logits = initialise(Conv2d(settings.CONV_DIM, settings.NUM_CLASSES, 1), "he")
        self.weight, self.ignored = settings.LOSS_WEIGHT, IGNORED

    def forward(self, features: list[Tensor]) -> Tensor:
        """[B, classes, H / 4, W / 4] logits in float32, over the padded images."""
        total: Tensor | None = None
        for level, branch in enumerate(self.branches):
            x = branch(features[level])
            total = x if total is None else total + x
        assert total is not None
        return self.stuff_logits(total).float()

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """`labels` is [B, H, W], and may be smaller than the padded images."""
        logits = enlarged(logits.contiguous(), 4)
        missing = [0, logits.size(3) - labels.size(2), 0, logits.size(2) - labels.size(1)]
        labels = F.pad(labels, missing, value=float(self.ignored)).long()
        errors = F.cross_entropy(logits, labels, ignore_index=self.ignored, reduction="none")
        return self.weight * errors.sum() / (labels != self.ignored).sum().clamp(min=1)
