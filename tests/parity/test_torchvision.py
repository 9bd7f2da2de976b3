"""torchvision's detectors, built here by torchvision, against the same weights in detlib."""

import re

import pytest
import torch
from torch import nn
from torchvision.models import detection

from detlib import Predictor, engine, ops
from detlib.config import load_config
from detlib.config.weights import read_weights
from detlib.errors import DetlibError
from detlib.formats.images import read_image, to_tensor

from helpers import edited, pairs, saved
from parity_cases import pair_up

SIZES = {"INPUT.MIN_SIZE_TEST": 150, "INPUT.MAX_SIZE_TEST": 200, "DTYPE": "float32"}
LIMITS = {"MODEL.RPN.FPN_POST_NMS_TOP_N_TEST": 20, "MODEL.ROI_HEADS.DETECTIONS_PER_IMG": 4}
LIMITS |= {"TEST.DETECTIONS_PER_IMG": 4}


@torch.no_grad()
def build(name, image, classes=4):
    """Random weights, with the norms' statistics and the scores spread as training leaves them."""
    limits = {"rpn_post_nms_top_n_test": 20, "box_detections_per_img": 4}
    if "retinanet" in name:
        limits = {"detections_per_img": 4}
    model = getattr(detection, name)(
        weights=None,
        weights_backbone=None,
        num_classes=classes,
        min_size=150,
        max_size=200,
        **limits,
    ).eval()
    for norm in (x for x in model.modules() if isinstance(x, nn.BatchNorm2d)):
        norm.weight.uniform_(0.3, 0.7)
        norm.bias.normal_(0, 0.1)
        norm.momentum = None
        norm.train()
    model([image / 255])
    for key, value in model.named_parameters():
        if key.endswith(("cls_logits.weight", "cls_score.weight")):
            value.mul_(10)
        if "classification_head.cls_logits.bias" in key:
            value.view(9, classes).fill_(-2)[:, 0] = -99  # Training teaches it that 0 is no object.
    return model.eval()


@pytest.fixture
def image(shapes):
    return to_tensor(read_image(shapes.with_suffix("") / "0001.png"))[:, :121]


@pytest.mark.parametrize(
    "name",
    [f"{x}_resnet50_fpn{v}" for x in ("fasterrcnn", "maskrcnn", "retinanet") for v in ("", "_v2")]
    + ["keypointrcnn_resnet50_fpn"],
)
def test_it_gives_torchvisions_detections(name, image):
    model = build(name, image)
    torch.save(model.state_dict(), "model.pth")
    with torch.no_grad():
        (wanted,) = model([image / 255])
    found = Predictor("model.pth", None, pairs(SIZES | LIMITS))(image)
    assert len(found) == 4
    boxes = ops.to_continuous(found.boxes)
    order = pair_up(boxes, wanted["boxes"], found.labels, wanted["labels"], tolerance=0.05)
    torch.testing.assert_close(found.scores[order], wanted["scores"], atol=0.001, rtol=0)
    if "masks" in wanted:
        assert (found.masks[order] != (wanted["masks"][:, 0] > 0.5)).sum() <= 5 * len(found)
    if "keypoints" in wanted:
        errors = (found.keypoints[order] - wanted["keypoints"])[..., :2].abs().amax(2)
        assert (errors > 0.05).float().mean() <= 0.02


def test_older_spellings_and_a_published_files_epsilon(image):
    state = build("maskrcnn_resnet50_fpn", image).state_dict()
    rules = [
        (r"(_blocks\.\d)\.0", r"\1"),
        (r"head\.conv\.0\.0", "head.conv"),
        (r"mask_head\.(\d)\.0", lambda m: f"mask_head.mask_fcn{int(m[1]) + 1}"),
    ]
    older = dict(state)
    for pattern, replacement in rules:
        older = {re.sub(pattern, replacement, key): value for key, value in older.items()}
    torch.save(state, "new.pth")
    torch.save({"model": older}, "maskrcnn_resnet50_fpn_coco-bf2d0c1e.pth")
    new, old = read_weights("new.pth"), read_weights("maskrcnn_resnet50_fpn_coco-bf2d0c1e.pth")
    torch.testing.assert_close(new.tensors, old.tensors)
    assert (new.epsilon, old.epsilon) == (1e-5, 0)


def test_fine_tuning_keeps_the_rows_of_known_classes_and_resumes_without_the_file(
    shapes, image, tmp_path
):
    state = build("maskrcnn_resnet50_fpn_v2", image, classes=91).state_dict()
    torch.save(state, "coco.pth")
    data = edited(shapes, tmp_path, lambda data: data["categories"][1].update(name="Dog"))
    values = {"MODEL.WEIGHT": "coco.pth", "DATASETS.TRAIN": data, "DATASETS.HOLD_OUT": 0}
    values |= {"INPUT.MIN_SIZE_TRAIN": 64, "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 4}
    values |= {"SOLVER.IMS_PER_BATCH": 1, "SOLVER.BASE_LR": 0, "SOLVER.VALIDATIONS": 0}
    values |= {"DATALOADER.NUM_WORKERS": 0, "DTYPE": "float32"}
    for steps in (1, 2):
        engine.train(
            load_config("finetune_from_coco.yaml", pairs(values | {"SOLVER.MAX_ITER": steps}))
        )
        (tmp_path / "coco.pth").unlink(missing_ok=True)
    checkpoint = saved("output")
    assert (checkpoint["iteration"], checkpoint["classes"]) == (2, ["disc", "Dog", "star"])
    assert checkpoint["config"]["MODEL"]["CONVENTIONS"] == "torchvision"
    own = checkpoint["model"]["roi_heads.box.predictor.cls_score.weight"]
    assert own[[0, 2]].equal(state["roi_heads.box_predictor.cls_score.weight"][[0, 18]])


def test_a_retinanet_whose_label_0_is_a_class_keeps_it_when_its_names_say_so(image):
    torch.save(build("retinanet_resnet50_fpn", image, classes=2).state_dict(), "model.pth")
    for names in (["b"], ["a", "b"]):
        model = Predictor("model.pth", None, ["MODEL.CLASS_NAMES", names]).model
        assert model.rpn.head.cls_logits.bias[: len(names)].tolist() == [-99, -2][-len(names) :]


def test_another_backbone_is_refused_by_name():
    model = detection.fasterrcnn_mobilenet_v3_large_320_fpn(weights=None, weights_backbone=None)
    torch.save(model.state_dict(), "model.pth")
    with pytest.raises(DetlibError, match=r"(?s)torchvision model with layers.*backbone.body.0.0"):
        Predictor("model.pth")
