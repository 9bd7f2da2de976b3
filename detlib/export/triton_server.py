"""The configuration of a Triton Inference Server model folder."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from detlib.structures.label_map import SEMANTIC


def model_config(
    outputs: Mapping[str, Tensor], batch: int | None, size: Sequence[int] | None
) -> str:
    """config.pbtxt for the TorchScript export. The server names the model after its folder."""
    name, sides = ("images", list(size)) if size else ("image", [-1, -1])
    lines = [
        'platform: "pytorch_libtorch"',
        f"max_batch_size: {batch or 0}",
        f'input {{ name: "{name}" data_type: TYPE_UINT8 dims: {[3, *sides]} }}',
    ]
    for index, (name, example) in enumerate(outputs.items()):
        kind = "TYPE_FP32" if example.is_floating_point() else "TYPE_INT64"
        shape = [len(example) if batch else -1, *example.shape[1:]]
        if name == SEMANTIC:
            shape = [len(example), -1, -1]
        lines.append(f'output {{ name: "{name}__{index}" data_type: {kind} dims: {shape} }}')
    if batch:
        count = f'name: "count__{len(outputs)}" data_type: TYPE_INT64 dims: [1]'
        lines += [f"output {{ {count} reshape {{ shape: [] }} }}", "dynamic_batching { }"]
    # The optimising executor would stall on the first requests and on new image sizes.
    lines.append('parameters { key: "DISABLE_OPTIMIZED_EXECUTION" value { string_value: "true" } }')
    return "\n".join(lines) + "\n"
