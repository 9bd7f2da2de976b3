"""A whole training run, from a config to tested weights."""

import contextlib
import logging
from pathlib import Path
from typing import Any

import torch

from detlib import __version__, distributed
from detlib.checkpoint import DetectronCheckpointer
from detlib.config import Config, resolve
from detlib.config.resolver import checked
from detlib.config.weights import read_weights
from detlib.data.build import training_loader
from detlib.data.from_config import check_trainable, open_splits, run_length, with_classes
from detlib.engine.loop import Trainer
from detlib.engine.progress import Progress
from detlib.engine.run_folder import check_same_run, checkpoint_to_resume, claimed
from detlib.engine.step import TrainStep
from detlib.engine.tester import Scores, Tester, as_expected
from detlib.engine.validation import Validation
from detlib.errors import DetlibError
from detlib.inference.loading import TrainedModel, choose_strategy, report_precision
from detlib.inference.step import uses_graphs
from detlib.modeling import build_detection_model
from detlib.precision import Strategy
from detlib.pretrained.weights_file import WeightsFile
from detlib.solver import make_lr_scheduler, make_optimizer
from detlib.utils.devices import resolve_device, seed_device
from detlib.utils.files import write_json, write_text

logger = logging.getLogger(__name__)


def train(cfg: Config, skip_test: bool = False) -> Scores:
    """What `detlib train` does: start or resume the run in OUTPUT_DIR, then test it.

    Returns the metrics by dataset name.
    """
    cfg = checked(cfg)
    with distributed.launched(resolve_device(cfg.MODEL.DEVICE)):
        resumed = checkpoint_to_resume(cfg)
        if len(set(distributed.all_gather(resumed and resumed.entries.get("iteration")))) > 1:
            raise DetlibError(
                "The machines see different checkpoints. Put OUTPUT_DIR on a disk that they share."
            )
        strategy = choose_strategy(cfg, resumed)
        cfg.DTYPE = strategy.name
        # Everything that can be wrong with the data shows now, not after hours of training.
        tests = not skip_test or cfg.SOLVER.TEST_PERIOD or cfg.SOLVER.VALIDATIONS
        train_sets, *others = open_splits(cfg, [True, False] if tests else [True])
        test_sets = others[0] if others else []
        cfg.SOLVER.MAX_ITER = run_length(cfg, sum(map(len, train_sets)))
        weights = resumed or (read_weights(cfg.MODEL.WEIGHT, cfg) if cfg.MODEL.WEIGHT else None)
        cfg = resolve(cfg, weights)
        check_trainable(cfg, train_sets)
        for dataset in train_sets + test_sets:
            with_classes(cfg, dataset)

        main = distributed.is_main_process()
        with claimed(Path(cfg.OUTPUT_DIR)) if main else contextlib.nullcontext():
            if resumed:
                check_same_run(cfg, resumed)
            elif (best := Path(cfg.OUTPUT_DIR, "model_best.pth")).is_file():
                check_same_run(cfg, read_weights(best))
            model, checkpointer = _prepare_model(cfg, strategy, weights, resumed is not None)
            trained = TrainedModel(cfg, strategy, model)
            return _run(trained, checkpointer, train_sets, test_sets, skip_test)


def _prepare_model(
    cfg: Config, strategy: Strategy, weights: WeightsFile | None, resuming: bool
) -> tuple[Any, DetectronCheckpointer]:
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
    distributed.copy_from_main(model.state_dict().values())
    model = strategy.prepare(model, optimizer)
    checkpointer.restore_precision()
    return model, checkpointer


def _run(
    trained: TrainedModel,
    checkpointer: DetectronCheckpointer,
    train_sets: list[Any],
    test_sets: list[Any],
    skip_test: bool,
) -> Scores:
    cfg, strategy, scheduler = trained.cfg, trained.strategy, checkpointer.scheduler
    passes, start = cfg.SOLVER.ACCUMULATE_STEPS, scheduler.last_epoch
    bucketed, shard = uses_graphs(cfg, strategy), distributed.shard()
    loader = training_loader(cfg, train_sets, start, passes=passes, bucketed=bucketed, shard=shard)
    _describe(cfg, train_sets)
    precision = report_precision(cfg, trained.model, strategy)
    with contextlib.closing(Progress(cfg, start, strategy.device)) as progress:
        validation = None
        if test_sets:
            tester = Tester(trained, test_sets, precision)
            validation = Validation(tester, checkpointer, progress.events)
        step = TrainStep(cfg, trained.model, strategy, passes)
        Trainer(cfg, step, loader, scheduler, checkpointer, progress, validation).run()
        if validation is None:
            return {}
        scores = validation.run(scheduler.last_epoch, None if skip_test else Path(cfg.OUTPUT_DIR))
    return {} if skip_test else as_expected(cfg, scores)


def _describe(cfg: Config, train_sets: list[Any]) -> None:
    solver, names, images = cfg.SOLVER, train_sets[0].classes, sum(map(len, train_sets))
    logger.info(
        "Training images: %d; classes: %d; steps: %d of %d images (%.1f epochs)",
        images,
        len(names),
        solver.MAX_ITER,
        solver.IMS_PER_BATCH,
        solver.MAX_ITER * solver.IMS_PER_BATCH / images,
    )
    if solver.DECAY == "steps" and min(solver.STEPS, default=0) >= solver.MAX_ITER:
        logger.warning("SOLVER.STEPS lie beyond SOLVER.MAX_ITER, so the rate will never fall.")
    if distributed.is_main_process():
        folder, ids = Path(cfg.OUTPUT_DIR), train_sets[0].category_ids
        write_text(folder / "config.yml", cfg.dump(allow_unicode=True))
        write_json(folder / "labels.json", {i: names[label - 1] for label, i in ids.items()})
