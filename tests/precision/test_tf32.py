import subprocess
import sys

from detlib.precision.tf32 import tf32_settings, using_tf32

from helpers import ROOT

HOST = """
import torch
from detlib import precision
from detlib.precision.tf32 import tf32_settings

def check():
    before = tf32_settings()
    for name, expected in (("float32", True), ("float32_ieee", False)):
        with precision.build(name, "cpu").autocast():
            assert [setting == "tf32" for setting in tf32_settings()] == [expected] * 2
        assert tf32_settings() == before

check()
with precision.build("float32", "cpu").autocast():
    assert torch.backends.cuda.matmul.allow_tf32
assert torch.get_float32_matmul_precision() == "highest"
for owner, value in (
    (torch.backends.cuda.matmul, "tf32"),
    (torch.backends.cudnn.conv, "ieee"),
    (torch.backends, "ieee"),
    (torch.backends.cudnn, "tf32"),
):
    owner.fp32_precision = value
    check()
"""


def test_a_host_program_may_set_the_flags_through_either_interface():
    result = subprocess.run([sys.executable, "-c", HOST], capture_output=True, text=True, cwd=ROOT)
    assert result.returncode == 0, result.stderr


def test_threads_may_leave_in_any_order():
    before, first, second = tf32_settings(), using_tf32(True), using_tf32(True)
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert tf32_settings() == ["tf32", "tf32"]
    second.__exit__(None, None, None)
    assert tf32_settings() == before
