"""What each command calls. Each imports only what it needs, so that it starts soon."""

from argparse import Namespace

import detlib


def train(arguments: Namespace) -> None:
    cfg = detlib.engine.load_config(arguments.config_file, arguments.overrides)
    detlib.engine.train(cfg, arguments.skip_test)


def test(arguments: Namespace) -> None:
    detlib.engine.test(arguments.ckpt, arguments.config_file, arguments.overrides)


def predict(arguments: Namespace) -> None:
    from detlib.inference.to_folder import predict_files

    predictor = detlib.Predictor(arguments.ckpt, arguments.config_file, arguments.overrides)
    predict_files(predictor, arguments.input, arguments.output, arguments.min_score)


def check_data(arguments: Namespace) -> None:
    from detlib.engine.data_check import check_data

    cfg = detlib.engine.load_config(arguments.config_file, arguments.overrides)
    if paths := arguments.datasets:
        cfg.set_values({"DATASETS.TRAIN": paths[:1], "DATASETS.TEST": paths[1:]})
    check_data(cfg, arguments.output, arguments.samples)


def calibrate(arguments: Namespace) -> None:
    from detlib.export import calibrate

    calibrate(
        arguments.ckpt,
        arguments.output,
        arguments.config_file,
        arguments.overrides,
        arguments.images,
    )


def export(arguments: Namespace) -> None:
    from detlib.export import export

    export(
        arguments.ckpt,
        arguments.format,
        arguments.output,
        arguments.config_file,
        arguments.overrides,
        batch=arguments.batch,
        size=arguments.size,
    )


def benchmark(arguments: Namespace) -> None:
    from detlib.benchmark import Options, run_benchmark

    cfg = detlib.engine.load_config(arguments.config_file, arguments.overrides)
    run_benchmark(cfg, Options(**{key: getattr(arguments, key) for key in Options._fields}))


def demo(arguments: Namespace) -> None:
    from detlib.demo import run_demo

    run_demo(arguments.output, tuple(arguments.overrides))


def zoo(arguments: Namespace) -> None:
    from detlib.pretrained.zoo import listing

    print(listing())
