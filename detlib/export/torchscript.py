"""A TorchScript file that needs torchvision's operators and nothing of detlib."""

import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from detlib.errors import DetlibError
from detlib.export.batched import BatchedModel
from detlib.export.serving import ServingModel
from detlib.utils import torchscript

_DEEPEST_CALL = 20
METADATA = "detlib.json"


def write(model: ServingModel | BatchedModel, path: Path, metadata: dict[str, Any]) -> None:
    # Servers take a tuple and no list, and in TorchScript a tuple's length is in the source.
    outputs = "".join(f"outputs[{index}], " for index in range(len(metadata["outputs"])))
    wrapper = type("Detector", (nn.Module,), {})()  # A class takes only one such definition.
    wrapper.model = model
    scripted = torchscript.script(wrapper.eval())
    name = "images" if isinstance(model, BatchedModel) else "image"
    scripted.define(
        f"def forward(self, {name}: Tensor):\n"
        f"    outputs = self.model({name})\n"
        f"    return ({outputs})\n"
    )
    # Freezing inlines everything into one graph. The tensors stay attributes, so that `.to()`
    # moves them and no device becomes a constant.
    tensors = [
        *wrapper.named_parameters(remove_duplicate=False),
        *wrapper.named_buffers(remove_duplicate=False),
    ]
    frozen = torchscript.freeze(scripted, [name for name, _ in tensors])
    graph = frozen.graph
    # A function that has run without optimising keeps its own calls, and each pass opens one level.
    for _ in range(_DEEPEST_CALL):
        if graph.findAllNodes("prim::CallFunction"):
            torch._C._jit_pass_inline(graph)
    with graph.insert_point_guard(next(graph.nodes())):
        no = graph.insertConstant(False)
    for choice in graph.findAllNodes("detlib::use_kernel"):
        choice.output().replaceAllUsesWith(no)
        choice.destroy()
    torch._C._jit_pass_constant_propagation(graph)  # This drops the branches that call kernels.
    torch._C._jit_pass_dce(graph)
    if found := re.search(r"(ops\.detlib|detlib\.ops)\.[\w.]*", frozen.code):
        raise DetlibError(f"The exported graph still calls {found[0]}, so it would not load.")
    with path.open("wb") as file:
        torchscript.save(frozen, file, {METADATA: json.dumps(metadata)})


def load(path: Path, device: torch.device) -> Callable[[Tensor], Sequence[Tensor]]:
    with path.open("rb") as file:
        module = torchscript.load(file, device)

    def run(image: Tensor) -> Sequence[Tensor]:
        with torch.no_grad(), torchscript.without_optimising():
            return [output.cpu() for output in module(image)]

    return run
