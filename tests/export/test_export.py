"""Exported files, and the export's own check of them."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from detlib.cli import main
from detlib.data.resizing import resized_shape
from detlib.errors import DetlibError
from detlib.export import export, torchscript
from detlib.export.serving import Resize
from detlib.formats.images import read_image, to_tensor
from detlib.inference import Predictor
from detlib.modeling.normalizer import PixelAffine
from detlib.structures.conventions import CONVENTIONS
from detlib.utils.torchscript import load as load_scripted

from helpers import changed, read_json
from parity_cases import Case, pair_up

CPU = torch.device("cpu")


def load(format, path):
    backend = pytest.importorskip("detlib.export.onnx") if format == "onnx" else torchscript
    return backend.load(Path(path), CPU)


@pytest.mark.parametrize(
    ("format", "name", "dtype"),
    [
        ("torchscript", "bfloat16", "float32"),
        ("torchscript", "float16", "float16"),
        ("onnx", "half", "float16"),
    ],
)
def test_the_file_matches_the_predictor_on_any_image(reference, format, name, dtype):
    case = Case(reference)
    overrides = ["DATASETS.TEST", str(case.data), "MODEL.ROI_HEADS.SCORE_THRESH", "0.7"]
    metadata = export(case.weights, format, "model", case.config_file, [*overrides, "DTYPE", name])
    assert metadata["dtype"] == dtype
    assert metadata["observed"] == {"backbone": dtype, "heads": dtype}
    assert metadata["classes"] == ["blob", "wedge", "bars"]
    if format == "onnx":
        onnx = pytest.importorskip("onnx")
        file = onnx.load("model")
        assert json.loads(file.metadata_props[0].value) == metadata
        assert {node.domain for node in file.graph.node} == {""}
        kernels = {node.input[1] for node in file.graph.node if node.op_type == "Conv"}
        weights = {tensor.data_type for tensor in file.graph.initializer if tensor.name in kernels}
        assert weights == {getattr(onnx.TensorProto, dtype.upper().removesuffix("32"))}
        assert b"site-packages" not in Path("model").read_bytes()
    else:
        files = {"detlib.json": ""}
        assert {str(p.dtype) for p in load_scripted("model", CPU, files).parameters()} == {
            f"torch.{dtype}"
        }
        assert json.loads(files["detlib.json"]) == metadata

    model, predictor = load(format, "model"), Predictor(case.weights, case.config_file, overrides)
    for file in sorted((case.data.parent / "val").iterdir())[:4]:
        boxes, scores, labels, masks = model(to_tensor(read_image(file)))
        expected = predictor(file)
        index = pair_up(boxes, expected.boxes, labels, expected.labels, tolerance=1.0)
        torch.testing.assert_close(scores[index], expected.scores, atol=0.02, rtol=0)
        assert (masks[index] - expected.boxlist.get_field("mask")[:, 0]).abs().mean() < 0.01
    for shape in ((3, 90, 120), (3, 1, 1), (3, 2, 900)):
        outputs = model(torch.full(shape, 110, dtype=torch.uint8))
        assert [tuple(output.shape) for output in outputs] == [(0, 4), (0,), (0,), (0, 28, 28)]
        assert [output.dtype for output in outputs] == [torch.float32] * 2 + [
            torch.int64,
            torch.float32,
        ]


@pytest.mark.parametrize("name", CONVENTIONS)
def test_the_files_resize_is_the_loaders(cfg, name):
    cfg = changed(
        cfg, {"INPUT.MIN_SIZE_TEST": 80, "INPUT.MAX_SIZE_TEST": 133, "MODEL.CONVENTIONS": name}
    )
    resize = Resize(cfg, PixelAffine([0, 0, 0], [1, 1, 1], True))
    for height, width in [(30, 76), (3, 2), *torch.randint(1, 300, (300, 2)).tolist()]:
        size = resize(torch.zeros(3, height, width, dtype=torch.uint8))[1]
        assert tuple(size[0].tolist()) == resized_shape(
            height, width, 80, 133, CONVENTIONS[name].sizing
        )


def test_it_loads_without_detlib_and_bakes_in_no_device(checkpoint):
    export(checkpoint, "torchscript", "model.pt", overrides=["MODEL.MASK_ON", "False"])
    program = """
