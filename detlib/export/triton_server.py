"""The configuration of a Triton Inference Server model folder."""

from collections.abc import Mapping

from torch import Tensor


def model_config(outputs: Mapping[str, Tensor]) -> str:
    """config.pbtxt for the TorchScript export. The server names the model after its folder."""
    lines = [
        'platform: "pytorch_libtorch"',
        "max_batch_size: 0",
        'input { name: "image" data_type: TYPE_UINT8 dims: [3, -1, -1] }',
    ]
    for index, (name, example) in enumerate(outputs.items()):
        kind = "TYPE_FP32" if example.is_floating_point() else "TYPE_INT64"
        shape = example.shape[1:]
        lines.append(f'output {{ name: "{name}__{index}" data_type: {kind} dims: {[-1, *shape]} }}')
    # The optimising executor would stall on the first requests and on new image sizes.
    lines.append('parameters { key: "DISABLE_OPTIMIZED_EXECUTION" value { string_value: "true" } }')
    return "\n".join(lines) + "\n"
