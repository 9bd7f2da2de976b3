"""Precision strategies for any `nn.Module`, behind one name."""

from detlib.precision import float32, amp, apex, half, torchscript, int8  # noqa: F401, I001  (they register, in this order)
from detlib.precision.base import Strategy, strategy_of
from detlib.precision.registry import build, default_name, names, register

__all__ = ["Strategy", "build", "default_name", "names", "register", "strategy_of"]
