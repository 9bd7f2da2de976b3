"""What the benchmark reports. Nothing here asserts a speed."""

import pytest
from helpers import read_json, tiny_arguments

from detlib.benchmark import contender
from detlib.cli import main

STANDARD_WIDTHS = {
    "MODEL.RESNETS.STEM_OUT_CHANNELS": 64,
    "MODEL.RESNETS.WIDTH_PER_GROUP": 64,
    "MODEL.RESNETS.RES2_OUT_CHANNELS": 256,
    "MODEL.RESNETS.BACKBONE_OUT_CHANNELS": 256,
    "MODEL.RPN.ASPECT_RATIOS": (0.5, 1, 2),
    "MODEL.RPN.ANCHOR_SIZES": (32, 64, 128, 256, 512),
    "MODEL.ROI_BOX_HEAD.MLP_HEAD_DIM": 1024,
    "MODEL.ROI_MASK_HEAD.CONV_LAYERS": (256,) * 4,
    "MODEL.ROI_MASK_HEAD.POOLER_SAMPLING_RATIO": 2,
}


@pytest.fixture(autouse=True)
def _one_pass(monkeypatch):
    monkeypatch.setattr(contender, "_LEAST_SECONDS", 1e-9)


def benchmark(shapes, *options, values=None):
    options = ["--config-file", "demo_shapes.yaml", "--images", "2", "--json", "b.json", *options]
    return main(["benchmark", *options, *tiny_arguments(shapes, ".", values)])


def test_both_sides_do_the_same_work(shapes, capsys):
    options = [
        "--peer",
        "torchvision",
        "--warm-steps",
        "1",
        "--dtypes",
        "float32",
        "--batch-size",
        "2",
    ]
    assert benchmark(shapes, *options, values=STANDARD_WIDTHS) == 0
    results = read_json("b.json")
    ours, peer, ours_inferring, peer_inferring = results["rows"]
    assert (ours["library"], peer["library"]) == ("detlib", "torchvision")
    assert ours["box_rois"] == peer["box_rois"] == 16
    assert ours["mask_rois"] == pytest.approx(peer["mask_rois"], abs=1.5)
    assert ours["loss"] == pytest.approx(peer["loss"], rel=0.25)
    assert ours_inferring["detections"] == peer_inferring["detections"] == 10
    assert ours["vs_peer"] == pytest.approx(ours["images_per_second"] / peer["images_per_second"])
    assert results["environment"].keys() >= {"device", "torch", "torchvision"}
    assert "mask ROIs" in capsys.readouterr().out


def test_float32_is_always_the_baseline(shapes):
    assert benchmark(shapes, "--mode", "infer", "--dtypes", "bfloat16") == 0
    rows = read_json("b.json")["rows"]
    assert [row["observed"] for row in rows] == ["float32", "bfloat16"]
    assert rows[0]["vs_float32"] == 1


def test_a_model_that_the_peer_lacks(shapes, capsys):
    assert benchmark(shapes, "--peer", "torchvision") == 1
    assert "no model of this shape" in capsys.readouterr().err
