"""Detecting objects in a user's own images."""

import collections
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from detlib.config.families import merge_rules
from detlib.errors import BadImage, BadVideo
from detlib.evaluation.mistakes import DEFAULT_THRESHOLD
from detlib.formats.video import Frame, read_frames
from detlib.inference.inputs import image_files, is_one_image, is_path, pixels_of
from detlib.inference.loading import find_trained, load_trained, report_precision
from detlib.inference.pipeline import Pipeline
from detlib.inference.result import Prediction
from detlib.inference.step import inference_step
from detlib.utils.files import PathLike


class Predictor:
    """`Predictor(checkpoint)(images)`: detections, in the precision that the checkpoint recorded.

    `checkpoint` may be a run's folder, for its best weights. An image is a path, a PIL image, or a
    uint8 RGB array (H x W x 3) or tensor (3 x H x W). `threshold` is the score that gave the best
    F1 in validation, for `Prediction.above`.
    """

    def __init__(
        self,
        checkpoint: PathLike,
        config_file: PathLike | None = None,
        overrides: Sequence[Any] = (),
        *,
        dtype: str | None = None,
        device: str | torch.device | None = None,
        tile: int | None = None,
    ) -> None:
        """`overrides` are KEY VALUE pairs; `dtype`, `device` and `tile` are short for three."""
        overrides = [*overrides, *(("DTYPE", dtype) if dtype else ())]
        overrides += ["MODEL.DEVICE", str(device)] if device else []
        overrides += ["TEST.TILE", tile] if tile is not None else []
        trained = load_trained(*find_trained(checkpoint, config_file, overrides))
        self.cfg, self.model, self.strategy = trained.cfg, trained.model, trained.strategy
        self.classes, self.source = trained.classes, trained.source
        self.threshold = DEFAULT_THRESHOLD if trained.threshold is None else trained.threshold
        self.precision = report_precision(self.cfg, self.strategy)
        self.step = inference_step(self.cfg, self.model, self.strategy)

    def __call__(self, images: Any, progress: bool | None = None) -> Any:
        """A `Prediction` for one image; a list for a folder or several images.

        `progress` shows a bar; by default one appears on a terminal if the work takes a while.
        """
        if is_one_image(images):
            return next(self.stream([images]))
        items = [images] if is_path(images) else images
        if isinstance(items, Sequence):
            items = [found for item in items for found in _expanded(item)]
        total = len(items) if hasattr(items, "__len__") else None
        hidden = None if progress is None else not progress
        delay = 0 if progress else 1
        return list(tqdm(self.stream(items), total=total, unit="img", disable=hidden, delay=delay))

    def stream(self, images: Iterable[Any]) -> Iterator[Prediction]:
        """Predictions in the order of `images`, however many there are, in bounded memory.

        A file that cannot be read raises `BadImage`, after the predictions of all before it.
        """
        for outcome in self.outcomes(images):
            if isinstance(outcome, BadImage):
                raise outcome
            yield outcome

    def outcomes(self, images: Iterable[Any]) -> Iterator[Prediction | BadImage]:
        """Like `stream`, but a file that cannot be read has its error in its place."""
        depth, rules = self.cfg.INPUT.BIT_DEPTH, merge_rules(self.cfg)
        mask_threshold = self.cfg.MODEL.ROI_MASK_HEAD.POSTPROCESS_MASKS_THRESHOLD
        if not isinstance(images, Sequence):
            # A video reader may refill the same frame for its next item, so each is copied first.
            images = (x if is_path(x) else pixels_of(x, depth).clone() for x in images)
        pipeline = Pipeline(self.cfg, self.step, self.strategy)
        for found in pipeline(images, lambda image: pixels_of(image, depth)):
            if isinstance(found, BadImage):
                yield found
            else:
                yield Prediction(found, self.classes, mask_threshold, depth, rules)

    def video(self, path: PathLike) -> Iterator[tuple[Frame, Prediction]]:
        """Each frame of a video file with its prediction, in bounded memory."""
        waiting: collections.deque[Frame] = collections.deque()
        damage = []

        def pixels() -> Iterator[Any]:
            try:
                for frame in read_frames(Path(path).expanduser()):
                    waiting.append(frame)
                    yield frame.pixels
            except BadVideo as error:  # The frames before the damage still get their results.
                damage.append(error)

        for prediction in self.stream(pixels()):
            yield waiting.popleft(), prediction
        if damage:
            raise damage[0]


def _expanded(item: Any) -> Sequence[Any]:
    return image_files(item) if is_path(item) else [item]
