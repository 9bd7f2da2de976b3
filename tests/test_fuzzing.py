"""Whatever a reader is given, it gives a result or a DetlibError.

For a long run: DETLIB_FUZZ_ROUNDS=20000 pytest tests/test_fuzzing.py
"""

import contextlib
import copy
import json
import os
import pickle
import random
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from PIL import Image

from detlib import engine
from detlib.checkpoint import DetectronCheckpointer
from detlib.config import default_config, resolve
from detlib.config.weights import read_weights
from detlib.data import COCODataset, PascalVOCDataset
from detlib.data.from_config import open_datasets
from detlib.data.record import identity_of
from detlib.errors import DetlibError
from detlib.evaluation import evaluate
from detlib.inference.loading import find_trained
from detlib.modeling import build_detection_model
from detlib.solver import make_lr_scheduler, make_optimizer
from detlib.structures import pack_targets
from detlib.utils.nested import to_plain

from every_format import WRITERS

ROUNDS = int(os.environ.get("DETLIB_FUZZ_ROUNDS", 100))
ODD_VALUES = [
    None, True, 0, -1, 1, 7, 2**31, 2**63, 10**30, 0.5, -0.0, 1e30, 1e-30, float("inf"),
    float("nan"), "", " ", "0", "-3", "x", "\0", "\u732b", "a/../b", "x" * 5000, [], [[]],
    [None], [0] * 7, [1e9] * 6, ["a", "b"], [[1, 2, 3, 4, 5, 6]], {},
    {"size": [64, 96], "counts": "0"}, {1: 2},
]  # fmt: skip


def places(node):
    if isinstance(node, dict | list):
        for key in list(node) if isinstance(node, dict) else range(len(node)):
            yield node, key
            yield from places(node[key])


def with_odd_values(contents, rng):
    """A copy with up to three entries replaced or removed."""
    contents = copy.deepcopy(contents)
    for _ in range(rng.randint(1, 3)):
        node, key = rng.choice(list(places(contents)))
        if rng.random() < 0.2:
            del node[key]
        else:
            node[key] = copy.deepcopy(rng.choice(ODD_VALUES))
    return contents


def with_odd_bytes(data, rng):
    """In one case out of four, a few bytes are replaced, dropped or repeated."""
    if rng.random() > 0.25:
        return data
    start, other = rng.randrange(len(data)), rng.randrange(len(data))
    middle = rng.choice([b"", rng.randbytes(2), data[other : other + 9]])
    return data[:start] + middle + data[start + rng.choice([0, 1, 2, 50, len(data)]) :]


def fuzz(attempt, rounds=ROUNDS):
    """Some inputs must be taken and some refused, or the reader is not being reached."""
    refused = 0
    for seed in range(rounds):
        try:
            attempt(random.Random(seed))
        except DetlibError as error:
            refused += 1
            message = str(error)
            assert len(message.encode()) < 30_000, seed
        except Exception as error:
            raise AssertionError(f"Seed {seed} crashes.") from error
    assert 0 < refused < rounds


def use(dataset):
    identity_of(dataset)
    for index in range(len(dataset)):
        pack_targets([dataset[index][1]])
    evaluate(default_config(), dataset, {0: {"bbox": [], "segm": [], "keypoints": []}})


