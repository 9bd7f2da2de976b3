"""Deformable convolution, on torchvision's operator."""

import torch
import torchvision  # noqa: F401  (registers torch.ops.torchvision)
from torch import Tensor, nn
from torch.nn import functional as F

from detlib import ops
from detlib.modeling.layers import Conv2d, initialise


class DFConv2d(nn.Module):
    """A 3 x 3 convolution whose taps move, and if `modulated` are weighted, as `offset` predicts.

    Sampling positions are geometry, so it computes in float32 and returns its input's dtype.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        stride: int = 1,
        dilation: int = 1,
        groups: int = 1,
        *,
        modulated: bool = True,
        deformable_groups: int = 1,
        relu: bool = False,
    ) -> None:
        super().__init__()
        taps = 9 * deformable_groups
        offset = Conv2d(inputs, taps * (2 + modulated), 3, stride, dilation, dilation)
        self.offset = initialise(offset, "uniform")
        self.conv = Conv2d(inputs, outputs, 3, stride, dilation, dilation, groups, bias=False)
        nn.init.uniform_(self.conv.weight, -((9 * inputs) ** -0.5), (9 * inputs) ** -0.5)
        self.modulated, self.deformable_groups, self.relu = modulated, deformable_groups, relu

    def forward(self, x: Tensor, norm: list[Tensor] | None = None) -> Tensor:
        offsets, weight = self.offset(x).float(), self.conv.weight.float()
        bias = weight.new_zeros([weight.size(0)])
        if norm is not None:
            weight, bias = ops.fold_norm(weight, norm, torch.float32)
        if torch.jit.is_scripting():
            y = self._deform(x.float(), weight, bias, offsets)
        else:
            y = self._without_autocast(x.float(), weight, bias, offsets)
        y = y.to(dtype=x.dtype, memory_format=torch.channels_last)
        return F.relu(y) if self.relu else y

    @torch.jit.unused
    def _without_autocast(self, x: Tensor, weight: Tensor, bias: Tensor, offsets: Tensor) -> Tensor:
        """On a CPU, autocast would reach the matrix product inside the operator, and break it."""
        with torch.autocast(x.device.type, enabled=False):
            return self._deform(x, weight, bias, offsets)

    def _deform(self, x: Tensor, weight: Tensor, bias: Tensor, offsets: Tensor) -> Tensor:
        stride, padding, dilation, groups = self.conv.layout
        moves = 18 * self.deformable_groups
        mask = offsets[:, moves:].sigmoid() if self.modulated else x.new_zeros([x.size(0), 1])
        return torch.ops.torchvision.deform_conv2d(
            x.contiguous(), weight.contiguous(), offsets[:, :moves].contiguous(), mask.contiguous(),
            bias, stride, stride, padding, padding, dilation, dilation, groups,
            self.deformable_groups, self.modulated,
        )  # fmt: skip
