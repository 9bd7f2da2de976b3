"""Full precision."""

from detlib.precision.base import Strategy
from detlib.precision.registry import register


@register("float32")
class Float32(Strategy):
    """With TF32 where the GPU has it."""


@register("float32_ieee")
class Float32Ieee(Strategy):
    """With TF32 off, for comparing numbers."""

    tf32 = False
