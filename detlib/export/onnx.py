"""An ONNX file of standard operators alone."""

import contextlib
import json
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim

from detlib.errors import DetlibError
from detlib.export import tensorrt
from detlib.export.batched import BatchedModel
from detlib.export.serving import ServingModel
from detlib.modeling.selection import DetectionSelector
from detlib.structures.image_list import round_up
from detlib.structures.label_map import SEMANTIC

try:
    import onnx
    import onnxruntime
    from onnxscript import opset19
except ImportError as error:
    raise DetlibError(
        f"ONNX export needs {error.name}: pip install onnx onnxscript onnxruntime"
    ) from error

_OPSET = 19


def write(model: ServingModel | BatchedModel, path: Path, metadata: dict[str, Any]) -> None:
    if isinstance(model, BatchedModel):
        file = _of_fixed_size(model, metadata["outputs"])
        metadata["tensorrt_obstacles"] = tensorrt.obstacles(file.graph)
    else:
        file = _of_any_size(model, metadata["outputs"])
    for node in file.graph.node:  # These are stack traces, with this machine's paths.
        del node.metadata_props[:]
    onnx.helper.set_model_props(file, {"detlib": json.dumps(metadata)})
    onnx.checker.check_model(file)
    path.write_bytes(file.SerializeToString())


def _of_fixed_size(model: BatchedModel, outputs: list[str]) -> Any:
    for selector in model.modules():
        if isinstance(selector, DetectionSelector):
            selector.most_candidates = max(tensorrt.MOST_IN_TOP_K, selector.limit)
    file = _export(model, (model.example(),), None, ["images"], outputs)
    # Any order suits an unsorted TopK, and TensorRT asks for this one.
    for node in file.graph.node:
        for setting in node.attribute:
            if (node.op_type, setting.name) == ("TopK", "sorted"):
                setting.i = 1
    return file


def _of_any_size(model: ServingModel, outputs: list[str]) -> Any:
    """In two parts, as the exporter copes better with sizes that are given than computed."""
    image = torch.zeros(3, 300, 451, dtype=torch.uint8)
    middle, multiple = ["pixels", "size", "ratios"], model.resize.multiple
    sides = dict.fromkeys((1, 2), Dim.DYNAMIC)
    resize = _export(model.resize, (image,), (sides,), ["image"], middle)
    _, size, ratios = model.resize(image)
    pixels = torch.zeros(1, 3, round_up(416, multiple), round_up(608, multiple))
    padded = {
        axis: multiple * Dim(f"blocks{axis}", min=2) if multiple > 1 else Dim.DYNAMIC
        for axis in (2, 3)
    }
    inputs, shapes = (pixels, size, ratios), (padded, None, None)
    detect = _export(model.detect, inputs, shapes, middle, outputs)

    resize = onnx.compose.add_prefix(resize, "resize/", rename_inputs=False)
    for part in (resize, detect):  # The two parts use the same symbols for different sizes.
        del part.graph.value_info[:]
    merged = onnx.compose.merge_models(
        resize, detect, [(f"resize/{name}", name) for name in middle]
    )
    for axis, name in ((1, "height"), (2, "width")):
        merged.graph.input[0].type.tensor_type.shape.dim[axis].dim_param = name
    for output in merged.graph.output:
        sides = output.type.tensor_type.shape.dim
        if output.name == SEMANTIC:
            sides[1].dim_param, sides[2].dim_param = "rows", "columns"
        else:
            sides[0].dim_param = "detections"
    return merged


def _export(
    module: torch.nn.Module, inputs: Any, shapes: Any, names: list[str], outputs: list[str]
) -> Any:
    with _quiet(), torch.no_grad():
        program = torch.onnx.export(
            module,
            inputs,
            input_names=names,
            output_names=outputs,
            dynamic_shapes=shapes,
            opset_version=_OPSET,
            custom_translation_table={
                torch.ops.aten.sort.stable: _stable_sort,
                torch.ops.detlib.survivors_by_label.default: _survivors_by_label,
            },
            verbose=False,
        )
    assert program is not None
    return program.model_proto


def _stable_sort(x: Any, stable: bool = True, dim: int = -1, descending: bool = False) -> Any:
    """ONNX's TopK puts the lower index first among equals."""
    axis: Any = opset19.Constant(value_ints=[dim])
    length = opset19.Gather(opset19.Shape(x), axis)
    return opset19.TopK(x, length, axis=dim, largest=int(descending), sorted=1)


def _survivors_by_label(boxes: Any, labels: Any, threshold: float) -> Any:
    """ONNX's NMS works through the classes itself, given a row of scores for each."""
    op: Any = opset19

    def whole(*values: int) -> Any:
        return op.Constant(value_ints=list(values))

    zero, one, count = op.Constant(value_int=0), op.Constant(value_int=1), op.Size(labels)
    last_class = op.ReduceMax(op.Concat(labels, whole(0), axis=0), keepdims=0)
    classes = op.Unsqueeze(op.Range(zero, op.Add(last_class, one), one), whole(1))
    ranks = op.Range(count, zero, op.Constant(value_int=-1))
    scores = op.CastLike(op.Where(op.Equal(classes, labels), ranks, zero), boxes)
    kept = op.NonMaxSuppression(
        op.Unsqueeze(boxes, whole(0)),
        op.Unsqueeze(scores, whole(0)),
        whole(2**31 - 1),
        op.Constant(value_floats=[min(threshold, 1.0)]),
        op.Constant(value_floats=[0.5]),
    )
    return _stable_sort(op.Gather(kept, op.Constant(value_int=2), axis=1), dim=0)[0]


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporter's notes on its own workings mean nothing to a user."""
    disabled = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(disabled)


def load(path: Path, device: torch.device) -> Callable[[Tensor], Sequence[Tensor]]:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    providers = ["CPUExecutionProvider"]
    if device.type == "cuda":
        providers.insert(0, "CUDAExecutionProvider")
    available = [name for name in providers if name in onnxruntime.get_available_providers()]
    session = onnxruntime.InferenceSession(path, options, providers=available)
    name = session.get_inputs()[0].name
    return lambda image: [
        torch.from_numpy(x) for x in session.run(None, {name: image.contiguous().numpy()})
    ]
