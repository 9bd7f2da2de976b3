import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from pycocotools import mask as coco_mask

from detlib import engine
from detlib.cli import main
from detlib.config import resolve
from detlib.data.build import training_loader
from detlib.data.from_config import open_datasets
from detlib.engine import load_config, tester
from detlib.utils.tensors import map_tensors

ROOT = Path(__file__).resolve().parents[2]
# Before torch 2.14, a `pt2` export takes no images as small as those of the tests' model.
PT2_SIZES = (
    [] if torch.__version__ >= "2.14" else ["INPUT.MIN_SIZE_TEST", 96, "INPUT.MAX_SIZE_TEST", 192]
)
# Where the kernels run: compiled on a GPU, interpreted on the CPU.
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
needs_gpu = pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")

TINY = {
    "MODEL.DEVICE": "cpu",
    "DTYPE": "float32",
    "MODEL.RESNETS.STEM_OUT_CHANNELS": 8,
    "MODEL.RESNETS.WIDTH_PER_GROUP": 8,
    "MODEL.RESNETS.RES2_OUT_CHANNELS": 8,
    "MODEL.RESNETS.BACKBONE_OUT_CHANNELS": 8,
    "MODEL.ROI_BOX_HEAD.MLP_HEAD_DIM": 16,
    "MODEL.ROI_MASK_HEAD.CONV_LAYERS": (8,),
    "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 16,
    "MODEL.ROI_HEADS.DETECTIONS_PER_IMG": 10,
    "INPUT.MIN_SIZE_TRAIN": 64,
    "INPUT.MIN_SIZE_TEST": 64,
    "SOLVER.IMS_PER_BATCH": 2,
    "SOLVER.BASE_LR": 0.01,
    "SOLVER.WARMUP_ITERS": 4,
    "SOLVER.MAX_ITER": 4,
    "SOLVER.LOG_PERIOD": 2,
}


def pairs(values):
    return [item for pair in values.items() for item in pair]


def tiny_arguments(data, output, values=None):
    paths = {"DATASETS.TRAIN": str(data), "DATASETS.TEST": str(data), "OUTPUT_DIR": str(output)}
    return [str(item) for item in pairs(TINY | paths | (values or {}))]


def tiny_config(data, output, values=None):
    return load_config("demo_shapes.yaml", tiny_arguments(data, output, values))


def changed(cfg, values):
    cfg = cfg.clone()
    cfg.set_values(values)
    return cfg


def training_batches(cfg, count, device="cpu", bucketed=False):
    """A list of (Images, Targets)."""
    cfg = resolve(changed(cfg, {"SOLVER.MAX_ITER": count}))
    loader = training_loader(cfg, open_datasets(cfg, True), bucketed=bucketed)
    return [map_tensors(lambda x: x.to(device), (b.images, b.targets)) for b in loader]


def run_tool(name, *arguments, **options):
    command = [sys.executable, ROOT / "tools" / f"{name}.py", *arguments]
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)


def run(*arguments):
    """A command's exit status, in this process."""
    return main([str(argument) for argument in arguments])


def train(cfg, values=None):
    cfg = changed(cfg, values or {})
    engine.train(cfg, skip_test=True)
    return Path(cfg.OUTPUT_DIR)


def read_json(path):
    return json.loads(Path(path).read_text())


def logged_rows(folder):
    return [json.loads(line) for line in (Path(folder) / "metrics.jsonl").read_text().splitlines()]


def edited(source, folder, edit):
    """A `DATASETS` entry for a copy of a generated COCO file, after `edit(contents)`."""
    contents = read_json(source)
    edit(contents)
    path = Path(folder) / "edited.json"
    path.write_text(json.dumps(contents))
    return f"{path}::{source.with_suffix('')}"


def saved(folder, name="model_final"):
    return torch.load(Path(folder) / f"{name}.pth", weights_only=True)


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def random_boxes(*shape, extent=100.0, largest=40.0):
    corners = torch.rand(*shape, 2) * extent
    return torch.cat([corners, corners + torch.rand(*shape, 2) * largest], -1)


def perfect_results(dataset, shift=0.0):
    data, results = dataset.annotations, {}
    for image in range(len(dataset)):
        width, height = data.sizes[image].tolist()
        results[image] = {"bbox": [], "segm": []}
        for index in data.objects(image):
            if data.crowds[index]:
                continue
            row = {"category_id": int(dataset.labels[index]), "score": 1 - int(index) / 1e4}
            results[image]["bbox"].append({**row, "bbox": (data.boxes[index] + shift).tolist()})
            if data.masks.present[index]:
                rle = coco_mask.frPyObjects(data.masks.coco(index), height, width)
                rle = coco_mask.merge(rle) if isinstance(rle, list) else rle
                rle = {**rle, "counts": rle["counts"].decode()}
                results[image]["segm"].append({**row, "segmentation": rle})
    return results


def scripted_scores(monkeypatch, values):
    evaluate, remaining = tester.evaluate, iter(values)

    def replaced(*arguments):
        metrics = evaluate(*arguments)
        metrics["bbox"]["AP"] = metrics["segm"]["AP"] = next(remaining)
        return metrics

    monkeypatch.setattr(tester, "evaluate", replaced)


def edit_in_place(path, edit):
    contents = read_json(path)
    edit(contents)
    path.write_text(json.dumps(contents))


def write_here(name, contents):
    Path(name).write_bytes(contents)
