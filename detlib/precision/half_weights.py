"""What all strategies with float16 weights share."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from detlib.precision.base import Strategy
from detlib.precision.flat import FlatLayout
from detlib.precision.optimizers import guarded_step, parameters_of

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def halve(model: nn.Module, spare_norms: bool) -> None:
    """`model.half()`, which a module with float32 geometry may resist; optionally not its norms."""
    norms = [module for module in model.modules() if isinstance(module, _BATCH_NORMS)]
    states = {norm: copy.deepcopy(norm.state_dict()) for norm in norms if spare_norms}
    model.half()
    for norm, state in states.items():
        norm.float().load_state_dict(state)


class HalfWeights(Strategy):
    """The model runs in float16, while the optimizer updates float32 stand-ins for its weights.

    A subclass decides how the stand-ins' values are kept between steps.
    """

    dtype = torch.float16
    spare_norms = False

    def cast(self, inputs: Tensor) -> Tensor:
        return inputs.half() if inputs.is_floating_point() else inputs

    def _keep(self, flat: Tensor) -> None:
        """Hold these float32 values for the trained weights, and round them into the model."""
        raise NotImplementedError

    def _recall(self) -> Tensor:
        """The values held."""
        raise NotImplementedError

    def convert(self) -> None:
        self._weights: list[Tensor] = []
        self._frozen: dict[Tensor, Tensor] = {}
        if self._optimizer is None:
            halve(self.model, self.spare_norms)
            return
        exact: dict[Tensor, Tensor] = {p: p.detach() for p in self.model.parameters()}
        halve(self.model, self.spare_norms)
        trained = [p for p in parameters_of(self.optimizer) if p.requires_grad]
        self._weights = [p for p in trained if p.dtype == torch.float16]
        self._layout = FlatLayout(self._weights)
        self._stand_ins = [self._placeholder(weight) for weight in self._weights]
        swaps = dict(zip(self._weights, self._stand_ins, strict=True))
        for group in self.optimizer.param_groups:
            group["params"] = [swaps.get(parameter, parameter) for parameter in group["params"]]
        for weight, stand_in in swaps.items():
            if weight in self.optimizer.state:
                self.optimizer.state[stand_in] = self.optimizer.state.pop(weight)
        # Frozen weights are saved as they came, not as they were rounded.
        self._frozen = {
            p: exact[p].cpu() for p in exact if p.dtype == self.dtype and not p.requires_grad
        }
        self._take(exact, self._layout.zeros(torch.float32, self.device))
        self.model.register_load_state_dict_pre_hook(self._on_load)

    def _placeholder(self, like: Tensor) -> Tensor:
        """The right shape and dtype, in no memory."""
        return torch.empty((), device=self.device).expand(like.shape)

    @torch.no_grad()
    def _take(self, values: dict[Tensor, Tensor], flat: Tensor) -> None:
        for weight, view in zip(self._weights, self._layout.views(flat), strict=True):
            if weight in values:
                view.copy_(values[weight])
        self._keep(flat)

    def _on_load(self, model: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
        """Weights loaded after `prepare` must not be undone by the next step."""
        values: dict[Tensor, Tensor] = {
            p: state[prefix + name]
            for name, p in model.named_parameters()
            if prefix + name in state and state[prefix + name].shape == p.shape
        }
        self._frozen |= {p: values[p].to("cpu", copy=True) for p in self._frozen if p in values}
        self._take(values, self._recall())

    @torch.no_grad()
    def update(self, max_norm: float) -> Tensor:
        flat = self._recall()
        gradients = self._layout.views(torch.empty_like(flat))
        torch._foreach_copy_(gradients, [self._gradients[weight] for weight in self._weights])
        idle = [stand_in.data for stand_in in self._stand_ins]
        for stand_in, value, gradient in zip(
            self._stand_ins, self._layout.views(flat), gradients, strict=True
        ):
            stand_in.data, stand_in.grad = value, gradient
        try:
            overflow = guarded_step(self.optimizer, self.scale.value, max_norm)
        finally:
            for stand_in, placeholder in zip(self._stand_ins, idle, strict=True):
                stand_in.data, stand_in.grad = placeholder, None
        self._keep(flat)
        return overflow

    def model_state(self) -> dict[str, Tensor]:
        exact = dict(self._frozen)
        if self._weights:
            exact.update(zip(self._weights, self._layout.views(self._recall()), strict=True))
        return widened_state(self.model, exact)


def widened_state(model: nn.Module, exact: dict[Tensor, Tensor]) -> dict[str, Tensor]:
    """The state dict in float32, with the `exact` values of those parameters that have one."""
    state = model.state_dict()
    state.update(
        {k: exact[p] for k, p in model.named_parameters(remove_duplicate=False) if p in exact}
    )
    return {k: v.detach().float() if v.is_floating_point() else v for k, v in state.items()}
