"""The real recorder's calls, in their order, against a stand-in for `torch.cuda`."""

import contextlib
import threading
import warnings
from unittest import mock

import pytest
import torch

from detlib.graphs import cuda

PRIVATE = [
    "_cuda_beginAllocateCurrentThreadToPool",
    "_cuda_endAllocateToPool",
    "_cuda_releasePool",
    "_cuda_clearCublasWorkspaces",
]


@pytest.mark.skipif(torch.version.cuda is None, reason="needs a CUDA build of torch")
def test_this_torch_has_the_private_calls():
    assert [name for name in PRIVATE if not hasattr(torch._C, name)] == []


@pytest.fixture
def api(monkeypatch):
    api = mock.MagicMock()
    api.stream.side_effect = lambda _: contextlib.nullcontext()
    api.graph_pool_handle.side_effect = [(0, 1), (0, 2)]
    for name in ("CUDAGraph", "Event", "stream", "current_stream", "graph_pool_handle"):
        monkeypatch.setattr(torch.cuda, name, getattr(api, name))
    for name in ("synchronize", "empty_cache", "get_sync_debug_mode", "set_sync_debug_mode"):
        monkeypatch.setattr(torch.cuda, name, getattr(api, name))
    for name in PRIVATE:
        monkeypatch.setattr(torch._C, name, getattr(api, name), raising=False)
    monkeypatch.setattr(torch, "zeros", api.zeros)
    monkeypatch.setattr(cuda, "side_stream", api.side_stream)
    monkeypatch.setattr(cuda, "_failed_graphs", [])
    return api


@pytest.fixture
def recorder(api):
    recorder = cuda.GraphRecorder(torch.device("cuda:0"))
    api.reset_mock()
    return recorder


def called(api):
    names = [call[0].rpartition(".")[2].removeprefix("_cuda_") for call in api.mock_calls]
    return [name for name in names if "stream" not in name and name != "synchronize"]


def test_each_graph_and_each_eager_step_has_a_cublas_workspace_of_its_own(api, recorder):
    recorder.record(api.work)
    clear = "clearCublasWorkspaces"
    assert called(api) == ["CUDAGraph", clear, "capture_begin", "work", "capture_end", clear]
    api.reset_mock()
    with recorder.in_pool():
        api.work(torch.autograd.is_multithreading_enabled())
    inside = ["beginAllocateCurrentThreadToPool", "work", "endAllocateToPool", "releasePool"]
    assert called(api) == [clear, *inside, clear]
    api.work.assert_called_once_with(False)


@pytest.mark.parametrize("torch_has_left_the_pool", [False, True])
def test_a_broken_capture_leaves_and_releases_its_pool(api, recorder, torch_has_left_the_pool):
    api.CUDAGraph().capture_end.side_effect = [RuntimeError("invalidated"), None]
    if torch_has_left_the_pool:
        api._cuda_endAllocateToPool.side_effect = RuntimeError("not currently recording")
    with pytest.raises(RuntimeError, match="invalidated"):
        recorder.record(api.work)
    api._cuda_endAllocateToPool.assert_called_once_with(0, (0, 1))
    api._cuda_releasePool.assert_called_once_with(0, (0, 1))
    recorder.renew()
    assert api.CUDAGraph().capture_begin.call_args.kwargs["pool"] == (0, 2)
    assert called(api)[-2] == "empty_cache"


def test_another_threads_waits_are_not_held_against_this_one(recorder):
    def wait():
        warnings.warn("called a synchronizing CUDA operation", stacklevel=1)

    with recorder.finding_waits() as waits:
        other = threading.Thread(target=wait)
        other.start()
        other.join()
        assert waits == []
        wait()
    (place,) = waits
    assert place.startswith(__file__)
