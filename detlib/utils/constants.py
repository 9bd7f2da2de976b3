"""Values that follow from a layer's weights, worked out once for inference.

They are worked out again after any write to those weights. A tensor's version would miss a write
through `.data`, so this relies on torch's copy-on-write mark, which any write clears.
"""

import contextlib
import itertools
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._mode_utils import no_dispatch

Values = tuple[Any, ...]  # Each is a tensor, or None.


@dataclass
class _Entry:
    sources: Sequence[Tensor]
    editions: list[int]
    values: Values


class _Scope(threading.local):
    users: "Constants | None" = None


_entries: weakref.WeakKeyDictionary[nn.Module, dict[Hashable, _Entry]] = weakref.WeakKeyDictionary()
_scope = _Scope()
_numbers = itertools.count(1)
_latest = 0  # The newest edition of any tensor.
_oldest_trusted = 0
_is_marked = torch._C._is_cow_tensor  # type: ignore[attr-defined]


def constant(
    layer: nn.Module, name: Hashable, sources: Sequence[Tensor], compute: Callable[[], Values]
) -> Values:
    """What `compute` returns, which must depend on nothing but `name` and the `sources`."""
    if not _may_keep(layer, sources):
        return compute()
    fake_mode = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
    entries, key = _entries.setdefault(layer, {}), (name, sources[0].device, id(fake_mode))
    entry = entries.get(key)
    if entry is None or entry.editions != list(map(_edition, sources)):
        with torch.inference_mode(False), torch.no_grad():
            values = tuple(_unshared(value, sources) for value in compute())
            if entry is not None and _can_refill(entry.values, values):
                values = tuple(
                    x if x is None else x.copy_(new)
                    for x, new in zip(entry.values, values, strict=True)
                )
        for value in values:
            if value is not None:
                vars(value)["derived"] = {}  # `derived` keeps other forms of the value here.
        entry = entries[key] = _Entry(sources, list(map(_mark, sources)), values)
    if _scope.users is not None:
        _scope.users.entries[id(layer), key] = entry
    return entry.values


def derived(value: Tensor, name: str, make: Callable[[], Any]) -> Any:
    """Another form of `value`, which is made only once if that came from `constant`."""
    kept = getattr(value, "derived", {})
    if name not in kept:
        kept[name] = make()
    return kept[name]


def _may_keep(layer: nn.Module, sources: Sequence[Tensor]) -> bool:
    if layer.training or torch.compiler.is_compiling():
        return False
    if torch.is_grad_enabled() and any(source.requires_grad for source in sources):
        return False
    if not all(type(source) in (Tensor, nn.Parameter) for source in sources):
        return False
    # A CUDA graph runs no Python, so it may hold a constant only if a `Constants` watches over it.
    return sources[0].is_cpu or _scope.users is not None


def _unshared(value: Tensor | None, sources: Sequence[Tensor]) -> Tensor | None:
    """A kernel that merely reads a source's own memory may clear its mark."""
    shares = torch._C._is_alias_of  # type: ignore[attr-defined]
    if value is not None and any(shares(value, source) for source in sources):
        return value.clone()
    return value


def _can_refill(old: Values, new: Values) -> bool:
    """Graphs go on reading the old memory, and only `Constants` has graphs."""
    forms = [[x if x is None else (x.shape, x.dtype) for x in values] for values in (old, new)]
    return _scope.users is not None and forms[0] == forms[1]


def _edition(tensor: Tensor) -> int:
    """A number that stays the same while the tensor does; -1 if it may have changed."""
    edition = getattr(tensor.untyped_storage(), "detlib_edition", -1)
    return edition if edition > _oldest_trusted and _is_marked(tensor) else -1


def _mark(tensor: Tensor) -> int:
    global _latest
    if _edition(tensor) < 0:
        # The clone is dropped at once, so the next write copies nothing and moves nothing.
        with no_dispatch(), torch.no_grad(), contextlib.suppress(RuntimeError):
            torch._lazy_clone(tensor)  # Shared memory refuses, and so is never taken for constant.
        _latest = next(_numbers)
        tensor.untyped_storage().detlib_edition = _latest  # type: ignore[attr-defined]
    return int(tensor.untyped_storage().detlib_edition)  # type: ignore[attr-defined]


def distrust_constants() -> None:
    """Call this when a CUDA graph may have written to weights, which clears no mark."""
    global _oldest_trusted, _latest
    _oldest_trusted = _latest = next(_numbers)


class Constants:
    """The constants that one runner's graphs read."""

    def __init__(self) -> None:
        self.entries: dict[Hashable, _Entry] = {}
        self._sources: list[Tensor] = []
        self._checked_at = -1

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Within, constants are kept on any device, and brought up to date in their own memory."""
        previous, _scope.users = _scope.users, self
        try:
            yield
        finally:
            _scope.users = previous

    def are_stale(self) -> bool:
        """Whether the next call must run eagerly, to bring them up to date."""
        if self._checked_at == _latest and all(map(_is_marked, self._sources)):
            return False
        entries = list(self.entries.values())
        if any(entry.editions != list(map(_edition, entry.sources)) for entry in entries):
            return True
        self._sources = [source for entry in entries for source in entry.sources]
        self._checked_at = _latest
        return False
