"""Weights are folded once for inference, and again after any change."""

import pytest
import torch

from detlib import Predictor, ops
from detlib.data.loader import Batch
from detlib.inference.batching import detect_batches
from detlib.inference.step import inference_step

from helpers import DEVICE, changed, training_batches
from steps import TOLERANCE, make_step


def through_numpy(tensor):
    tensor.detach().numpy()[3] += 1


def replace_data(tensor):
    tensor.data = tensor.data * 2


CHANGES = {
    "in place": lambda x: x.detach().mul_(2),
    "one value through .data": lambda x: x.data[3].add_(1),
    "through NumPy": through_numpy,
    "new data": replace_data,
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("shared", [False, True])
def test_a_changed_weight_is_never_stale(checkpoint, shapes, change, shared):
    used, fresh = (Predictor(checkpoint, None, ["MODEL.ROI_HEADS.SCORE_THRESH", 0]) for _ in "12")
    if shared:
        used.model.share_memory()
    image = shapes.with_suffix("") / "0001.png"
    before = used(image).scores
    for model in (used.model, fresh.model):
        CHANGES[change](model.backbone.body.layer2[0].conv1.weight)
        CHANGES[change](model.backbone.body.layer1[0].bn1.running_var)
    after = used(image).scores
    torch.testing.assert_close(after, fresh(image).scores)
    assert not torch.equal(after, before)


def test_unchanged_weights_are_folded_once(checkpoint, shapes, monkeypatch):
    predictor, image = Predictor(checkpoint), shapes.with_suffix("") / "0001.png"
    predictor(image)
    monkeypatch.setattr(ops, "fold_norm", lambda *_: pytest.fail("It was folded again."))
    predictor(image)


def test_graphs_see_the_weights_that_training_and_the_user_have_written(cfg, graphs):
    step, _ = make_step(changed(cfg, {"MODEL.ROI_HEADS.SCORE_THRESH": 0}))
    (batch,) = training_batches(cfg, 1, DEVICE, bucketed=True)
    detect = inference_step(cfg, step.model, step.strategy)

    def train_once():
        step.model.train()
        step.run([batch])
        step.model.eval()

    for edit in (train_once, lambda: step.model.rpn.head.conv.bias.data.add_(1)):
        step.model.eval()
        replays = detect.replays
        for _ in range(4):
            detect(batch[0])
        assert detect.replays > replays
        edit()
        results = [detect(batch[0]).scores for _ in range(2)]
        with torch.enable_grad(), step.strategy.autocast():  # With gradients, nothing is kept.
            expected = step.model.detect(batch[0]).scores.detach()
        torch.testing.assert_close(results, [expected] * 2, **TOLERANCE)


def test_a_leftover_batch_replays_the_graph_of_a_full_one(cfg, graphs):
    step, _ = make_step(changed(cfg, {"MODEL.ROI_HEADS.SCORE_THRESH": 0}))
    ((images, _),) = training_batches(cfg, 1, DEVICE, bucketed=True)
    leftover = Batch(images._make(x[1:] for x in images), None, [2])
    detect = inference_step(cfg, step.model.eval(), step.strategy)
    found = list(
        detect_batches(detect, step.strategy, [*[Batch(images, None, [0, 1])] * 4, leftover])
    )
    assert (detect.replays, [index for index, _ in found[-3:]]) == (2, [0, 1, 2])
    torch.testing.assert_close(found[-1][1].bbox, found[-2][1].bbox, **TOLERANCE)
