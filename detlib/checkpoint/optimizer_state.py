"""An optimizer's state by parameter name. Rates and decays are not saved: the config has them."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from detlib.errors import DetlibError


def _named_parameters(optimizer: Optimizer, model: nn.Module) -> dict[str, Tensor]:
    # A strategy may have swapped the model's parameters for masters; `param_names` outlasts that.
    names = {parameter: name for name, parameter in model.named_parameters()}
    return {
        name: parameter
        for group in optimizer.param_groups
        for name, parameter in zip(
            group.get("param_names") or map(names.__getitem__, group["params"]),
            group["params"],
            strict=True,
        )
    }


def optimizer_state(optimizer: Optimizer, model: nn.Module) -> dict[str, Any]:
    state = {
        name: dict(optimizer.state[p]) for name, p in _named_parameters(optimizer, model).items()
    }
    return {"type": type(optimizer).__name__, "state": state}


def load_optimizer_state(optimizer: Optimizer, model: nn.Module, saved: dict[str, Any]) -> None:
    if saved.get("type", "SGD") != type(optimizer).__name__:
        raise DetlibError(
            f"The checkpoint was trained with {saved.get('type', 'SGD')}, and cannot be resumed "
            f"with {type(optimizer).__name__}."
        )
    states = _from_upstream(saved, model) if "param_groups" in saved else saved["state"]
    for name, parameter in _named_parameters(optimizer, model).items():
        for key, value in states.get(name, {}).items():
            if isinstance(value, Tensor) and value.shape == parameter.shape:
                # Fused kernels need the parameter's layout, and graphs the present buffer.
                state = optimizer.state[parameter]
                state.setdefault(key, torch.empty_like(parameter)).copy_(value)
            elif value is not None:
                moved = (
                    value.to(parameter.device, copy=True) if isinstance(value, Tensor) else value
                )
                optimizer.state[parameter][key] = moved


def _from_upstream(saved: dict[str, Any], model: nn.Module) -> dict[str, Any]:
    """Upstream has one group for each trainable parameter, in the model's order."""
    names = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    groups = saved["param_groups"]
    if len(groups) != len(names):
        raise DetlibError(
            f"The checkpoint's optimizer has {len(groups)} parameters and the model trains "
            f"{len(names)}. Check MODEL.BACKBONE.FREEZE_CONV_BODY_AT."
        )
    states = (saved["state"].get(group["params"][0], {}) for group in groups)
    return dict(zip(names, states, strict=True))
