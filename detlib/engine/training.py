"""A whole training run, from a config to tested weights."""

import contextlib
import functools
import logging
from pathlib import Path
from typing import Any

import torch

from detlib import __version__, distributed
from detlib.checkpoint import DetectronCheckpointer, last_checkpoint
from detlib.config import Config, resolve
from detlib.config.resolver import checked, resolve_device
from detlib.config.weights import WeightsFile, read_weights
from detlib.data.build import check_trainable, open_datasets, training_loader, with_classes
from detlib.engine.inference import final_test, test_datasets
from detlib.engine.run_folder import check_same_run, claimed
from detlib.engine.setup import TrainedModel, choose_strategy, report_precision
from detlib.engine.steps import TrainStep, uses_graphs
from detlib.engine.trainer import Trainer, seed_device
from detlib.errors import DetlibError
from detlib.files import write_json, write_text
from detlib.modeling import build_detection_model
from detlib.precision import Strategy
from detlib.solver import make_lr_scheduler, make_optimizer

logger = logging.getLogger(__name__)


def train(cfg: Config, skip_test: bool = False) -> dict[str, dict[str, Any]]:
    """What `detlib train` does: start or resume the run in OUTPUT_DIR, then test it.

    Returns the metrics by dataset name.
    """
    cfg = checked(cfg)
    with distributed.launched(resolve_device(cfg.MODEL.DEVICE)):
        return _train_and_test(cfg, skip_test)


def _train_and_test(cfg: Config, skip_test: bool) -> dict[str, dict[str, Any]]:
    latest = last_checkpoint(cfg.OUTPUT_DIR)
    resumed = read_weights(latest) if latest else None
    if len(set(distributed.all_gather(resumed and resumed.entries.get("iteration")))) > 1:
        raise DetlibError(
            "The machines see different checkpoints. Put OUTPUT_DIR on a disk that they share."
        )
    strategy = choose_strategy(cfg, resumed)
    cfg.DTYPE = strategy.name
    # Everything that can be wrong with the data shows now, not after hours of training.
    train_sets = open_datasets(cfg, is_train=True)
    check_trainable(cfg, train_sets)
    tests = not skip_test or cfg.SOLVER.TEST_PERIOD > 0
    test_sets = open_datasets(cfg, is_train=False) if tests else []
    weights = resumed or (read_weights(cfg.MODEL.WEIGHT, cfg) if cfg.MODEL.WEIGHT else None)
    cfg = resolve(cfg, weights)
    for dataset in train_sets + test_sets:
        with_classes(cfg, dataset)

    with (
        claimed(Path(cfg.OUTPUT_DIR)) if distributed.is_main_process() else contextlib.nullcontext()
    ):
        if resumed:
            check_same_run(cfg, resumed)
        trained = _train(cfg, strategy, weights, resumed is not None, train_sets, test_sets)
        return final_test(trained, test_sets) if test_sets and not skip_test else {}


def _train(
    cfg: Config,
    strategy: Strategy,
    weights: WeightsFile | None,
    resuming: bool,
    train_sets: list[Any],
    test_sets: list[Any],
) -> TrainedModel:
    folder, main = Path(cfg.OUTPUT_DIR), distributed.is_main_process()
    logger.info(
        "detlib %s with torch %s, training in %s", __version__, torch.__version__, folder.absolute()
    )
    seed_device(strategy.device, cfg.SEED)
    model: Any = build_detection_model(cfg).to(strategy.device)
    optimizer = make_optimizer(cfg, model)
    scheduler = make_lr_scheduler(cfg, optimizer)
    checkpointer = DetectronCheckpointer(cfg, model, optimizer, scheduler, folder, main, strategy)
    if weights and resuming:
        checkpointer.resume(weights)
        logger.info("Resuming at iteration %d of %d", scheduler.last_epoch, cfg.SOLVER.MAX_ITER)
    elif weights:
        checkpointer.start_from(weights)
    else:
        logger.info("MODEL.WEIGHT is empty: training from random weights")
    if distributed.is_active():
        for tensor in model.state_dict().values():
            copy = tensor.contiguous()
            torch.distributed.broadcast(copy, 0)
            tensor.copy_(copy)
    model = strategy.prepare(model, optimizer)
    checkpointer.restore_precision()
    report_precision(cfg, model, strategy)

    passes, bucketed = cfg.SOLVER.ACCUMULATE_STEPS, uses_graphs(cfg, strategy)
    loader = training_loader(
        cfg,
        train_sets,
        scheduler.last_epoch,
        passes=passes,
        bucketed=bucketed,
        shard=distributed.shard(),
    )
    names = train_sets[0].classes
    logger.info("%d training images in %d classes", len(loader.dataset), len(names))
    if main:
        write_text(folder / "config.yml", cfg.dump(allow_unicode=True))
        ids = train_sets[0].category_ids
        write_json(folder / "labels.json", {i: names[label - 1] for label, i in ids.items()})

    trained = TrainedModel(cfg, strategy, model)
    validate = functools.partial(test_datasets, trained, test_sets, None) if test_sets else None
    step = TrainStep(cfg, model, strategy, passes)
    Trainer(cfg, step, loader, scheduler, checkpointer, validate).run()
    return trained
