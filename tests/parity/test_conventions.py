"""Upstream's small input and output pairs."""

import pytest
import torch

from detlib import ops
from detlib.config import default_config
from detlib.data.resizing import resized_shape
from detlib.modeling.dense_heads.anchors import cell_anchors
from detlib.ops import matching
from detlib.solver import make_lr_scheduler, make_optimizer
from detlib.structures import BoxList
from detlib.utils.nested import flatten

from helpers import changed, read_json


@pytest.fixture
def known(reference):
    return read_json(reference / "parity" / "conventions.json")


def close(actual, expected):
    torch.testing.assert_close(actual, torch.tensor(expected), atol=1e-4, rtol=1e-6)


def test_defaults(reference):
    theirs, ours = read_json(reference / "parity" / "defaults.json"), flatten(default_config())
    plain = {key: list(ours[key]) if isinstance(ours[key], tuple) else ours[key] for key in theirs}
    assert {key for key in theirs if plain[key] != theirs[key]} == {
        "DTYPE",
        "MODEL.DEVICE",
        "MODEL.ROI_BOX_HEAD.NUM_CLASSES",
        "MODEL.RETINANET.NUM_CLASSES",
        "PATHS_CATALOG",
    }


def test_resize(known):
    for case in known["resize"]:
        assert (
            list(resized_shape(*case["hw"], case["min_size"], case["max_size"])) == case["out_hw"]
        )


def test_anchors(known):
    ratios, sizes = (0.5, 1, 2), (32, 64, 128, 256, 512)
    pyramid = [cell_anchors(size // 8, [size], ratios) for size in sizes]
    close(torch.stack(pyramid), known["cell_anchors"]["e2e_mask_rcnn_R_50_FPN_1x"])
    close(
        cell_anchors(16, sizes, ratios)[None], known["cell_anchors"]["e2e_faster_rcnn_R_50_C4_1x"]
    )


def test_box_coding(known):
    case = {key: torch.tensor(value).float() for key, value in known["box_coder"].items()}
    close(
        ops.encode_boxes(case["gt"], case["reference"], case["weights"]), case["encoded"].tolist()
    )
    close(
        ops.decode_boxes(case["deltas"], case["reference"], case["weights"]),
        case["decoded"].tolist(),
    )


def test_iou(known):
    close(
        ops.box_iou(torch.tensor(known["iou"]["a"]), torch.tensor(known["iou"]["b"])),
        known["iou"]["iou"],
    )


@pytest.mark.parametrize("rule", ["plain", "low_quality"])
def test_matcher(known, rule, monkeypatch):
    case = known["matcher"]
    monkeypatch.setattr(matching, "box_iou", lambda *_: torch.tensor(case["iou"]))
    boxes, objects, valid = torch.zeros(1, 7, 4), torch.zeros(1, 3, 4), torch.ones(1, 3).bool()
    matches = ops.match_boxes(boxes, objects, valid, case["high"], case["low"], rule != "plain")
    assert matches[0].tolist() == case[rule]


def test_nms(known):
    case = known["nms"]
    order = torch.tensor(case["scores"]).argsort(descending=True)
    boxes = torch.tensor(case["boxes"])[order]
    kept = ops.batched_nms(boxes[None], torch.ones(1, 7).bool(), case["threshold"], 7)[0]
    assert sorted(order[kept[kept >= 0]].tolist()) == case["keep"]


def test_pyramid_level(known):
    levels = ops.roi_levels(
        torch.tensor(known["fpn_level"]["boxes"]), [1 / 4, 1 / 8, 1 / 16, 1 / 32]
    )
    assert (levels + 2).tolist() == known["fpn_level"]["level"]


def test_boxlist(known):
    case = known["boxlist"]
    boxes = BoxList(case["xywh"], case["size_wh"], "xywh").convert("xyxy")
    close(boxes.bbox, case["xyxy"])
    close(boxes.area(), case["area"])
    close(boxes.transpose(0).bbox, case["hflip"])
    # Upstream flips boxes by H - y but polygons by H - 1 - y. We flip both like polygons.
    close(boxes.transpose(1).bbox + torch.tensor([0, 1, 0, 1]), case["vflip"])
    close(boxes.resize((150, 100)).bbox, case["resized_to_150x100"])
    close(boxes.clip_to_image().bbox, case["clipped_without_empty"])


def test_learning_rate(known):
    case = known["lr"]
    cfg = changed(
        default_config(), {"SOLVER.BASE_LR": case["base_lr"], "SOLVER.STEPS": case["steps"]}
    )
    optimizer = make_optimizer(cfg, torch.nn.Linear(1, 1))
    scheduler = make_lr_scheduler(cfg, optimizer)
    for iteration, rate in case["lr_used_by_iteration"].items():
        scheduler.seek(int(iteration) - 1)
        assert [group["lr"] for group in optimizer.param_groups] == pytest.approx([rate, 2 * rate])
