"""From a labelling tool's export to a model and pictures."""

import shutil
from pathlib import Path

import pytest
from PIL import Image

from detlib import engine
from detlib.data import make_data_loader
from detlib.data.from_config import open_splits
from detlib.errors import DetlibError
from detlib.evaluation import evaluate
from detlib.modeling import build_detection_model
from detlib.solver import make_lr_scheduler, make_optimizer
from detlib.utils.nested import flatten

from families import FAMILIES
from helpers import changed, edited, perfect_results, read_json, run, saved, tiny_config, train

# The path, the tasks that are scored, a class that has objects, and its id in the file.
EXPORTS = [
    ("roboflow", "bbox segm", "facade", 3),
    ("cvat/polygons", "bbox segm", None, None),
    ("cvat/boxes", "bbox", None, None),
    ("cvat/keypoints", "bbox keypoints", None, None),
    ("label_studio", "bbox segm", None, 0),
    ("labelme", "bbox segm", "person", 15),
    ("labelme2coco", "bbox segm", "person", 0),
    ("fiftyone", "bbox segm", None, None),
    ("pascal_voc", "bbox voc", None, None),
]


@pytest.mark.parametrize(("export", "tasks", "name", "category"), EXPORTS)
def test_an_export_trains_and_tests_from_its_path_alone(reference, export, tasks, name, category):
    folder = reference / "data" / "exports" / export
    cfg = tiny_config(folder, "run", FAMILIES["masks_and_keypoints"])
    (metrics,) = engine.train(cfg).values()
    assert list(metrics["per_class"]) == tasks.split()
    assert list(engine.test("run/model_final.pth").values()) == [metrics]
    assert list(Path("run").glob("inference/*/pictures/1.jpg"))
    classes, labels = saved("run")["classes"], read_json("run/labels.json")
    assert "_background_" not in classes
    assert len(classes) == len(set(classes))
    if category is not None:
        assert labels[str(category)] == name or name is None

    ((dataset,),) = open_splits(cfg, [False])
    perfect = evaluate(cfg, dataset, perfect_results(dataset))
    for task in set(tasks.split()) & {"bbox", "segm"}:
        assert perfect[task]["AP"] == pytest.approx(1)
    assert run("check-data", folder, "--samples", 1) == 0


def test_check_data_lists_every_problem_of_every_file(shapes, tmp_path, capsys):
    def spoil(data):
        for row in data["annotations"][:25]:
            row["bbox"][3] = -1

    copy = shutil.copytree(shapes.parent, tmp_path / "copy")
    image = copy / "train" / "0002.png"
    image.write_bytes(image.read_bytes()[:2000])
    (copy / "train" / "0003.png").unlink()
    assert run("check-data", edited(shapes, tmp_path, spoil), copy / "train.json") == 1
    message = capsys.readouterr().err
    assert message.count("negative") == 25
    assert "train.json has 2 problems" in message
    assert "0002.png cannot be read" in message

    cfg = tiny_config(
        edited(shapes, tmp_path, spoil), "run", {"DATASETS.TEST": copy / "train.json"}
    )
    with pytest.raises(DetlibError, match="(?s)and 5 more.*0003.png is missing.*check-data"):
        engine.train(cfg)
    assert not Path("run").exists()


def test_check_data_draws_labels_and_warns_of_test_images_that_are_trained_on(shapes, capsys):
    assert run("check-data", shapes, shapes, "--output", "seen", "--samples", 3) == 0
    log = capsys.readouterr().out
    assert "12 images, 0 of them without objects" in log
    assert "also trained on" in log
    assert len(list(Path("seen").rglob("*.jpg"))) == 6
    picture, source = Image.open("seen/train/train/1-0001.jpg"), read_json(shapes)
    plain = Image.open(shapes.with_suffix("") / "0001.png").resize(picture.size)
    x, y, width, height = source["annotations"][0]["bbox"]
    zoom = picture.width / source["images"][0]["width"]
    centre = ((x + width / 2) * zoom, (y + height / 2) * zoom)
    assert picture.getpixel(centre) != pytest.approx(plain.getpixel(centre), abs=10)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda d: d.update(annotations=[]), "has no annotations"),
        (lambda d: [r.update(bbox=[0.1, 0.2, 0.5, 0.5]) for r in d["annotations"]], "in pixels"),
    ],
)
def test_labels_that_would_train_nothing_are_refused(cfg, shapes, tmp_path, edit, message):
    with pytest.raises(DetlibError, match=message):
        train(cfg, {"DATASETS.TRAIN": edited(shapes, tmp_path, edit)})


@pytest.mark.parametrize(("epochs", "steps"), [(0.5, 5), (2, 12)])
def test_the_schedule_follows_the_datasets_size(cfg, epochs, steps):
    values = {"SOLVER.MAX_ITER": 0, "SOLVER.MIN_ITER": 5, "SOLVER.EPOCHS": epochs}
    cfg = changed(cfg, values | {"SOLVER.DECAY": "cosine", "SOLVER.WARMUP_ITERS": 0})
    assert saved(train(cfg))["iteration"] == len(make_data_loader(cfg)) == steps
    scheduler = make_lr_scheduler(cfg, make_optimizer(cfg, build_detection_model(cfg)))
    assert [scheduler.factor(n * steps / 2) for n in range(4)] == pytest.approx([1, 0.5, 0, 0])


def test_a_config_builds_on_its_base(tmp_path):
    Path("finetune.yaml").write_text("_BASE_: finetune.yaml\nSEED: 3\nSOLVER.EPOCHS: 2")
    Path("child.yaml").write_text("SEED: 4\n_BASE_: finetune.yaml")
    values = flatten(engine.load_config("child.yaml"))
    assert [values[k] for k in ("SEED", "SOLVER.EPOCHS", "SOLVER.OPTIMIZER")] == [4, 2, "Muon"]
    assert engine.load_config("finetune_cpu.yaml").SEED == 0  # its own base, not the one here
    Path("finetune.yaml").write_text("_BASE_: child.yaml")
    with pytest.raises(DetlibError, match="leads back to"):
        engine.load_config("child.yaml")
