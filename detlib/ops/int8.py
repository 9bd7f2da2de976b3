"""Convolutions on 8-bit integers: oneDNN runs them, and an ONNX export spells them out."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils._pytree import tree_map_only

from detlib.ops.cpu_conv import size_class
from detlib.utils.constants import derived


class Grid(NamedTuple):
    """The 256 values `(integer - zero) * scale`."""

    scale: float
    zero: int

    @classmethod
    def spanning(cls, low: float, high: float) -> "Grid":
        low, high = min(low, 0.0), max(high, 1e-6)
        scale = (high - low) / 255
        return cls(scale, round(-low / scale))


class Quantised(Tensor):
    """A float tensor that is held as integers, until any op but `convolve` reads it."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    integers: Tensor | None
    grid: Grid
    floats: Tensor | None

    def __new__(cls, integers: Tensor, grid: Grid, dtype: torch.dtype) -> "Quantised":
        self = Tensor._make_wrapper_subclass(cls, integers.shape, integers.stride(), dtype=dtype)
        self.integers, self.grid, self.floats = integers, grid, None
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        def as_floats(x: Quantised) -> Tensor:
            if x.floats is None:
                assert x.integers is not None
                x.floats = x.integers.to(x.dtype)
                if x.grid.zero:
                    x.floats.sub_(x.grid.zero)
                x.floats.mul_(x.grid.scale)
            if func._schema.is_mutable:
                x.integers = None
            return x.floats

        args, kwargs = tree_map_only(Quantised, as_floats, (args, kwargs or {}))
        return func(*args, **kwargs)


def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    layout: tuple[int, ...],
    relu: bool,
    grids: dict[str, Grid],
    float_output: bool,
) -> Tensor:
    """`weight` is float32. `grids` has the `input`, and any `residual` and `output`."""
    stride, padding, dilation, groups = layout
    geometry = [stride] * 2, [padding] * 2, [dilation] * 2, groups
    integers, grid = _integers(x, grids["input"])

    def pack() -> tuple[Tensor, Tensor, Tensor]:
        # Without VNNI, a processor adds pairs of products in 16 bits, where 8-bit ones overflow.
        rounded, scales = _quantise_weight(weight, 127 if torch.cpu._is_vnni_supported() else 63)
        packed = torch.ops.onednn.qconv_prepack(rounded, scales, *grid, *geometry, list(x.shape))
        return packed, scales, torch.zeros_like(scales, dtype=torch.int64)

    inputs = integers, *grid, *derived(weight, f"int8 {size_class(x)}", pack)
    bias, ending = None if bias is None else bias.float(), "relu" if relu else "none"
    fused = torch.ops.onednn.qconv2d_pointwise
    if float_output and residual is None:
        return fused(*inputs, bias, *geometry, 1.0, 0, x.dtype, ending, [], None)
    settings = bias, *geometry, *grids["output"], None
    if residual is None:
        output = fused(*inputs, *settings, ending, [], None)
    else:
        summand, own = _integers(residual, grids["residual"])
        # oneDNN writes the sum over the residual.
        output = fused.binary(*inputs, summand.clone(), *settings, *own, "sum", 1, ending, [], None)
    return Quantised(output, grids["output"], x.dtype)


def doubled(x: Any) -> Tensor:
    """`x` at twice its size, by nearest neighbours, and in integers if it was."""
    if not isinstance(x, Quantised) or x.integers is None:
        return F.interpolate(x, scale_factor=2.0)
    batch, channels, height, width = x.shape
    cells = x.integers.permute(0, 2, 3, 1)[:, :, None, :, None].expand(-1, -1, 2, -1, 2, -1)
    cells = cells.reshape(batch, 2 * height, 2 * width, channels)
    return Quantised(cells.permute(0, 3, 1, 2), x.grid, x.dtype)


def _integers(x: Tensor, grid: Grid) -> tuple[Tensor, Grid]:
    if isinstance(x, Quantised) and x.integers is not None:
        return x.integers, x.grid
    steps = torch.add(torch.tensor(grid.zero, dtype=x.dtype), x, alpha=1 / grid.scale)
    return steps.round_().clamp_(0, 255).to(torch.uint8, memory_format=torch.channels_last), grid


def _quantise_weight(weight: Tensor, largest: int) -> tuple[Tensor, Tensor]:
    """With a scale for each output channel."""
    scales = weight.abs().amax((1, 2, 3)).clamp(min=1e-12) / largest
    return (weight / scales[:, None, None, None]).round().to(torch.int8).contiguous(), scales


def onnx_weight(weight: Tensor) -> tuple[Tensor, Tensor]:
    """What `onnx_convolve` takes. The file may meet a processor without VNNI, as above."""
    return _quantise_weight(weight, 63)


def onnx_convolve(
    x: Tensor,
    weight: tuple[Tensor, Tensor],
    bias: Tensor | None,
    residual: Tensor | None,
    layout: tuple[int, ...],
    relu: bool,
    grids: dict[str, Grid],
) -> Tensor:
    """Float ops between QuantizeLinear and DequantizeLinear, which a runtime fuses."""
    x = _on_grid(x, grids["input"])
    rounded, scales = weight
    if bias is not None:
        bias_scales = scales * x.grid.scale  # type: ignore[attr-defined]
        whole = (bias / bias_scales).round().clamp(-(2**30), 2**30).int()
        bias = _onnx("DequantizeLinear", [whole, bias_scales], torch.float32, axis=0)
    zeros = torch.zeros_like(scales, dtype=torch.int8)
    floats = _onnx("DequantizeLinear", [rounded, scales, zeros], torch.float32, axis=0)
    y = F.conv2d(x, floats, bias, *layout)
    if residual is not None:
        y = _on_grid(y, grids["summand"]) + _on_grid(residual, grids["residual"])
    if "output" in grids:  # After a ReLU the grid starts at 0, so rounding to it is the ReLU.
        return _on_grid(y, grids["output"])
    return F.relu(y) if relu else y


def _on_grid(x: Any, grid: Grid) -> Tensor:
    if hasattr(x, "grid"):
        return x
    numbers = [torch.tensor(grid.scale), torch.tensor(grid.zero, dtype=torch.uint8)]
    integers = _onnx("QuantizeLinear", [x, *numbers], torch.uint8)
    x = _onnx("DequantizeLinear", [integers, *numbers], torch.float32)
    x.grid = grid
    return x


def _onnx(name: str, inputs: list[Tensor], dtype: torch.dtype, **attributes: Any) -> Any:
    return torch.onnx.ops.symbolic(name, inputs, attributes, dtype=dtype, shape=inputs[0].shape)
