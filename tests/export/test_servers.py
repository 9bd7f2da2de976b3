"""torch.export's format, and the batched forms."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from detlib import Predictor
from detlib.data.resizing import resize
from detlib.errors import DetlibError
from detlib.export import export, pt2, torchscript
from detlib.formats.images import read_image, to_tensor

from helpers import PT2_SIZES, run
from parity_cases import Case, pair_up

CPU = torch.device("cpu")


def test_a_pt2_file_takes_any_size_without_detlib(checkpoint):
    export(checkpoint, "pt2", "model.pt2", overrides=PT2_SIZES)
    program = """
import sys; sys.modules["detlib"] = None
import torch, torchvision
model = torch.export.load("model.pt2").module()
for shape in ((3, 50, 70), (3, 300, 9)):
    boxes, scores, labels, masks = model(torch.zeros(shape, dtype=torch.uint8))
    assert (boxes.shape[1:], masks.shape[1:]) == ((4,), (28, 28))
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert b"site-packages" not in Path("model.pt2").read_bytes()


@pytest.mark.parametrize(
    ("format", "size"), [("torchscript", (90, 120)), ("pt2", (128, 160)), ("onnx", (301, 400))]
)
def test_each_image_of_a_batch_gets_what_it_gets_alone(reference, format, size):
    case = Case(reference)
    overrides = ["MODEL.ROI_HEADS.SCORE_THRESH", 0.7, "DTYPE", "float32"]
    overrides += ["DATASETS.TEST", str(case.data)]
    backend = {"pt2": pt2, "torchscript": torchscript}.get(format)
    backend = backend or pytest.importorskip("detlib.export.onnx")
    metadata = export(case.weights, format, "m", case.config_file, overrides, batch=2, size=size)
    assert metadata.get("tensorrt_obstacles", []) == []
    files = sorted((case.data.parent / "val").iterdir())[4:6]
    images = torch.stack([resize(to_tensor(read_image(file)), size) for file in files])
    boxes, scores, labels, masks, counts = backend.load(Path("m"), CPU)(images)
    assert (*boxes.shape, *masks.shape[2:]) == (2, 100, 4, 28, 28)
    for row, alone in enumerate(Predictor(case.weights, case.config_file, overrides)(images)):
        count = counts[row]
        assert count == len(alone) > 0
        index = pair_up(boxes[row, :count], alone.boxes, labels[row, :count], alone.labels, 1.0)
        torch.testing.assert_close(scores[row, index], alone.scores, atol=0.02, rtol=0)
        assert not scores[row, count:].any()


def test_a_batched_server_folder_batches_dynamically(checkpoint):
    schema = pytest.importorskip("tritonclient.grpc.model_config_pb2")
    text_format = pytest.importorskip("google.protobuf.text_format")
    options = ["--format", "triton", "--output", "a", "--batch", 4, "--size", 48, 64]
    assert run("export", "--ckpt", checkpoint, *options) == 0
    config = text_format.Parse(Path("a/config.pbtxt").read_text(), schema.ModelConfig())
    assert (config.max_batch_size, config.HasField("dynamic_batching")) == (4, True)
    image = torch.zeros(3, *config.input[0].dims, dtype=torch.uint8)
    outputs = torchscript.load(Path("a/1/model.pt"), CPU)(image)
    for declared, output in zip(config.output, outputs, strict=True):
        shape = declared.reshape.shape if declared.HasField("reshape") else declared.dims
        assert output.shape == (3, *shape)


def test_a_batch_needs_a_size(checkpoint):
    with pytest.raises(DetlibError, match="--batch needs --size"):
        export(checkpoint, "pt2", "model.pt2", batch=2)
