"""What a strategy needs from an optimizer."""

import torch
from torch import Tensor
from torch.optim import SGD, Optimizer


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def is_fused(optimizer: Optimizer) -> bool:
    return all(group.get("fused") for group in optimizer.param_groups)


def create_momentum(optimizer: Optimizer) -> None:
    """Fused SGD leaves its momentum uninitialised if its first step is skipped."""
    if isinstance(optimizer, SGD) and is_fused(optimizer):
        for group in optimizer.param_groups:
            for parameter in group["params"] if group["momentum"] else ():
                state = optimizer.state[parameter]
                if state.get("momentum_buffer") is None:
                    state["momentum_buffer"] = torch.zeros_like(parameter)


def guarded_step(optimizer: Optimizer, scale: Tensor, max_norm: float) -> Tensor:
    """Unscale, clip and step, unless a gradient is not finite. Returns whether one was not.

    A fused optimizer does all of it in its one pass, and the host never waits.
    """
    gradients = [p.grad for p in parameters_of(optimizer) if p.grad is not None]
    norm = torch.nn.utils.get_total_norm(gradients)
    overflow = ~norm.isfinite()
    divisor = torch.maximum(scale, norm / max_norm) if max_norm > 0 else scale
    if is_fused(optimizer):
        if norm.is_cuda and torch.cuda.is_current_stream_capturing():
            if not all(isinstance(group["lr"], Tensor) for group in optimizer.param_groups):
                raise RuntimeError("a learning rate that is not a tensor would be frozen")
        # The attributes through which GradScaler talks to fused optimizers.
        vars(optimizer).update(grad_scale=divisor, found_inf=overflow.float())
        try:
            optimizer.step()
        finally:
            del vars(optimizer)["grad_scale"], vars(optimizer)["found_inf"]
    elif not overflow:
        torch._foreach_div_(gradients, divisor)
        optimizer.step()
    return overflow
