"""`make gpu-check`, cut small."""

import pytest

from tools.gpu_check.__main__ import PARTS, Part, main

from helpers import read_json


@pytest.mark.parametrize(
    "names",
    [
        ["stock", "latency", "kernels"],
        pytest.param(["tests", "memory", "strategies", "penn_fudan"], marks=pytest.mark.slow),
        pytest.param(["families", "benchmark"], marks=pytest.mark.slow),
    ],
    ids=" ".join,
)
def test_each_part_runs_and_reports(names, capsys):
    status = main([*names, "--small", "--time-scale", "4"])
    parts = read_json("gpu_check.json")["parts"]
    assert status == 0, parts
    assert parts.keys() == set(names)
    assert len(capsys.readouterr().out.splitlines()) == len(names) + 1
    if "kernels" in names:
        assert [len(rows) for rows in parts["kernels"]["costliest"].values()] == [30, 30]


def test_a_part_that_hangs_hides_no_other(monkeypatch):
    monkeypatch.setitem(PARTS, "stock", Part("training", 0, False))
    monkeypatch.delenv("DETLIB_REFERENCE_DATA", raising=False)
    assert main(["stock", "penn_fudan", "--small", "--report", "out/report.json"]) == 1
    parts = read_json("out/report.json")["parts"]
    assert [part["status"] for part in parts.values()] == ["timeout", "skipped"]


def test_the_time_limits_add_up_to_under_nine_minutes():
    together = max(part.seconds for part in PARTS.values() if not part.timed)
    assert together + sum(part.seconds for part in PARTS.values() if part.timed) < 9 * 60
