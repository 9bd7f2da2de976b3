"""The package as users install it: outside the checkout, with its configs inside it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from detlib.config.files import shipped_configs

from helpers import ROOT


def call(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_it_installs_and_runs_the_demo(tmp_path, route):
    source, pip = tmp_path / "source", [sys.executable, "-m", "pip", "--no-input"]
    for folder in ("detlib", "configs"):
        shutil.copytree(
            ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__")
        )
    for file in ("setup.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, source)
    offline = ["--no-deps", "--no-build-isolation", "--no-index"]
    if route == "wheel":
        call(*pip, "wheel", *offline, source, "-w", "dist")
        (package,) = Path("dist").glob("*.whl")
    else:
        git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com"]
        for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Test"]):
            call(*git, *step)
        package = f"git+{source.as_uri()}"
    call(*pip, "install", *offline, "--target", "site", package)
    shutil.rmtree(source)

    env = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    where = "from detlib.config.files import shipped_configs as s; print(s())"
    configs = Path(call(sys.executable, "-c", where, env=env).strip())
    assert configs == tmp_path / "site" / "detlib" / "configs"
    assert {p.name for p in configs.glob("*.yaml")} == {
        p.name for p in shipped_configs().glob("*.yaml")
    }
    call("site/bin/detlib", "demo", "SOLVER.MAX_ITER", 2, env=env)
    assert len(list(Path("demo_output/pictures").iterdir())) == 8
