"""The graph runners: on real CUDA graphs with a GPU, on simulated ones without."""

import logging

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

from detlib import GraphRunner, ops, precision
from detlib.inference.step import evaluating, inference_step
from detlib.modeling import build_detection_model
from detlib.utils.tensors import map_tensors

from helpers import DEVICE, assert_identical, changed, needs_gpu, training_batches
from simulated_graphs import FindWaits, stand_in_for_kernels
from steps import TOLERANCE, make_step, two_shapes


@pytest.mark.parametrize(
    ("dtype", "passes"),
    [("float32_ieee", 1), ("float32_ieee", 2), ("float16", 1), ("half", 1), ("torchscript", 1)],
)
def test_replayed_steps_equal_eager_steps(cfg, graphs, dtype, passes):
    cfg = changed(cfg, {"DATALOADER.ASPECT_RATIO_GROUPING": False, "SOLVER.BASE_LR": 0.002})
    batches, runs = two_shapes(cfg), {}
    for enabled in (True, False):
        step, scheduler = make_step(changed(cfg, {"MODEL.CUDA_GRAPHS": enabled}), dtype, passes)
        values = []
        for iteration, batch in enumerate(batches):
            scheduler.seek(iteration)
            values.append(step.run([batch] * passes))
        runs[enabled] = torch.stack(values), step.model.state_dict(), step.strategy.metrics()
        assert step.gradients.replays == (10 * passes - 6) * enabled
        assert step.update.replays == 7 * enabled
    tolerance = TOLERANCE if dtype not in ("float16", "half") else {"rtol": 2e-2, "atol": 2e-3}
    torch.testing.assert_close(runs[True], runs[False], **tolerance)
    assert runs[True][0][-1, -1] == 0 < runs[True][0][-2, -1]  # so two mask sizes were replayed


@pytest.mark.parametrize("optimizer", ["AdamW", "Muon"])
def test_other_optimizers_and_validation_between_replays(cfg, graphs, optimizer):
    values = {"SOLVER.OPTIMIZER": optimizer, "SOLVER.BASE_LR": 1e-4, "INPUT.ZOOM_TRAIN": (0.6, 1.5)}
    values |= {"DATALOADER.ASPECT_RATIO_GROUPING": False}
    cfg, runs = changed(cfg, values), {}
    batches = training_batches(cfg, 8, DEVICE, bucketed=True)
    for enabled in (True, False):
        cfg = changed(cfg, {"MODEL.CUDA_GRAPHS": enabled})
        step, scheduler = make_step(cfg)
        detect, seen = inference_step(cfg, step.model, step.strategy), []
        for iteration, batch in enumerate(batches):
            scheduler.seek(iteration)
            seen.append(step.run([batch]))
            with evaluating(step.model):
                detect(batches[0][0])  # After a step, one eager call folds the new weights.
                seen.append(detect(batches[0][0]).scores[:, 0])
        replays = [step.gradients.replays, step.update.replays, detect.replays]
        assert min(replays) >= 4 if enabled else not any(replays)
        assert not seen[-1].equal(seen[-3])  # a replay reads the present weights
        runs[enabled] = seen
    torch.testing.assert_close(runs[True], runs[False], **TOLERANCE)


def test_each_replay_draws_fresh_samples(cfg, graphs):
    step, _ = make_step(changed(cfg, {"SOLVER.BASE_LR": 0}))
    batch = training_batches(cfg, 1, DEVICE, bucketed=True)
    objectness = [
        step.run(batch)[step.loss_names.index("loss_objectness")].item() for _ in range(7)
    ]
    assert step.gradients.replays == 4
    assert len(set(objectness)) == 7


def test_replayed_inference_equals_eager(cfg, graphs):
    cfg = changed(cfg, {"DATALOADER.ASPECT_RATIO_GROUPING": False})
    strategy = precision.build("float32_ieee", DEVICE)
    model = strategy.prepare(build_detection_model(cfg).to(DEVICE).eval())
    graphed = inference_step(cfg, model, strategy)
    eager = inference_step(changed(cfg, {"MODEL.CUDA_GRAPHS": False}), model, strategy)
    images = [batch[0] for batch in two_shapes(cfg)]
    results = [graphed(batch) for batch in images]  # kept, so a later replay must not change them
    assert graphed.replays == 4
    for batch, result in zip(images, results, strict=True):
        assert result.valid.any()
        torch.testing.assert_close(result, eager(batch), **TOLERANCE)


