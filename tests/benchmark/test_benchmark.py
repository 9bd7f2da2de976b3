"""What the benchmark reports. Nothing here asserts a speed."""

import time
from pathlib import Path

import pytest

from detlib.benchmark import contender, gpu_profile
from detlib.benchmark.verdict import verdict
from detlib.cli import main
from detlib.data import annotated_dataset
from detlib.modeling.selection import DetectionSelector

from families import family_values
from helpers import needs_gpu, read_json, tiny_arguments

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
    assert "instance ROIs" in capsys.readouterr().out


def test_float32_is_always_the_baseline(shapes):
    assert benchmark(shapes, "--mode", "infer", "--dtypes", "bfloat16") == 0
    rows = read_json("b.json")["rows"]
    assert [row["observed"] for row in rows] == ["float32", "bfloat16"]
    assert rows[0]["vs_float32"] == 1


def test_a_model_that_the_peer_lacks(shapes, capsys):
    assert benchmark(shapes, "--peer", "torchvision") == 1
    assert "no model of this shape" in capsys.readouterr().err


def slow_down(monkeypatch, owner, name, seconds=0.4):
    """Plant a cause that dwarfs everything else in a tiny model's step."""
    function = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: (time.sleep(seconds), function(*args))[1])


QUICK = ["--dtypes", "float32", "--warm-steps", "0", "--batch-size", "1"]


def last_line(capsys):
    return capsys.readouterr().out.strip().splitlines()[-1]


def test_every_stage_is_reported_and_drawn(shapes, capsys):
    pytest.importorskip("matplotlib")
    assert benchmark(shapes, *QUICK, "--chart", "out/chart.png") == 0
    training, inference = (row["stages"] for row in read_json("b.json")["rows"])
    shared = {"waiting for data", "copy in", "backbone", "proposals", "heads"}
    assert training.keys() == shared | {"targets", "backward", "optimizer"}
    assert inference.keys() == shared | {"post-processing", "copy out", "encoding results"}
    assert min(training.values()) > 0
    assert last_line(capsys) == read_json("b.json")["verdict"]
    assert Path("out/chart.png").read_bytes().startswith(b"\x89PNG")


def test_the_verdict_finds_a_slow_loader(shapes, monkeypatch, capsys):
    slow_down(monkeypatch, annotated_dataset, "read_image")
    assert benchmark(shapes, *QUICK, "--mode", "train") == 0
    assert "bottleneck is waiting for data" in (line := last_line(capsys))
    assert "DATALOADER.NUM_WORKERS" in line


def test_the_verdict_and_the_baseline_find_a_slow_post_processor(shapes, monkeypatch, capsys):
    assert benchmark(shapes, *QUICK, "--mode", "infer") == 0
    Path("old.json").write_text(
        Path("b.json").read_text().replace('"python": "', '"python": "old ')
    )
    slow_down(monkeypatch, DetectionSelector, "forward")
    assert (
        benchmark(shapes, *QUICK, "--mode", "infer", "--baseline", "old.json", values={"SEED": 1})
        == 0
    )
    lines = capsys.readouterr().out.strip().splitlines()
    assert "bottleneck is post-processing" in lines[-1]
    assert any("post-processing" in line and line.endswith("SLOWER") for line in lines)
    assert any(line.startswith("  python: old ") for line in lines)
    assert "  SEED: 0 -> 1" in lines


@needs_gpu
def test_the_verdict_finds_graphs_turned_off(shapes, capsys):
    values = {"MODEL.DEVICE": "cuda", "MODEL.CUDA_GRAPHS": False}
    assert benchmark(shapes, *QUICK, "--mode", "train", values=values) == 0
    assert "set MODEL.CUDA_GRAPHS True" in last_line(capsys)


def row(dtype, rate, idle=0.0, graphs=True):
    return {
        "mode": "train",
        "batch_size": 2,
        "dtype": dtype,
        "observed": dtype,
        "images_per_second": rate,
        "vs_float32": rate / 10,
        "graphs": graphs,
        "stages": {"backbone": 3.0, "backward": 6.0, "heads": 1.0, "GPU idle": idle},
    }


@pytest.mark.parametrize(
    ("rows", "facts", "expected"),
    [
        (
            [row("float32", 10, 30, False)],
            {"cuda_graphs": False},
            "GPU idle (75% of the time): set MODEL.CUDA_GRAPHS True.",
        ),
        ([row("float32", 10, 30, False)], {"kernels": False}, "get the Triton kernels to run"),
        ([row("float32", 10), row("float16", 4)], {}, "16 bits are no faster on this P40"),
        (
            [row("float32", 10), row("float16", 20)],
            {},
            "backward (60% of the time): use DTYPE float16 (2.0x",
        ),
    ],
)
def test_verdicts(rows, facts, expected):
    assert expected in verdict(
        rows, {"device": "P40", "kernels": True, "cuda_graphs": True, **facts}
    )


def test_kernels_are_charged_to_their_stage():
    marks = [gpu_profile.Span("heads", 5000, 9000), gpu_profile.Span("backbone", 0, 5000)]
    kernels = [
        gpu_profile.Span("sm90_xmma_fprop_implicit_gemm_bf16", 1000, 3000),
        gpu_profile.Span("elementwise_kernel", 2000, 4000),
        gpu_profile.Span("ampere_sgemm_128x64_nn", 6000, 7000),
    ]
    assert gpu_profile.kernel_ms_by_stage(marks, kernels) == {"backbone": 4, "heads": 1}
    assert gpu_profile.busy_ms(kernels) == 4
    assert gpu_profile.tensor_core_share(kernels) == 0.5


def test_a_bad_baseline_is_refused_before_anything_is_timed(shapes, capsys):
    Path("old.json").write_text("[]")
    assert benchmark(shapes, "--baseline", "old.json") == 1
    assert "not a file that --json wrote" in capsys.readouterr().err
    assert not Path("b.json").exists()


@pytest.mark.parametrize("name", ["retinanet", "keypoints"])
@pytest.mark.slow
def test_the_other_families_have_a_peer_too(shapes, tmp_path, name):
    values = family_values(name, shapes, tmp_path) | STANDARD_WIDTHS
    values |= {"MODEL.RETINANET.NUM_CONVS": 4, "MODEL.ROI_KEYPOINT_HEAD.CONV_LAYERS": (512,) * 8}
    values |= {"MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 6, "MODEL.ROI_HEADS.DETECTIONS_PER_IMG": 2}
    values |= {"TEST.DETECTIONS_PER_IMG": 5}  # below the limit, the +1 in our IoU changes the count
    assert benchmark(shapes, *QUICK, "--peer", "torchvision", values=values) == 0
    ours, peer, ours_inferring, peer_inferring = read_json("b.json")["rows"]
    assert ours.get("box_rois", 0) == peer.get("box_rois", 0)
    assert 0.3 < ours["loss"] / peer["loss"] < 3  # the two weigh their box losses differently
    assert ours_inferring["detections"] == peer_inferring["detections"] > 0
