"""Predicting on videos."""

import json
import struct
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch

from detlib import Predictor
from detlib.formats import video
from detlib.formats.video import Frame, read_frames, video_writer

from helpers import run


def write_clip(path, times, size=(96, 64)):
    with open(path, "wb") as file, video_writer(file) as add:
        for number, time in enumerate(times):
            pixels = np.zeros((*size[::-1], 3), np.uint8)
            pixels[5:30, number % 40 :][:, :25] = (255, 200, 0)
            add(Frame(pixels, time, Fraction(10)))
    return Path(path)


def predict(checkpoint, *inputs):
    return run(
        "predict", "--ckpt", checkpoint, "--input", *inputs, "--output", "o", "--min-score", 0
    )


def test_each_frame_gets_the_results_of_an_image_and_keeps_its_time(checkpoint):
    times = [0, 0.1, 0.2, 0.45, 0.5, 0.6, 0.9, 1, 1.1, 1.2]
    frames = list(read_frames(write_clip("clip.MOV", times)))
    assert predict(checkpoint, "clip.MOV") == predict(checkpoint, ".") == 0
    assert sorted(x.name for x in Path("o").rglob("[!.]*.*")) == ["clip.jsonl", "clip.mp4"]
    rows = list(map(json.loads, Path("o/videos/clip.jsonl").read_text().splitlines()))
    assert [(row["frame"], row["time"]) for row in rows] == list(enumerate(times))
    scores = torch.tensor([found["score"] for found in rows[7]["detections"]])
    torch.testing.assert_close(scores, Predictor(checkpoint)(frames[7].pixels).scores)
    drawn = list(read_frames(Path("o/videos/clip.mp4")))
    assert [frame.time for frame in drawn] == pytest.approx(times)
    assert np.abs(drawn[7].pixels.astype(int) - frames[7].pixels).max() > 100


def test_a_phones_video_is_turned_upright():
    clip = write_clip("clip.mp4", [0, 0.1])
    stored = next(read_frames(clip)).pixels
    plain, clockwise = (
        struct.pack(">9i", *(x << 16 for x in (a, b, 0, -b, a, 0, 0, 0)), 1 << 30)
        for a, b in ((1, 0), (0, 1))
    )
    start, _, end = clip.read_bytes().rpartition(plain)  # The last matrix is the track's.
    clip.write_bytes(start + clockwise + end)
    assert np.array_equal(next(read_frames(clip)).pixels, np.rot90(stored, -1))


def test_few_frames_are_held_however_long_the_video_is(checkpoint, monkeypatch):
    made = []

    def frames(path):
        for number in range(10_000):
            made.append(number)
            yield Frame(np.zeros((33, 47, 3), np.uint8), number, Fraction(1))

    monkeypatch.setattr("detlib.inference.predictor.read_frames", frames)
    for number, (frame, _) in zip(range(60), Predictor(checkpoint).video("x.mp4"), strict=False):
        assert frame.time == number > len(made) - 40


def test_bad_videos_are_named_and_cost_no_other_its_results(checkpoint, capsys, monkeypatch):
    write_clip("good.mp4", [0, 0.1], size=(47, 33))
    Path("text.mp4").write_text("not a video")
    Path("list.mp4").write_text("ffconcat version 1.0\nfile good.mp4\n")
    assert predict(checkpoint, "text.mp4", "list.mp4", "good.mp4") == 1
    error = capsys.readouterr().err
    assert "text.mp4 cannot be read" in error
    assert "list.mp4 cannot be read" in error
    assert sorted(x.name for x in Path("o/videos").iterdir()) == ["good.jsonl", "good.mp4"]

    write_clip("good.mp4", [0, 0.1, 0.2])
    assert predict(checkpoint, "good.mp4") == 1
    assert "other weights or other inputs" in capsys.readouterr().err
    monkeypatch.setattr(video, "can_read_videos", lambda: False)
    assert predict(checkpoint, "good.mp4") == 1
    assert "pip install av" in capsys.readouterr().err
