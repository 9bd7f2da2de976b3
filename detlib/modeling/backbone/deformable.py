"""Deformable convolution, on torchvision's operator."""

import torch
import torchvision  # noqa: F401  (registers torch.ops.torchvision)
from torch import Tensor, nn
from torch.nn import functional as F

from detlib.modeling.layers import Conv2d, initialise


class DeformableConv2d(Conv2d):
    """Sampling positions are geometry, so it computes in float32 and returns its input's dtype."""

    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        offsets: Tensor,
        mask: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
    ) -> Tensor:
        """With a `weight`, it stands in for the layer's own."""
        if weight is None:
            weight = self.weight.float()
        if bias is None:
            bias = weight.new_zeros([weight.size(0)])
        if torch.jit.is_scripting():
            y = self._deform(x.float(), offsets, mask, weight, bias)
        else:
            y = self._without_autocast(x.float(), offsets, mask, weight, bias)
        return y.to(dtype=x.dtype, memory_format=torch.channels_last)

    @torch.jit.unused
    def _without_autocast(
        self, x: Tensor, offsets: Tensor, mask: Tensor | None, weight: Tensor, bias: Tensor
    ) -> Tensor:
        """On a CPU, autocast would reach the matrix product inside the operator, and break it."""
        with torch.autocast(x.device.type, enabled=False):
            return self._deform(x, offsets, mask, weight, bias)

    def _deform(
        self, x: Tensor, offsets: Tensor, mask: Tensor | None, weight: Tensor, bias: Tensor
    ) -> Tensor:
        stride, padding, dilation, groups = self.layout
        modulated = mask is not None
        if mask is None:
            mask = x.new_zeros([x.size(0), 1])
        return torch.ops.torchvision.deform_conv2d(
            x.contiguous(), weight.contiguous(), offsets.contiguous(), mask.contiguous(), bias,
            stride, stride, padding, padding, dilation, dilation, groups, offsets.size(1) // 18,
            modulated,
        )  # fmt: skip


class DFConv2d(nn.Module):
    """A 3 x 3 convolution whose taps move, and if `modulated` are weighted, as `offset` says."""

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
    ) -> None:
        super().__init__()
        self.moves, self.modulated = 18 * deformable_groups, modulated
        predictions = (27 if modulated else 18) * deformable_groups
        offset = Conv2d(inputs, predictions, 3, stride, dilation, dilation)
        self.offset = initialise(offset, "uniform")
        self.conv = DeformableConv2d(inputs, outputs, 3, stride, dilation, dilation, groups, False)
        nn.init.uniform_(self.conv.weight, -((9 * inputs) ** -0.5), (9 * inputs) ** -0.5)

    def folded(self, norm: list[Tensor] | None, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
        return self.conv.folded(norm, torch.float32)

    def forward(
        self,
        x: Tensor,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        relu: bool = False,
    ) -> Tensor:
        predicted = self.offset(x).float()
        mask = predicted[:, self.moves :].sigmoid() if self.modulated else None
        y = self.conv(x, predicted[:, : self.moves], mask, weight, bias)
        return F.relu(y) if relu else y
