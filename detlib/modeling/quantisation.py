"""Which convolutions run in 8 bits, and the ranges of values that each one meets."""

from typing import Any

import torch
from torch import Tensor, nn

from detlib.errors import DetlibError
from detlib.modeling.layers import Conv2d
from detlib.ops import int8

Ranges = dict[str, tuple[float, float]]

_FEWEST_CHANNELS = 8  # A stem gains nothing, and its input is the most sensitive.
_OUTLIERS = 1e-5  # This share of the values, at each end, is clipped.
# These layers give scores, boxes or sampling places, which must not be rounded.
_PREDICTORS = ("cls_logits", "bbox_pred", "mask_fcn_logits", "stuff_logits", "offset")


class Int8Layer:
    """Does the work of one `Conv2d`. While `observing`, it does so in floats."""

    def __init__(self, name: str) -> None:
        self.ranges: Ranges | None = None
        self.observing = False
        self._is_predictor = name.rpartition(".")[2] in _PREDICTORS

    def is_active(self) -> bool:
        """A layer that calibration never reached stays as it was."""
        if self.ranges is None:
            raise DetlibError("This model has no int8 scales. `detlib calibrate` measures them.")
        return self.observing or bool(self.ranges)

    def __call__(
        self,
        layer: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        residual: Tensor | None,
        relu: bool,
        is_fused: bool,
    ) -> Tensor:
        """A block that is not fused, such as one with a hook, gets floats back."""
        assert self.ranges is not None
        rounds = is_fused and not self._is_predictor
        if self.observing:
            y = layer.convolve(x, weight.to(x.dtype), bias, None, False)
            seen = {"input": x}
            if residual is not None:
                seen |= {"summand": y, "residual": residual}
                y = y + residual
            y = y.relu() if relu else y
            self._observe(seen | {"output": y} if rounds else seen)
            return y
        grids = {key: int8.Grid.spanning(*ends) for key, ends in self.ranges.items()}
        if torch.onnx.is_in_onnx_export():
            rounded = layer.int8_weight, layer.int8_scales
            return int8.onnx_convolve(x, rounded, bias, residual, layer.layout, relu, grids)
        if not x.numel():
            return layer.convolve(x, weight.to(x.dtype), bias, residual, relu)
        floats = not (rounds and "output" in grids)
        return int8.convolve(x, weight, bias, residual, layer.layout, relu, grids, floats)

    def _observe(self, tensors: dict[str, Tensor]) -> None:
        assert self.ranges is not None
        for key, tensor in tensors.items():
            if tensor.numel():
                values = tensor.permute(0, 2, 3, 1).reshape(-1)
                # Few outliers share a row, so the rows' extremes stand for all of the values.
                lows, highs = values.view(-1, tensor.size(1)).aminmax(dim=1)
                rank = min(len(lows), 1 + int(_OUTLIERS * len(values)))
                low = lows.topk(rank, largest=False)[0][-1].item()
                high = highs.topk(rank)[0][-1].item()
                before = self.ranges.get(key, (low, high))
                self.ranges[key] = min(before[0], low), max(before[1], high)


def quantise(model: nn.Module) -> dict[str, Int8Layer]:
    """Give each of detlib's own convolutions an `Int8Layer`. Returns those by name."""
    layers = {}
    for name, module in model.named_modules():
        if type(module) is Conv2d and module.in_channels >= _FEWEST_CHANNELS:
            layers[name] = vars(module)["int8"] = Int8Layer(name)
    return layers


def round_weights_for_onnx(model: nn.Module) -> None:
    """For a model whose norms have been folded in."""
    for module in model.modules():
        if isinstance(module, Conv2d) and "int8" in vars(module):
            rounded, scales = int8.onnx_weight(module.weight.detach())
            module.register_buffer("int8_weight", rounded)
            module.register_buffer("int8_scales", scales)
