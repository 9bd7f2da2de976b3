"""Named, replaceable parts."""

from collections.abc import Callable
from typing import Any, TypeVar

from detlib.errors import DetlibError, suggest

Entry = TypeVar("Entry")
Added = TypeVar("Added")


class Registry(dict[str, Entry]):
    """A dict that rejects duplicates and answers a typo with the valid names.

    `key` is the config key that selects an entry.
    """

    def __init__(self, key: str) -> None:
        super().__init__()
        self.key = key

    def register(self, name: str, entry: Any = None) -> Callable[[Added], Added]:
        """Add `entry`, or decorate the class or function to add."""

        def add(added: Any) -> Any:
            if name in self:
                raise DetlibError(f"{self.key} {name!r} is already registered.")
            self[name] = added
            return added

        if entry is not None:
            add(entry)
        return add

    def __missing__(self, name: str) -> Entry:
        raise DetlibError(
            f"Unknown {self.key} {name!r}.{suggest(name, self)} "
            f"Valid values: {', '.join(sorted(self))}."
        )
