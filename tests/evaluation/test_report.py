"""The mistakes, the report that shows them, and the threshold that validation chooses."""

import shutil
from pathlib import Path

import pytest
from lxml import html

from detlib import Predictor, engine
from detlib.config import resolve
from detlib.data.from_config import open_datasets
from detlib.engine import tester
from detlib.evaluation.mistakes import best_threshold, curve_of, match, summarise

from every_format import write_coco
from helpers import changed, edit_in_place, perfect_results, read_json, run, saved, tiny_config


def square(label, x, image=0, **more):
    return {"image_id": image, "category_id": label, "bbox": [x, 0, 10, 10], "iscrowd": 0, **more}


TRUTH = [square(1, 0), square(1, 20), square(2, 40), square(2, 60), square(1, 0, image=1)]
TRUTH.insert(1, square(1, 100, iscrowd=1))
FOUND = [
    square(1, 1, score=0.8),  # This is a duplicate of the next.
    square(1, 2, score=0.9),
    square(1, 101, score=0.95),  # This lies on the crowd.
    square(2, 20, score=0.7),  # This has the wrong class.
    square(2, 46, score=0.6),  # This is loose, with an IoU of a quarter.
    square(1, 0, image=1, score=0.55),
    square(1, 0, image=2, score=0.4),  # This is background.
    square(2, 60, score=0.1),
]


def test_the_counts_of_a_case_worked_by_hand():
    matches = match(TRUTH, FOUND)
    kept = matches.above(0.4)
    mistakes = dict.fromkeys(["duplicate", "wrong_class", "loose_box", "background", "missed"], 1)
    assert kept.counts() == {"objects": 5, "correct": 2, **mistakes}
    assert kept.confusions() == {(1, 1): 2, (1, 2): 1, (2, 0): 2, (0, 1): 2, (0, 2): 1}
    curve = curve_of([matches])
    assert curve.precision.tolist() == pytest.approx([1, 1 / 2, 1 / 3, 1 / 4, 2 / 5, 1 / 3, 3 / 7])
    assert curve.recall.tolist() == pytest.approx([0.2] * 4 + [0.4, 0.4, 0.6])
    assert (best_threshold(curve), curve.f1.max()) == (0.05, 0.5)
    assert best_threshold(curve_of([kept.above(0.5), match([], FOUND[3:4])])) == 0.28


def test_nothing_found_and_nothing_to_find():
    assert summarise(match(TRUTH, []), None).items() >= {("missed", 5), ("threshold", 0.5)}
    assert summarise(match([], FOUND), None).items() >= {("background", 6), ("best_f1", 0)}


def with_results(monkeypatch, results):
    monkeypatch.setattr(tester, "detect_dataset", lambda *_: (results, {}))


def false_box(score):
    return {"category_id": 1, "bbox": [60, 50, 9, 9], "score": score}


def test_the_report_shows_the_mistakes_and_keeps_names_as_text(monkeypatch, capsys):
    name, file = "<script>alert(1)</script> & \u732b", "<img src=x onerror=y>.jpg"
    write_coco("set")
    shutil.move("set/a.jpg", f"set/{file}")

    def rename(contents):
        contents["categories"][0]["name"], contents["images"][0]["file_name"] = name, file

    edit_in_place(Path("set/_annotations.coco.json"), rename)
    cfg = tiny_config("set", "run", {"SOLVER.MAX_ITER": 1})
    engine.train(cfg, skip_test=True)
    results = perfect_results(open_datasets(resolve(cfg), False)[0])
    results[0]["bbox"][0] = false_box(1.0)
    with_results(monkeypatch, results)
    assert run("test", "--ckpt", "run") == 0
    assert "no: bbox 1.0000  segm 1.0000" in capsys.readouterr().out

    page = html.fromstring(Path("run/inference/_annotations.coco/report.html").read_bytes())
    rows = [[cell.text_content() for cell in row] for row in page.iter("tr")]
    counts = {row[0]: row[1] for row in rows if len(row) == 3}
    assert [counts[x] for x in ("Correct", "Background", "Missed", "Duplicate")] == list("4110")
    assert [name, "2", "25.2", "100.0", "50.0", "50.0"] in rows
    assert rows[-3:] == [[name, "1", "", "1"], ["no", "", "3", ""], ["(nothing)", "1", "", ""]]
    assert page.xpath("//figcaption/b/text()") == [file]
    assert sorted(page.xpath("//figure//rect/@class")) == ["correct", "false", "missed"]
    assert not page.xpath("//script | //img | //link | //*[@src]")
    assert [address[:10] for address in page.xpath("//@href")] == ["data:image"]


def test_validation_chooses_the_threshold_that_predict_draws_with(monkeypatch, cfg, shapes, capsys):
    results = perfect_results(open_datasets(resolve(cfg), False)[0])
    for image in results.values():
        image["bbox"] = [row | {"score": 0.9} for row in image["bbox"]] + [false_box(0.7)]
    with_results(monkeypatch, results)
    engine.train(changed(cfg, {"SOLVER.VALIDATIONS": 2}))
    assert saved("run")["threshold"] == saved("run", "model_best")["threshold"] == 0.8
    predictor = Predictor("run/model_final.pth")
    source = read_json("run/inference/train/metrics.json")["source"]
    assert (predictor.threshold, predictor.source["weights_id"]) == (0.8, source["weights_id"])

    command = ["predict", "--ckpt", "run", "--input", shapes.with_suffix("") / "0001.png"]
    pictures = []
    for output, more in (("own", []), ("same", ["--min-score", 0.8]), ("all", ["--min-score", 0])):
        assert run(*command, "--output", output, *more) == 0
        pictures.append(Path(output, "pictures/0001.png").read_bytes())
    assert pictures[0] == pictures[1] != pictures[2]
    assert capsys.readouterr().out.count("score at least 0.8") == 2
