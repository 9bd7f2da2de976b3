"""The folder that holds the results of one test set."""

import json
import logging
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from detlib.errors import DetlibError
from detlib.evaluation.scoring import RESULT_FILES
from detlib.utils.outputs import Outputs, fingerprint
from detlib.visualization.dataset_samples import as_jpeg

logger = logging.getLogger(__name__)

PICTURES = 8
_REPORT = "report.html"


class ResultFolder:
    """The results of other weights, data or settings are moved aside, and never replaced.

    A failure to write is kept in `failure`, so that the scores can still be shown.
    """

    def __init__(
        self, folder: Path, source: dict[str, Any], settings: str, more: Sequence[str] = ()
    ) -> None:
        """`more` names the files that only some tests write."""
        self.failure: DetlibError | None = None
        self._outputs = Outputs(folder, moves="anything")
        # Nothing tells whether a model in memory has changed, so it counts as new each time.
        weights = source.get("weights_id") or uuid.uuid4().hex
        names = [*RESULT_FILES, "metrics.json", _REPORT, *more, *map(_picture, range(PICTURES))]
        origin = fingerprint(weights, source["data_id"], settings)
        try:
            self._outputs.claim(dict.fromkeys(names, origin))
        except DetlibError as error:
            self.failure = error

    def write(self, name: str, contents: bytes) -> None:
        if self.failure is None:
            try:
                self._outputs.write(name, contents, durable="/" not in name)
            except DetlibError as error:
                self.failure = error

    def finish(self, metrics: dict[str, Any], pictures: Sequence[Image.Image]) -> None:
        self.write("metrics.json", (json.dumps(metrics, indent=2) + "\n").encode())
        for index, picture in enumerate(pictures):
            self.write(_picture(index), as_jpeg(picture))

    def write_report(self, page: bytes) -> None:
        self.write(_REPORT, page)
        if self.failure is None:
            logger.info("Results, pictures and %s are in %s", _REPORT, self._outputs.folder)


def _picture(index: int) -> str:
    return f"pictures/{index + 1}.jpg"
