"""LVIS's sampling and its rules of scoring."""

import itertools
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from detlib.config import resolve
from detlib.data.build import training_loader
from detlib.data.from_config import open_datasets
from detlib.data.sampling import repeat_factors, training_batches
from detlib.evaluation import coco, evaluate

from every_format import write_coco
from helpers import changed, edit_in_place, perfect_results, tiny_config


def test_an_image_is_repeated_for_its_rarest_class():
    images, labels = np.array([0, 0, 0, *range(100)]), np.array([2, 2, 3, *[1] * 100])
    labels[4:7] = 3
    factors = repeat_factors(images, labels, 100, 0.09)
    assert factors[:5].tolist() == pytest.approx([3, 1.5, 1.5, 1.5, 1])
    batches = itertools.islice(training_batches(np.zeros(100, int), 1, 0, factors), 20_700)
    seen = Counter(index for (index,) in batches)
    assert [seen[i] / seen[50] for i in range(3)] == pytest.approx([3, 1.5, 1.5], abs=0.1)


def test_the_loader_repeats_and_the_limits_follow_lvis():
    write_coco("set", lvis=True)
    cfg = resolve(tiny_config("set", "run", {"SOLVER.MAX_ITER": 600}))
    assert (cfg.MODEL.ROI_HEADS.SCORE_THRESH, cfg.TEST.DETECTIONS_PER_IMG) == (0.0001, 300)
    cfg = changed(cfg, {"DATALOADER.REPEAT_THRESHOLD": 1.0})
    plans = training_loader(cfg, open_datasets(cfg, True)).plans()
    seen = Counter(index for plan in plans for index in plan.indices)
    assert seen[0] / seen[2] == pytest.approx(1.5**0.5, abs=0.07)


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize(
    ("image", "lists", "rare"),
    [
        (2, {}, 1),
        (2, {"neg_category_ids": [1]}, 2 / 3),
        (0, {}, 2 / 3),
        (0, {"not_exhaustive_category_ids": [1]}, 1),
    ],
)
def test_a_false_box_counts_only_where_its_class_was_looked_for(
    monkeypatch, fast, image, lists, rare
):
    if not fast:
        monkeypatch.setattr(coco, "hotcoco", None)
    write_coco("set", lvis=True)
    edit_in_place(Path("set/_annotations.coco.json"), lambda x: x["images"][image].update(lists))
    cfg = resolve(tiny_config("set", "run"))
    dataset = open_datasets(cfg, False)[0]
    results = perfect_results(dataset)
    for task, rows in results[image].items():
        rows.append(results[1][task][1] | {"category_id": 1, "score": 2.0})
    metrics = evaluate(cfg, dataset, results)
    for task in ("bbox", "segm"):
        found = [metrics[task][key] for key in ("APr", "APc", "APf", "AP")]
        assert found == pytest.approx([rare, -1, 1, (rare + 1) / 2])
