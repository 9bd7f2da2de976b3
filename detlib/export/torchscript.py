"""A TorchScript file that needs torchvision's operators and nothing of detlib."""

import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from detlib.errors import DetlibError
from detlib.export.serving import ServingModel
from detlib.utils import torchscript

METADATA = "detlib.json"


def write(model: ServingModel, path: Path, metadata: dict[str, Any]) -> None:
    # Freezing inlines everything into one graph. The tensors stay attributes, so that `.to()`
    # moves them and no device becomes a constant.
    tensors = [
        *model.named_parameters(remove_duplicate=False),
        *model.named_buffers(remove_duplicate=False),
    ]
    frozen = torchscript.freeze(torchscript.script(model), [name for name, _ in tensors])
    graph = frozen.graph
    with graph.insert_point_guard(next(graph.nodes())):
        no = graph.insertConstant(False)
    for choice in graph.findAllNodes("detlib::use_kernel"):
        choice.output().replaceAllUsesWith(no)
        choice.destroy()
    torch._C._jit_pass_constant_propagation(graph)  # This drops the branches that call kernels.
    torch._C._jit_pass_dce(graph)
    if re.search(r"ops\.detlib\.|detlib\.ops\.", frozen.code):
        raise DetlibError("The exported graph still calls into detlib, so it would not load.")
    with path.open("wb") as file:
        torchscript.save(frozen, file, {METADATA: json.dumps(metadata)})


def load(path: Path, device: torch.device) -> Callable[[Tensor], Sequence[Tensor]]:
    with path.open("rb") as file:
        module = torchscript.load(file, device)

    def run(image: Tensor) -> Sequence[Tensor]:
        with torch.no_grad(), torchscript.without_optimising():
            return [output.cpu() for output in module(image)]

    return run
