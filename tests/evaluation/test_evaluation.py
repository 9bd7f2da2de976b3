import contextlib
import io

import pytest
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from detlib.config import default_config
from detlib.data import COCODataset
from detlib.engine.detecting import encode_all
from detlib.errors import DetlibError
from detlib.evaluation import check_expected_results, evaluate, image_results
from detlib.structures import BoxList

from helpers import changed, edited, perfect_results, random_boxes, read_json, write_here

CFG = default_config()


@pytest.fixture(autouse=True, params=["hotcoco", "pycocotools"])
def _evaluator(request, monkeypatch):
    """Every test here holds for both."""
    fast = pytest.importorskip("hotcoco") if request.param == "hotcoco" else None
    monkeypatch.setattr("detlib.evaluation.coco.hotcoco", fast)


def test_a_hand_made_file_scores_perfect_predictions_perfectly(shapes, tmp_path):
    def edit(data):
        for row in data["annotations"]:
            row["id"], row["image_id"] = 0, f"image-{row['image_id']}"
        for row in data["images"]:
            row["id"] = f"image-{row['id']}"
        data["annotations"][0]["segmentation"] = []

    dataset = COCODataset(*edited(shapes, tmp_path, edit).split("::"))
    metrics = evaluate(CFG, dataset, perfect_results(dataset), write_here)
    assert (metrics["bbox"]["AP"], metrics["segm"]["AP"]) == pytest.approx((1, 1))
    assert metrics["per_class"]["bbox"] == pytest.approx({"disc": 1, "triangle": 1, "star": 1})
    assert read_json(tmp_path / "bbox.json")[0]["image_id"] == "image-1"


def test_no_detections_score_zero(shapes, tmp_path):
    results = {image: {"bbox": [], "segm": []} for image in range(12)}
    metrics = evaluate(CFG, COCODataset(shapes), results, write_here)
    assert metrics["bbox"]["AP"] == metrics["segm"]["AP50"] == 0
    assert read_json(tmp_path / "segm.json") == []


def test_the_evaluator_follows_the_detection_limit(shapes, tmp_path):
    def edit(data):
        boxes = [[n % 15 * 8, n // 15 * 8, 6, 6] for n in range(150)]
        data["annotations"] = [{"image_id": 1, "category_id": 1, "bbox": box} for box in boxes]

    dataset = COCODataset(*edited(shapes, tmp_path, edit).split("::"))
    assert evaluate(
        changed(CFG, {"MODEL.ROI_HEADS.DETECTIONS_PER_IMG": 300}), dataset, perfect_results(dataset)
    )["bbox"]["AP"] == pytest.approx(1)


def test_scores_equal_plain_pycocotools_on_real_data(reference, tmp_path):
    file = reference / "data" / "coco_sample" / "instances.json"
    dataset = COCODataset(file)
    results = perfect_results(dataset, shift=2.0)
    for rows in results.values():
        del rows["segm"][::3]
        for task in rows:  # duplicates, wrong classes and tied scores
            rows[task] += [{**row, "score": 0.95} for row in rows[task][::2]]
            rows[task] += [{**row, "category_id": 1, "score": 0.95} for row in rows[task][::3]]
    metrics = evaluate(CFG, dataset, results, write_here)
    for task in ("bbox", "segm"):
        with contextlib.redirect_stdout(io.StringIO()):
            truth = COCO(file)
            plain = COCOeval(truth, truth.loadRes(str(tmp_path / f"{task}.json")), task)
            plain.evaluate()
            plain.accumulate()
            plain.summarize()
        assert 0 < metrics[task]["AP"] < 0.9
        assert list(metrics[task].values()) == pytest.approx(plain.stats[:6].tolist(), abs=1e-12)


def test_expected_results():
    metrics = {"bbox": {"AP": 0.30}}
    check_expected_results(metrics, [["bbox", "AP", [0.33, 0.01]]], 4)
    with pytest.raises(DetlibError, match="(?s)bbox AP is 0.3000.*segm AP was not measured"):
        check_expected_results(metrics, [["bbox", "AP", [0.35, 0.01]], ["segm", "AP", [0, 1]]], 4)


def test_encoding_in_other_processes_gives_the_same_rows():
    found = []
    for index in range(6):
        detections = BoxList(random_boxes(3), (150, 150))
        detections.extra_fields = {
            "labels": torch.ones(3).long(),
            "scores": torch.rand(3),
            "mask": torch.rand(3, 1, 28, 28),
        }
        found.append((index, detections))
    assert list(encode_all(image_results, found, 2)) == list(encode_all(image_results, found, 0))
