"""Hooks and swaps reach every layer, and the norms and transformers that a backbone may use."""

from pathlib import Path

import pytest
import torch
import torchvision
from torch import nn

from detlib import Predictor, engine
from detlib.checkpoint import load_weights
from detlib.config import load_config
from detlib.config.weights import read_weights
from detlib.errors import DetlibError
from detlib.modeling import Conv2d, FrozenBatchNorm2d, build_detection_model
from detlib.modeling.backbone.fpn import FPN
from detlib.modeling.backbone.simple_pyramid import SimplePyramid
from detlib.modeling.layers import Linear
from detlib.solver import make_optimizer

from families import family_values
from helpers import DEVICE, changed, saved, training_batches
from steps import make_step

WEIGHTED = (nn.Conv2d, nn.ConvTranspose2d, nn.Linear)


def results(model, batch):
    torch.manual_seed(1)
    losses = model.train()(*batch)
    with torch.no_grad():
        return losses, model.eval()(batch[0]).scores


@pytest.mark.parametrize("name", ["masks_and_keypoints", "retinanet", "c4", "deformable"])
def test_a_hook_on_any_one_layer_is_called_and_changes_nothing(cfg, name, shapes, tmp_path):
    cfg = changed(cfg, family_values(name, shapes, tmp_path))
    model, (batch,) = build_detection_model(cfg), training_batches(cfg, 1)
    expected = results(model, batch)
    for key, layer in model.named_modules():
        if isinstance(layer, WEIGHTED):
            seen = []
            with layer.register_forward_hook(lambda *call, seen=seen: seen.append(call)):
                actual = results(model, batch)
            assert len(seen) >= 2, key
            torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-3)
            if type(layer) is Conv2d:  # The hook sees the convolution alone, before norm and ReLU.
                _, (x,), y = seen[-1]
                torch.testing.assert_close(y, nn.Conv2d.forward(layer, x))


@pytest.mark.parametrize("name", ["masks_and_keypoints", "retinanet", "xconv_gn"])
def test_every_layer_can_be_swapped_for_torchs_own(cfg, name, shapes, tmp_path):
    cfg = changed(cfg, family_values(name, shapes, tmp_path))
    model, (batch,) = build_detection_model(cfg), training_batches(cfg, 1)
    expected = results(model, batch)[1]
    for key, layer in list(model.named_modules()):
        if isinstance(layer, Conv2d):
            layout = layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.groups
            new = nn.Conv2d(layer.in_channels, layer.out_channels, *layout, layer.bias is not None)
        elif isinstance(layer, Linear):
            new = nn.Linear(layer.in_features, layer.out_features, layer.bias is not None)
        elif isinstance(layer, FrozenBatchNorm2d):
            new = nn.BatchNorm2d(len(layer.weight), eps=1e-12)
        else:
            continue
        new.load_state_dict(layer.state_dict(), strict=False)
        model.set_submodule(key, new)
    with torch.no_grad():
        torch.testing.assert_close(model.eval()(batch[0]).scores, expected, atol=1e-4, rtol=0)


def test_a_hook_is_called_on_every_step_even_after_a_capture(cfg, graphs):
    (step, _), seen = make_step(cfg), []
    (batch,) = training_batches(cfg, 1, DEVICE, bucketed=True)
    for _ in range(4):
        step(*batch)
    with step.model.backbone.fpn.fpn_inner1.register_forward_hook(lambda *_: seen.append(1)):
        for _ in range(3):
            step(*batch)
    step(*batch)
    assert (len(seen), step.gradients.replays) == (3, 2)


@pytest.mark.parametrize(
    ("body", "norm", "kinds"),
    [
        ("R-14-FPN", "frozen", {"FrozenBatchNorm2d"}),
        ("R-14-FPN", "batch", {"FrozenBatchNorm2d", "BatchNorm2d"}),
        ("R-14-FPN", "group", {"GroupNorm"}),
        ("timm/resnet10t", "batch", {"FrozenNormAct", "TrainedNormAct"}),
        ("timm/resnet10t", "group", {"GroupNormAct"}),
    ],
)
def test_the_norm_key(cfg, body, norm, kinds):
    values = {"CONV_BODY": body, "NORM": norm, "FREEZE_CONV_BODY_AT": 2}
    values = {f"MODEL.BACKBONE.{key}": value for key, value in values.items()}
    cfg = changed(cfg, values | {"MODEL.GROUP_NORM.NUM_GROUPS": 2, "SOLVER.MAX_ITER": 2})
    engine.train(changed(cfg, {"DTYPE": "bfloat16"}), skip_test=True)
    model = Predictor(Path(cfg.OUTPUT_DIR, "model_final.pth")).model
    assert {type(x).__name__ for x in model.backbone.modules() if "Norm" in str(type(x))} == kinds
    means = [x for key, x in saved(cfg.OUTPUT_DIR)["model"].items() if key.endswith("_mean")]
    assert any(mean.any() for mean in means) == (norm == "batch")


