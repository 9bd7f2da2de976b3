"""Convolutions on a CPU: fused and prepacked by oneDNN, or by Winograd's method."""

import functools

import torch
from torch import Tensor

from detlib.ops import winograd
from detlib.utils.constants import derived
from detlib.utils.devices import onednn_dtypes

Layout = tuple[int, ...]  # The stride, the padding, the dilation and the groups.


def can_run(x: Tensor) -> bool:
    recasts = torch.is_autocast_enabled("cpu") and x.dtype != torch.get_autocast_dtype("cpu")
    return x.dtype in onednn_dtypes() and x.numel() > 0 and not recasts


def size_class(x: Tensor) -> int:
    """oneDNN's best layout for a weight depends on the input's size. It converts any other layout
    on each call, so a weight is packed once for each doubling of the area.
    """
    return (x.size(2) * x.size(3)).bit_length()


def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    layout: Layout,
    relu: bool,
) -> Tensor:
    """For inputs that `can_run`. The result is channels-last."""
    if residual is None and winograd.suits(x, weight, layout):
        transformed = derived(weight, "winograd", lambda: winograd.transform_weight(weight))
        return winograd.convolve(x, transformed, bias, relu)
    x = x.contiguous(memory_format=torch.channels_last)
    stride, padding, dilation, groups = layout
    geometry = [padding] * 2, [stride] * 2, [dilation] * 2, groups
    if hasattr(weight, "derived"):
        pack = functools.partial(torch.ops.mkldnn._reorder_convolution_weight, weight, *geometry)
        weight = derived(weight, f"packed {size_class(x)}", lambda: pack(list(x.shape)))
    fused, ending = torch.ops.mkldnn._convolution_pointwise, "relu" if relu else "none"
    if residual is None:
        return fused(x, weight, bias, *geometry, ending, [], None)
    # oneDNN fuses no sum with groups, and torch's stand-in takes only float32. With maps of a
    # single cell, torch 2.11 may fail.
    if groups > 1 or residual.shape[2:] == (1, 1):
        summed = fused(x, weight, bias, *geometry, "none", [], None).add_(residual)
        return summed.relu_() if relu else summed
    residual = residual.contiguous(memory_format=torch.channels_last)
    return fused.binary(x, residual, weight, bias, *geometry, "add", None, ending, [], None)
