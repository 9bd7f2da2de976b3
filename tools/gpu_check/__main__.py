"""Runs each part in a process of its own, and gathers one report. It needs no network."""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[2]


class Part(NamedTuple):
    module: str
    seconds: int  # Its time limit.
    timed: bool  # Parts that measure speed have the GPU to themselves. The others run side by side.


PARTS = {
    "tests": Part("correctness", 210, False),
    "stock": Part("training", 210, False),
    "strategies": Part("correctness", 210, False),
    "families": Part("correctness", 210, False),
    "memory": Part("training", 210, False),
    "penn_fudan": Part("training", 210, False),
    "benchmark": Part("speed", 200, True),
    "latency": Part("speed", 50, True),
    "kernels": Part("speed", 50, True),
}


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="gpu_check", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of: {', '.join(PARTS)}")
    parser.add_argument("--report", type=Path, default=Path("gpu_check.json"), metavar="F")
    parser.add_argument(
        "--data",
        metavar="DIR",
        default=os.environ.get("DETLIB_REFERENCE_DATA"),
        help="holds data/coco_sample and data/pennfudan; default: $DETLIB_REFERENCE_DATA",
    )
    parser.add_argument("--weights", metavar="F", help="ResNet-50's; default: the hub's cache")
    parser.add_argument("--small", action="store_true", help="tiny models, on the CPU")
    parser.add_argument("--time-scale", type=float, default=1, help="multiplies every time limit")
    parser.add_argument("--work", type=Path, help=argparse.SUPPRESS)  # Set in a part's process.
    options = parser.parse_args(argv)
    if unknown := [name for name in options.parts if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]}; choose from {', '.join(PARTS)}")
    return options


def main(argv: list[str] | None = None) -> int:
    options = parse(argv)
    if options.work:
        return _run_here(options)
    names = [name for name in PARTS if name in options.parts or not options.parts]
    results: dict[str, Any] = {}
    start = time.monotonic()

    with tempfile.TemporaryDirectory() as work:

        def run(name: str) -> None:
            results[name] = _run_in_a_process(name, options, Path(work))
            # The report is whole after each part, in case this process is cut off.
            in_order = {key: results[key] for key in names if key in results}
            report = {"seconds": round(time.monotonic() - start), "parts": in_order}
            draft = options.report.with_name(f".{name}.partial")
            draft.write_text(json.dumps(report, indent=2) + "\n")
            draft.replace(options.report)

        options.report.parent.mkdir(parents=True, exist_ok=True)
        with ThreadPoolExecutor(1 if options.small else len(PARTS)) as pool:
            list(pool.map(run, [name for name in names if not PARTS[name].timed]))
        for name in names:
            if PARTS[name].timed:
                run(name)

    for name in names:
        result = results[name]
        print(f"{name:<11} {result['status']:<8} {result['seconds']:>4} s  {result['summary']}")
    print(f"The report is in {options.report}")
    return 0 if all(result["status"] in ("ok", "skipped") for result in results.values()) else 1


def _run_in_a_process(name: str, options: argparse.Namespace, work: Path) -> dict[str, Any]:
    command = [sys.executable, "-m", "tools.gpu_check", name, "--work", str(work)]
    for key in ("data", "weights"):
        if value := getattr(options, key):
            command += [f"--{key}", os.path.abspath(value)]
    if options.small:
        command.append("--small")
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONPATH": paths}
    log, answer = work / f"{name}.log", work / f"{name}.json"
    start, limit = time.monotonic(), PARTS[name].seconds * options.time_scale
    with log.open("wb") as output:
        process = subprocess.Popen(
            command, stdout=output, stderr=output, cwd=work, env=environment, start_new_session=True
        )
    try:
        result = {"status": "failed", "summary": f"its process ended with {process.wait(limit)}"}
    except subprocess.TimeoutExpired:
        result = {"status": "timeout", "summary": f"stopped after {limit:.0f} s"}
    finally:
        with contextlib.suppress(ProcessLookupError):  # Its workers go with it.
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    if answer.is_file():
        result = json.loads(answer.read_text())
    if result["status"] != "ok":
        result["log"] = log.read_text(errors="replace")[-8000:]
    return {"seconds": round(time.monotonic() - start), **result}


def _run_here(options: argparse.Namespace) -> int:
    (name,) = options.parts
    try:
        from tools.gpu_check.common import run_part

        result = run_part(name, PARTS[name].module, options)
    except Exception as error:
        traceback.print_exc()
        result = {"status": "failed", "summary": repr(error)[:200]}
    (options.work / f"{name}.json").write_text(json.dumps(result))
    return 0


if __name__ == "__main__":
    sys.exit(main())
