"""The optimizer."""

from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from detlib.config import Config
from detlib.precision.optimizers import create_momentum


def make_optimizer(cfg: Config, model: nn.Module) -> Optimizer:
    """Fused SGD or AdamW with two groups, weights then biases, for a model that is on its device.

    On CUDA the rates are tensors, so that a graph reads the present value.
    """
    solver = cfg.SOLVER
    groups: list[dict[str, Any]] = []
    for biases, rate, decay in (
        (False, solver.BASE_LR, solver.WEIGHT_DECAY),
        (True, solver.BASE_LR * solver.BIAS_LR_FACTOR, solver.WEIGHT_DECAY_BIAS),
    ):
        named = [
            (name, parameter)
            for name, parameter in model.named_parameters()
            if parameter.requires_grad and ("bias" in name) == biases
        ]
        if named:
            device = named[0][1].device
            lr = torch.tensor(float(rate), device=device) if device.type == "cuda" else rate
            groups.append({"params": named, "lr": lr, "initial_lr": rate, "weight_decay": decay})
    if solver.OPTIMIZER.lower() == "adamw":
        on_gpu = next(model.parameters()).is_cuda
        betas = (solver.MOMENTUM, 0.999)
        return torch.optim.AdamW(groups, solver.BASE_LR, betas, fused=True, capturable=on_gpu)
    optimizer = torch.optim.SGD(groups, solver.BASE_LR, solver.MOMENTUM, fused=True)
    create_momentum(optimizer)
    return optimizer
