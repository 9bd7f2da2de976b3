import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from helpers import read_json, run, run_tool, tiny_arguments


def test_the_scripts_train_then_test_in_the_recorded_precision(shapes, tmp_path, capsys):
    arguments = ["--config-file", "demo_shapes.yaml", *tiny_arguments(shapes, "run")]
    trained = run_tool("train_net", "--skip-test", *arguments, "DTYPE", "bfloat16")
    assert trained.returncode == 0, trained.stderr
    assert not (tmp_path / "run" / "inference").exists()
    metrics = tmp_path / "run" / "inference" / "train" / "metrics.json"

    tested = run_tool("test_net", "--ckpt", "run/model_final.pth")
    assert "observed bfloat16" in tested.stdout, tested.stderr
    assert read_json(metrics)["precision"] == {"strategy": "bfloat16", "observed": "bfloat16"}
    assert run("test", *arguments, "DTYPE", "float16") == 0
    assert "only emulate float16" in capsys.readouterr().out
    assert "only emulate" not in tested.stdout
    assert read_json(metrics)["precision"] == {"strategy": "float16", "observed": "float16"}


def test_without_coco_the_stock_command_says_what_to_do(tmp_path):
    result = run_tool("train_net", "--config-file", "e2e_mask_rcnn_R_50_FPN_1x.yaml")
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    for words in (
        f"{tmp_path}/datasets/coco/annotations/instances_train2017.json",
        "DATASETS.TRAIN",
        "make demo",
    ):
        assert words in result.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (["--ckpt", "a.pth", "MODEL.WEIGHT", "b.pth"], "a.pth"),
        (["MODEL.WEIGHT", "b.pth"], "b.pth"),
        ([], "c.pth"),
        (["OUTPUT_DIR", "empty"], "d.pth"),
    ],
)
def test_which_weights_are_tested(checkpoint, tmp_path, capsys, given, expected):
    for name in "abcd":
        shutil.copy(checkpoint, f"{name}.pth")
    (tmp_path / "last_checkpoint").write_text("c.pth\n")
    (tmp_path / "c.yaml").write_text("MODEL:\n  WEIGHT: d.pth\n")
    assert run("test", "--config-file", "c.yaml", *given) == 0
    assert f"Testing {tmp_path / expected}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"MODEL.WEIGHT": "typo.pth"}, "no weights file at"),
        ({"OUTPUT_DIR": "empty"}, "no weights to test"),
        ({"DTYPE": "fp16"}, "Valid values: auto, float32,"),
        ({"DATASETS.TEST": "coco_2017_vall"}, "Did you mean coco_2017_val"),
        ({"TEST.EXPECTED_RESULTS": "[[bbox, AP, [0.99, 0.001]]]"}, "EXPECTED_RESULTS is not met"),
    ],
)
def test_mistakes_end_in_one_message(shapes, checkpoint, capsys, values, message):
    shutil.copytree(checkpoint.parent, "run")
    assert (
        run("test", "--config-file", "demo_shapes.yaml", *tiny_arguments(shapes, "run", values))
        == 1
    )
    assert message in capsys.readouterr().err


def test_the_test_batch_size_changes_no_detection(checkpoint, tmp_path):
    def boxes(size):
        assert (
            run("test", "--ckpt", checkpoint, "OUTPUT_DIR", size, "TEST.IMS_PER_BATCH", size) == 0
        )
        rows = read_json(tmp_path / str(size) / "inference" / "train" / "bbox.json")
        return torch.tensor(
            [[r["image_id"], r["category_id"], r["score"], *r["bbox"]] for r in rows]
        )

    alone = boxes(1)
    assert len(alone) > 12
    torch.testing.assert_close(boxes(5), alone, atol=1e-3, rtol=0)


@pytest.mark.slow
def test_the_demo_learns_its_shapes(tmp_path):
    assert run("demo", "--output", "out") == 0
    metrics = read_json(tmp_path / "out" / "inference" / "val" / "metrics.json")
    assert min(metrics["bbox"]["AP50"], metrics["segm"]["AP50"]) >= 0.8
    assert len(list((tmp_path / "out" / "pictures").glob("*.png"))) == 8

    mosaic, objects = Image.new("RGB", (1280, 1280)), []
    contents = read_json("out/data/train.json")
    squares = [row for row in contents["images"] if row["width"] == row["height"]][:100]
    for number, image in enumerate(squares):
        corner = (number % 10 * 128, number // 10 * 128)
        mosaic.paste(Image.open(f"out/data/train/{image['file_name']}"), corner)
        for row in contents["annotations"]:
            if row["image_id"] == image["id"]:
                outline = (np.reshape(row["segmentation"], (-1, 2)) + corner).ravel().tolist()
                objects.append(row | {"image_id": 1, "bbox": None, "segmentation": [outline]})
    mosaic.save("mosaic.png")
    contents |= {"images": [{"id": 1, "file_name": "mosaic.png"}], "annotations": objects}
    Path("mosaic.json").write_text(json.dumps(contents))
    assert run("test", "--ckpt", "out", "--tile", 128, "DATASETS.TEST", "mosaic.json") == 0
    tiled = read_json("out/inference/mosaic/metrics.json")
    assert min(tiled["bbox"]["AP50"], tiled["segm"]["AP50"]) >= 0.95
