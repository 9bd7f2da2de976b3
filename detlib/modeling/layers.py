"""Building blocks. Activations decide the precision: each layer casts its weights to its input."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from detlib import ops


class Float32Buffers(nn.Module):
    """A module whose buffers follow the model's device but never its dtype."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        def keep_dtype(tensor: Tensor) -> Tensor:
            changed = fn(tensor)
            return changed if changed.dtype == tensor.dtype else tensor.to(changed.device)

        return super()._apply(keep_dtype, recurse)


class FrozenBatchNorm2d(Float32Buffers):
    """Batch norm with fixed statistics and, as upstream, no epsilon."""

    weight: Tensor
    bias: Tensor
    running_mean: Tensor
    running_var: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("weight", torch.ones(channels))
        self.register_buffer("bias", torch.zeros(channels))
        self.register_buffer("running_mean", torch.zeros(channels))
        self.register_buffer("running_var", torch.ones(channels))

    def statistics(self) -> list[Tensor]:
        return [self.weight, self.bias, self.running_mean, self.running_var]

    def forward(self, x: Tensor) -> Tensor:
        return self.normalize(x)

    def normalize(self, x: Tensor) -> Tensor:
        scale, shift = ops.norm_affine(self.statistics())
        return torch.addcmul(shift[:, None, None], x, scale[:, None, None]).to(x.dtype)


class Conv2d(nn.Conv2d):
    """A square convolution that can take in a frozen norm, a residual and a ReLU."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int,
        stride: int = 1,
        padding: int = 0,
        dilation: int = 1,
        groups: int = 1,
        bias: bool = True,
        relu: bool = False,
    ) -> None:
        super().__init__(
            in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias
        )
        # oneDNN's strided 1 x 1 backward overruns its buffer below 16 channels (torch 2.14,
        # AVX-512), so such a layer skips cells itself.
        self.skip = stride if (kernel_size, padding) == (1, 0) and in_channels < 16 else 1
        self.layout = (stride // self.skip, padding, dilation, groups)
        self.relu = relu

    def forward(
        self,
        x: Tensor,
        norm: list[Tensor] | None = None,
        residual: Tensor | None = None,
        extra_bias: Tensor | None = None,
    ) -> Tensor:
        """`norm` is a frozen norm's `statistics()`, and replaces the bias."""
        stride, padding, dilation, groups = self.layout
        weight, bias = self._folded(norm, x.dtype)
        x = self._skipped(x)
        if extra_bias is not None:
            bias = extra_bias if bias is None else bias + extra_bias
        if bias is not None:
            bias = bias.to(x.dtype)
            if self.relu:
                return ops.conv_relu(x, weight, bias, residual, stride, padding, dilation, groups)
        y = F.conv2d(x, weight, bias, stride, padding, dilation, groups)
        if residual is not None:
            y = y + residual
        return F.relu(y) if self.relu else y

    def unbiased(self, x: Tensor, norm: list[Tensor] | None = None) -> tuple[Tensor, Tensor | None]:
        """The bare convolution and its bias, for a later pass to add. Alone, cuDNN's takes one."""
        stride, padding, dilation, groups = self.layout
        weight, bias = self._folded(norm, x.dtype)
        return F.conv2d(self._skipped(x), weight, None, stride, padding, dilation, groups), bias

    def _skipped(self, x: Tensor) -> Tensor:
        return x if self.skip == 1 else x[:, :, :: self.skip, :: self.skip]

    def _folded(
        self, norm: list[Tensor] | None, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor | None]:
        if norm is None:
            return self.weight.to(dtype), self.bias
        weight, bias = ops.fold_norm(self.weight, norm, dtype)
        return weight, bias


class Linear(nn.Linear):
    """A linear layer that also takes [N, C, H, W], flattened channel first as upstream does."""

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight
        if x.dim() == 4 and not x.is_contiguous():
            # Reorder the weight, which is copied by its cast anyway, rather than every ROI.
            weight = weight.view(-1, x.size(1), x.size(2), x.size(3))
            weight = weight.to(dtype=x.dtype, memory_format=torch.channels_last)
            weight, x = weight.permute(0, 2, 3, 1).flatten(1), x.permute(0, 2, 3, 1)
        bias: Tensor | None = self.bias
        if bias is not None:
            bias = bias.to(x.dtype)
        return F.linear(x.flatten(1), weight.to(x.dtype), bias)


def initialise(layer: Any, rule: str | float) -> Any:
    """Zero the bias and draw the weight: "uniform" or "he", or normal with that deviation."""
    if rule == "uniform":
        nn.init.kaiming_uniform_(layer.weight, a=1)
    elif rule == "he":
        nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    else:
        nn.init.normal_(layer.weight, std=float(rule))
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer
