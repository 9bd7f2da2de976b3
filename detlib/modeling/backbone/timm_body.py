"""Any timm model with feature maps, as the body under a feature pyramid."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from detlib.errors import DetlibError
from detlib.modeling.layers import FrozenBatchNorm2d
from detlib.pretrained.timm_models import import_timm

_STRIDES = (4, 8, 16, 32)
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
        return self.act(self.normalize(x))


class TimmBody(nn.Module):
    """Maps at strides 4 to 32. One that the model lacks is resampled from its nearest."""

    def __init__(self, name: str, freeze_at: int) -> None:
        super().__init__()
        self.model = _create(name)
        for parent in list(self.model.modules()):
            for key, child in parent.named_children():
                if isinstance(child, nn.BatchNorm2d):
                    parent.add_module(key, FrozenNormAct(child))
        strides, channels = self.model.feature_info.reduction(), self.model.feature_info.channels()
        self.sources = [
            min(reversed(range(len(strides))), key=lambda i: abs(math.log(strides[i] / wanted)))
            for wanted in _STRIDES
        ]
        self.stage_channels = [channels[source] for source in self.sources]
        self.channels_last = "NHWC" in str(getattr(self.model, "output_fmt", ""))
        self._freeze(
            [i for i, stride in enumerate(strides) if freeze_at and stride <= 2**freeze_at]
        )

    def forward(self, images: Tensor) -> list[Tensor]:
        maps, outputs = self.model(images), []
        for level, source in enumerate(self.sources):
            x = maps[source].permute(0, 3, 1, 2) if self.channels_last else maps[source]
            size = [images.size(2) // (4 << level), images.size(3) // (4 << level)]
            if x.size(2) != size[0] or x.size(3) != size[1]:
                x = F.interpolate(x, size, mode="bilinear")
            outputs.append(x.to(images.dtype).contiguous(memory_format=torch.channels_last))
        return outputs

    def _freeze(self, early: list[int]) -> None:
        """Freeze what the `early` maps depend on, and what no map does."""
        parameters = list(self.model.parameters())
        maps = self.model.eval()(torch.zeros(1, 3, 256, 256))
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


def _create(name: str) -> Any:
    timm = import_timm(name)
    for options in _ANY_SIZE:
        try:
            return timm.create_model(name, features_only=True, **options)
        except TypeError:
            continue
        except RuntimeError as error:
            raise DetlibError(f"timm cannot build {name} with feature maps: {error}") from error
    raise DetlibError(f"timm cannot build {name} with feature maps.")
