import argparse
import functools
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torchvision

from detlib import Predictor, engine
from detlib.checkpoint import DetectronCheckpointer, load_weights
from detlib.config import resolve
from detlib.config.weights import read_weights
from detlib.errors import DetlibError
from detlib.modeling import build_detection_model
from detlib.structures import Images
from detlib.utils.nested import flatten

from helpers import ROOT, assert_identical, changed, saved, train

STANDARD = {
    "MODEL.RESNETS.STEM_OUT_CHANNELS": 64,
    "MODEL.RESNETS.WIDTH_PER_GROUP": 64,
    "MODEL.RESNETS.RES2_OUT_CHANNELS": 256,
    "MODEL.RESNETS.STRIDE_IN_1X1": True,
}


def resnet(blocks=(1, 1, 1, 1)):
    model = torchvision.models.ResNet(torchvision.models.resnet.Bottleneck, blocks).eval()
    for name, buffer in model.named_buffers():
        if name.startswith("bn1.running_var"):
            buffer.fill_(2e-5)  # so that a missing epsilon shows
    return model


@pytest.mark.parametrize("file", ["any.pth", "model.safetensors"])
@torch.no_grad()
def test_imagenet_weights_bring_their_conventions(cfg, file):
    source = resnet()
    (torch.save if file == "any.pth" else safetensors.torch.save_file)(source.state_dict(), file)
    cfg = changed(cfg, STANDARD | {"MODEL.WEIGHT": file})
    model = build_detection_model(cfg)
    DetectronCheckpointer(cfg, model).load(file)

    image = torch.randint(255, (1, 3, 64, 64), dtype=torch.uint8)
    ours = model.backbone.body(model.normalizer(Images(image, torch.tensor([[64, 64]]))))[-1]
    normalise = torchvision.transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    theirs = functools.reduce(
        lambda x, f: f(x), list(source.children())[:-2], normalise(image / 255)
    )
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-3)


def test_weights_that_need_other_conventions_than_the_model_has_are_refused(cfg):
    torch.save(resnet().state_dict(), "r.pth")
    cfg = changed(cfg, STANDARD)
    with pytest.raises(DetlibError, match="Set MODEL.WEIGHT to this file before"):
        DetectronCheckpointer(cfg, build_detection_model(cfg)).load("r.pth")


@pytest.mark.parametrize(
    ("blocks", "body", "complete", "message"),
    [
        ((1, 1, 1, 1), "R-14-FPN", True, "(?s)unfilled.*fpn_inner1.*trained detector"),
        ((1, 1, 1, 1), "R-50-FPN", False, "(?s)unfilled.*layer1.1.conv1"),
        ((1, 2, 1, 1), "R-14-FPN", False, "deeper backbone"),
    ],
)
def test_weights_for_another_model_are_refused(cfg, blocks, body, complete, message):
    torch.save(resnet(blocks).state_dict(), "r.pth")
    model = build_detection_model(changed(cfg, STANDARD | {"MODEL.BACKBONE.CONV_BODY": body}))
    with pytest.raises(DetlibError, match=message):
        load_weights(model, read_weights("r.pth"), complete=complete)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ({"encoder.weight": torch.ones(1)}, "No key"),
        ({"epoch": 3}, "holds no model weights"),
        ({"model": {}, "args": argparse.Namespace()}, "could run code"),
        ({"model": {"a": torch.ones(1)}, "format_version": 99}, "Upgrade detlib"),
    ],
)
def test_unusable_files_are_named(cfg, contents, message):
    torch.save(contents, "w.pth")
    with pytest.raises(DetlibError, match=message):
        load_weights(build_detection_model(cfg), read_weights("w.pth"), complete=False)


@pytest.mark.parametrize("kept", [0, 10, 30_000])
def test_a_cut_off_checkpoint_is_called_damaged(checkpoint, tmp_path, kept):
    (tmp_path / "w.pth").write_bytes(checkpoint.read_bytes()[:kept])
    with pytest.raises(DetlibError, match="w.pth is damaged"):
        read_weights("w.pth")


def test_upstreams_prefix_and_old_format(cfg, checkpoint):
    tensors = read_weights(checkpoint).tensors
    wrapped = {"model": {f"module.{key}": value for key, value in tensors.items()}}
    torch.save(wrapped, "old.pth", _use_new_zipfile_serialization=False)
    torch.testing.assert_close(read_weights("old.pth").tensors, tensors)

    whole = torch.arange(12).view(3, 4)
    views = {"part": whole[1:].T, "half": torch.nn.Parameter(whole.half()), "none": torch.zeros(0)}
    torch.save(views, "old.pth", _use_new_zipfile_serialization=False)
    assert_identical(read_weights("old.pth").tensors, views)
    Path("old.pth").write_bytes(Path("old.pth").read_bytes()[:-1])
    with pytest.raises(DetlibError, match="damaged"):
        read_weights("old.pth")
    torch.save(views | {"x": argparse.Namespace()}, "old.pth", _use_new_zipfile_serialization=False)
    with pytest.raises(DetlibError, match="could run code"):
        read_weights("old.pth")


def test_without_data_the_classes_come_from_the_checkpoint(cfg, checkpoint):
    values = {"DATASETS.TRAIN": "gone.json", "DATASETS.TEST": (), "MODEL.WEIGHT": checkpoint}
    assert resolve(changed(cfg, values)).MODEL.CLASS_NAMES == ("disc", "triangle", "star")


def test_a_format_1_checkpoint_opens_whole(shapes):
    """Version 0.1.0 wrote the file, after four steps on shapes. Never regenerate it."""
    path = Path(shutil.copy(ROOT / "tests" / "checkpoint" / "format_1.pt", "model_final.pth"))
    written = torch.load(path, weights_only=True)
    predictor = Predictor(path, device="cpu")
    assert (predictor.classes, predictor.strategy.name) == (("disc", "triangle", "star"), "float16")
    assert_identical(predictor.model.state_dict(), written["model"])

    Path("last_checkpoint").write_text(path.name)
    cfg = engine.load_config(None, base=flatten(written["config"]))
    values = {"DATASETS.TRAIN": shapes, "DTYPE": "auto", "SOLVER.MAX_ITER": 5}
    resumed = saved(train(cfg, values | {"SOLVER.BASE_LR": 0, "SOLVER.MOMENTUM": 0}))
    assert resumed["iteration"] == 5
    assert resumed["precision"] == written["precision"] | {"clean_steps": 5}
    assert_identical(resumed["model"], written["model"])
    assert_identical(resumed["optimizer"]["state"], written["optimizer"]["state"])