import sys; sys.modules["detlib"] = None
import torch, torchvision
model = torch.jit._serialization.load("model.pt")
boxes, scores, labels = model(torch.zeros(3, 50, 70, dtype=torch.uint8))
assert "detlib::" not in str(model.graph)
constants = [n.output() for n in model.graph.findAllNodes("prim::Constant")]
assert not [c for c in constants if c.type().kind() == "DeviceObjType"]
assert not [c for c in constants if isinstance(c.toIValue(), torch.Tensor) and c.toIValue().dim()]
for tensor in model.state_dict().values():  # what `.to(device)` moves is what the graph reads
    tensor.fill_(float("nan"))
assert model(torch.zeros(3, 50, 70, dtype=torch.uint8))[1].isnan().tolist() == [True]
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_the_server_folder_follows_the_published_schema(checkpoint):
    schema = pytest.importorskip("tritonclient.grpc.model_config_pb2")
    text_format = pytest.importorskip("google.protobuf.text_format")
    assert (
        main(["export", "--ckpt", str(checkpoint), "--format", "triton", "--output", "models/a"])
        == 0
    )
    config = text_format.Parse(Path("models/a/config.pbtxt").read_text(), schema.ModelConfig())
    assert (config.platform, config.max_batch_size) == ("pytorch_libtorch", 0)
    model = load_scripted("models/a/1/model.pt", CPU)
    assert [i.name for i in config.input] == [a.name for a in model.forward.schema.arguments[1:]]
    outputs = model(torch.zeros(3, 50, 70, dtype=torch.uint8))
    assert isinstance(outputs, tuple)
    types = {schema.TYPE_FP32: torch.float32, schema.TYPE_INT64: torch.int64}
    for index, (declared, output) in enumerate(zip(config.output, outputs, strict=True)):
        assert declared.name.endswith(f"__{index}")
        assert types[declared.data_type] == output.dtype
        assert all(d in (-1, size) for d, size in zip(declared.dims, output.shape, strict=True))
    assert read_json("models/a/detlib.json")["classes"] == ["disc", "triangle", "star"]


SABOTAGE = {
    "boxes": lambda outputs: [outputs[0] + 9, *outputs[1:]],
    "scores": lambda outputs: [outputs[0], outputs[1] + 0.4, *outputs[2:]],
    "masks": lambda outputs: [*outputs[:3], 1 - outputs[3]],
    "nothing": lambda outputs: [output[:0] for output in outputs],
    "nan": lambda outputs: [
        output * float("nan") if output.dim() == 2 else output for output in outputs
    ],
}


@pytest.mark.parametrize(
    ("fault", "threshold"), [*((name, 0.05) for name in SABOTAGE), ("boxes", 1.0)]
)
def test_a_mismatch_fails_the_export_even_if_the_model_finds_nothing(
    checkpoint, monkeypatch, fault, threshold
):
    real = torchscript.load

    def sabotaged(*arguments):
        model = real(*arguments)
        return lambda image: SABOTAGE[fault](model(image))

    monkeypatch.setattr(torchscript, "load", sabotaged)
    with pytest.raises(DetlibError, match="model.pt was not written"):
        export(
            checkpoint,
            "torchscript",
            "model.pt",
            overrides=["MODEL.ROI_HEADS.SCORE_THRESH", threshold],
        )
    assert not Path("model.pt").exists()


def test_a_model_that_overflows_float16_is_not_exported(checkpoint):
    contents = torch.load(checkpoint)
    contents["model"]["backbone.body.layer2.0.conv1.weight"] *= 1e7
    torch.save(contents, "big.pth")
    with pytest.raises(DetlibError, match="export with DTYPE float32"):
        export("big.pth", "torchscript", "model.pt", overrides=["DTYPE", "half"])


def test_the_checkpoint_is_never_overwritten(checkpoint):
    with pytest.raises(DetlibError, match="the checkpoint itself"):
        export(checkpoint, "torchscript", checkpoint)
