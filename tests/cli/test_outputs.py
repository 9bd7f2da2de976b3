"""No command replaces a file that it did not write, or results of other weights or inputs."""

import os
import shutil
import signal
from pathlib import Path

import pytest

from detlib import Predictor, engine
from detlib.errors import BadImage, DetlibError
from detlib.inference import to_folder
from detlib.utils.outputs import JOURNAL, Outputs

from helpers import read_json, run, train


@pytest.fixture
def photos(shapes):
    return Path(shutil.copytree(shapes.with_suffix(""), "photos"))


@pytest.fixture
def other_weights(cfg):
    return train(cfg, {"SOLVER.MAX_ITER": 1}) / "model_final.pth"


def predict(weights, *inputs):
    return run("predict", "--ckpt", weights, "--output", "out", "--input", *inputs)


def contents(folder="."):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def commands(checkpoint, shapes):
    return {
        "out/pictures/0001.png": ["predict", "--ckpt", checkpoint, "--input", shapes.parent],
        "out/predictions.json": ["predict", "--ckpt", checkpoint, "--input", shapes.parent],
        "out": ["export", "--ckpt", checkpoint, "--format", "torchscript"],
        "out/config.pbtxt": ["export", "--ckpt", checkpoint, "--format", "triton"],
        "out/train/train/1-0001.jpg": ["check-data", shapes],
        "out/data/train.json": ["demo"],
    }


def test_no_command_replaces_a_users_file(checkpoint, shapes, capsys, monkeypatch, tmp_path):
    for number, (name, command) in enumerate(commands(checkpoint, shapes).items()):
        path = tmp_path / str(number) / name.replace("pictures/", "pictures/train/")
        path.parent.mkdir(parents=True)
        path.write_text("mine")
        monkeypatch.chdir(tmp_path / str(number))
        assert run(*command, "--output", "out") == 1, name
        assert "detlib did not write" in capsys.readouterr().err
        assert list(contents().values()) == [b"mine"]


def test_the_benchmark_refuses_a_users_file_before_it_times_anything(capsys):
    Path("b.json").write_text("mine")
    assert run("benchmark", "--config-file", "demo_shapes.yaml", "--json", "b.json") == 1
    assert "detlib did not write" in capsys.readouterr().err


def test_a_users_config_in_the_output_folder_stays(cfg):
    Path("config.yml").write_text("# Mine.")
    for steps in (1, 2):
        train(cfg, {"OUTPUT_DIR": ".", "SOLVER.MAX_ITER": steps})
    assert Path("config.yml").read_text() == "# Mine."
    assert engine.load_config("config.2.yml").SOLVER.MAX_ITER == 2


def test_predictions_of_other_images_or_weights_stay(checkpoint, other_weights, photos, capsys):
    assert predict(checkpoint, photos) == 0
    before = contents("out")
    assert predict(checkpoint, photos / "0001.png") == 1
    assert "results of other images" in capsys.readouterr().err
    assert predict(other_weights, photos) == 1
    assert "other weights" in capsys.readouterr().err
    shutil.copy(photos / "0002.png", photos / "0001.png")
    assert predict(checkpoint, photos) == 1
    assert contents("out") == before


def test_a_bad_image_costs_no_other_its_result(checkpoint, photos, capsys, monkeypatch):
    whole = contents(photos)
    for name, size in (("0002.png", 2000), ("0005.png", 10), ("0012.png", 2000)):
        (photos / name).write_bytes(whole[photos / name][:size])
    assert predict(checkpoint, photos) == 1
    assert capsys.readouterr().err.count("cannot be read") == 3
    assert len(read_json("out/predictions.json")) == 9
    stream = Predictor(checkpoint).stream(sorted(whole))
    assert next(stream).size
    with pytest.raises(BadImage, match="0002.png"):
        next(stream)

    for path, data in whole.items():
        path.write_bytes(data)
    drawn, read_image = [], to_folder.read_image
    monkeypatch.setattr(to_folder, "read_image", lambda *x: drawn.append(x[0]) or read_image(*x))
    assert predict(checkpoint, photos) == 0
    assert sorted(path.name for path in drawn) == ["0002.png", "0005.png", "0012.png"]
    rows = read_json("out/predictions.json")
    assert [row["file"] for row in rows] == list(map(str, sorted(whole)))
    assert {row["source"]["weights"] for row in rows} == {str(checkpoint)}


def test_a_signal_saves_the_predictions_so_far(checkpoint, photos, monkeypatch):
    outcomes = Predictor.outcomes

    def stopped(self, images):
        for number, outcome in enumerate(outcomes(self, images)):
            if number == 5:
                os.kill(os.getpid(), signal.SIGTERM)
            yield outcome

    with monkeypatch.context() as patch:
        patch.setattr(Predictor, "outcomes", stopped)
        assert predict(checkpoint, photos) == 143
    assert len(read_json("out/predictions.json")) == 5
    assert predict(checkpoint, photos) == 0
    assert len(read_json("out/predictions.json")) == 12


def test_other_settings_redo_the_same_predictions(checkpoint, photos):
    assert predict(checkpoint, photos) == 0
    assert predict(checkpoint, photos, "MODEL.ROI_HEADS.SCORE_THRESH", 1) == 0
    assert [row["detections"] for row in read_json("out/predictions.json")] == [[]] * 12


def test_scores_of_other_weights_are_moved_aside(checkpoint, other_weights):
    first = engine.test(checkpoint, None, ["OUTPUT_DIR", "out"])["train"]
    engine.test(checkpoint, None, ["OUTPUT_DIR", "out"])
    assert not Path("out/inference/train/earlier").exists()
    second = engine.test(other_weights, None, ["OUTPUT_DIR", "out"])["train"]
    assert read_json("out/inference/train/earlier/1/metrics.json") == first
    assert read_json("out/inference/train/metrics.json") == second
    assert first["source"]["weights_id"] != second["source"]["weights_id"]


def test_scores_are_printed_even_if_they_cannot_be_written(checkpoint, capsys):
    Path("file").touch()
    assert run("test", "--ckpt", checkpoint, "OUTPUT_DIR", "file/out") == 1
    printed = capsys.readouterr()
    assert "segm  AP: " in printed.out
    assert "Cannot write file/out" in printed.err


def test_a_changed_file_or_a_damaged_journal_never_leads_to_a_loss():
    outputs = Outputs(Path("out"))
    outputs.claim({"a": "one", "b": "one"})
    outputs.write("a", b"1")
    with Path("out", JOURNAL).open("ab") as journal:
        journal.write(b"\n\0\0half a li")
    outputs.write("b", b"1")
    assert Outputs(Path("out")).check({"a": "one", "b": "one"}) == []
    Path("out/a").write_bytes(b"2")
    with pytest.raises(DetlibError, match="have changed"):
        Outputs(Path("out"), moves="results").claim({"a": "one"})


def test_a_tilde_is_the_home_folder(cfg, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    Path("own.yaml").write_text("OUTPUT_DIR: ~/runs\nSOLVER.MAX_ITER: 1")
    cfg.merge_from_file("own.yaml")
    engine.train(cfg, skip_test=True)
    assert (tmp_path / "home" / "runs" / "model_final.pth").is_file()
    assert not Path("~").exists()
