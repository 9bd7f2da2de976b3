"""The ways in which 16 bits break detectors."""

import shutil

import pytest
import torch

from detlib import engine, ops, precision
from detlib.engine.step import TrainStep
from detlib.errors import NonFiniteError
from detlib.inference import Predictor
from detlib.modeling import Conv2d, FrozenBatchNorm2d, build_detection_model
from detlib.solver import make_optimizer

from helpers import DEVICE, assert_identical, changed, logged_rows, random_boxes, training_batches
from parity_cases import Case, pair_up

HALVES = [torch.float16, torch.bfloat16]
every_strategy = pytest.mark.parametrize("name", precision.names(training=True))


@pytest.mark.parametrize("dtype", HALVES)
def test_large_boxes_suppress_each_other(dtype):
    boxes = torch.tensor([[[0, 0, 300, 300], [2, 2, 302, 302]]], dtype=dtype)
    assert ops.box_area(boxes)[0, 0] == 301**2
    assert ops.box_iou(boxes[0], boxes[0])[0, 1] == pytest.approx(0.974, abs=1e-3)
    assert ops.batched_nms(boxes, torch.ones(1, 2).bool(), 0.5, 2).tolist() == [[0, -1]]


@pytest.mark.parametrize("kernel", [False, True])
def test_nms_by_class_equals_a_plain_loop_for_many_classes_on_huge_images(kernel):
    boxes, labels = (
        random_boxes(300, extent=4, largest=9) + 20_000,
        torch.randint(1180, 1200, (300,)),
    )
    iou, expected = ops.box_iou(boxes, boxes), []
    for index in range(300):
        if not any(labels[k] == labels[index] and iou[k, index] > 0.5 for k in expected):
            expected.append(index)
    boxes, labels = boxes[None].to(DEVICE), labels[None].to(DEVICE)
    with ops.force_kernels(kernel):
        kept = ops.batched_nms(boxes, labels > 0, 0.5, 300, labels)[0]
    assert kept[kept >= 0].tolist() == expected


