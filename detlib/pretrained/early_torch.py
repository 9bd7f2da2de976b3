"""The files that torch wrote before 1.6, as all of maskrcnn-benchmark's own checkpoints are.

From 2.16, torch reads one only if it may run code. The file is five pickles: a magic number, a
version, a description of the machine, the contents, and the keys of the storages. Then each storage
follows, as its number of elements and their bytes.
"""

import collections
import os
import pickle
from typing import IO, Any

import torch
from torch import Tensor

from detlib.pretrained.allowed_globals import allowed_global

_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_STORAGES = {
    "Float": torch.float32, "Double": torch.float64, "Half": torch.float16,
    "BFloat16": torch.bfloat16, "Long": torch.int64, "Int": torch.int32, "Short": torch.int16,
    "Char": torch.int8, "Byte": torch.uint8, "Bool": torch.bool,
}  # fmt: skip


def _view(storage: Tensor, offset: int, size: Any, stride: Any, *_: Any) -> Tensor:
    return storage.as_strided(size, stride, offset)  # It refuses a view beyond the storage.


_ALLOWED: dict[tuple[str, str], Any] = {
    ("collections", "OrderedDict"): collections.OrderedDict,
    ("collections", "Counter"): collections.Counter,  # A scheduler keeps its milestones in one.
    ("__builtin__", "set"): set,
    ("torch", "Size"): tuple,
    ("torch._utils", "_rebuild_tensor"): _view,
    ("torch._utils", "_rebuild_tensor_v2"): _view,
    ("torch._utils", "_rebuild_parameter"): lambda tensor, *_: tensor,
}
for _kind, _dtype in _STORAGES.items():
    _ALLOWED["torch", f"{_kind}Storage"] = _ALLOWED["torch.cuda", f"{_kind}Storage"] = _dtype


class _TensorsOnly(pickle.Unpickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="utf-8")
        self.storages: dict[str, Tensor] = {}
        self._bytes_left = os.fstat(file.fileno()).st_size

    def find_class(self, module: str, name: str) -> Any:
        return allowed_global(_ALLOWED, module, name)

    def persistent_load(self, description: Any) -> Tensor:
        _, dtype, key, _, count, part = description
        if key not in self.storages:
            self._bytes_left -= count * dtype.itemsize
            if self._bytes_left < 0:
                raise EOFError
            self.storages[key] = torch.zeros(count, dtype=dtype)
        if part is not None:
            raise ValueError("only torch before 0.4 wrote parts of storages")
        return self.storages[key]


def load_early_torch(file: IO[bytes]) -> Any:
    magic_number, _, _ = (_TensorsOnly(file).load() for _ in range(3))
    if magic_number != _MAGIC_NUMBER:
        raise ValueError("it does not begin as torch's files do")
    unpickler = _TensorsOnly(file)
    contents, keys = unpickler.load(), _TensorsOnly(file).load()
    if sorted(keys) != sorted(unpickler.storages):
        raise ValueError("some storages are missing")
    for key in keys:
        storage = unpickler.storages[key]
        count, data = file.read(8), file.read(storage.nbytes)
        if count != len(storage).to_bytes(8, "little") or len(data) != storage.nbytes:
            raise EOFError
        if data:
            storage.copy_(torch.frombuffer(bytearray(data), dtype=storage.dtype))
    return contents
