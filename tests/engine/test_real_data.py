"""The stock config on real photographs, from ImageNet weights (downloaded on first use)."""

import statistics

import pytest

from detlib import engine

from helpers import DEVICE, logged_rows, needs_gpu, pairs


def stock(values):
    return engine.load_config("e2e_mask_rcnn_R_50_FPN_1x.yaml", pairs(values))


def test_the_loss_falls_on_coco_images(reference, tmp_path):
    data = str(reference / "data" / "coco_sample" / "instances.json")
    values = {"DATASETS.TRAIN": data, "DATASETS.TEST": data, "SOLVER.IMS_PER_BATCH": 2}
    values |= {"SOLVER.BASE_LR": 0.0025, "SOLVER.MAX_ITER": 30, "SOLVER.LOG_PERIOD": 3}
    if DEVICE.type == "cpu":
        values |= {"INPUT.MIN_SIZE_TRAIN": 128, "INPUT.MIN_SIZE_TEST": 64}
        values |= {
            "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 32,
            "MODEL.ROI_HEADS.DETECTIONS_PER_IMG": 3,
        }
        values |= {"MODEL.RPN.FPN_POST_NMS_TOP_N_TEST": 20, "DATALOADER.NUM_WORKERS": 0}
    scores = engine.train(stock(values))
    losses = [row["loss"] for row in logged_rows(tmp_path)]
    assert losses[-1] < 0.6 * losses[0]
    assert scores["instances"].keys() >= {"bbox", "segm"}


def penn_fudan(reference, values):
    folder = reference / "data" / "pennfudan"
    recipe = {
        "DATASETS.TRAIN": str(folder / "train.json"),
        "DATASETS.TEST": str(folder / "val.json"),
        "SOLVER.IMS_PER_BATCH": 4,
        "SOLVER.MAX_ITER": 1000,
        "SOLVER.BASE_LR": 0.01,
        "SOLVER.STEPS": (700, 900),
        "SOLVER.WARMUP_ITERS": 200,
        "SOLVER.WARMUP_FACTOR": 0.001,
    }
    return engine.train(stock(recipe | values))["val"]


@needs_gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_penn_fudan_reaches_upstreams_accuracy(reference, dtype):
    runs = [
        penn_fudan(reference, {"DTYPE": dtype, "SEED": n, "OUTPUT_DIR": str(n)}) for n in (0, 1)
    ]
    assert statistics.mean(run["bbox"]["AP"] for run in runs) >= 0.625
    assert statistics.mean(run["segm"]["AP"] for run in runs) >= 0.62


@needs_gpu
def test_the_fine_tuning_config_beats_the_plain_recipe_on_penn_fudan(reference):
    folder = reference / "data" / "pennfudan"
    values = {"DATASETS.TRAIN": folder / "train.json", "DATASETS.TEST": folder / "val.json"}
    scores = engine.train(engine.load_config("finetune.yaml", pairs(values)))["val"]
    assert scores["bbox"]["AP"] >= 0.72
    assert scores["segm"]["AP"] >= 0.69
