"""Training steps and batches for tests of graphs."""

import torch

from detlib import precision
from detlib.engine.step import TrainStep
from detlib.modeling import build_detection_model
from detlib.solver import make_lr_scheduler, make_optimizer

from helpers import DEVICE, changed, training_batches

# On a GPU, atomics and cuDNN's choice of algorithm move the last digits.
TOLERANCE = {"rtol": 2e-2, "atol": 2e-3} if DEVICE.type == "cuda" else {"rtol": 1e-4, "atol": 1e-5}


def make_step(cfg, dtype="float32_ieee", passes=1):
    torch.manual_seed(0)
    model = build_detection_model(cfg).to(DEVICE)
    optimizer = make_optimizer(cfg, model)
    for group in optimizer.param_groups:  # as it already is on a GPU
        group["lr"] = torch.as_tensor(group["lr"], device=DEVICE)
    strategy = precision.build(dtype, DEVICE)
    cfg = changed(cfg, {"SOLVER.ACCUMULATE_STEPS": passes})
    step = TrainStep(cfg, strategy.prepare(model, optimizer), strategy)
    return step, make_lr_scheduler(cfg, optimizer)


def two_shapes(cfg):
    """Batches of two shapes in turn, with the number of objects varying as well."""
    small, large = (
        training_batches(changed(cfg, {"INPUT.MIN_SIZE_TRAIN": size}), 5, DEVICE, bucketed=True)
        for size in (48, 80)
    )
    batches = [batch for pair in zip(small, large, strict=True) for batch in pair]
    batches[-1][1].valid.fill_(False)
    return batches
