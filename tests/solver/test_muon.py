"""Muon for the hidden layers, and AdamW for the rest."""

import copy
from collections import OrderedDict

import pytest
import torch
from torch import nn

from detlib.config import load_config
from detlib.modeling import build_detection_model
from detlib.precision.optimizers import guarded_step
from detlib.solver.muon import Muon, is_hidden_matrix, orthogonalisers

from helpers import DEVICE, assert_identical

pytestmark = pytest.mark.gpu


def textbook(matrix):
    x = matrix.double() / matrix.double().norm()
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x
    return x.float()


def small_model(layout=torch.channels_last):
    layers = OrderedDict(conv=nn.Conv2d(16, 96, 3), cls_score=nn.Linear(96, 5))
    return nn.Sequential(layers).to(DEVICE, memory_format=layout)


def give_gradients(model, seed, scale=1.0):
    generator = torch.Generator().manual_seed(seed)
    for weight in model.parameters():
        values = torch.randn(weight.shape, generator=generator) * scale
        weight.grad = torch.empty_like(weight).copy_(values)


@pytest.mark.parametrize("scale", [1e-4, 1, 1e4])
def test_the_iteration_on_the_small_matrix_equals_that_on_the_wide_one(scale):
    wide, tall = torch.randn(2, 64, 576), torch.randn(1, 64, 16)
    of_low_rank = torch.randn(3, 48, 2) @ torch.randn(3, 2, 300)
    stacks = [x.to(DEVICE) * scale for x in (wide, of_low_rank, tall)]
    for stack, mixing in zip(stacks, orthogonalisers(stacks), strict=True):
        expected = torch.stack([textbook(matrix) for matrix in stack])
        assert (mixing @ stack - expected).norm() < 0.005 * expected.norm()


@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
def test_two_steps_by_hand(layout):
    model = small_model(layout)
    other = copy.deepcopy(model)
    muon = Muon([{"params": list(model.named_parameters()), "weight_decay": 0.5}], lr=0.1)
    adamw = torch.optim.AdamW(list(other.parameters())[1:], 0.1, (0.9, 0.99), weight_decay=0.5)
    expected, momentum = model.conv.weight.detach().clone(), 0
    for seed in range(2):
        give_gradients(model, seed)
        give_gradients(other, seed)
        with torch.autocast(DEVICE.type, torch.bfloat16):  # A user's loop may leave it on.
            muon.step()
        adamw.step()
        gradient = other.conv.weight.grad
        momentum = 0.9 * momentum + 0.1 * gradient
        blocks = (0.9 * momentum + 0.1 * gradient).reshape(2, 48, 144)
        update = torch.stack([textbook(block) for block in blocks]).view(gradient.shape)
        expected = expected * 0.95 - 0.1 * 0.6 * 12 * update
    torch.testing.assert_close(model.conv.weight, expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(list(model.parameters())[1:], list(other.parameters())[1:])


def test_scaled_gradients_and_an_overflow_between_them_change_nothing():
    start, results = small_model(), []
    for scales in ([1.0, 1.0], [float("inf"), 1024.0, float("nan"), 2.0]):
        model, seed = copy.deepcopy(start), 0
        muon = Muon([{"params": list(model.named_parameters()), "weight_decay": 0.5}], lr=0.1)
        for scale in scales:
            give_gradients(model, seed, scale)
            divisor = torch.tensor(scale, device=DEVICE).nan_to_num(1, 1)
            seed += not guarded_step(muon, divisor, max_norm=10)
        assert seed == 2
        results.append(model.state_dict())
    assert_identical(*results)


def test_a_layer_with_no_gradient_stays_as_it_is():
    model = small_model()
    before = copy.deepcopy(model.state_dict())
    give_gradients(model, 0, scale=0)
    Muon(model.named_parameters(), lr=0.1).step()
    assert_identical(model.state_dict(), before)


@pytest.mark.parametrize("key", ["KEYPOINT_ON", "RETINANET_ON"])
def test_no_layer_whose_rows_are_classes_counts_as_hidden(key):
    name = "finetune_cpu.yaml" if key == "KEYPOINT_ON" else "retinanet_R-50-FPN_1x.yaml"
    values = [f"MODEL.{key}", True, "MODEL.ROI_KEYPOINT_HEAD.CONV_LAYERS", (16,)]
    values += ["MODEL.ROI_BOX_HEAD.NUM_CLASSES", 7, "MODEL.RETINANET.NUM_CLASSES", 7]
    model = build_detection_model(load_config(name, values))
    hidden = [x for name, x in model.named_parameters() if is_hidden_matrix(name, x)]
    assert len(hidden) > 30
    assert all(len(x) % 16 == 0 and x.size(1) != 17 for x in hidden)
