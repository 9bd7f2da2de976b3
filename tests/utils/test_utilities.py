import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from detlib import precision
from detlib.errors import DetlibError
from detlib.export import export
from detlib.utils import network
from detlib.utils.parallel import ordered_map

from helpers import ROOT


def test_without_torchscript_its_features_say_so_and_the_rest_works(monkeypatch, checkpoint):
    monkeypatch.setitem(sys.modules, "torch.jit._freeze", None)
    with pytest.raises(DetlibError, match="has no TorchScript. Choose another DTYPE"):
        precision.build("torchscript_half", "cpu")
    with pytest.raises(DetlibError, match="has no TorchScript"):
        export(checkpoint, "triton", "served")
    assert precision.build("half", "cpu").dtype == torch.float16


def test_only_one_module_reaches_for_the_names_that_torch_has_moved():
    for file in (ROOT / "detlib").rglob("*.py"):
        for name in ("script", "freeze", "save", "load", "optimized_execution"):
            assert f"torch.jit.{name}(" not in file.read_text(), file


def test_the_ordered_map_reads_a_bounded_way_ahead_and_keeps_results_before_an_error():
    read = []

    def numbers():
        for number in range(9):
            read.append(number)
            yield number
        raise OSError("the source broke")

    with ThreadPoolExecutor(2) as pool:
        results = ordered_map(pool, lambda number: number * 2, numbers(), ahead=3)
        assert (next(results), len(read)) == (0, 4)
        assert [next(results) for _ in range(8)] == [2, 4, 6, 8, 10, 12, 14, 16]
        with pytest.raises(OSError, match="the source broke"):
            next(results)


@pytest.mark.parametrize(("chosen", "expected"), [({}, "eth7"), ({"GLOO_SOCKET_IFNAME": "a"}, "a")])
def test_the_first_machine_learns_its_address_from_the_others(monkeypatch, chosen, expected):
    store = torch.distributed.HashStore()
    store.set("detlib/master/0/1", "192.0.2.1")
    job = {"MASTER_ADDR": "127.0.1.1", "MASTER_PORT": "1", "RANK": "0", "WORLD_SIZE": "2"}
    monkeypatch.setattr(os, "environ", job | {"LOCAL_WORLD_SIZE": "1"} | chosen)
    monkeypatch.setattr(torch.distributed, "rendezvous", lambda _: iter([(store, 0, 2)]))
    monkeypatch.setattr(network, "interface_towards", {"192.0.2.1": "eth7"}.get)
    network.choose_host_interface.__wrapped__()
    assert os.environ["GLOO_SOCKET_IFNAME"] == expected


def test_the_route_to_an_address_names_its_interface():
    assert network.interface_towards("127.0.0.1") in ("lo", "lo0")
