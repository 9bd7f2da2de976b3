"""Predicting on files and folders, into a folder of JSON and pictures."""

import io
import itertools
import json
import logging
import os
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from detlib.errors import BadImage, BadVideo, DetlibError, Interrupted, bullets
from detlib.formats.image_checks import check_images
from detlib.formats.images import read_image
from detlib.formats.video import is_video
from detlib.inference.inputs import image_files
from detlib.inference.loading import settings_id
from detlib.inference.predictor import Predictor
from detlib.inference.result import Prediction
from detlib.inference.videos import predict_video, video_origins
from detlib.utils.outputs import Outputs, fingerprint
from detlib.utils.parallel import ordered_map
from detlib.utils.signals import stop_signals

logger = logging.getLogger(__name__)

_THREADS = 4
_RESULTS = "predictions.json"
_SAVING_SECONDS = 60  # A kill loses about this much work.
_FORMATS = {".jpg": "JPEG", ".jpeg": "JPEG", ".png": "PNG"}


class _Job(NamedTuple):
    file: Path
    picture: str
    source: dict[str, str]  # What its row says that it came from.


def predict_files(
    predictor: Predictor,
    inputs: Sequence[Path],
    output: Path,
    min_score: float | None = None,
    move_earlier: bool = False,
) -> None:
    """Write every detection, and draw those that reach `min_score`, or else the model's threshold.

    Images go to `predictions.json` and `pictures/`, and videos to `videos/`. Every sound file gets
    its result before the others are reported, and a second call does only the images that are
    left. Results of other weights or inputs are an error, unless `move_earlier`.
    """
    if min_score is None:
        min_score = predictor.threshold
    if not 0 <= min_score <= 1:
        raise DetlibError(f"--min-score must be from 0 to 1, not {min_score}.")
    logger.info("Drawing the detections that score at least %g", min_score)
    outputs = Outputs(output, "results" if move_earlier else "nothing")
    names = _drawn_names(inputs, outputs.folder)
    videos = {file: name for file, name in names.items() if is_video(file)}
    pictures = {file: name for file, name in names.items() if file not in videos}
    jobs, problems = _plan(predictor, pictures, min_score)
    weights_id = predictor.source["weights_id"]
    origins = {job.picture: fingerprint(weights_id, job.source["image_id"]) for job in jobs}
    if pictures:
        origins[_RESULTS] = weights_id
    outputs.claim(origins | video_origins(videos, weights_id))

    done = _predict_images(predictor, jobs, outputs, min_score, problems) if pictures else 0
    for file, name in videos.items():
        try:
            predict_video(predictor, file, outputs, name, min_score)
            done += 1
        except BadVideo as error:
            problems.append(str(error))
        except BadImage as error:
            problems.append(f"{file}: {error}")
    if problems:
        raise DetlibError(
            f"{done} {'files' if videos else 'images'} have their results, but {len(problems)} "
            f"cannot be used:{bullets(problems, len(problems))}"
        )


def _predict_images(
    predictor: Predictor, jobs: list[_Job], outputs: Outputs, min_score: float, problems: list[str]
) -> int:
    """Returns how many have their results. What is wrong with the others joins `problems`."""
    rows = _finished_rows(outputs, jobs)
    left = [job for job in jobs if job.picture not in rows]
    if rows:
        logger.info("%d of the %d images are done already", len(rows), len(jobs))

    def save() -> None:
        ordered = [rows[job.picture] for job in jobs if job.picture in rows]
        outputs.write(_RESULTS, b"[" + b",\n".join(ordered) + b"]\n")

    signals: list[int] = []
    with stop_signals(signals):
        started = saved = time.monotonic()
        try:
            for job, outcome in _work(predictor, left, outputs, min_score, signals):
                if isinstance(outcome, BadImage):
                    problems.append(str(outcome))
                    continue
                rows[job.picture] = outcome
                # Saving takes longer as the rows grow, so it comes less often.
                if time.monotonic() - saved > max(_SAVING_SECONDS, (saved - started) / 20):
                    save()
                    saved = time.monotonic()
        finally:
            if rows:
                save()
    if signals:
        raise Interrupted(signals[0], f"image {len(rows)} of {len(jobs)}")
    if rows:
        logger.info("%s and %d pictures are in %s", _RESULTS, len(rows), outputs.folder.absolute())
    return len(rows)


