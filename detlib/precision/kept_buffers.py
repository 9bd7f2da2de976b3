"""Undoing what a forward pass did to buffers, such as a batch norm's running mean."""

from typing import Any

import torch
from torch import Tensor, nn


def changing_buffers(model: nn.Module) -> dict[str, Tensor]:
    """By name, all but those of modules that declare `constant_buffers`."""
    return {
        f"{prefix}.{name}".removeprefix("."): buffer
        for prefix, module in model.named_modules(remove_duplicate=False)
        if not getattr(module, "constant_buffers", False)
        for name, buffer in module.named_buffers(recurse=False)
    }


class KeptBuffers:
    """A copy of a model's changing buffers, as the last whole step left them."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._names: dict[Any, list[str]] = {}  # Buffers of one kind are handled in one launch.
        for name, buffer in changing_buffers(model).items():
            self._names.setdefault((buffer.dtype, buffer.device), []).append(name)
        self._kept = [_joined(buffers) for buffers in self._groups()]
        if self._kept:
            model.register_load_state_dict_post_hook(self._keep_loaded)

    @torch.no_grad()
    def end_step(self, skipped: Tensor | bool) -> None:
        """Put the buffers back if the step was `skipped`, and else keep them as they are now."""
        for kept, buffers in zip(self._kept, self._groups(), strict=True):
            now = _joined(buffers)
            if now.shape != kept.shape:  # A buffer that has been resized cannot go back.
                continue
            kept.copy_(torch.where(torch.as_tensor(skipped), kept, now))
            parts = kept.split([buffer.numel() for buffer in buffers])
            values = [part.view(x.shape) for part, x in zip(parts, buffers, strict=True)]
            torch._foreach_copy_([buffer.data for buffer in buffers], values)

    def _keep_loaded(self, *_: Any) -> None:
        self.end_step(skipped=False)

    def _groups(self) -> list[list[Tensor]]:
        """They are looked up each time, because a module may replace its buffer."""
        return [list(map(self._model.get_buffer, names)) for names in self._names.values()]


def _joined(buffers: list[Tensor]) -> Tensor:
    return torch.cat([buffer.detach().flatten() for buffer in buffers])
