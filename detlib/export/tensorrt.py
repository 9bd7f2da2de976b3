"""What TensorRT 10's ONNX parser takes, from the operator list that NVIDIA publishes with it."""

from typing import Any

MOST_IN_TOP_K = 3839
# These are the listed operators that a detector has a use for.
_LISTED = """
Abs Add And ArgMax AveragePool BatchNormalization Cast CastLike Ceil Clip Concat Constant
ConstantOfShape Conv ConvTranspose CumSum Div Einsum Equal Erf Exp Expand Flatten Floor Gather
GatherElements GatherND Gemm GlobalAveragePool Greater GreaterOrEqual GridSample HardSigmoid
HardSwish Identity InstanceNormalization IsInf IsNaN LayerNormalization LeakyRelu Less LessOrEqual
Log MatMul Max MaxPool Min Mod Mul Neg NonMaxSuppression NonZero Not Or Pad Pow Range Reciprocal
ReduceMax ReduceMean ReduceMin ReduceSum Relu Reshape Resize RoiAlign Round ScatterElements
ScatterND Shape Sigmoid Sign Size Slice Softmax Split Sqrt Squeeze Sub Tanh Tile TopK Transpose
Unsqueeze Where Xor
"""
OPERATORS = frozenset(_LISTED.split())


def obstacles(graph: Any) -> list[str]:
    """What in an ONNX graph is not on the list, or breaks one of its restrictions."""
    from onnx import helper, numpy_helper

    fixed = {tensor.name: tensor for tensor in graph.initializer}
    found = set()
    for node in graph.node:
        settings = {x.name: helper.get_attribute_value(x) for x in node.attribute}
        if node.op_type not in OPERATORS:
            found.add(node.op_type)
        elif node.op_type == "TopK" and node.input[1] in fixed:
            if numpy_helper.to_array(fixed[node.input[1]]).max() > MOST_IN_TOP_K:
                found.add(f"a TopK of more than {MOST_IN_TOP_K}")
        elif node.op_type == "Resize" and (
            settings.get("antialias") or settings["mode"] == b"cubic"
        ):
            found.add("an antialiased or cubic Resize")
        elif node.op_type == "ScatterND" and settings.get("reduction", b"none") != b"none":
            found.add("a ScatterND with a reduction")
    return sorted(found)
