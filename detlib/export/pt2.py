"""A `torch.export` program, which needs only torch and torchvision's operators."""

import json
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim
from torch.export.passes import move_to_device_pass

from detlib.errors import DetlibError
from detlib.export.batched import BatchedModel
from detlib.export.serving import ServingModel
from detlib.export.torchscript import METADATA


def write(model: ServingModel | BatchedModel, path: Path, metadata: dict[str, Any]) -> None:
    shapes: Any = None
    if isinstance(model, BatchedModel):
        example = model.example()
    else:
        # The tracer takes a side of 1 for another case, and the coarsest map would have one.
        # That of torch 2.11 cannot even allow for one in the map that is subsampled from it.
        least_side = 64 if torch.__version__ >= "2.14" else 96
        model.resize.least_blocks = max(2, least_side // model.resize.multiple)
        example = torch.zeros(3, 300, 451, dtype=torch.uint8)
        shapes = (dict.fromkeys((1, 2), Dim.DYNAMIC),)
    model.to(memory_format=torch.contiguous_format)  # The archive stores no other layout well.
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # torch has them for torchvision.
        program = torch.export.export(model, (example,), dynamic_shapes=shapes)
    for node in program.graph.nodes:
        if getattr(node.target, "namespace", "") == "detlib":
            raise DetlibError(
                f"The exported graph still calls {node.target}, so it would not load."
            )
        node.meta.pop("stack_trace", None)  # It has this machine's paths.
    program.example_inputs = None
    with path.open("wb") as file:
        torch.export.save(program, file, extra_files={METADATA: json.dumps(metadata)})


def load(path: Path, device: torch.device) -> Callable[[Tensor], Sequence[Tensor]]:
    with path.open("rb") as file:
        module = move_to_device_pass(torch.export.load(file), device).module()

    def run(image: Tensor) -> Sequence[Tensor]:
        with torch.no_grad():
            return [output.cpu() for output in module(image.to(device))]

    return run
