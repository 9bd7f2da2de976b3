"""The optimizer."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from detlib.config import Config
from detlib.precision.optimizers import create_momentum, is_fused
from detlib.registry import Registry
from detlib.solver.muon import Muon

Groups = list[dict[str, Any]]

# (cfg, groups). Each group has its `params`, `lr` and `weight_decay`.
OPTIMIZERS = Registry[Callable[[Config, Groups], Optimizer]]("SOLVER.OPTIMIZER")

# LBFGS needs a closure, and SparseAdam sparse gradients. Muon is our own.
_FROM_TORCH = (
    "ASGD", "Adadelta", "Adafactor", "Adagrad", "Adam", "AdamW", "Adamax", "NAdam", "RAdam",
    "RMSprop", "Rprop", "SGD",
)  # fmt: skip
_FUSED = ("Adam", "AdamW", "SGD")


def _from_torch(name: str, cfg: Config, groups: Groups) -> Optimizer:
    """`SOLVER.MOMENTUM` is its momentum or its first beta, if it has either."""
    kind = getattr(torch.optim, name)
    accepted = inspect.signature(kind).parameters
    options = {"momentum": cfg.SOLVER.MOMENTUM, "betas": (cfg.SOLVER.MOMENTUM, 0.999)}
    if name in _FUSED:
        options |= {"fused": True, "capturable": groups[0]["params"][0][1].is_cuda}
    options = {key: value for key, value in options.items() if key in accepted}
    return kind(groups, cfg.SOLVER.BASE_LR, **options)


for _name in _FROM_TORCH:
    OPTIMIZERS.register(_name, functools.partial(_from_torch, _name))


@OPTIMIZERS.register("Muon")
def _muon(cfg: Config, groups: Groups) -> Optimizer:
    return Muon(groups, cfg.SOLVER.BASE_LR, cfg.SOLVER.MOMENTUM)


def make_optimizer(cfg: Config, model: nn.Module) -> Optimizer:
    """The optimizer that `SOLVER.OPTIMIZER` names, for a model that is on its device."""
    wanted = cfg.SOLVER.OPTIMIZER
    name = next((name for name in OPTIMIZERS if name.lower() == wanted.lower()), wanted)
    optimizer = OPTIMIZERS[name](cfg, parameter_groups(cfg, model))
    create_momentum(optimizer)
    for group in optimizer.param_groups:
        group.setdefault("initial_lr", float(group["lr"]))
        first = group["params"][0]
        if first.is_cuda and is_fused(optimizer):  # A graph reads a tensor's present value.
            group["lr"] = torch.tensor(float(group["lr"]), device=first.device)
    return optimizer


def parameter_groups(cfg: Config, model: nn.Module) -> Groups:
    """Weights, then biases; then the same for any norms and any body with settings of their own."""
    solver = cfg.SOLVER
    members: dict[tuple[bool, bool, bool], list[tuple[str, Tensor]]] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            scaled = solver.BACKBONE_LR_FACTOR != 1 and _is_in_body(model, name)
            is_norm = solver.WEIGHT_DECAY_NORM >= 0 and _is_in_norm(model, name)
            members.setdefault((scaled, is_norm, "bias" in name), []).append((name, parameter))
    groups = []
    for kind in sorted(members):
        scaled, is_norm, is_bias = kind
        rate, decay = solver.BASE_LR, solver.WEIGHT_DECAY
        if is_bias:
            rate, decay = rate * solver.BIAS_LR_FACTOR, solver.WEIGHT_DECAY_BIAS
        if is_norm:
            decay = solver.WEIGHT_DECAY_NORM
        if scaled:
            rate *= solver.BACKBONE_LR_FACTOR
        groups.append({"params": members[kind], "lr": rate, "weight_decay": decay})
    return groups


def _is_in_norm(model: nn.Module, name: str) -> bool:
    owner = model.get_submodule(name.rpartition(".")[0])
    return isinstance(owner, nn.BatchNorm2d | nn.GroupNorm | nn.LayerNorm)


def _is_in_body(model: nn.Module, name: str) -> bool:
    """The pyramid starts untrained, as the heads do. A backbone with no `body` counts whole."""
    has_body = hasattr(getattr(model, "backbone", None), "body")
    return name.startswith("backbone.body." if has_body else "backbone.")
