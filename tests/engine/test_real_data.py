"""The stock config on real photographs, from ImageNet weights (downloaded on first use)."""

import statistics

import pytest

from detlib import engine
from tools.gpu_check.training import PENN_FUDAN_RECIPE

from helpers import DEVICE, logged_rows, needs_gpu, pairs


def stock(values):
    return engine.load_config("e2e_mask_rcnn_R_50_FPN_1x.yaml", pairs(values))


@pytest.mark.accuracy
@pytest.mark.slow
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
    data = {"DATASETS.TRAIN": folder / "train.json", "DATASETS.TEST": folder / "val.json"}
    return engine.train(stock(PENN_FUDAN_RECIPE | data | values))["val"]


@needs_gpu
@pytest.mark.accuracy
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_penn_fudan_reaches_upstreams_accuracy(reference, dtype):
    runs = [
        penn_fudan(reference, {"DTYPE": dtype, "SEED": n, "OUTPUT_DIR": str(n)}) for n in (0, 1)
    ]
    assert statistics.mean(run["bbox"]["AP"] for run in runs) >= 0.625
    assert statistics.mean(run["segm"]["AP"] for run in runs) >= 0.62


@needs_gpu
@pytest.mark.accuracy
def test_the_fine_tuning_config_beats_the_plain_recipe_on_penn_fudan(reference):
    folder = reference / "data" / "pennfudan"
    values = {"DATASETS.TRAIN": folder / "train.json", "DATASETS.TEST": folder / "val.json"}
    scores = engine.train(engine.load_config("finetune.yaml", pairs(values)))["val"]
    assert scores["bbox"]["AP"] >= 0.72
    assert scores["segm"]["AP"] >= 0.69


@needs_gpu
@pytest.mark.accuracy
def test_half_is_as_accurate_as_float16_on_penn_fudan(reference):
    half, mixed = (
        penn_fudan(reference, {"DTYPE": n, "OUTPUT_DIR": n}) for n in ("half", "float16")
    )
    for task in ("bbox", "segm"):
        assert half[task]["AP"] >= mixed[task]["AP"] - 0.02
