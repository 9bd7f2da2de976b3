"""What has been read from the files that one config names."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

Value = TypeVar("Value")


class Sources:
    """A model, a loader and a scheduler built from one config share these, so they agree.

    They last as long as the config. A clone of it starts with none, and reads the files afresh.
    """

    def __init__(self) -> None:
        self.values: dict[Hashable, Any] = {}
        # The `data` entry of the checkpoint that is being resumed or tested, and that of the next.
        self.recorded: dict[str, Any] = {}
        self.trained_on: dict[str, Any] = {}

    def once(self, key: Hashable, read: Callable[[], Value]) -> Value:
        if key not in self.values:
            self.values[key] = read()
        return self.values[key]

    def __reduce__(self) -> tuple[Any, ...]:
        return Sources, ()
