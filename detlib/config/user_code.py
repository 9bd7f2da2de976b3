"""Running the Python file that `PATHS_CATALOG` names."""

import hashlib
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

_PREFIX = "detlib_catalog_"


def import_file(path: Path) -> ModuleType:
    """The file as a module, run again only if it has changed.

    Its name follows from its path, so that another process can find its classes again.
    """
    name = _PREFIX + hashlib.sha256(bytes(path)).hexdigest()[:16]
    changed = path.stat().st_mtime_ns
    if getattr(sys.modules.get(name), "__changed__", None) != changed:
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path)
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
        vars(module)["__changed__"] = changed
    return sys.modules[name]


class CatalogImports:
    """When it is unpickled, the catalog files that this process has run are run in that one.

    A worker that was spawned, and not forked, could otherwise not unpickle their classes.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        modules = [module for name, module in sys.modules.items() if name.startswith(_PREFIX)]
        return _import_all, ([Path(str(module.__file__)) for module in modules],)


def _import_all(paths: list[Path]) -> CatalogImports:
    for path in paths:
        if path.is_file():
            import_file(path)
    return CatalogImports()
