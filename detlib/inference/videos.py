"""Predicting on videos, into a drawn video and a line of JSON for each frame."""

import itertools
import json
import logging
import os
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image
from tqdm import tqdm

from detlib.errors import BadVideo, Interrupted
from detlib.formats.images import tail_of
from detlib.formats.video import Frame, import_av, video_writer
from detlib.inference.predictor import Predictor
from detlib.inference.result import Prediction
from detlib.utils.outputs import Outputs, fingerprint
from detlib.utils.parallel import ordered_map
from detlib.utils.signals import stop_signals

logger = logging.getLogger(__name__)

_THREADS = 2


def video_origins(videos: Mapping[Path, str], weights_id: str) -> dict[str, str]:
    """What `Outputs.claim` needs, for videos and the names of their drawn copies."""
    origins = {}
    for file, name in videos.items():
        import_av()
        with file.open("rb") as opened:
            ends = opened.read(2**16) + tail_of(opened, 2**16)
        origins[name] = origins[_rows_name(name)] = fingerprint(
            weights_id, os.path.getsize(file), ends
        )
    return origins


def _rows_name(name: str) -> str:
    return f"{os.path.splitext(name)[0]}.jsonl"


def predict_video(
    predictor: Predictor, file: Path, outputs: Outputs, name: str, min_score: float
) -> None:
    """If the video is damaged, or a signal comes, the frames so far are kept."""
    signals: list[int] = []
    damage, count = None, 0
    frames = _drawn_frames(predictor, file, min_score)
    first = next(frames)  # For a file that is no video, nothing is written.
    with (
        stop_signals(signals),
        outputs.stream(_rows_name(name)) as rows,
        outputs.stream(name) as video,
        video_writer(video) as add,
    ):
        try:
            for frame, row in tqdm(itertools.chain([first], frames), unit="frame", disable=None):
                add(frame)
                rows.write(row)
                count += 1
                if signals:
                    break
        except BadVideo as error:
            damage = error
    logger.info(
        "%d frames are in %s, with their results beside it", count, outputs.folder.absolute() / name
    )
    if signals:
        raise Interrupted(signals[0], f"frame {count} of {file}")
    if damage:
        raise damage


def _drawn_frames(
    predictor: Predictor, file: Path, min_score: float
) -> Iterator[tuple[Frame, bytes]]:
    def finish(item: tuple[int, tuple[Frame, Prediction]]) -> tuple[Frame, bytes]:
        number, (frame, prediction) = item
        drawn = prediction.above(min_score).draw(Image.fromarray(frame.pixels))
        row = {"frame": number, "time": round(frame.time, 6), **prediction.to_row()}
        row["source"] = predictor.source | {"video": str(file)}
        return frame._replace(pixels=np.asarray(drawn)), json.dumps(row).encode() + b"\n"

    with ThreadPoolExecutor(_THREADS) as pool:
        yield from ordered_map(pool, finish, enumerate(predictor.video(file)), ahead=2 * _THREADS)
