"""When a block may fuse its layers.

Fusion is an optimisation of layers that we know. Once a layer has been swapped for another, or
has a hook, its block calls each layer by itself, with one tensor in and one out.
"""

from collections.abc import Iterable
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from detlib.modeling.layers import Conv2d


def hook_tables(modules: Iterable[nn.Module]) -> list[dict[int, object]]:
    """The dicts in which torch keeps the hooks of `modules`, and those for every module."""
    tables: list = [torch_module._global_forward_hooks, torch_module._global_forward_pre_hooks]
    tables += [torch_module._global_backward_hooks, torch_module._global_backward_pre_hooks]
    for module in modules:
        tables += [module._forward_hooks, module._forward_pre_hooks]
        tables += [module._backward_hooks, module._backward_pre_hooks]
    return tables


def is_untouched(layer: nn.Module, *kinds: type[nn.Module]) -> bool:
    """Whether `layer` is exactly one of `kinds`, with its own `forward` and no hook."""
    if type(layer) not in kinds or "forward" in vars(layer):
        return False
    # Compiled parts run eagerly while they have hooks, and the compiler is slow to look for any.
    return torch.compiler.is_dynamo_compiling() or not any(hook_tables([layer]))


def has_shortcut(part: nn.Module, method: str) -> bool:
    """Whether `method` may be called in place of the `forward` of `part`.

    It may not if a subclass has changed `forward` since, or if hooks or swaps would be missed.
    """
    if not defines_after(type(part), method, "forward"):
        return False
    return is_untouched(part, type(part)) and getattr(part, "fused", True)


def defines_after(kind: type, shortcut: str, method: str) -> bool:
    """Whether `kind` has `shortcut`, from the class that last defined `method` or a later one."""
    for base in kind.__mro__:
        if shortcut in vars(base) or method in vars(base):
            return shortcut in vars(base)
    return False


class Fusing(nn.Module):
    """A block with a fused and a plain way to run, between which `self.fused` chooses.

    Python asks on every call. TorchScript asks once, and compiles only the way chosen.
    """

    __constants__: ClassVar = ["fused"]
    __jit_unused_properties__: ClassVar = ["fused"]

    @property
    def fused(self) -> bool:
        return self.can_fuse()

    def can_fuse(self) -> bool:
        raise NotImplementedError


class ConvStack(Fusing, nn.Sequential):
    """Layers in a row. If they are all pairs of a convolution and a ReLU, each pair is fused."""

    def can_fuse(self) -> bool:
        kinds = (Conv2d, nn.ReLU)
        in_pairs = len(self) % 2 == 0
        return in_pairs and all(is_untouched(x, kinds[n % 2]) for n, x in enumerate(self))

    def forward(self, x: Tensor) -> Tensor:
        for layer in self:
            if not self.fused:
                x = layer(x)
            elif hasattr(layer, "folded"):
                x = layer(x, relu=True)
        return x
