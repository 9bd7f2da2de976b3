"""What keeps graphs from giving wrong results, or from holding on to memory."""

import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torchvision

from detlib import GraphRunner, Predictor, ops
from detlib.graphs import escapes

from helpers import DEVICE, assert_identical, changed, needs_gpu
from steps import TOLERANCE, make_step, two_shapes


def in_threads(function, items):
    def call(item):
        with ops.force_kernels(True):
            return function(item)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as pool:
            return list(pool.map(call, items))
    finally:
        sys.setswitchinterval(interval)


def test_eight_threads_on_one_predictor_get_what_serial_calls_get(checkpoint, graphs):
    predictor = Predictor(checkpoint, device=DEVICE, dtype="float32_ieee")
    predictor.step._cache.limit = 2
    widths = [64] * 8 + [96] * 6 + [128] * 22 + [160] * 4
    images = [torch.randint(255, (3, 64, width), dtype=torch.uint8) for width in widths]
    results = in_threads(predictor, images)
    assert predictor.step.replays > 10
    serial = Predictor(
        checkpoint, overrides=["MODEL.CUDA_GRAPHS", False], device=DEVICE, dtype="float32_ieee"
    )
    for image, result in zip(images, results, strict=True):
        expected = serial(image)
        assert len(expected) > 0
        torch.testing.assert_close(
            (result.boxes, result.scores), (expected.boxes, expected.scores), **TOLERANCE
        )


def test_threads_share_runners_and_evict_each_others_graphs(graphs):
    runners = [GraphRunner(lambda x, k=k: (x * k).cumsum(0) - k, DEVICE, limit=2) for k in (2, 3)]
    sizes = [size for size in range(1, 6) for _ in range(3**size)]
    calls = [(n % 2, torch.full((size,), float(n), device=DEVICE)) for n, size in enumerate(sizes)]
    results = in_threads(lambda call: runners[call[0]](call[1]), calls)
    assert_identical(results, [runners[which].function(x) for which, x in calls])
    assert min(runner.replays for runner in runners) > 50


def test_dropping_one_runner_harms_no_other(graphs):
    weight, x = torch.randn(2, 640, 640, device=DEVICE).bfloat16()
    kept, dropped = (GraphRunner(lambda x: x @ weight, DEVICE) for _ in range(2))
    for _ in range(4):
        expected = kept(x)
        dropped(x)
    del dropped
    gc.collect()
    torch.cuda.empty_cache()
    assert_identical(kept(x), expected)
    assert kept.replays == 2


def test_a_tensor_that_a_step_keeps_is_never_left_in_a_graphs_working_memory(graphs):
    tables = {}

    def lookup(x):
        if len(x) not in tables:
            tables[len(x)] = torch.arange(len(x), device=DEVICE) * 2
        return (x + 1) * tables[len(x)]

    runner = GraphRunner(lookup, DEVICE)
    small, large = torch.ones(3, device=DEVICE), torch.ones(4, device=DEVICE)
    for _ in range(4):
        runner(small)
    assert runner.replays == 1
    runner(large)
    runner(small)
    assert runner.replays == 1  # It was captured again, around the new table.
    assert runner(small).tolist() == [0, 4, 8]
    assert runner(large).tolist() == [0, 4, 8, 12]
    assert runner.replays == 2


def test_all_shapes_read_their_inputs_from_the_same_memory(graphs):
    runner = GraphRunner(lambda x, y: x.sum() + y.sum(), DEVICE)
    for size in range(1000, 990, -1):
        x = torch.ones(size, 2, device=DEVICE).T
        assert [runner(x, x[0].byte()).item() for _ in range(4)] == [3 * size] * 4
    inputs = [x for graph in runner._cache.graphs.values() for x in graph.inputs]
    assert len(inputs) == 20
    assert len({x.untyped_storage().data_ptr() for x in inputs}) == 1


def test_a_runner_inside_another_is_part_of_its_graph(graphs):
    inner = GraphRunner(lambda x: x * 2, DEVICE)
    outer = GraphRunner(lambda x: inner(x) + 1, DEVICE)
    values = [outer(torch.full((1,), n, device=DEVICE)).item() for n in range(6)]
    assert values == [1, 3, 5, 7, 9, 11]
    assert (outer.replays, inner.replays) == (3, 0)


@pytest.mark.parametrize("error", [RuntimeError, ValueError])
def test_a_failed_capture_keeps_nothing_and_other_runners_go_on(graphs, caplog, error):
    made = []

    def fails_in_capture(x):
        y = x * 2
        made.append(weakref.ref(y.untyped_storage()))
        if len(made) == 4:
            raise error("not now")
        return y + 1

    x, other = torch.ones(3, device=DEVICE), GraphRunner(lambda x: x + 5, DEVICE)
    runner = GraphRunner(fails_in_capture, DEVICE)
    assert [other(x)[0].item() for _ in range(4)] == [6] * 4
    assert [runner(x)[0].item() for _ in range(6)] == [3] * 6
    assert caplog.messages == ["Running without CUDA graphs, which is slower: not now."]
    gc.collect()
    assert not any(storage() for storage in made)
    assert [other(x)[0].item() for _ in range(3)] == [6] * 3
    assert other.replays == 3


def test_an_op_that_would_escape_the_capture_is_never_captured(graphs, monkeypatch, caplog):
    monkeypatch.setattr(torchvision, "__version__", "0.28.0+cu130")
    layer = torchvision.ops.DeformConv2d(2, 2, 1).to(DEVICE)
    runner = GraphRunner(lambda x: layer(x, x * 0), DEVICE)
    for x in torch.randn(6, 1, 2, 4, 4, device=DEVICE):
        torch.testing.assert_close(runner(x), layer(x, x * 0))
    assert runner.replays == 0
    (message,) = caplog.messages
    assert "deform_conv2d cannot be captured before torchvision 0.29" in message
    monkeypatch.setattr(torchvision, "__version__", "0.29.0")
    assert not escapes.escaping_ops()


def test_the_detectors_steps_keep_no_tensor_so_no_graph_is_captured_twice(cfg, graphs, caplog):
    caplog.set_level("DEBUG", "detlib.graphs")
    cfg = changed(cfg, {"DATALOADER.ASPECT_RATIO_GROUPING": False, "SOLVER.OPTIMIZER": "AdamW"})
    step, batches = make_step(cfg)[0], two_shapes(cfg)
    for batch in batches[0:8:2] + batches[1:8:2]:
        step.run([batch])
    assert step.gradients.replays == 2
    assert caplog.messages == []


@needs_gpu
def test_after_a_broken_capture_memory_is_freed_and_random_numbers_work(graphs):
    def breaks_the_capture(x):
        y = torch.rand(2**24, device=DEVICE)
        if torch.cuda.is_current_stream_capturing():
            y.sum().item()
        return x + y[0]

    gc.collect()
    torch.cuda.empty_cache()
    runner, before = GraphRunner(breaks_the_capture, DEVICE), torch.cuda.memory_reserved()
    values = [runner(torch.zeros(1, device=DEVICE)).item() for _ in range(6)]
    assert len(set(values)) == 6
    batch = torch.empty(2**24, device=DEVICE)
    batch.record_stream(torch.cuda.Stream())
    del batch
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() - before < 2**25
