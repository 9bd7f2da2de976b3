"""Any timm model with feature maps, as the body under a feature pyramid."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from detlib.config import Config
from detlib.errors import DetlibError
from detlib.modeling.backbone.simple_pyramid import ChannelNorm
from detlib.modeling.layers import FrozenBatchNorm2d, scale_and_shift
from detlib.modeling.norms import BatchNorm2d, GroupNorm, group_norm_maker
from detlib.pretrained.timm_models import PREFIX, import_timm

_STRIDES = (4, 8, 16, 32)
_TOKEN_STRIDE = 16
# Models with position embeddings or windows each have their own way to take any image size.
_ANY_SIZE: tuple[dict[str, bool], ...] = (
    {"dynamic_img_size": True},
    {"strict_img_size": False},
    {},
)


class FrozenNormAct(FrozenBatchNorm2d):
    """Takes the place of a batch norm, with its epsilon and, as timm's may have, its activation."""

    def __init__(self, norm: nn.BatchNorm2d) -> None:
        super().__init__(norm.num_features)
        self.eps, self.act = norm.eps, getattr(norm, "act", nn.Identity())
        self.load_state_dict(norm.state_dict(), strict=False)

    def statistics(self) -> list[Tensor]:
        return [self.weight, self.bias, self.running_mean, self.running_var + self.eps]

    def forward(self, x: Tensor) -> Tensor:
        return self.act(scale_and_shift(x, self.statistics()))


class TrainedNormAct(BatchNorm2d):
    """The same, for a norm that trains."""

    def __init__(self, norm: nn.BatchNorm2d) -> None:
        super().__init__(norm.num_features, norm.eps)
        self.act = getattr(norm, "act", nn.Identity())
        self.load_state_dict(norm.state_dict(), strict=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.act(self.normalize(x))


class GroupNormAct(GroupNorm):
    """The same, for group norm."""

    def __init__(self, norm: nn.BatchNorm2d, like: Any) -> None:
        super().__init__(like.num_groups, norm.num_features, like.eps)
        self.act = getattr(norm, "act", nn.Identity())
        self.requires_grad_(norm.weight.requires_grad)

    def forward(self, x: Tensor) -> Tensor:
        return self.act(self.normalize(x))


class TimmBody(nn.Module):
    """Maps at strides 4 to 32; one that the model lacks is resampled from its nearest.

    A plain vision transformer has all its maps at one stride. Under the simple pyramid it gives
    only its last, and sees the image resized so that a patch covers 16 pixels.
    """

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        settings = cfg.MODEL.BACKBONE
        name = settings.CONV_BODY.removeprefix(PREFIX)
        self.model = _create(name)
        strides, channels = self.model.feature_info.reduction(), self.model.feature_info.channels()
        self.simple = len(set(strides)) == 1 and settings.PYRAMID == "auto"
        self.patch = strides[-1] if self.simple else _TOKEN_STRIDE
        if self.simple:
            self.strides, self.sources = [_TOKEN_STRIDE], [len(strides) - 1]
        else:
            self.strides = list(_STRIDES)
            self.sources = [_nearest(strides, wanted) for wanted in _STRIDES]
        self.stage_channels = [channels[source] for source in self.sources]
        self.channels_last = "NHWC" in str(getattr(self.model, "output_fmt", ""))
        # A transformer's last map has not been through its final norm, and has huge outliers.
        self.norm = ChannelNorm(channels[-1]) if self.simple else None

        frozen_stride = 2**settings.FREEZE_CONV_BODY_AT if settings.FREEZE_CONV_BODY_AT else 0
        self._freeze(name, [i for i, stride in enumerate(strides) if stride <= frozen_stride])
        for parent in list(self.model.modules()):
            for key, child in parent.named_children():
                if isinstance(child, nn.BatchNorm2d):
                    parent.add_module(key, _replacement(cfg, child))

    def forward(self, images: Tensor) -> list[Tensor]:
        maps, outputs = self.model(self._fitted(images)), []
        for stride, source in zip(self.strides, self.sources):  # noqa: B905  (not in TorchScript)
            x = maps[source].permute(0, 3, 1, 2) if self.channels_last else maps[source]
            size = [images.size(2) // stride, images.size(3) // stride]
            if x.size(2) != size[0] or x.size(3) != size[1]:
                x = F.interpolate(x, size, mode="bilinear")
            if self.norm is not None:
                x = self.norm(x)
            outputs.append(x.to(images.dtype).contiguous(memory_format=torch.channels_last))
        return outputs

    def _fitted(self, images: Tensor) -> Tensor:
        if self.patch == 16:
            return images
        size = [images.size(2) // 16 * self.patch, images.size(3) // 16 * self.patch]
        return F.interpolate(images, size, mode="bilinear").to(images.dtype)

    def _freeze(self, name: str, early: list[int]) -> None:
        """Freeze what the `early` maps depend on, and what no map does."""
        parameters = list(self.model.parameters())
        self.model.eval()
        try:
            with torch.no_grad():
                self.model(self._fitted(torch.zeros(1, 3, 160, 224)))
            maps = self.model(self._fitted(torch.zeros(1, 3, 128, 96)))
        except (AssertionError, RuntimeError, ValueError) as error:
            reason = str(error).strip().partition("\n")[0]
            raise DetlibError(
                f"{PREFIX}{name} cannot be a backbone: it does not take images of any size that "
                f"is a multiple of 32 ({reason}). ResNets, ConvNeXts, Swins and plain ViTs do."
            ) from error
        self.model.train()

        def reached(indices: list[int]) -> list[bool]:
            if not indices:
                return [False] * len(parameters)
            total = torch.stack([maps[index].sum() for index in indices]).sum()
            gradients = torch.autograd.grad(total, parameters, retain_graph=True, allow_unused=True)
            return [gradient is not None for gradient in gradients]

        for parameter, frozen, used in zip(
            parameters, reached(early), reached(self.sources), strict=True
        ):
            parameter.requires_grad_(used and not frozen)


def _nearest(strides: list[int], wanted: int) -> int:
    """The index of the last map among those whose stride is nearest to `wanted`."""
    return min(reversed(range(len(strides))), key=lambda i: abs(math.log(strides[i] / wanted)))


def _replacement(cfg: Config, norm: nn.BatchNorm2d) -> nn.Module:
    if cfg.MODEL.BACKBONE.NORM == "group":
        return GroupNormAct(norm, group_norm_maker(cfg)(norm.num_features))
    if cfg.MODEL.BACKBONE.NORM == "batch" and norm.affine and norm.weight.requires_grad:
        return TrainedNormAct(norm)
    return FrozenNormAct(norm)


def _create(name: str) -> Any:
    timm = import_timm(name)
    for options in _ANY_SIZE:
        try:
            return timm.create_model(name, features_only=True, **options)
        except TypeError:  # This model does not know that option.
            continue
        except (AssertionError, AttributeError, RuntimeError, ValueError) as error:
            raise DetlibError(f"timm cannot build {name} with feature maps: {error}") from error
    raise DetlibError(f"timm cannot build {name} with feature maps.")
