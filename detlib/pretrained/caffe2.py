"""The pickles of Detectron and detectron2, read without running code. Caffe2's get our keys."""

import collections
import pickle
import re
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from detlib.pretrained.allowed_globals import allowed_global


class _Described:
    """Stands in for NumPy's objects, which crash the process when their pickle is damaged."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments
        self.state: Any = None

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Array(_Described):
    def as_tensor(self) -> Tensor | None:
        """None unless it holds floats."""
        _, shape, dtype, is_fortran, data = self.state
        if dtype.arguments[0] not in ("f2", "f4", "f8"):
            return None
        order = ">" if dtype.state[1] == ">" else "<"
        data = data.encode("latin1") if isinstance(data, str) else data  # Python 2 wrote it.
        values = np.frombuffer(data, order + dtype.arguments[0]).astype(np.float32)
        return torch.from_numpy(values.reshape(shape, order="F" if is_fortran else "C"))


_ALLOWED: dict[tuple[str, str], Any] = {
    ("numpy.core.multiarray", "_reconstruct"): _Array,
    ("numpy.core.multiarray", "scalar"): _Described,
    ("numpy", "ndarray"): _Described,
    ("numpy", "dtype"): _Described,
    ("collections", "OrderedDict"): collections.OrderedDict,
    ("_codecs", "encode"): lambda text, _: text.encode("latin1"),
}
_BRANCHES = {
    "1": ("downsample.0", "downsample.1"),
    "2a": ("conv1", "bn1"),
    "2b": ("conv2", "bn2"),
    "2c": ("conv3", "bn3"),
}
_LAYERS: list[tuple[str, Any]] = [
    (r"res_conv1_bn|conv1_gn", "bn1"),
    (
        r"res(\d)_(\d+)_branch(1|2[abc])(_[bg]n)?",
        lambda m: f"layer{int(m[1]) - 1}.{m[2]}.{_BRANCHES[m[3]][bool(m[4])]}",
    ),
    (
        r"fpn_(inner_)?res(\d)_\d+_sum(_lateral)?",
        lambda m: f"fpn_{'inner' if m[1] else 'layer'}{int(m[2]) - 1}",
    ),
    (r"conv_rpn(_fpn2)?", "rpn.head.conv"),
    (r"rpn_(cls_logits|bbox_pred)(_fpn2)?", r"rpn.head.\1"),
    (r"_\[mask\]_fcn(\d+)", r"mask_fcn\1"),
]


class _ArraysOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return allowed_global(_ALLOWED, module.replace("numpy._core", "numpy.core"), name)


def rename(blob: str) -> str:
    layer, _, ending = blob.rpartition("_")
    for pattern, replacement in _LAYERS:
        if re.fullmatch(pattern, layer):
            layer = re.sub(f"^(?:{pattern})$", replacement, layer)
            break
    return f"{layer}.{ {'w': 'weight', 's': 'weight', 'b': 'bias'}.get(ending, ending) }"


def load_caffe2(file: IO[bytes]) -> dict[str, Tensor]:
    contents = _ArraysOnly(file, encoding="latin1").load()
    if (
        "model" in contents and "__author__" in contents
    ):  # detectron2 wrote it, under its own names.
        arrays = {k: x.as_tensor() for k, x in contents["model"].items() if isinstance(x, _Array)}
        return {key: tensor for key, tensor in arrays.items() if tensor is not None}
    tensors = {}
    for blob, array in contents.get("blobs", contents).items():
        value = array.as_tensor() if isinstance(array, _Array) and "_momentum" not in blob else None
        if value is not None:
            key = rename(blob)
            tensors[key] = value
            if blob.endswith("_bn_s"):  # Its statistics are folded into the scale and the shift.
                layer = key.removesuffix("weight")
                tensors[f"{layer}running_mean"] = torch.zeros(len(value))
                tensors[f"{layer}running_var"] = torch.ones(len(value))
    return tensors
