import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools import mask as coco_mask

from detlib import engine
from detlib.cli import main
from detlib.errors import DetlibError
from detlib.inference import Predictor

from helpers import read_json


@pytest.fixture(scope="module")
def predictor(checkpoint):
    return Predictor(checkpoint, overrides=["TEST.IMS_PER_BATCH", 3], device="cpu")


@pytest.fixture
def folder(shapes):
    return shapes.with_suffix("")


def same(a, b):
    assert a.class_names == b.class_names
    torch.testing.assert_close((a.boxes, a.scores), (b.boxes, b.scores), atol=1e-3, rtol=0)


def test_every_form_of_image_gives_the_same_result(predictor, folder):
    image = Image.open(folder / "0001.png")
    array, expected = np.asarray(image), predictor(folder / "0001.png")
    assert len(expected) > 0
    assert expected.size == image.size
    assert expected.masks.shape == (len(expected), image.height, image.width)
    assert expected.scores.diff().max() <= 0
    tensor = torch.tensor(array).permute(2, 0, 1).contiguous()
    flipped_twice = array[:, :, ::-1].copy()[:, :, ::-1]
    forms = [str(folder / "0001.png"), image, image.convert("RGBA"), array, flipped_twice, tensor]
    for form in forms:
        same(predictor(form), expected)
    for result in [*predictor(forms), *predictor(iter(forms)), *predictor(np.stack([array] * 2))]:
        same(result, expected)
    assert predictor([]) == []


def test_a_folder_comes_back_in_order_and_equals_testing(predictor, checkpoint, folder):
    engine.test(checkpoint, overrides=["OUTPUT_DIR", "."])
    tested = read_json("inference/train/bbox.json")
    for image_id, result in enumerate(predictor(folder), 1):
        rows = sorted((r for r in tested if r["image_id"] == image_id), key=lambda r: -r["score"])
        actual = [[*row["bbox"], row["score"]] for row in result.to_json()]
        np.testing.assert_allclose(
            actual, [[*row["bbox"], row["score"]] for row in rows], atol=1e-3
        )
    assert image_id == 12


def test_a_stream_reads_only_a_little_ahead(predictor):
    frame, read = np.zeros((40, 40, 3), np.uint8), []

    def frames():
        yield np.zeros((40, 90, 3), np.uint8)  # no other image has its shape
        while True:
            read.append(None)
            yield frame

    assert next(predictor.stream(frames())).size == (90, 40)
    assert len(read) < 60


@pytest.mark.parametrize(
    "bad", [np.zeros((9, 9, 3)), torch.zeros(9, 9, 3, dtype=torch.uint8), 7, b"x"]
)
def test_other_inputs_are_refused(predictor, bad):
    with pytest.raises(DetlibError, match="An image is a path"):
        predictor(bad)


def predict(checkpoint, *inputs, output="out"):
    arguments = ["--ckpt", checkpoint, "--output", output, "--min-score", 0, "--input", *inputs]
    return main(map(str, ["predict", *arguments, "DTYPE", "bfloat16"]))


def test_the_command_writes_json_and_a_picture_for_each_image(checkpoint, folder):
    for name in ("a/1.png", "a/sub/猫 <b>.png", "b/1.png", "a/.hidden/1.png"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(folder / "0001.png", name)
    Image.open("a/1.png").save("a/1.BMP")
    Path("a/notes.txt").write_text("not an image")
    for _ in range(2):  # the second run must not take the first one's pictures as input
        assert predict(checkpoint, "a", "b/1.png", output="a/out") == 0
    pictures = Path("a/out/pictures")
    names = {file.relative_to(pictures).as_posix() for file in pictures.rglob("*.*")}
    assert names == {"1.BMP.jpg", "1.png", "sub/猫 <b>.png", "1-2.png"}
    assert Image.open(pictures / "1.png").tobytes() != Image.open("a/1.png").tobytes()
    rows = read_json("a/out/predictions.json")
    assert [row["file"] for row in rows] == ["a/1.BMP", "a/1.png", "a/sub/猫 <b>.png", "b/1.png"]
    first = rows[0]["detections"][0]
    assert first.keys() == {"class_name", "label", "bbox", "score", "segmentation"}
    assert coco_mask.decode(first["segmentation"]).shape == (rows[0]["height"], rows[0]["width"])


def test_bad_inputs_are_named_and_originals_never_drawn_over(checkpoint, folder, capsys):
    shutil.copytree(folder, "pictures")
    Path("empty").mkdir()
    Path("text.jpg").write_text("text")
    for path, message in (
        ("gone", "no image or folder"),
        ("empty", "holds no images"),
        ("text.jpg", "cannot be read"),
    ):
        assert predict(checkpoint, path) == 1
        assert message in capsys.readouterr().err
    assert predict(checkpoint, "pictures", output=".") == 1
    assert "would be drawn over" in capsys.readouterr().err
