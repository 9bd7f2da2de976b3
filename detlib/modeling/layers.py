"""Building blocks. Activations decide the precision: each layer casts its weights to its input."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from detlib import ops
from detlib.ops.dispatch import use_kernel
from detlib.utils.constants import constant


def keeping_dtype(change: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """What moving or casting a model does to a tensor, less any change of dtype."""

    def apply(tensor: Tensor) -> Tensor:
        changed = change(tensor)
        return changed if changed.dtype == tensor.dtype else tensor.to(changed.device)

    return apply


def scale_and_shift(x: Tensor, statistics: list[Tensor]) -> Tensor:
    """Batch norm with a given weight, bias, mean and variance."""
    scale, shift = ops.norm_affine(statistics)
    return torch.addcmul(shift[:, None, None], x, scale[:, None, None]).to(x.dtype)


def from_weights(
    owner: nn.Module, layers: list[Any], norm: list[Tensor] | None, compute: Any, *arguments: Any
) -> Any:
    """`compute(*arguments)`, which reads the weights of `layers` and `norm`, once for inference."""
    if owner.training or torch.compiler.is_compiling():
        return compute(*arguments)
    sources = [x for layer in layers for x in (layer.weight, layer.bias) if x is not None]
    name = compute.__name__, *(str(x) for x in arguments if x is not norm), norm is None
    return constant(owner, name, [*sources, *(norm or ())], lambda: compute(*arguments))


class Float32Buffers(nn.Module):
    """A module whose buffers follow the model's device but never its dtype."""

    constant_buffers = True  # A strategy need not put them back after a skipped step.

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        return super()._apply(keeping_dtype(fn), recurse)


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
        return scale_and_shift(x, self.statistics())


class Conv2d(nn.Conv2d):
    """A square convolution. The block around it may hand it more work, to do in the same pass."""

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
    ) -> None:
        super().__init__(
            in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias
        )
        # oneDNN's strided 1 x 1 backward overruns its buffer below 16 channels (torch 2.14,
        # AVX-512), so such a layer skips cells itself.
        self.skip = stride if (kernel_size, padding) == (1, 0) and in_channels < 16 else 1
        self.layout = (stride // self.skip, padding, dilation, groups)

    def forward(
        self,
        x: Tensor,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        residual: Tensor | None = None,
        relu: bool = False,
    ) -> Tensor:
        """With a `weight`, it and `bias` stand in for the layer's own; see `folded`."""
        is_fused = relu or weight is not None
        if weight is None:
            weight, bias = self.folded(None, x.dtype)
        if self.skip > 1:
            x = x[:, :, :: self.skip, :: self.skip]
        if not torch.jit.is_scripting():
            if self.runs_in_8_bits():
                return vars(self)["int8"](self, x, weight, bias, residual, relu, is_fused)
        return self.convolve(x, weight, bias, residual, relu)

    @torch.jit.unused
    def runs_in_8_bits(self) -> bool:
        return hasattr(self, "int8") and vars(self)["int8"].is_active()

    def convolve(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, relu: bool
    ) -> Tensor:
        stride, padding, dilation, groups = self.layout
        if bias is not None:
            bias = bias.to(x.dtype)
            if relu:
                return ops.conv_relu(x, weight, bias, residual, stride, padding, dilation, groups)
        y = ops.conv(x, weight, bias, stride, padding, dilation, groups)
        if residual is not None:
            y = y + residual
        return F.relu(y) if relu else y

    def leaving_bias(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """The output, and the bias if that is still to be added: cuDNN would take a pass for it."""
        weight, bias = self.folded(None, x.dtype)
        if use_kernel(x):
            return self.forward(x, weight), bias
        return self.forward(x, weight, bias), None

    def folded(self, norm: list[Tensor] | None, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
        """The weight in `dtype` and the bias, with a frozen norm's `statistics()` folded in."""
        if not torch.jit.is_scripting():
            if self.runs_in_8_bits():  # Such a layer rounds its weight itself.
                dtype = torch.float32
            return from_weights(self, [self], norm, self._fold, norm, dtype)
        return self._fold(norm, dtype)

    def _fold(self, norm: list[Tensor] | None, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
        bias = self.bias
        if norm is not None:
            weight, bias = ops.fold_norm(self.weight, norm, dtype)
            return weight, bias
        if bias is not None and not self.training:  # In training, a kernel may take it as it is.
            bias = bias.to(dtype)
        return self.weight.to(dtype), bias


class Linear(nn.Linear):
    """A linear layer that also takes [N, C, H, W], flattened channel first as upstream does."""

    def forward(self, x: Tensor) -> Tensor:
        maps = [0]
        if x.dim() == 4 and not x.is_contiguous():
            maps, x = list(x.shape[1:]), x.permute(0, 2, 3, 1)
        weight, bias = self.prepared(maps, x.dtype)
        return F.linear(x.flatten(1), weight, bias)

    def prepared(self, maps: list[int], dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
        """The weight and bias in `dtype`; for channels-last input if `maps` is its C, H and W."""
        if not torch.jit.is_scripting():
            return from_weights(self, [self], None, self._prepare, maps, dtype)
        return self._prepare(maps, dtype)

    def _prepare(self, maps: list[int], dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
        weight = self.weight
        if len(maps) == 3:
            # Reorder the weight, which is copied by its cast anyway, rather than every ROI.
            weight = weight.view(-1, maps[0], maps[1], maps[2])
            weight = weight.to(dtype=dtype, memory_format=torch.channels_last)
            weight = weight.permute(0, 2, 3, 1).flatten(1)
        bias: Tensor | None = self.bias
        if bias is not None:
            bias = bias.to(dtype)
        return weight.to(dtype), bias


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
