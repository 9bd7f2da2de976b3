"""Large images, in tiles."""

import re
from pathlib import Path

import pytest
import torch
from PIL import Image

from detlib import Predictor
from detlib.errors import BadImage, DetlibError
from detlib.inference import tiles
from detlib.inference.tiles import Tiling
from detlib.inference.to_folder import predict_files
from detlib.structures import BoxList, Keypoints, paste_masks

from helpers import read_json, run


def seen_through(window, boxes, labels):
    """What a perfect detector finds in a tile: the part of each solid box that lies in it."""
    left, top, right, bottom = window
    corner, sides = torch.tensor([left, top]), torch.tensor([right - left, bottom - top])
    inside = (boxes - corner.repeat(2)).clamp(min=0).minimum(sides.repeat(2))
    found = BoxList(inside - torch.tensor([0, 0, 1, 1]), sides.tolist())
    found.add_field("labels", labels)
    found.add_field("scores", 0.5 + torch.rand(len(boxes)) / 2)
    found.add_field("mask", torch.ones(len(boxes), 1, 28, 28))
    points = boxes.view(-1, 2, 2) + torch.tensor([[0.0], [-1]]) - corner
    visible = ((points >= 0) & (points < sides)).all(2, keepdim=True)
    keypoints = Keypoints(torch.cat([points * visible, torch.ones_like(visible)], 2), found.size)
    keypoints.add_field("logits", visible[..., 0].float())
    found.add_field("keypoints", keypoints)
    return found[(inside[:, 2:] > inside[:, :2]).all(1)]


@pytest.mark.parametrize("tile", [64, 100, 171, 390, 500])
def test_each_object_comes_out_once_and_whole_wherever_the_seams_lie(tile):
    cells = torch.cartesian_prod(torch.arange(8), torch.arange(4)) * 50
    small = torch.cat(
        [cells + torch.randint(20, (32, 2)), cells + torch.randint(28, 50, (32, 2))], 1
    )
    large = torch.tensor([[10, 205, 395, 230], [30, 235, 200, 330], [204, 235, 400, 330]])
    boxes, labels = torch.cat([small, large]).float(), torch.arange(35) // 34 + 1
    tiling = Tiling((400, 330), tile, "a.png")
    found = tiling.join([seen_through(window, boxes, labels) for window in tiling.windows])
    assert len(found) == len(boxes)
    found = found[torch.cdist(boxes, found.bbox).argmin(1)]
    assert torch.equal(found.bbox + torch.tensor([0, 0, 1, 1]), boxes)
    assert torch.equal(found.get_field("labels"), labels)
    assert torch.equal(found.get_field("keypoints").keypoints[..., :2].flatten(1), found.bbox)
    assert (paste_masks(found).sum((1, 2)) / found.area()).min() > 0.9


def test_a_tile_is_detected_as_an_image_of_its_own(checkpoint, shapes):
    small = Image.open(shapes.with_suffix("") / "0001.png").crop((0, 0, 128, 128))
    large = Image.new("RGB", (300, 300))
    large.paste(small, (172, 172))
    whole, tiled = Predictor(checkpoint), Predictor(checkpoint, tile=128)
    alone = whole(small)
    outcomes = list(tiled.outcomes(["gone.png", large, "gone.png", small, "gone.png"]))
    assert [isinstance(x, BadImage) for x in outcomes] == [True, False, True, False, True]
    assert outcomes[1].size == (300, 300)
    tiling = Tiling(large.size, 128, "a.png")
    by_hand = tiling.join([whole(large.crop(window)).boxlist for window in tiling.windows])
    by_hand = by_hand[by_hand.get_field("scores").argsort(descending=True, stable=True)]
    assert len(by_hand) > len(alone.boxes)
    torch.testing.assert_close(outcomes[1].boxlist.bbox, by_hand.bbox, atol=0.01, rtol=0)
    torch.testing.assert_close(outcomes[3].boxes, alone.boxes, atol=0.01, rtol=0)


def test_the_commands_take_a_tile(checkpoint, shapes):
    image = shapes.with_suffix("") / "0001.png"
    assert (
        run("predict", "--ckpt", checkpoint, "--input", image, "--output", "o", "--tile", 64) == 0
    )
    assert run("test", "--ckpt", checkpoint, "--tile", 64, "OUTPUT_DIR", "o") == 0
    drawn = read_json("o/predictions.json")[0]["detections"]
    scored = [row for row in read_json("o/inference/train/bbox.json") if row["image_id"] == 1]
    assert len(scored) == len(drawn) > 10  # The model itself stops at ten.
    assert Path("o/inference/train/report.html").exists()
    with pytest.raises(DetlibError, match="limit of 20,000 tiles"):
        Tiling((12_000, 12_000), 32, "a.png")


def test_a_test_names_the_file_that_has_too_many_tiles(checkpoint, monkeypatch, capsys):
    monkeypatch.setattr(tiles, "MAX_TILES", 1)
    assert run("test", "--ckpt", checkpoint, "--tile", 64, "OUTPUT_DIR", "o") == 1
    assert re.search(r"image \S*000\d\.png is \d+x\d+, which is more", capsys.readouterr().err)


def test_an_image_with_too_many_tiles_leaves_the_others_their_results(checkpoint, monkeypatch):
    monkeypatch.setattr(tiles, "MAX_TILES", 4)
    Path("in").mkdir()
    for name, side in (("a", 64), ("b", 400), ("c", 100)):
        Image.new("RGB", (side, side)).save(f"in/{name}.png")
    with pytest.raises(DetlibError, match=r"(?s)2 images have their results.*b\.png is 400x400"):
        predict_files(Predictor(checkpoint, tile=64), [Path("in")], Path("o"))
    assert [Path(row["file"]).stem for row in read_json("o/predictions.json")] == ["a", "c"]
