import re

import pytest
import torch
import yaml

from detlib.config import ModelCatalog, default_config, resolve
from detlib.config.catalog import dataset_names, locate_dataset
from detlib.config.files import shipped_configs
from detlib.engine import load_config
from detlib.errors import DetlibError
from detlib.utils.nested import flatten

from helpers import changed, read_json

TYPED = [
    ("SOLVER.BASE_LR", "1", 1.0),
    ("SOLVER.BASE_LR", "1e-4", 1e-4),
    ("SOLVER.BIAS_LR_FACTOR", "1.5", 1.5),
    ("SOLVER.MAX_ITER", "9e4", 90000),
    ("SOLVER.MAX_ITER", "010", 10),
    ("SOLVER.STEPS", "60_000, 8e4", (60000, 80000)),
    ("SOLVER.STEPS", "()", ()),
    ("MODEL.MASK_ON", "true", True),
    ("MODEL.CUDA_GRAPHS", "0", False),
    ("MODEL.WEIGHT", '""', ""),
    ("MODEL.WEIGHT", "None", ""),
    ("OUTPUT_DIR", "2024", "2024"),
    ("INPUT.MIN_SIZE_TRAIN", "800", (800,)),
    ("INPUT.PIXEL_STD", "[1e-4, 2, 3.5]", [1e-4, 2.0, 3.5]),
    ("DATASETS.TRAIN", "coco", ("coco",)),
    ("DATASETS.TRAIN", "(coco,)", ("coco",)),
    ("DATASETS.TRAIN", '("coco")', ("coco",)),
    ("DATASETS.TRAIN", "('a b.json', c.json::d)", ("a b.json", "c.json::d")),
    ("DATASETS.TRAIN", "my data, v2 (new)/a.json", ("my data, v2 (new)/a.json",)),
    ("DATASETS.TRAIN", r'("C:\new\train.json",)', (r"C:\new\train.json",)),
    ("MODEL.CLASS_NAMES", "(None, 007, 猫)", ("None", "007", "猫")),
    ("TEST.EXPECTED_RESULTS", "[['bbox', 'AP', [0.3, 1e-2]]]", [["bbox", "AP", [0.3, 0.01]]]),
]


@pytest.mark.parametrize("in_file", [False, True])
@pytest.mark.parametrize(("key", "text", "value"), TYPED)
def test_values_as_people_type_them(tmp_path, key, text, value, in_file):
    *sections, name = key.split(".")
    lines = [f"{'  ' * depth}{section}:" for depth, section in enumerate(sections)]
    lines.append(f"{'  ' * len(sections)}{name}: {text}  # a comment")
    (tmp_path / "c.yaml").write_text("\n".join(lines), "utf-8")
    cfg = load_config(tmp_path / "c.yaml") if in_file else load_config(None, [key, text])
    assert repr(flatten(cfg)[key]) == repr(value)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(tmp_path, encoding):
    text = (shipped_configs() / "demo_shapes.yaml").read_text().replace("\n", "\r\n")
    (tmp_path / "c.yaml").write_bytes(text.encode(encoding))
    assert load_config(tmp_path / "c.yaml") == load_config("demo_shapes.yaml")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["SOLVER.BASELR", "1"], "Did you mean SOLVER.BASE_LR"),
        (["MAX_ITER", "1"], "Did you mean SOLVER.MAX_ITER"),
        (["SOLVER.MAX_ITER", "1.5"], "whole number"),
        (["SOLVER.BASE_LR", "0,01"], "must be a number"),
        (["SOLVER.BASE_LR", "nan"], "must be a number"),
        (["MODEL.MASK_ON", "maybe"], "True or False"),
        (["SOLVER", "1"], "is a section"),
        (["SOLVER.MAX_ITER"], "KEY VALUE pairs"),
        (["SOLVER.IMS_PER_BATCH", "0"], "above 0"),
        (["SOLVER.ACCUMULATE_STEPS", "3"], "must be a multiple"),
        (["INPUT.PIXEL_MEAN", "1"], "needs 3 values"),
        (["SOLVER.WARMUP_METHOD", "cos", "SEED", "-1"], "2 problems"),
    ],
)
def test_mistakes_are_named(overrides, message):
    with pytest.raises(DetlibError, match=message):
        load_config(None, overrides)