@pytest.mark.parametrize(
    ("kind", "file"),
    [
        ("yolo", "data.yaml"),
        ("yolo", "labels/b.txt"),
        ("labelme", "b.json"),
        ("lvis", "_annotations.coco.json"),
        ("masks", "masks/b.png"),
    ],
)
def test_folders(kind, file):
    WRITERS[kind]("set")
    path = Path("set", file)
    clean = path.read_bytes()

    def edited(rng):
        if path.suffix == ".json":
            contents = json.loads(clean)
            for shape in contents.get("shapes", ()):
                kinds = ["polygon"] * 5 + ["circle", "rectangle", "mask"]
                shape |= {"shape_type": rng.choice(kinds), "group_id": 1, "mask": "AAAA"}
            return json.dumps(with_odd_values(contents, rng)).encode()
        if path.suffix == ".yaml":
            contents = yaml.safe_load(clean) | {"path": ".", "val": ["images"], "nc": 2}
            contents |= rng.choice([{}, {"kpt_shape": [4, 2], "flip_idx": [1, 0, 2, 3]}])
            return yaml.safe_dump(with_odd_values(contents, rng)).encode()
        if path.suffix == ".txt":
            rows = with_odd_values([line.split() for line in clean.decode().splitlines()], rng)
            lines = (" ".join(map(str, x)) if isinstance(x, list) else str(x) for x in rows)
            return "\n".join(lines).encode()
        return clean

    def attempt(rng):
        path.write_bytes(with_odd_bytes(edited(rng) or b" ", rng))
        use(open_datasets(engine.load_config(None, ["DATASETS.TRAIN", "set"]), True)[0])

    fuzz(attempt, ROUNDS // 2)


def test_coco():
    Image.new("RGB", (96, 64)).save("a.png")
    row = {"id": 1, "image_id": 1, "category_id": 1, "bbox": [2, 3, 20, 9], "area": 9, "iscrowd": 0}
    masks = [[[2, 3, 22, 3, 22, 12]], {"size": [64, 96], "counts": [200, 9, 5935]}]
    masks.append({"size": [64, 96], "counts": "X69_i5"})
    rows = [row | {"segmentation": mask, "keypoints": [4, 5, 2, 0, 0, 0]} for mask in masks]
    contents = {
        "images": [{"id": 1, "file_name": "a.png", "width": 96, "height": 64}],
        "annotations": [*rows, row | {"ignore": 0, "attributes": {"rotation": 30}}],
        "categories": [{"id": 1, "name": "a", "keypoints": ["left", "right"]}],
    }

    def attempt(rng):
        text = json.dumps(with_odd_values(contents, rng)).replace("Infinity", "1e999")
        Path("a.json").write_bytes(with_odd_bytes(text.encode(), rng))
        use(COCODataset("a.json"))

    fuzz(attempt)


def test_voc():
    Image.new("RGB", (96, 64)).save("a.png")
    words = re.split(
        r"([<>\"/])",
        '<?xml version="1.0" encoding="utf-8"?><annotation><filename>a.png</filename><size><width>'
        "96</width><height>64</height></size><object><name>cat</name><difficult>0</difficult>"
        "<bndbox><xmin>2</xmin><ymin>3</ymin><xmax>20</xmax><ymax>30</ymax></bndbox></object>"
        "</annotation>",
    )

    def attempt(rng):
        old, new = rng.choice([word for word in words if word.isalnum()]), rng.choice(ODD_VALUES)
        text = "".join(str(new) if word == old else word for word in words)
        Path("a.xml").write_bytes(with_odd_bytes(text.encode(), rng))
        use(PascalVOCDataset("."))

    fuzz(attempt)


def test_config(cfg):
    contents = json.loads(json.dumps(to_plain(cfg)))

    def attempt(rng):
        section = {key: contents[key] for key in rng.sample(sorted(contents), 4)}
        text = yaml.dump(with_odd_values(section, rng), Dumper=yaml.CSafeDumper)
        Path("a.yaml").write_bytes(with_odd_bytes(text.encode(), rng))
        resolve(engine.load_config("a.yaml"))

    fuzz(attempt, ROUNDS // 2)


def test_checkpoint(checkpoint):
    whole = torch.load(checkpoint, weights_only=True)
    cfg = find_trained(checkpoint)[0]
    model = build_detection_model(cfg)
    bulky = {"model": whole.pop("model"), "optimizer": whole.pop("optimizer")}

    def attempt(rng):
        contents = bulky | whole
        if rng.random() < 0.5:  # The config has most of the entries, and would get most changes.
            contents = {"config": whole["config"]} | bulky
            contents |= with_odd_values({k: v for k, v in whole.items() if k != "config"}, rng)
        else:
            key = rng.choice(["config", *bulky])
            contents |= with_odd_values({key: contents[key], "iteration": 1, "x": 1, "y": 1}, rng)
        torch.save(contents, "a.pth")
        Path("a.pth").write_bytes(with_odd_bytes(Path("a.pth").read_bytes(), rng))
        own, weights = find_trained("a.pth")
        resolve(own, weights)
        optimizer = make_optimizer(cfg, model)
        DetectronCheckpointer(cfg, model, optimizer, make_lr_scheduler(cfg, optimizer)).resume(
            weights
        )

    fuzz(attempt, ROUNDS // 5)


def test_caffe2():
    blobs = {"conv1_w": np.ones((2, 3), np.float32), "res2_0_branch2a_bn_s": np.ones(2), "lr": 0.1}

    def attempt(rng):
        contents = {"blobs": blobs, "cfg": "text", "a": 1, "b": 2}
        data = pickle.dumps(with_odd_values(contents, rng), rng.choice([0, 2, 4]))
        for _ in range(3):
            with contextlib.suppress(ValueError):  # Nothing is left to change.
                data = with_odd_bytes(data, rng)
        Path("a.pkl").write_bytes(data)
        read_weights("a.pkl")

    fuzz(attempt)


@pytest.mark.parametrize(
    "edit",
    [
        lambda contents: contents.pop("config"),
        lambda contents: contents.update(classes=None),
        lambda contents: contents.update(format_version="1"),
        lambda contents: contents["model"].update({7: torch.zeros(1)}),
    ],
)
def test_an_unsound_checkpoint_is_named(checkpoint, edit):
    contents = torch.load(checkpoint, weights_only=True)
    edit(contents)
    torch.save(contents, "a.pth")
    with pytest.raises(DetlibError, match="a.pth is not a sound"):
        read_weights("a.pth")


def test_a_zeroed_block_in_a_checkpoint_is_refused(checkpoint):
    data = bytearray(checkpoint.read_bytes())
    weights = torch.load(checkpoint, weights_only=True)["model"]
    start = data.index(max(weights.values(), key=torch.numel).contiguous().numpy().tobytes()[:16])
    data[start : start + 4096] = bytes(4096)
    Path("a.pth").write_bytes(data)
    with pytest.raises(DetlibError, match="a.pth is damaged.*checksum"):
        read_weights("a.pth")
