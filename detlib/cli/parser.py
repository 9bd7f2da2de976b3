"""The command line's arguments. It imports nothing heavy, so help and typos are quick."""

import argparse
import os
from pathlib import Path

from detlib import __version__

_WEIGHTS = "a weights file, a zoo:// name, or a run's folder for its best weights"


def _path(text: str) -> Path:
    """A shell leaves the tilde in `--output=~/found` as it is."""
    return Path(os.path.expanduser(text))


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="detlib", description="Train and run object detectors.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(
        name: str, purpose: str, config: bool | None, datasets: bool = False
    ) -> argparse.ArgumentParser:
        """`config`: whether a config file is required; None if there is no such argument."""
        sub = commands.add_parser(name, help=purpose, description=purpose)
        if config is not None:
            sub.add_argument(
                "--config-file",
                metavar="F",
                required=config,
                help="a YAML file, or the name of a shipped one",
            )
        if datasets:
            sub.add_argument(
                "datasets", nargs="*", metavar="DATASET", help="the training set, then test sets"
            )
        sub.add_argument("overrides", nargs="*", metavar="KEY VALUE", help="config overrides")
        return sub

    train = command("train", "Train a model, or resume the run in OUTPUT_DIR.", True)
    train.add_argument("--skip-test", action="store_true", help="do not test after training")

    test = command("test", "Score a model on DATASETS.TEST.", False)
    test.add_argument("--ckpt", metavar="PATH", help=f"{_WEIGHTS}; default: OUTPUT_DIR's last")

    predict = command("predict", "Detect objects in images and videos, and draw them.", False)
    predict.add_argument("--ckpt", metavar="PATH", required=True, help=_WEIGHTS)
    predict.add_argument(
        "--input",
        nargs="+",
        type=_path,
        metavar="PATH",
        required=True,
        help="images, videos or folders",
    )
    predict.add_argument("--output", type=_path, metavar="DIR", required=True)
    predict.add_argument(
        "--min-score",
        type=float,
        metavar="S",
        help="the least that is drawn; default: the checkpoint's threshold, else 0.5",
    )

    for tiled in (test, predict):
        tiled.add_argument(
            "--tile", metavar="N", help="detect on overlapping tiles of N pixels a side"
        )

    check = command("check-data", "List a dataset's problems, and draw its labels.", False, True)
    check.add_argument("--output", type=_path, default=Path("data_check"), metavar="DIR")
    check.add_argument("--samples", type=int, default=8, metavar="N", help="pictures; default 8")

    calibrate = command("calibrate", "Write a checkpoint that runs in int8 on a CPU.", False)
    calibrate.add_argument("--ckpt", metavar="PATH", required=True, help=_WEIGHTS)
    calibrate.add_argument("--output", type=_path, metavar="F", required=True)
    calibrate.add_argument(
        "--images", type=int, default=32, metavar="N", help="training images to read; default 32"
    )

    export = command("export", "Write a model for serving, checked against the eager one.", False)
    export.add_argument("--ckpt", metavar="PATH", required=True, help=_WEIGHTS)
    export.add_argument("--format", choices=["torchscript", "pt2", "onnx", "triton"], required=True)
    export.add_argument("--output", type=_path, metavar="PATH", required=True)

    export.add_argument("--batch", type=int, metavar="N", help="take N images of --size at once")
    export.add_argument("--size", type=int, nargs=2, metavar=("H", "W"), help="a fixed image size")

    benchmark = command("benchmark", "Measure speed and memory for each DTYPE.", True)
    modes = ["train", "infer"]
    benchmark.add_argument("--mode", nargs="+", choices=modes, default=modes)
    benchmark.add_argument(
        "--batch-size",
        nargs="+",
        type=int,
        metavar="N",
        help="default: 2 16 to train, 1 8 to infer",
    )
    benchmark.add_argument("--dtypes", nargs="+", metavar="D", help="default: float32 and 16 bits")
    benchmark.add_argument("--peer", choices=["torchvision"], help="also time this library")
    benchmark.add_argument("--json", type=_path, metavar="F", help="save the results")
    benchmark.add_argument("--baseline", type=_path, metavar="F", help="compare with saved results")
    benchmark.add_argument(
        "--chart", type=_path, metavar="F", help="draw the stages to a .png, .svg or .pdf"
    )
    benchmark.add_argument("--images", type=int, metavar="N", help="how many images to time")
    benchmark.add_argument(
        "--warm-steps", type=int, metavar="N", help="steps to train first; default on a GPU: 300"
    )

    for launched in (train, test, benchmark):
        launched.add_argument("--local-rank", "--local_rank", type=int, help=argparse.SUPPRESS)

    command("zoo", "List the COCO-trained models that --ckpt and MODEL.WEIGHT can name.", None)

    demo = command("demo", "Train and test a small Mask R-CNN on generated shapes.", None)
    demo.add_argument("--output", type=_path, default=Path("demo_output"), metavar="DIR")
    return parser


def parse(argv: list[str]) -> argparse.Namespace:
    """Parse a command line whose KEY VALUE pairs may stand anywhere, also after a list option."""
    options, overrides = argv[:1], []
    words = iter(argv[1:])
    for word in words:
        takes_value = (
            options[-1].startswith("-") and options[-1] != "--skip-test" and "=" not in options[-1]
        )
        if _is_key(word) and not takes_value:
            overrides += [word, *([value] if (value := next(words, None)) is not None else [])]
        else:
            options.append(word)
    arguments = build_parser().parse_args(options)
    arguments.overrides += overrides
    if getattr(arguments, "tile", None) is not None:
        arguments.overrides += ["TEST.TILE", arguments.tile]
    return arguments


def _is_key(word: str) -> bool:
    letters = word.replace(".", "").replace("_", "")
    if not (word.isupper() and word[0].isalpha() and letters.isalnum()):
        return False
    return not os.path.exists(word)  # A file may have a name such as IMG_0001.JPG.
