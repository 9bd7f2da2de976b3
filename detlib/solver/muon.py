"""Muon (Jordan and others, 2024) for the hidden layers' weights, and AdamW for the rest.

A few directions make up most of a layer's gradient. Muon gives all of its directions the same
length, so new layers learn in far fewer steps. torch's own Muon takes no convolutions, cannot skip
a step without asking the host, and works in bfloat16, which many processors only emulate.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from detlib.precision.tf32 import using_tf32

# A matrix is treated in blocks of at most so many rows. The cost for each weight grows with this.
_BLOCK_ROWS = 64
_STEP_SIZE = 0.6  # The root mean square of a matrix's update, as a share of the learning rate.
_ITERATIONS = 5
_POLYNOMIAL = (3.4445, -4.7750, 2.0315)  # Jordan's: each iteration takes singular values nearer 1.
_LEAST_NORM = 1e-7  # Momentum that has died away is not enlarged again.
_OUTPUT_LAYERS = ("logits", "cls_score", "bbox_pred", "kps_score")


class Muon(torch.optim.Optimizer):
    """It takes named parameters, and overwrites their gradients.

    As torch's fused optimizers do, it unscales the gradients and skips an overflow on the device,
    by the attributes `grad_scale` and `found_inf`.
    """

    _step_supports_amp_scaling = True

    def __init__(self, groups: Iterable[Any], lr: float, momentum: float = 0.9) -> None:
        defaults = {"lr": lr, "betas": (momentum, 0.99), "weight_decay": 0.0, "fused": True}
        super().__init__(groups, defaults)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        scale, overflow = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        for group in self.param_groups:
            matrices, others = [], []
            for name, parameter in zip(group["param_names"], group["params"], strict=True):
                if parameter.grad is None:
                    continue
                if is_hidden_matrix(name, parameter):
                    matrices.append(parameter)
                else:
                    others.append(parameter)
            if matrices:
                self._step_matrices(group, matrices, scale, overflow)
            if others:
                self._step_others(group, others, scale, overflow)
        return loss

    def _step_matrices(
        self, group: dict[str, Any], weights: list[Any], scale: Any, overflow: Any
    ) -> None:
        if overflow is None:
            overflow = weights[0].new_zeros(())
        # In a skipped step, each of these three factors is zero.
        taken, beta = 1 - overflow, group["betas"][0]
        unscaling = taken if scale is None else taken / scale
        share, rate = taken * (1 - beta), taken * group["lr"]
        directions = []
        for weight in weights:
            state = self.state[weight]
            if "exp_avg" not in state:
                state["exp_avg"] = torch.zeros_like(weight)
            gradient = weight.grad.mul_(unscaling).nan_to_num_()
            state["exp_avg"].lerp_(gradient, share)
            directions.append(_blocks(gradient.lerp_(state["exp_avg"], beta)))  # Nesterov's form.

        kept = 1 - rate * group["weight_decay"]
        # The iteration enlarges rounding errors 100,000 times, so it needs all of float32's bits.
        with using_tf32(False), torch.autocast(weights[0].device.type, enabled=False):
            for weight, blocks, mixing in zip(
                weights, directions, orthogonalisers(directions), strict=True
            ):
                length = rate * (_STEP_SIZE * max(blocks.shape[1:]) ** 0.5)
                rows = _channels_last(weight)
                rows.mul_(kept).sub_(((mixing * length) @ blocks).view(rows.shape))

    def _step_others(
        self, group: dict[str, Any], weights: list[Any], scale: Any, overflow: Any
    ) -> None:
        states = [self.state[weight] for weight in weights]
        for weight, state in zip(weights, states, strict=True):
            if "step" not in state:
                state["step"] = weight.new_zeros((), dtype=torch.float32)
                state["exp_avg"] = torch.zeros_like(weight)
                state["exp_avg_sq"] = torch.zeros_like(weight)
        adamw(
            weights,
            [weight.grad for weight in weights],
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
            [],
            [state["step"] for state in states],
            capturable=weights[0].is_cuda,
            fused=True,
            grad_scale=scale,
            found_inf=overflow,
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=1e-8,
            maximize=False,
        )


def is_hidden_matrix(name: str, weight: Tensor) -> bool:
    """Not so an output layer, whose rows are classes; nor a depthwise one; nor an embedding."""
    layer, _, kind = name.rpartition(".")
    is_output = any(word in layer.rpartition(".")[2] for word in _OUTPUT_LAYERS)
    return kind == "weight" and weight.dim() in (2, 4) and weight.size(1) > 1 and not is_output


def orthogonalisers(stacks: Sequence[Tensor]) -> list[Tensor]:
    """For each [N, R, C] stack, the [N, R, R] matrices that make its rows about orthonormal."""
    by_rows: dict[int, list[int]] = defaultdict(list)
    for index, stack in enumerate(stacks):
        by_rows[stack.size(1)].append(index)
    results: dict[int, Tensor] = {}
    for members in by_rows.values():
        grams = [stacks[index] @ stacks[index].mT for index in members]
        joined = torch.cat(grams)
        if joined.is_cpu and _cpu_rounds_products():
            joined = joined.double()
        roots = _inverse_roots(joined).to(grams[0].dtype).split([len(gram) for gram in grams])
        results.update(zip(members, roots, strict=True))
    return [results[index] for index in range(len(stacks))]


def _cpu_rounds_products() -> bool:
    """`torch.set_float32_matmul_precision` lets oneDNN use fewer bits."""
    backend: Any = torch.backends.mkldnn
    return backend.matmul.fp32_precision in ("bf16", "tf32")


def _inverse_roots(gram: Tensor) -> Tensor:
    """Newton and Schulz's iteration, on the small matrix X Xᵀ instead of the wide matrix X."""
    squared_norm = gram.diagonal(dim1=1, dim2=2).sum(1)[:, None, None] + _LEAST_NORM**2
    gram = gram / squared_norm
    identity = torch.eye(gram.size(1), dtype=gram.dtype, device=gram.device)
    root = identity * squared_norm.rsqrt()
    constant, linear, square = _POLYNOMIAL
    for left in reversed(range(_ITERATIONS)):
        factor = torch.baddbmm(gram, gram, gram, beta=linear, alpha=square)
        factor.add_(identity, alpha=constant)
        root = factor @ root
        if left:
            gram = factor @ gram @ factor
    return root


def _channels_last(weight: Tensor) -> Tensor:
    """A view in which a convolution's weight has the order that it has in memory."""
    return weight.movedim(1, -1)


def _blocks(weight: Tensor) -> Tensor:
    rows = max(count for count in range(1, _BLOCK_ROWS + 1) if len(weight) % count == 0)
    return _channels_last(weight).reshape(len(weight) // rows, rows, -1)
