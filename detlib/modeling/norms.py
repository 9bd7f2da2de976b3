"""The norms that train, and convolution blocks that may use one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from detlib import distributed
from detlib.config import Config
from detlib.errors import DetlibError
from detlib.modeling.layers import (
    Conv2d,
    FrozenBatchNorm2d,
    initialise,
    keeping_dtype,
    scale_and_shift,
)

MakeNorm = Callable[[int], nn.Module]


class GroupNorm(nn.GroupNorm):
    """Keeps its input's dtype. CUDA autocast would run `F.group_norm` on a float32 copy."""

    def forward(self, x: Tensor) -> Tensor:
        return self.normalize(x)

    def normalize(self, x: Tensor) -> Tensor:
        weight, bias = self.weight.to(x.dtype), self.bias.to(x.dtype)
        cells = x.size(2) * x.size(3) if x.dim() == 4 else 1
        y = torch.native_group_norm(
            x.contiguous(), weight, bias, x.size(0), x.size(1), cells, self.num_groups, self.eps
        )[0]
        return y.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else y


def group_norm_maker(cfg: Config) -> MakeNorm:
    settings = cfg.MODEL.GROUP_NORM
    size, groups = settings.DIM_PER_GP, settings.NUM_GROUPS

    def make(channels: int) -> nn.Module:
        if (size > 0) == (groups > 0):
            raise DetlibError(
                "Set one of MODEL.GROUP_NORM's DIM_PER_GP and NUM_GROUPS, and the other to -1."
            )
        if channels % max(size, groups):
            raise DetlibError(
                f"MODEL.GROUP_NORM cannot divide {channels} channels by {max(size, groups)}."
            )
        return GroupNorm(groups if groups > 0 else channels // size, channels, settings.EPSILON)

    return make


class BatchNorm2d(nn.BatchNorm2d):
    """Trainable batch norm in float32. The training step sets `synchronised` under torchrun."""

    momentum: float

    def __init__(self, channels: int, eps: float = 1e-5) -> None:
        super().__init__(channels, eps)
        self.synchronised = False

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        return super()._apply(keeping_dtype(fn), recurse)

    def forward(self, x: Tensor) -> Tensor:
        return self.normalize(x)

    def normalize(self, x: Tensor) -> Tensor:
        batches = self.num_batches_tracked
        if self.training and batches is not None:
            batches.add_(1)
        if self.training and self.synchronised:
            return self._normalize_over_processes(x)
        mean, variance = self.running_mean, self.running_var
        return F.batch_norm(
            x, mean, variance, self.weight, self.bias, self.training, self.momentum, self.eps
        )

    @torch.jit.ignore
    def _normalize_over_processes(self, x: Tensor) -> Tensor:
        """torch's SyncBatchNorm does the same, but only on GPUs and not under TorchScript."""
        running_mean, running_var, momentum = self.running_mean, self.running_var, self.momentum
        assert running_mean is not None and running_var is not None
        count = x.numel() // x.size(1)
        own_variance, own_mean = torch.var_mean(x.float(), (0, 2, 3), correction=0)
        own_mean = own_mean.double()  # The variance will be a difference of large squares.
        sums = torch.stack([torch.ones_like(own_mean), own_mean, own_variance + own_mean**2])
        counts, total, squares = distributed.sum_with_gradient(sums * count)
        mean = total / counts
        variance = squares / counts - mean**2
        with torch.no_grad():
            running_mean.lerp_(mean.float(), momentum)
            running_var.lerp_((variance * counts / (counts - 1)).float(), momentum)
        statistics = [self.weight, self.bias, mean.float(), variance.float() + self.eps]
        return scale_and_shift(x, statistics)


def backbone_norm_maker(cfg: Config, trained: bool) -> MakeNorm:
    """What `MODEL.BACKBONE.NORM` means for a stage. One that is not `trained` keeps its means."""
    if cfg.MODEL.BACKBONE.NORM == "group":
        return group_norm_maker(cfg)
    if cfg.MODEL.BACKBONE.NORM == "batch" and trained:
        return BatchNorm2d
    return FrozenBatchNorm2d


def conv_block(
    inputs: int,
    outputs: int,
    size: int,
    rule: str | float,
    *,
    dilation: int = 1,
    norm: MakeNorm | None = None,
) -> nn.Module:
    """A size-keeping convolution, initialised by `rule`. With a norm it has no bias."""
    padding = dilation * (size // 2)
    conv = initialise(Conv2d(inputs, outputs, size, 1, padding, dilation, bias=norm is None), rule)
    return conv if norm is None else nn.Sequential(conv, norm(outputs))
