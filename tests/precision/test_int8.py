"""DTYPE int8, from calibration to its ONNX export."""

import pytest
import torch

from detlib import Predictor, engine, ops, precision
from detlib.errors import DetlibError
from detlib.export import calibrate, export
from detlib.utils.devices import onednn_dtypes

from helpers import changed, run
from parity_cases import Case

pytestmark = pytest.mark.skipif(not onednn_dtypes(), reason="needs an x86 processor")


@pytest.fixture(scope="module")
def calibrated(reference, tmp_path_factory):
    case, path = Case(reference), tmp_path_factory.mktemp("int8") / "int8.pth"
    data = ["DATASETS.TRAIN", str(case.data), "DATASETS.TEST", str(case.data)]
    calibrate(case.weights, path, case.config_file, data)
    return path


def test_a_calibrated_checkpoint_restores_int8_and_scores_as_float32_does(calibrated):
    with torch.profiler.profile() as profile:
        (ours,) = engine.test(calibrated).values()
    assert "onednn::qconv2d_pointwise" in {event.key for event in profile.key_averages()}
    assert ours["precision"] == {"strategy": "int8", "observed": "int8"}
    (plain,) = engine.test(calibrated, None, ["DTYPE", "float32"]).values()
    for task in ("bbox", "segm"):
        assert plain[task]["AP50"] > 0.5
        assert ours[task]["AP50"] == pytest.approx(plain[task]["AP50"], abs=0.03)


def test_a_hooked_block_still_computes_with_floats(reference, calibrated):
    predictor, seen = Predictor(calibrated), []
    image = min((Case(reference).data.parent / "val").iterdir())
    plain = predictor(image).above(0.9)
    norm = predictor.model.backbone.body.layer2[1].bn2
    norm.register_forward_hook(lambda _module, _inputs, x: seen.append(x.is_floating_point()))
    hooked = predictor(image)
    assert (seen, plain.boxes.dtype, plain.scores.dtype) == ([True], torch.float32, torch.float32)
    assert ops.box_iou(plain.boxes, hooked.boxes).amax(1).min() > 0.85


@pytest.mark.slow
def test_its_onnx_export_runs_integer_convolutions(calibrated):
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    assert export(calibrated, "onnx", "model.onnx", size=(96, 128))["dtype"] == "int8"
    options = runtime.SessionOptions()
    options.optimized_model_filepath = "fused.onnx"
    runtime.InferenceSession("model.onnx", options)
    assert sum(x.op_type == "QLinearConv" for x in onnx.load("fused.onnx").graph.node) > 50
    with pytest.raises(DetlibError, match="only to ONNX"):
        export(calibrated, "torchscript", "model.pt")


def test_the_command_and_the_refusals(cfg, checkpoint):
    assert run("calibrate", "--ckpt", checkpoint, "--output", "a.pth", "--images", 2) == 0
    assert Predictor("a.pth").strategy.name == "int8"
    assert run("calibrate", "--ckpt", checkpoint, "--output", checkpoint) == 1
    with pytest.raises(DetlibError, match="detlib calibrate --ckpt"):
        Predictor(checkpoint, dtype="int8")
    with pytest.raises(DetlibError, match="cannot train"):
        engine.train(changed(cfg, {"DTYPE": "int8"}))
    with pytest.raises(DetlibError, match="only on an x86 processor"):
        type(precision.build("int8", "cpu"))(torch.device("cuda"))
