"""A user's own backbone, heads and dataset."""

from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import Tensor, nn

from detlib import engine, precision
from detlib.checkpoint import DetectronCheckpointer
from detlib.config import DatasetCatalog
from detlib.errors import DetlibError
from detlib.modeling import Pooler, build_detection_model, registry
from detlib.structures import (
    BoxList,
    Images,
    Rois,
    boxlist_iou,
    boxlist_nms,
    cat_boxlist,
    remove_small_boxes,
)

from helpers import DEVICE, changed, logged_rows, saved, training_batches
from steps import make_step
from user_catalog import CATALOG


@registry.BACKBONES.register("own")
class Backbone(nn.Module):
    def __init__(self, cfg):
        super().__init__()
        self.out_channels = 8
        first = nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.BatchNorm2d(8), nn.ReLU())
        self.stages = nn.ModuleList(
            [
                first,
                *(nn.Sequential(nn.Conv2d(8, 8, 3, 2, 1), nn.GroupNorm(2, 8)) for _ in range(4)),
            ]
        )

    def forward(self, x: Tensor) -> list[Tensor]:
        maps = []
        for stage in self.stages:
            x = stage(x)
            maps.append(x)
        return maps


@registry.RPN_HEADS.register("own")
class RpnHead(nn.Module):
    def __init__(self, cfg, in_channels, num_anchors):
        super().__init__()
        self.logits, self.deltas = (
            nn.Conv2d(in_channels, num_anchors, 1),
            nn.Conv2d(in_channels, 4 * num_anchors, 1),
        )

    def forward(self, features: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        return [self.logits(x) for x in features], [self.deltas(x) for x in features]


@registry.ROI_BOX_FEATURE_EXTRACTORS.register("own")
class Extractor(nn.Module):
    def __init__(self, cfg, in_channels):
        super().__init__()
        self.pooler = Pooler((3, 3), cfg.MODEL.ROI_BOX_HEAD.POOLER_SCALES, 2)
        self.out_channels, self.fc = 12, nn.Linear(9 * in_channels, 12)

    def forward(self, features: list[Tensor], proposals: Rois) -> Tensor:
        return self.fc(self.pooler(features, proposals).flatten(1)).relu()


@registry.ROI_MASK_PREDICTOR.register("own")
def mask_predictor(cfg, in_channels):
    return nn.ConvTranspose2d(in_channels, cfg.MODEL.ROI_BOX_HEAD.NUM_CLASSES, 2, 2)


PARTS = [
    "BACKBONE.CONV_BODY",
    "RPN.RPN_HEAD",
    "ROI_BOX_HEAD.FEATURE_EXTRACTOR",
    "ROI_MASK_HEAD.PREDICTOR",
]
OWN = {f"MODEL.{part}": "own" for part in PARTS}


@pytest.mark.parametrize("name", precision.names(training=True))
def test_own_parts_train_under_every_strategy(cfg, name):
    engine.train(changed(cfg, OWN | {"DTYPE": name, "SOLVER.MAX_ITER": 14}))
    rows = logged_rows(cfg.OUTPUT_DIR)
    assert rows[-1]["loss"] < rows[0]["loss"]
    final = saved(cfg.OUTPUT_DIR)
    updates = 14 - final["precision"]["skipped_steps"]
    assert final["model"]["backbone.stages.0.1.num_batches_tracked"] == updates


def test_own_parts_get_graphs_and_capture_leaves_their_statistics_alone(cfg, graphs):
    step, _ = make_step(changed(cfg, OWN))
    batch = training_batches(cfg, 1, DEVICE, bucketed=True)
    for _ in range(5):
        step.run(batch)
    assert step.gradients.replays == 2
    assert step.model.backbone.stages[0][1].num_batches_tracked == 5


@pytest.mark.parametrize(
    "name",
    [
        "resnet10t",
        "convnext_atto",
        "mobilenetv3_small_050",
        "test_vit",
        "swin_tiny_patch4_window7_224",
    ],
)
def test_timm_backbones_take_their_weights_and_train(cfg, name):
    timm = pytest.importorskip("timm")
    source = timm.create_model(name).eval()
    safetensors.torch.save_file(source.state_dict(), "w.safetensors")
    cfg = changed(
        cfg, {"MODEL.BACKBONE.CONV_BODY": f"timm/{name}", "MODEL.WEIGHT": "w.safetensors"}
    )
    cfg = changed(cfg, {"MODEL.BACKBONE.FREEZE_CONV_BODY_AT": 2})
    model = build_detection_model(cfg).eval()
    DetectronCheckpointer(cfg, model).load("w.safetensors")
    if "resnet" in name:
        image, settings = (
            torch.randint(255, (1, 3, 64, 64), dtype=torch.uint8),
            source.pretrained_cfg,
        )
        mean, deviation = (torch.tensor(settings[key]).view(3, 1, 1) for key in ("mean", "std"))
        ours = model.backbone.body(model.normalizer(Images(image, torch.tensor([[64, 64]]))))[-1]
        torch.testing.assert_close(ours, source.forward_features((image / 255 - mean) / deviation))
        frozen = {
            k.split(".")[1]
            for k, p in model.backbone.body.named_parameters()
            if not p.requires_grad
        }
        assert frozen == {"conv1", "layer1"}
    engine.train(changed(cfg, {"SOLVER.MAX_ITER": 2, "DTYPE": "bfloat16"}), skip_test=True)
    assert (
        engine.test(Path(cfg.OUTPUT_DIR, "model_final.pth"))["train"]["precision"]["observed"]
        == "bfloat16"
    )


def test_an_unknown_timm_model(cfg):
    pytest.importorskip("timm")
    with pytest.raises(DetlibError, match="timm has no model 'resnet19'. Did you mean"):
        build_detection_model(changed(cfg, {"MODEL.BACKBONE.CONV_BODY": "timm/resnet19"}))


def test_an_own_catalog_and_dataset_class(cfg):
    Path("catalog.py").write_text(CATALOG + "open('ran', 'a').close()")
    values = {
        "PATHS_CATALOG": "catalog.py",
        "DATASETS.TRAIN": "squares",
        "DATASETS.TEST": "squares",
    }
    scores = engine.train(
        changed(
            cfg, values | {"SOLVER.MAX_ITER": 200, "SOLVER.BASE_LR": 0.02, "SOLVER.DECAY": "cosine"}
        )
    )
    assert min(scores["squares"][task]["AP50"] for task in ("bbox", "segm")) > 0.5
    assert saved(cfg.OUTPUT_DIR)["classes"] == ["square"]

    Path("ran").unlink()
    Path("catalog.py").touch()
    with pytest.raises(DetlibError, match="'squares' is not a catalog name"):
        engine.test(Path(cfg.OUTPUT_DIR, "model_final.pth"))
    assert not Path("ran").exists()  # a checkpoint cannot make code run


def test_a_registered_dataset_with_a_bad_label(cfg, monkeypatch):
    namespace = {}
    exec(CATALOG, namespace)
    monkeypatch.setattr(DatasetCatalog, "_registered", {})
    DatasetCatalog.register("bad", namespace["Squares"], count=4, label=2)
    with pytest.raises(
        DetlibError, match=r"of Squares has the labels \[2\]; they must be from 1 to 1"
    ):
        engine.train(changed(cfg, {"DATASETS.TRAIN": "bad"}), skip_test=True)


def test_boxlist_operations():
    boxes = BoxList([[0, 0, 9, 9], [0, 0, 9, 8], [20, 20, 21, 21]], (50, 50))
    boxes.add_field("scores", torch.tensor([0.5, 0.9, 0.1]))
    assert boxlist_iou(boxes, boxes)[0].tolist() == pytest.approx([1, 0.9, 0])
    assert boxlist_nms(boxes, 0.5).bbox[:, 3].tolist() == [8, 21]
    assert len(boxlist_nms(boxes, 0.5, max_proposals=1)) == 1
    assert len(remove_small_boxes(boxes, 3)) == 2
    assert cat_boxlist([boxes, boxes[1]]).get_field("scores").tolist() == pytest.approx(
        [0.5, 0.9, 0.1, 0.9]
    )
