"""Detectron's Caffe2 pickles: read without running code, and renamed to our keys."""

import codecs
import collections
import pickle
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

_ALLOWED: dict[tuple[str, str], Any] = {
    ("numpy.core.multiarray", "_reconstruct"): np.zeros(0).__reduce__()[0],
    ("numpy.core.multiarray", "scalar"): np.float32(0).__reduce__()[0],
    ("numpy", "ndarray"): np.ndarray,
    ("numpy", "dtype"): np.dtype,
    ("collections", "OrderedDict"): collections.OrderedDict,
    ("_codecs", "encode"): codecs.encode,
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
        try:
            return _ALLOWED[module.replace("numpy._core", "numpy.core"), name]
        except KeyError:
            raise pickle.UnpicklingError(f"Unsupported global: {module}.{name}") from None


def rename(blob: str) -> str:
    layer, _, ending = blob.rpartition("_")
    for pattern, replacement in _LAYERS:
        if re.fullmatch(pattern, layer):
            layer = re.sub(f"^(?:{pattern})$", replacement, layer)
            break
    return f"{layer}.{ {'w': 'weight', 's': 'weight', 'b': 'bias'}.get(ending, ending) }"


def load_caffe2(path: Path) -> dict[str, Tensor]:
    with path.open("rb") as file:
        contents = _ArraysOnly(file, encoding="latin1").load()
    tensors = {}
    for blob, value in contents.get("blobs", contents).items():
        if isinstance(value, np.ndarray) and value.dtype.kind == "f" and "_momentum" not in blob:
            key = rename(blob)
            tensors[key] = torch.tensor(value)
            if blob.endswith("_bn_s"):  # its statistics are already folded into scale and shift
                layer = key.removesuffix("weight")
                tensors[f"{layer}running_mean"] = torch.zeros(len(value))
                tensors[f"{layer}running_var"] = torch.ones(len(value))
    return tensors
