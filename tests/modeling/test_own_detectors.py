"""A detector, a head, fields and config keys of a user's own, through everything."""

from pathlib import Path

import pytest
import torch
from torch import nn
from torchvision.ops import generalized_box_iou_loss

from detlib import Predictor, engine, ops, precision
from detlib.config import add_keys, defaults
from detlib.errors import DetlibError
from detlib.export import export, torchscript
from detlib.inference.step import inference_step
from detlib.modeling import BoxCoder, Detector, build_detection_model, registry
from detlib.structures import BoxList, pack_targets

from helpers import DEVICE, changed, edited, logged_rows, random_boxes, saved, training_batches
from own_parts import add_sizes
from steps import TOLERANCE, make_step

FIELDS = {"anchor_free": "point", "own_head": "size"}


@pytest.fixture(params=FIELDS)
def kind(request):
    return request.param


@pytest.fixture
def own(cfg, kind, shapes, tmp_path):
    if kind == "anchor_free":
        return changed(cfg, {"MODEL.META_ARCHITECTURE": "AnchorFree", "MODEL.MASK_ON": False})
    data = edited(shapes, tmp_path, add_sizes)
    values = {"DATASETS.TRAIN": data, "DATASETS.TEST": data, "DATASETS.FIELDS": ("size", "zoom")}
    values |= {"MODEL.ROI_HEADS.EXTRA_HEADS": "size", "MODEL.ROI_BOX_HEAD.NAME": "Regularised"}
    return changed(cfg, values | {"MODEL.MASK_ON": False})


@pytest.mark.parametrize("name", precision.names(training=True))
def test_it_trains_validates_and_predicts_under_every_strategy(own, kind, name, shapes):
    values = {
        "DTYPE": name,
        "SOLVER.MAX_ITER": 16,
        "SOLVER.LOG_PERIOD": 4,
        "SOLVER.TEST_PERIOD": 16,
    }
    (metrics,) = engine.train(changed(own, values)).values()
    rows = logged_rows(own.OUTPUT_DIR)
    assert rows[-1]["loss"] < rows[0]["loss"]
    assert rows[0].keys() >= ({"class", "box"} if kind == "anchor_free" else {"loss_activity"})
    predictor = Predictor(Path(own.OUTPUT_DIR, "model_best.pth"))
    assert predictor.precision == metrics["precision"]
    found = predictor(shapes.with_suffix("") / "0001.png")
    field = found.fields[FIELDS[kind]]
    assert field.shape == (len(found), 2)
    assert found.to_json()[0][FIELDS[kind]] == field[0].tolist()


def test_it_learns_and_exports_its_field(own, kind, shapes):
    (metrics,) = engine.train(changed(own, {"SOLVER.MAX_ITER": 120})).values()
    checkpoint = Path(own.OUTPUT_DIR, "model_final.pth")
    found = Predictor(checkpoint)(shapes.with_suffix("") / "0001.png")
    if kind == "anchor_free":
        assert metrics["bbox"]["AP50"] > 0.1
    else:
        assert found.fields["size"].mean(0).tolist() == pytest.approx([0.5, 1], abs=0.3)
    outputs = export(checkpoint, "triton", "served")["outputs"]
    assert outputs == ["boxes", "scores", "labels", FIELDS[kind]]
    assert f"{FIELDS[kind]}__3" in Path("served/config.pbtxt").read_text()
    served = torchscript.load(Path("served/1/model.pt"), torch.device("cpu"))
    boxes, *_, field = served(torch.zeros(3, 50, 70, dtype=torch.uint8))
    assert field.shape == (len(boxes), 2)


def test_its_graphs_replay_what_it_computes_eagerly(own, graphs):
    own = changed(own, {"DATALOADER.ASPECT_RATIO_GROUPING": False, "SOLVER.BASE_LR": 0.001})
    batches, results = training_batches(own, 5, DEVICE, bucketed=True), []
    for enabled in (True, False):
        cfg = changed(own, {"MODEL.CUDA_GRAPHS": enabled})
        step, _ = make_step(cfg)
        losses = [step(*batch) for batch in batches]
        detect = inference_step(cfg, step.model.eval(), step.strategy)
        results.append((losses, [detect(images).fields for images, _ in batches]))
        assert step.gradients.replays == detect.replays == (2 if enabled else 0)
    torch.testing.assert_close(*results, **TOLERANCE)