@pytest.mark.parametrize("dtype", precision.names(training=True))
def test_the_count_read_is_the_only_host_sync(cfg, monkeypatch, dtype):
    cfg = changed(cfg, {"MODEL.CUDA_GRAPHS": False})
    if DEVICE.type == "cpu":
        stand_in_for_kernels(monkeypatch)
    (step, _), batch = make_step(cfg, dtype), training_batches(cfg, 1, DEVICE, bucketed=True)
    if not step.strategy.capturable:
        pytest.skip("this backend reads its overflow flag on the host")
    with ops.force_kernels(True), FindWaits() as training:
        step.run(batch)
    assert [place.rpartition("/")[2].partition(":")[0] for place in training.places] == [
        "staged.py"
    ]
    with ops.force_kernels(True), FindWaits() as inference:
        inference_step(cfg, step.model.eval(), step.strategy)(batch[0][0])
    assert inference.places == []


def test_no_shape_depends_on_the_data(cfg):
    model, (batch,) = build_detection_model(cfg), training_batches(cfg, 1)
    with FakeTensorMode(allow_non_fake_inputs=True) as mode, ops.force_kernels(True):
        images, targets = map_tensors(mode.from_tensor, batch)
        sampled = model.sample(images, targets)
        losses = model.instance_losses(sampled, model.box_losses(sampled), 8)
        gradients = torch.autograd.grad(sum(losses.values()), list(model.parameters()))
        assert [g.shape for g in gradients] == [p.shape for p in model.parameters()]
        assert model.eval().detect(images).masks.shape == (2, 10, 28, 28)
        with ops.force_kernels(False), pytest.raises(RuntimeError, match="nonzero"):
            model.detect(images)


def test_a_call_has_its_effect_exactly_once(graphs):
    total = torch.zeros((), device=DEVICE)
    runner = GraphRunner(lambda x: total.add_(x.sum()).clone(), DEVICE)
    assert [runner(torch.ones(2, device=DEVICE)).item() for _ in range(6)] == [2, 4, 6, 8, 10, 12]
    assert runner.replays == 3


def test_rare_shapes_run_eagerly_and_the_cache_is_bounded(graphs):
    runner = GraphRunner(lambda x: x * 2, DEVICE, limit=2)

    def replayed(size, times):
        before, x = runner.replays, torch.rand(size, device=DEVICE)
        for _ in range(times):
            assert_identical(runner(x), x * 2)
        return runner.replays - before

    assert [replayed(size, 2) for size in range(10, 20)] == [0] * 10
    assert [replayed(1, 4), replayed(2, 20), replayed(3, 8)] == [1, 17, 0]
    assert replayed(3, 3) == 2  # it has now clearly overtaken the first, which makes way
    assert [replayed(1, 1), replayed(2, 1)] == [0, 1]


def test_modes_and_plain_arguments_get_graphs_of_their_own(graphs):
    runner, x = GraphRunner(nn.Dropout(1.0), DEVICE), torch.ones(3, device=DEVICE)
    assert [runner(x).sum().item() for _ in range(5)] == [0] * 5
    runner.function.eval()
    assert runner(x).sum().item() == 3
    scaled = GraphRunner(lambda x, factor: x * factor, DEVICE)
    assert [scaled(x, factor).sum().item() for factor in (1, 1, 1, 1, 2)] == [3, 3, 3, 3, 6]


def test_a_module_that_cannot_be_captured_runs_eagerly_with_one_line(cfg, graphs, caplog):
    step, _ = make_step(cfg)
    forward = step.model.backbone.forward
    step.model.backbone.forward = lambda x: print(x.sum().item()) or forward(x)
    batch = training_batches(cfg, 1, DEVICE, bucketed=True)
    with caplog.at_level(logging.WARNING):
        assert all(step.run(batch).isfinite().all() for _ in range(6))
    (message,) = caplog.messages
    assert "without CUDA graphs" in message
    assert "test_graphs.py" in message
    assert step.gradients.replays == 0


@needs_gpu
def test_a_learning_rate_is_never_frozen_into_a_graph(graphs, caplog):
    model = nn.Linear(1, 1, bias=False).to(DEVICE)
    strategy = precision.build("float32", DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), 1.0, fused=True)
    strategy.prepare(model, optimizer)

    def step():
        strategy.backward(model.weight.sum())
        strategy.step()

    runner, start = GraphRunner(step, DEVICE), model.weight.item()
    for rate in (1.0, 1.0, 1.0, 1.0, 10.0):
        optimizer.param_groups[0]["lr"] = rate
        runner()
    assert model.weight.item() == pytest.approx(start - 14)
    assert "without CUDA graphs" in caplog.text