def _plan(
    predictor: Predictor, pictures: dict[Path, str], min_score: float
) -> tuple[list[_Job], list[str]]:
    """A job for each image whose header is sound, and what is wrong with the others."""
    headers = check_images(list(map(str, pictures)), [(0, 0)] * len(pictures))
    settings = fingerprint(settings_id(predictor.cfg), predictor.strategy.name, min_score)
    jobs, problems = [], []
    for (file, picture), header in zip(pictures.items(), headers, strict=True):
        if isinstance(header, str):
            problems.append(header)
        else:
            source = {"image_id": f"{header.digest:016x}", "settings_id": settings}
            jobs.append(_Job(file, picture, predictor.source | source))
    return jobs, problems


def _finished_rows(outputs: Outputs, jobs: list[_Job]) -> dict[str, bytes]:
    """The earlier rows that still hold, by picture. Any other must be about to be made again."""
    path = outputs.folder / _RESULTS
    if not path.exists():
        return {}
    by_picture = {job.picture: job for job in jobs}
    finished, lost = {}, []
    for line in path.read_bytes().splitlines():  # Each row has a line of its own.
        row = json.loads(line.strip(b"[],"))
        job = by_picture.get(row["picture"])
        if job is None or job.source["image_id"] != row["source"]["image_id"]:
            lost.append(row["file"])
        elif job.source["settings_id"] == row["source"]["settings_id"]:
            if (outputs.folder / job.picture).exists():
                finished[job.picture] = json.dumps(row | {"file": str(job.file)}).encode()
    if lost:
        raise outputs.refusal(lost, f"a {_RESULTS} with the results of other images")
    return finished


def _work(
    predictor: Predictor, jobs: list[_Job], outputs: Outputs, min_score: float, signals: list[int]
) -> Iterator[tuple[_Job, bytes | BadImage]]:
    """Each job with its row as JSON, once its picture is written, until a signal comes."""

    def finish(item: tuple[_Job, Prediction | BadImage]) -> tuple[_Job, bytes | BadImage]:
        job, prediction = item
        if isinstance(prediction, BadImage):
            return job, prediction
        image = read_image(job.file, None, predictor.cfg.INPUT.BIT_DEPTH)
        encoded, format = io.BytesIO(), _FORMATS[os.path.splitext(job.picture)[1].lower()]
        prediction.above(min_score).draw(image).save(encoded, format, quality=90, compress_level=1)
        outputs.write(job.picture, encoded.getvalue(), durable=False)
        row = {"file": str(job.file), "picture": job.picture, "source": job.source}
        return job, json.dumps(row | prediction.to_row()).encode()

    files = itertools.takewhile(lambda _: not signals, (job.file for job in jobs))
    outcomes = tqdm(predictor.outcomes(files), total=len(jobs), unit="img", disable=None)
    items = itertools.takewhile(lambda _: not signals, zip(jobs, outcomes, strict=False))
    with ThreadPoolExecutor(_THREADS) as pool:
        yield from ordered_map(pool, finish, items, ahead=2 * _THREADS)


def _drawn_names(inputs: Sequence[Path], folder: Path) -> dict[Path, str]:
    """A distinct drawn copy for each file, which mirrors its place in its input folder."""
    names: dict[Path, str] = {}
    taken: set[str] = set()
    own, written = folder.resolve(), Outputs(folder)
    for given in (path.expanduser() for path in inputs):
        if given.resolve().is_relative_to(own / "pictures"):
            raise DetlibError(f"{given} would be drawn over. Choose another --output.")
        for file in image_files(given, videos=True):
            if file in names or (given.is_dir() and _is_ours(file.resolve(), own, written)):
                continue
            name = file.relative_to(given) if given.is_dir() else Path(file.name)
            if is_video(file):
                name = "videos" / name.with_suffix(".mp4")
            elif name.suffix.lower() in _FORMATS:
                name = "pictures" / name
            else:
                name = "pictures" / name.with_name(f"{name.name}.jpg")
            unique, copies = name, 1
            while str(unique).lower() in taken:
                copies += 1
                unique = name.with_stem(f"{name.stem}-{copies}")
            taken.add(str(unique).lower())
            names[file] = unique.as_posix()
    return names


def _is_ours(file: Path, folder: Path, written: Outputs) -> bool:
    """The output may lie within the input, where a second run would find the first's drawings."""
    if not file.is_relative_to(folder):
        return False
    return written.origin_of(file.relative_to(folder).as_posix()) is not None
