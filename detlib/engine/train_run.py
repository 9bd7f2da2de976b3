"""Setting up a training run, from a config to tested weights."""

import contextlib
import logging
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from detlib import __version__, distributed
from detlib.checkpoint import DetectronCheckpointer
from detlib.config import Config
from detlib.config.catalog import dataset_entries
from detlib.config.limits import keep_as_trained
from detlib.config.resolver import checked
from detlib.config.weights import read_weights
from detlib.data import settle
from detlib.data.augmentation import Augmentation
from detlib.data.build import training_loader
from detlib.data.from_config import check_trainable, open_splits, record_training_data, with_classes
from detlib.data.record import overlap_note
from detlib.engine.hooks import (
    Checkpoints,
    EarlyStopping,
    Hook,
    Progress,
    Validation,
    WeightAverage,
)
from detlib.engine.loop import train_to_the_end
from detlib.engine.run import Run
from detlib.engine.run_folder import best_weights, checkpoint_to_resume, claimed, write_records
from detlib.engine.same_run import check_same_data, check_same_run
from detlib.engine.step import TrainStep
from detlib.engine.tester import Scores, Tester, as_expected
from detlib.errors import DetlibError
from detlib.inference.loading import choose_strategy, report_precision, weights_source
from detlib.modeling import build_detection_model
from detlib.precision import Strategy
from detlib.pretrained.containers import identity_of
from detlib.pretrained.run_weights import BEST, best_of_run
from detlib.pretrained.weights_file import WeightsFile
from detlib.solver import make_lr_scheduler, make_optimizer
from detlib.utils.devices import resolve_device, seed_device

logger = logging.getLogger(__name__)


def train(
    cfg: Config,
    skip_test: bool = False,
    *,
    hooks: Sequence[Hook] = (),
    augment: Augmentation = None,
) -> Scores:
    """What `detlib train` does: start or resume the run in OUTPUT_DIR, then test it.

    `augment` is applied to each training image and its BoxList, before the config's own
    transforms. Returns the metrics by dataset name.
    """
    for hook in hooks:
        if not isinstance(hook, Hook):
            raise DetlibError(f"A hook must be an instance of detlib.engine.Hook, not {hook!r}.")
    cfg = checked(cfg.clone())  # A clone reads the files as they are now.
    with distributed.launched(resolve_device(cfg.MODEL.DEVICE)), contextlib.ExitStack() as stack:
        resumed = checkpoint_to_resume(cfg)
        if len(set(distributed.all_gather(resumed and resumed.entries.get("iteration")))) > 1:
            raise DetlibError(
                "The machines see different checkpoints. Put OUTPUT_DIR on a disk that they share."
            )
        strategy = choose_strategy(cfg, resumed)
        strategy.check_trains()
        cfg.DTYPE = strategy.name
        validates = not skip_test or cfg.SOLVER.TEST_PERIOD > 0 or cfg.SOLVER.VALIDATIONS > 0
        validates = validates and bool(dataset_entries(cfg, is_train=False))
        best = best_weights(cfg)
        earlier = resumed or best
        cfg, train_sets = _settle_with_data(cfg, resumed, earlier, validates)

        if distributed.is_main_process():
            stack.enter_context(claimed(Path(cfg.OUTPUT_DIR)))
        if earlier:
            check_same_run(cfg, earlier)
        step, checkpointer, extras = _prepare_model(cfg, strategy, resumed)
        loader = training_loader(
            cfg,
            train_sets,
            extras.get("iteration", 0),
            passes=step.passes,
            bucketed=step.uses_graphs,
            shard=distributed.shard(),
            augment=augment,
        )
        _describe(cfg, train_sets)

        progress, validation = Progress(cfg, strategy.device), None
        if validates:
            validation = Validation(Tester(cfg, step.model), progress, best)
        else:
            report_precision(cfg, strategy)
        all_hooks = _all_hooks(cfg, progress, hooks, validation)
        run = Run(step, checkpointer, loader.dataset, all_hooks, extras)
        del resumed, best, earlier, extras  # Their tensors are no longer needed.

        stack.callback(run.notify, "after_train")
        train_to_the_end(run, loader)
        scores = _last_validation(run, validation, skip_test) if validation else {}
        if validation and scores and validation.tester.threshold is not None:
            checkpointer.record_threshold("model_final", validation.tester.threshold)
        _name_the_weights(Path(cfg.OUTPUT_DIR), validation)
        return {} if skip_test else as_expected(cfg, scores)


