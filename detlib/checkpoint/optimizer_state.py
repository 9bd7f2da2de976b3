"""An optimizer's state by parameter name, and a scheduler's."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from detlib.errors import DetlibError
from detlib.precision.optimizers import is_fused
from detlib.solver import WarmupMultiStepLR

_LIKE_THE_PARAMETER = ("momentum_buffer", "exp_avg", "exp_avg_sq")  # Fused kernels do not check.
_NOT_SETTINGS = ("params", "param_names", "fused", "foreach", "capturable")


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
            if isinstance(value, Tensor) and value.shape == parameter.shape and key != "step":
                # Fused kernels need the parameter's layout, and graphs the present buffer.
                state = optimizer.state[parameter]
                state.setdefault(key, torch.empty_like(parameter)).copy_(value)
            elif key in _LIKE_THE_PARAMETER and value is not None:
                raise ValueError(f"the {key} of {name} does not have its shape")
            elif isinstance(value, Tensor):
                # torch counts steps on the host, unless the update never leaves the device.
                on_host = key == "step" and not is_fused(optimizer)
                on_host = on_host and not optimizer.defaults.get("capturable")
                device = "cpu" if on_host else parameter.device
                optimizer.state[parameter][key] = value.to(device, copy=True)
            elif value is not None:
                optimizer.state[parameter][key] = value


def scheduler_state(scheduler: Any) -> dict[str, Any] | None:
    """None for our own, which follow from the config and the iteration.

    torch's work from the rate and momentum that they last gave the optimizer, so those go too.
    """
    if isinstance(scheduler, WarmupMultiStepLR):
        return None
    settings = [
        {key: value for key, value in group.items() if key not in _NOT_SETTINGS}
        for group in scheduler.optimizer.param_groups
    ]
    return {"type": type(scheduler).__name__, "state": scheduler.state_dict(), "groups": settings}


def load_scheduler_state(scheduler: Any, saved: Any, iteration: int) -> None:
    if isinstance(scheduler, WarmupMultiStepLR):
        scheduler.seek(iteration)
        return
    name = type(scheduler).__name__
    if not isinstance(saved, dict) or saved.get("type") != name:
        raise DetlibError(f"The checkpoint was trained with another scheduler than {name}.")
    scheduler.load_state_dict(saved["state"])
    for group, settings in zip(scheduler.optimizer.param_groups, saved["groups"], strict=True):
        for key, value in settings.items():
            if isinstance(group.get(key), Tensor):
                group[key].fill_(float(value))
            else:
                group[key] = float(value) if isinstance(value, Tensor) else value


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
