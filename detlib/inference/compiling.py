"""`torch.compile` on the parts of a detector that it suits."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from detlib.config import Config
from detlib.errors import DetlibError
from detlib.modeling.fusion import hook_tables
from detlib.precision import Strategy
from detlib.utils.tensors import tensors_in

logger = logging.getLogger(__name__)


def compile_dense_parts(cfg: Config, model: Any, strategy: Strategy) -> None:
    """If MODEL.COMPILE asks for it, or the strategy has compiled the whole model.

    That would compile only `forward`, which the engine does not call.
    """
    wrapped = getattr(model, "_orig_mod", None)
    if not (cfg.MODEL.COMPILE or wrapped is not None or _is_compiled(model)):
        return
    if not strategy.compilable:
        raise DetlibError(f"MODEL.COMPILE cannot be used with DTYPE {strategy.name}.")
    model = model if wrapped is None else wrapped
    names = [name for name in model.dense_parts() if not _is_compiled(model.get_submodule(name))]
    if not model.dense_parts():
        raise DetlibError("There is nothing to compile: give the detector a `dense_parts` method.")
    for name in names:
        part = model.get_submodule(name)
        part._compiled_call_impl = _CompiledCall(part, model.normalizer.size_divisibility)
    if names:
        logger.info(
            "torch.compile takes %s, for all image sizes at once. The first call may take minutes.",
            " and ".join(names),
        )


class _CompiledCall:
    """Tells the compiler which sizes vary, and that an image's sides are multiples.

    Otherwise it reasons for minutes about each halving, and compiles again for a square image.
    """

    def __init__(self, part: nn.Module, multiple: int) -> None:
        self._part, self._multiple = part, max(1, multiple)
        self._hooks = hook_tables(part.modules())
        self._on_blocks = torch.compile(lambda x: part.forward(x.flatten(4).flatten(2, 3)))
        self._on_anything = torch.compile(part.forward)

    def __call__(self, *inputs: Any) -> Any:
        if any(self._hooks):
            return self._part._call_impl(*inputs)
        x, multiple = inputs[0], self._multiple
        is_image = len(inputs) == 1 and isinstance(x, Tensor) and x.dim() == 4
        if is_image and x.size(2) % multiple == x.size(3) % multiple == 0:
            blocks = x.unflatten(3, (-1, multiple)).unflatten(2, (-1, multiple)).detach()
            if not x.requires_grad:
                torch._dynamo.maybe_mark_dynamic(blocks, [0, 2, 4])
                return self._on_blocks(blocks)
        # The compiler takes the tensors in a subclass of list, such as a `Pyramid`, for constants.
        plain = [list(x) if isinstance(x, list) else x for x in inputs]
        for tensor in tensors_in(plain):
            if tensor.dim() == 4:
                torch._dynamo.maybe_mark_dynamic(tensor, [0, 2, 3])
        return self._on_anything(*plain)


def _is_compiled(module: nn.Module) -> bool:
    return getattr(module, "_compiled_call_impl", None) is not None


@contextlib.contextmanager
def uncompiled(model: nn.Module) -> Iterator[None]:
    """For a single call that is not worth a compilation of its own."""
    calls = {module: module._compiled_call_impl for module in filter(_is_compiled, model.modules())}
    for module in calls:
        module._compiled_call_impl = None
    try:
        yield
    finally:
        for module, call in calls.items():
            module._compiled_call_impl = call