@every_strategy
def test_anchors_are_bit_identical_and_boxes_float32(cfg, name):
    features = [torch.zeros(1, 1, 1, 1400 // stride) for stride in (4, 8, 16, 32, 64)]
    model, strategy = build_detection_model(cfg).eval(), precision.build(name, "cpu")
    expected = model.rpn.anchor_generator(features)
    prepared = strategy.prepare(model)
    with torch.no_grad(), strategy.autocast():
        assert_identical(
            prepared.rpn.anchor_generator([f.to(strategy.dtype) for f in features]), expected
        )
        (result,) = prepared([torch.rand(3, 32, 1400)])
    assert result.bbox.dtype == result.get_field("scores").dtype == torch.float32
    assert not result.bbox.equal(result.bbox.half().float())
    assert_identical(model.bfloat16().rpn.anchor_generator(features), expected)


@torch.no_grad()
def test_confident_scores_stay_apart_and_ties_keep_to_the_limit(cfg):
    model, image = build_detection_model(cfg).eval().bfloat16(), torch.rand(3, 96, 96)
    scores = model.roi_heads.box.predictor.cls_score
    scores.weight.zero_()
    best = []
    for logit in (6.5, 7, 8, 9):
        scores.bias.copy_(torch.tensor([0, logit, 0, 0]))
        (first,), (second,) = model([image]), model([image])
        assert len(first) == 10  # every box has the same score
        assert_identical(first.bbox, second.bbox)
        best.append(first.get_field("scores")[0].item())
    assert best[0] < best[1] < best[2] < best[3] < 1


@pytest.mark.parametrize("dtype", HALVES)
def test_extreme_frozen_statistics(dtype):
    conv, norm = Conv2d(2, 2, 1, bias=False), FrozenBatchNorm2d(2)
    conv.weight.data.copy_(torch.tensor([1e-4, 0, 0, 300]).view(2, 2, 1, 1))
    norm.running_var.copy_(torch.tensor([1e-8, 1e5]))
    x = torch.ones(1, 2, 1, 1)
    expected = norm(conv(x))
    conv.to(dtype), norm.to(dtype)
    assert_identical(norm.running_var, torch.tensor([1e-8, 1e5]))
    for output in (
        conv(x.to(dtype), *conv.folded(norm.statistics(), dtype)),
        norm(conv(x.to(dtype))),
    ):
        torch.testing.assert_close(output, expected.to(dtype), rtol=1e-2, atol=0)


@pytest.mark.parametrize(
    ("dtype", "kernel"), [(torch.float16, False), (torch.bfloat16, False), (torch.float16, True)]
)
def test_overlapping_rois_sum_their_gradients_in_float32(dtype, kernel):
    feature = torch.ones(1, 1, 1, 1, dtype=dtype, device=DEVICE, requires_grad=True)
    boxes = torch.zeros(128 if kernel else 512, 4, device=DEVICE)
    with ops.force_kernels(kernel):
        pooled = ops.roi_align([feature], boxes, boxes[:, 0].long(), boxes[:, 0] == 0, [0.25], 7, 1)
        pooled.float().sum().backward()
    assert pooled.dtype == dtype
    assert feature.grad.item() == len(boxes) * 49


@pytest.mark.parametrize("name", ["float32", "float16"])
@pytest.mark.parametrize("lasting", [False, True])
def test_a_lone_overflow_is_skipped_and_a_run_of_them_stops(cfg, monkeypatch, name, lasting):
    backward, calls = precision.Strategy.backward, []

    def overflowing(self, loss, retain_graph):
        calls.append(None)
        broken = len(calls) >= 3 if lasting else len(calls) == 3
        backward(self, loss * (float("inf") if broken else 1e-3), retain_graph)

    monkeypatch.setattr(precision.Strategy, "backward", overflowing)
    cfg = changed(
        cfg, {"DTYPE": name, "SOLVER.MAX_ITER": 50 if lasting else 6, "INPUT.MIN_SIZE_TRAIN": 32}
    )
    if lasting:
        with pytest.raises(
            NonFiniteError, match="since iteration 3, in the gradients, on the images"
        ):
            engine.train(cfg, skip_test=True)
    else:
        engine.train(cfg, skip_test=True)
        assert logged_rows(cfg.OUTPUT_DIR)[-1]["skipped_steps"] == 1


@pytest.mark.parametrize("logit", [-100.0, 100.0])
@pytest.mark.parametrize("dtype", HALVES)
def test_losses_are_finite_for_huge_logits(cfg, dtype, logit):
    model, (batch,) = build_detection_model(cfg), training_batches(cfg, 1)
    heads = model.roi_heads
    for layer in (
        model.rpn.head.cls_logits,
        heads.box.predictor.cls_score,
        heads.mask.predictor.mask_fcn_logits,
    ):
        layer.bias.data.fill_(logit)[0] *= -1
    losses = model.to(dtype)(*batch)
    sum(losses.values()).backward()
    assert all(loss.isfinite() and loss.dtype == torch.float32 for loss in losses.values())
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    boxes, deltas = random_boxes(4), torch.zeros(4, 4, dtype=dtype)
    assert heads.box.coder.loss(deltas, boxes, boxes, torch.ones(4).bool()) == 0


@torch.no_grad()
def test_model_half_takes_ordinary_images(reference):
    case = Case(reference)
    cfg = case.config({"MODEL.ROI_HEADS.SCORE_THRESH": 0.5})
    model = case.model(cfg).eval()
    image = model.normalizer.affine(case.samples(cfg, [102], is_train=False)[0][0][None])
    (expected,), (actual,) = model(image), model.half()(image)
    index = pair_up(
        actual.bbox, expected.bbox, actual.get_field("labels"), expected.get_field("labels"), 0.5
    )
    torch.testing.assert_close(
        actual.get_field("scores")[index], expected.get_field("scores"), atol=0.01, rtol=0
    )


@every_strategy
def test_the_clipped_update_has_float32s_size(cfg, name):
    values = {"SOLVER.CLIP_GRAD_NORM": 0.05, "SOLVER.BASE_LR": 1, "SOLVER.BIAS_LR_FACTOR": 1}
    cfg = changed(cfg, values | {"SOLVER.WEIGHT_DECAY": 0, "SOLVER.MOMENTUM": 0})
    model, strategy = build_detection_model(cfg), precision.build(name, "cpu")
    before = {key: value.clone() for key, value in model.state_dict().items()}
    step = TrainStep(cfg, strategy.prepare(model, make_optimizer(cfg, model)), strategy)
    batch, steps = training_batches(cfg, 1), 0
    while strategy.metrics()["skipped_steps"] == steps < 20:
        step.run(batch)
        steps += 1
    moved = torch.cat([(v - before[k]).flatten() for k, v in strategy.model_state().items()])
    assert moved.norm().item() == pytest.approx(0.05, rel=1e-3)


@pytest.mark.parametrize(
    "layer",
    [
        "backbone.body.layer2.0.conv1",
        "roi_heads.box.feature_extractor.fc6",
        "roi_heads.mask.predictor.conv5_mask",
    ],
)
def test_overflow_at_inference_is_an_error_not_an_empty_result(checkpoint, shapes, layer):
    contents = torch.load(shutil.copy(checkpoint, "big.pth"))
    contents["model"][f"{layer}.weight"] *= 1e8
    torch.save(contents, "big.pth")
    with pytest.raises(NonFiniteError, match="under DTYPE float16 on cpu"):
        engine.test("big.pth", overrides=["DTYPE", "float16", "MODEL.DEVICE", "cpu"])
    with pytest.raises(NonFiniteError, match="under DTYPE half on cpu"):
        Predictor("big.pth", dtype="half", device="cpu")(shapes.with_suffix(""))