def test_fields_stay_with_their_objects():
    first, empty, second = (BoxList(random_boxes(n), (200, 200)) for n in (3, 0, 2))
    for number, target in enumerate((first, empty, second)):
        target.add_field("labels", torch.ones(len(target)).long())
        target.add_field("names", ["text"] * len(target))
        target.image_fields["camera"] = torch.eye(2) * number
    first.add_field("depth", torch.tensor([1.0, 2, 3]))
    second.add_field("depth", torch.tensor([4.0, 5]))
    packed = pack_targets([first.transpose(0)[[2, 0]], empty, second.resize((9, 9))])
    assert {k: v.tolist() for k, v in packed.fields.items()} == {"depth": [[3, 1], [0, 0], [4, 5]]}
    assert packed.image_fields["camera"][:, 0, 0].tolist() == [0, 1, 2]
    del empty.image_fields["camera"]
    with pytest.raises(DetlibError, match="'camera' needs one shape, on every image"):
        pack_targets([first, empty])


def test_a_field_that_the_file_lacks_is_named(cfg):
    with pytest.raises(DetlibError, match="DATASETS.FIELDS names 'depth'"):
        engine.train(changed(cfg, {"DATASETS.FIELDS": "depth"}))


def test_own_keys_load_from_yaml_and_travel_in_the_checkpoint(cfg, monkeypatch):
    Path("own.yaml").write_text("MODEL:\n  SIZE_HEAD:\n    WEIGHT: 2\n    NOTE: 007")
    cfg.merge_from_file("own.yaml")
    engine.train(cfg, skip_test=True)
    assert saved(cfg.OUTPUT_DIR)["config"]["MODEL"]["SIZE_HEAD"] == {"WEIGHT": 2.0, "NOTE": "007"}
    monkeypatch.delitem(defaults._C.MODEL, "SIZE_HEAD")
    assert Predictor(Path(cfg.OUTPUT_DIR, "model_final.pth")).cfg.MODEL.SIZE_HEAD.NOTE == "007"
    with pytest.raises(DetlibError, match="Unknown config key MODEL.SIZE_HEAD.WEIGHT"):
        engine.load_config("own.yaml")
    for key, value in (("SOLVER", 1), ("SEED.MORE", 1), ("MINE", object())):
        with pytest.raises(DetlibError, match=key):
            add_keys({key: value})


class ThreeOutputs(nn.Module):
    def forward(self, x):
        return x, x, x


@pytest.mark.parametrize(
    ("parts", "key", "part", "message"),
    [
        ("DETECTORS", "META_ARCHITECTURE", lambda cfg: nn.Identity(), "must be a subclass"),
        ("DETECTORS", "META_ARCHITECTURE", Detector, "must define `losses`"),
        (
            "RPN_HEADS",
            "RPN.RPN_HEAD",
            lambda *_: ThreeOutputs(),
            "returns 3 values.*MODEL.RPN.NAME",
        ),
        ("ROI_BOX_PREDICTOR", "ROI_BOX_HEAD.PREDICTOR", lambda *_: ThreeOutputs(), "BoxHead"),
    ],
)
def test_a_part_that_breaks_its_contract_is_named(cfg, monkeypatch, parts, key, part, message):
    monkeypatch.setitem(getattr(registry, parts), "odd", part)
    with pytest.raises(DetlibError, match=message):
        build_detection_model(changed(cfg, {f"MODEL.{key}": "odd"}))


def test_the_box_losses():
    references, objects, deltas = random_boxes(9), random_boxes(9), torch.randn(9, 4)
    positive, weights = torch.arange(9) < 7, (10, 10, 5, 5)
    objects[7:] = 0

    def loss(name, beta):
        return BoxCoder(weights, beta, name).loss(deltas, references, objects, positive)

    predicted = ops.to_continuous(BoxCoder(weights).decode(deltas, references))
    expected = generalized_box_iou_loss(predicted[:7], ops.to_continuous(objects)[:7], "sum")
    torch.testing.assert_close(loss("giou", 1.0), expected)
    torch.testing.assert_close(loss("l1", 1.0), loss("smooth_l1", 0.0))
    assert loss("smooth_l1", 1.0) < loss("l1", 1.0)
