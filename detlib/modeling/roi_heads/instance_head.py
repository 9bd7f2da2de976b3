"""Heads that say more about each object that the box head finds."""

from typing import Any

import torch
from torch import Tensor, nn

from detlib.config import Config
from detlib.modeling import registry
from detlib.modeling.layers import Float32Buffers
from detlib.modeling.sampler import Samples
from detlib.structures import Rois, RoiTargets, Targets


class InstanceHead(nn.Module):
    """Subclasses give `losses` and `forward`. Both get N ROIs, of which some may be padding."""

    def trains_on(self, samples: Samples, targets: Targets) -> Tensor:
        """Which of the [B, S] samples `losses` gets. They must be among the positive ones."""
        return samples.positive

    def losses(self, features: list[Tensor], rois: Rois, targets: RoiTargets) -> dict[str, Tensor]:
        """Float32 scalars, to which rows that are not `rois.valid` must add nothing."""
        raise NotImplementedError

    def forward(self, features: list[Tensor], rois: Rois, labels: Tensor) -> dict[str, Tensor]:
        """[N, ...] values by name. Those other than "masks" and "keypoints" become fields."""
        raise NotImplementedError


class SkippedClasses(Float32Buffers):
    """Zeroes a head's output for the classes whose training objects had no label for it."""

    kept: Tensor

    def __init__(self, cfg: Config, section: Config) -> None:
        super().__init__()
        names = cfg.MODEL.CLASS_NAMES
        kept = [True, *(name not in section.SKIPPED_CLASSES for name in names)]
        self.skips_any = not all(kept)
        self.register_buffer("kept", torch.tensor(kept), persistent=False)

    def forward(self, values: Tensor, labels: Tensor) -> Tensor:
        if self.skips_any:
            values = values * self.kept.index_select(0, labels)[:, None, None]
        return values


def build_extractor(
    cfg: Config, section: Config, extractors: registry.Parts, in_channels: int
) -> Any:
    """A head's feature extractor. `RoiHeads` puts the box head's in place of a shared one."""
    if section.SHARE_BOX_FEATURE_EXTRACTOR:
        build = registry.ROI_BOX_FEATURE_EXTRACTORS[cfg.MODEL.ROI_BOX_HEAD.FEATURE_EXTRACTOR]
        with torch.random.fork_rng([]):  # This copy only tells its `out_channels`.
            return build(cfg, in_channels)
    return extractors[section.FEATURE_EXTRACTOR](cfg, in_channels)