def test_trained_norms_give_the_same_result_when_frozen(cfg, shapes):
    engine.train(changed(cfg, {"MODEL.BACKBONE.NORM": "batch"}), skip_test=True)
    contents = saved(cfg.OUTPUT_DIR)
    contents["model"]["backbone.body.stem.bn1.running_var"].fill_(2e-5)
    contents["model"]["backbone.body.stem.bn1.weight"].fill_(0.004)
    torch.save(contents, "small.pth")
    trained, frozen = (
        Predictor("small.pth", overrides=["MODEL.BACKBONE.NORM", norm])(shapes.parent / "train")[0]
        for norm in ("batch", "frozen")
    )
    torch.testing.assert_close(frozen.scores, trained.scores, atol=1e-4, rtol=0)


def test_the_backbones_rate_is_scaled_and_the_pyramids_is_not(cfg):
    cfg = changed(cfg, {"SOLVER.BACKBONE_LR_FACTOR": 0.1, "MODEL.BACKBONE.NORM": "batch"})
    groups = make_optimizer(cfg, build_detection_model(cfg)).param_groups
    rates = {name: group["lr"] for group in groups for name in group["param_names"]}
    names = ["body.stem.conv1.weight", "body.stem.bn1.bias", "fpn.fpn_inner1.weight"]
    assert [rates[f"backbone.{name}"] for name in names] == pytest.approx([0.001, 0.002, 0.01])
    assert groups[0]["lr"] == 0.01


def test_dinov2_gives_the_simple_pyramid_its_own_final_features(cfg):
    timm = pytest.importorskip("timm")
    name = "vit_small_patch14_dinov2"
    source = timm.create_model(name, dynamic_img_size=True).eval()
    nn.init.normal_(source.norm.weight)
    torch.save(source.state_dict(), "dino.pth")
    values = {"MODEL.BACKBONE.CONV_BODY": f"timm/{name}", "MODEL.WEIGHT": "dino.pth"}
    engine.train(changed(cfg, values | {"SOLVER.MAX_ITER": 1, "SOLVER.BASE_LR": 0}), skip_test=True)
    backbone = Predictor(Path(cfg.OUTPUT_DIR, "model_final.pth")).model.backbone
    image = torch.randn(1, 3, 64, 96)
    assert [x.size(3) for x in backbone(image)] == [24, 12, 6, 3, 2]
    tokens = source.forward_features(nn.functional.interpolate(image, (56, 84), mode="bilinear"))
    ours = backbone.body(image)[0].flatten(2).transpose(1, 2)
    torch.testing.assert_close(ours, tokens[:, 1:], atol=1e-3, rtol=1e-3)


def test_a_vit_checkpoint_that_does_not_name_its_pyramid_has_an_fpn(cfg):
    cfg = changed(cfg, {"MODEL.BACKBONE.CONV_BODY": "timm/test_vit", "SOLVER.MAX_ITER": 1})
    assert isinstance(build_detection_model(cfg).backbone.fpn, SimplePyramid)
    engine.train(changed(cfg, {"MODEL.BACKBONE.PYRAMID": "fpn"}), skip_test=True)
    contents = saved(cfg.OUTPUT_DIR) | {"format_version": 1}
    del contents["config"]["MODEL"]["BACKBONE"]["PYRAMID"]
    torch.save(contents, Path(cfg.OUTPUT_DIR, "model_final.pth"))
    engine.train(changed(cfg, {"SOLVER.MAX_ITER": 2}), skip_test=True)
    assert isinstance(Predictor(Path(cfg.OUTPUT_DIR, "model_final.pth")).model.backbone.fpn, FPN)


@pytest.mark.parametrize("name", ["maxvit_pico_rw_256", "hiera_tiny_224", "mixer_s32_224"])
def test_a_timm_model_that_cannot_serve_says_so(cfg, name):
    with pytest.raises(DetlibError, match=name):
        build_detection_model(changed(cfg, {"MODEL.BACKBONE.CONV_BODY": f"timm/{name}"}))


@pytest.mark.parametrize("depth", [18, 34])
def test_the_shallow_resnets_are_torchvisions(depth):
    theirs = getattr(torchvision.models, f"resnet{depth}")()
    theirs(torch.randn(2, 3, 32, 32))  # This moves the statistics of its norms.
    torch.save(theirs.eval().state_dict(), "body.pth")
    values = ["MODEL.BACKBONE.CONV_BODY", f"R-{depth}-FPN", "MODEL.WEIGHT", "body.pth"]
    model = build_detection_model(load_config("finetune_cpu.yaml", values))
    load_weights(model, read_weights("body.pth"), complete=False)
    x = torch.randn(1, 3, 64, 96)
    expected = torch.nn.Sequential(*list(theirs.children())[:-2])(x)
    torch.testing.assert_close(model.backbone.body(x)[-1], expected, atol=1e-3, rtol=1e-4)
