"""Tensors inside nested tuples, named tuples, lists and dicts."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    return tree_map_only(Tensor, function, value)


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]