def _last_validation(run: Run, validation: Validation, skip_test: bool) -> Scores:
    if skip_test:
        return validation.validate(run, None)
    final = Path(run.cfg.OUTPUT_DIR, "model_final.pth")
    if run.is_main:
        validation.tester.trained.source = weights_source(final, identity_of(final))
    return validation.validate(run, final.parent)


def _name_the_weights(folder: Path, validation: Validation | None) -> None:
    if not distributed.is_main_process():
        return
    chosen = best_of_run(folder).absolute()
    if chosen.name == BEST and validation is not None:
        notes = "".join(map(overlap_note, validation.tester.sources.values()))
        logger.info(
            "The best weights, with a score of %.4f, are %s%s", validation.best, chosen, notes
        )
    else:
        logger.info("The weights to use are %s", chosen)
    logger.info("--ckpt %s selects them", shlex.quote(str(folder.absolute())))


def _settle_with_data(
    cfg: Config, resumed: WeightsFile | None, earlier: WeightsFile | None, validates: bool
) -> tuple[Config, list[Any]]:
    """Everything that can be wrong with the data shows now, and not after hours of training."""
    if cfg.SOLVER.PATIENCE and not validates:
        raise DetlibError("SOLVER.PATIENCE needs DATASETS.TEST or DATASETS.HOLD_OUT to judge by.")
    if earlier:
        cfg.sources.recorded = earlier.data
        keep_as_trained(cfg, earlier.config)
    groups = open_splits(cfg, [True, False] if validates else [True])
    record_training_data(cfg, groups[0], groups[1] if validates else ())
    if earlier:
        check_same_data(cfg, earlier)
    cfg = settle(cfg, resumed)
    check_trainable(cfg, groups[0])
    for datasets in groups:
        for dataset in datasets:
            with_classes(cfg, dataset)
    return cfg, groups[0]


def _all_hooks(
    cfg: Config, progress: Progress, own: Sequence[Hook], validation: Validation | None
) -> list[Hook]:
    """A user's hooks come before the checkpoint, so that it holds their state after the step."""
    hooks: list[Hook] = [progress]
    if cfg.SOLVER.EMA_DECAY:
        hooks.append(WeightAverage(cfg.SOLVER.EMA_DECAY))
    if cfg.SOLVER.PATIENCE:
        hooks.append(EarlyStopping(cfg.SOLVER.PATIENCE))
    hooks += [*own, Checkpoints(cfg.SOLVER.CHECKPOINT_PERIOD)]
    if validation is not None:
        hooks.append(validation)
    return hooks


def _prepare_model(
    cfg: Config, strategy: Strategy, resumed: WeightsFile | None
) -> tuple[TrainStep, DetectronCheckpointer, dict[str, Any]]:
    """Also returns the extras of the checkpoint that was resumed."""
    folder, main = Path(cfg.OUTPUT_DIR), distributed.is_main_process()
    logger.info(
        "detlib %s with torch %s, training in %s", __version__, torch.__version__, folder.absolute()
    )
    seed_device(strategy.device, cfg.SEED)
    model = build_detection_model(cfg).to(strategy.device)
    optimizer = make_optimizer(cfg, model)
    scheduler = make_lr_scheduler(cfg, optimizer)
    checkpointer = DetectronCheckpointer(cfg, model, optimizer, scheduler, folder, main, strategy)
    extras = {}
    if resumed:
        extras = checkpointer.resume(resumed)
        start = extras.get("iteration", 0)
        logger.info("Resuming at iteration %d of %d", start, cfg.SOLVER.MAX_ITER)
    elif cfg.MODEL.WEIGHT:
        checkpointer.start_from(read_weights(cfg.MODEL.WEIGHT, cfg))
    else:
        logger.info("MODEL.WEIGHT is empty: training from random weights")
    distributed.copy_from_main(model.state_dict().values())
    model = strategy.prepare(model, optimizer)
    checkpointer.restore_precision()
    return TrainStep(cfg, model, strategy), checkpointer, extras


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
        write_records(cfg, train_sets)