@pytest.mark.parametrize(
    ("text", "message"),
    [("SEED: 1\nSEED: 2", "set twice"), ("- a", "KEY: value"), ("MODEL:\n\tMASK_ON: 1", "line 2")],
)
def test_bad_files_are_named(tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(DetlibError, match=f"(?s)c.yaml.*{message}"):
        load_config(tmp_path / "c.yaml")


def test_a_dumped_config_reads_back(cfg, tmp_path):
    cfg = resolve(changed(cfg, {"MODEL.CLASS_NAMES": ["a, b", "yes", "(c)", "1.0", "猫: 'x'"]}))
    (tmp_path / "c.yaml").write_text(cfg.dump(allow_unicode=True), "utf-8")
    assert load_config(tmp_path / "c.yaml") == cfg
    assert yaml.safe_load(cfg.dump())["MODEL"]["ROI_BOX_HEAD"]["NUM_CLASSES"] == 6


def test_resolving_fills_in_a_copy(cfg):
    resolved = resolve(cfg)
    assert resolved.MODEL.CLASS_NAMES == ("disc", "triangle", "star")
    assert resolved.DATALOADER.SIZE_DIVISIBILITY == 32
    assert resolved.is_frozen()
    assert resolve(resolved) == resolved != cfg
    assert resolve(default_config()).MODEL.ROI_BOX_HEAD.NUM_CLASSES == 81


def test_a_class_count_that_conflicts_with_the_data_gives_both_numbers(cfg):
    with pytest.raises(DetlibError, match="NUM_CLASSES is 3.*makes 4 with the background"):
        resolve(changed(cfg, {"MODEL.ROI_BOX_HEAD.NUM_CLASSES": 3}))


def test_a_missing_gpu_is_named(cfg):
    with pytest.raises(DetlibError, match=f"sees {torch.cuda.device_count()} GPUs"):
        resolve(changed(cfg, {"MODEL.DEVICE": "cuda:99"}))


@pytest.mark.parametrize(
    "path", sorted(shipped_configs().glob("[er]*_1x.yaml")), ids=lambda path: path.stem
)
def test_shipped_configs_mean_what_upstreams_do(reference, path):
    theirs = min((reference / "upstream-configs").rglob(path.name), key=lambda f: len(f.parts))
    ours, theirs = flatten(load_config(path.name)), flatten(load_config(theirs))
    differing = {key for key in ours if ours[key] != theirs[key]}
    if ours["MODEL.RETINANET_ON"]:  # upstream's file also sets keys that RetinaNet never reads
        differing = {key for key in differing if not re.search("RPN|ROI_|STRADDLE", key)}
    assert differing <= {
        "MODEL.WEIGHT",
        "DATASETS.TRAIN",
        "DATASETS.TEST",
        "MODEL.ROI_BOX_HEAD.NUM_CLASSES",
    }


def test_catalog_names(reference, tmp_path, monkeypatch):
    catalog, cfg = read_json(reference / "parity" / "catalog.json"), default_config()
    for name, entry in catalog["datasets"].items():
        spec = locate_dataset(cfg, name)
        assert spec.factory == entry["factory"]
        assert spec.args == {
            k: str(tmp_path / v) if "/" in str(v) else v for k, v in entry["args"].items()
        }
    for name, address in catalog["weights"].items():
        assert ModelCatalog.get(name.removeprefix("catalog://")) == address
    monkeypatch.setenv("DETLIB_DATASETS", "/data")
    assert locate_dataset(cfg, "coco_2017_val").args["root"] == "/data/coco/val2017"


def test_test_sets_never_share_a_results_folder():
    entries = ("a/val.json", "b/val.json", "b/val.json::x", "coco_2017_val")
    names = dataset_names(changed(default_config(), {"DATASETS.TEST": entries}))
    assert names == ["a_val", "b_val", "b_val_3", "coco_2017_val"]
