"""Reading and writing videos frame by frame, through PyAV."""

import contextlib
import importlib.util
from collections.abc import Callable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from detlib.errors import BadVideo, DetlibError

SUFFIXES = frozenset([
    ".3gp", ".avi", ".flv", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts",
    ".ogv", ".webm", ".wmv",
])  # fmt: skip
# Other readers of FFmpeg's take a file as a playlist, and open whatever that names.
_CONTAINERS = "asf,avi,flv,h264,hevc,m4v,matroska,mov,mpeg,mpegts,mpegvideo,ogg"
_TICK = Fraction(1, 90_000)  # Times are written as multiples of this, in seconds.
_USUAL_RATE = Fraction(25)


class Frame(NamedTuple):
    pixels: NDArray[np.uint8]  # H x W x 3 RGB, upright as a player shows it.
    time: float  # In seconds from the first frame.
    rate: Fraction  # The video's mean number of frames a second.


def is_video(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and not path.is_dir()


def can_read_videos() -> bool:
    return importlib.util.find_spec("av") is not None


def import_av() -> Any:
    if not can_read_videos():
        raise DetlibError("Videos need PyAV: pip install av")
    import av

    return av


def read_frames(path: Path) -> Iterator[Frame]:
    av, count = import_av(), 0
    try:
        options = {"format_whitelist": _CONTAINERS}
        with path.open("rb") as file, av.open(file, "r", container_options=options) as container:
            if not container.streams.video:
                raise BadVideo(f"The video {path} has no pictures.")
            stream = container.streams.best("video")
            rate = _fraction(stream.average_rate or stream.guessed_rate or _USUAL_RATE)
            aspect, start, time = (
                _fraction(stream.codec_context.sample_aspect_ratio or 1),
                None,
                0.0,
            )
            for frame in container.decode(stream):
                start = (frame.time or 0.0) if start is None else start
                stated = None if frame.time is None else frame.time - start
                if count:  # Some files have no times, or have them out of order.
                    time = stated if stated and stated > time + _TICK else time + 1 / rate
                yield Frame(_upright(frame, aspect), float(time), rate)
                count += 1
    except (av.FFmpegError, OSError) as error:
        place = f" after frame {count}" if count else ""
        raise BadVideo(f"The video {path} cannot be read{place}: {error.strerror}.") from error
    if not count:
        raise BadVideo(f"The video {path} has no frames that can be read.")


def _fraction(ratio: Any) -> Fraction:
    """Some versions of PyAV have a class of their own for these."""
    return Fraction(ratio.numerator, ratio.denominator)


def _upright(frame: Any, pixel_aspect: Fraction) -> NDArray[np.uint8]:
    """A phone stores its frames sideways, and some cameras store pixels that are not square."""
    width = max(1, round(frame.width * pixel_aspect))
    pixels = frame.to_ndarray(format="rgb24", width=width, height=frame.height)
    return np.ascontiguousarray(np.rot90(pixels, round(frame.rotation / 90)))


@contextlib.contextmanager
def video_writer(file: IO[bytes]) -> Iterator[Callable[[Frame], None]]:
    """A function that adds a frame to an H.264 MP4, which browsers and phones play."""
    av = import_av()
    with av.open(file, "w", format="mp4") as container:

        def add(frame: Frame) -> None:
            height, width = frame.pixels.shape[:2]
            # This kind of H.264 needs even sides.
            pixels = np.pad(frame.pixels, [(0, height % 2), (0, width % 2), (0, 0)], "edge")
            if not container.streams.video:
                rate = frame.rate.limit_denominator(1001)
                options = {"preset": "veryfast", "crf": "20"}
                encoder = container.add_stream("h264", rate, options).codec_context
                encoder.height, encoder.width = pixels.shape[:2]
                encoder.pix_fmt, encoder.time_base = "yuv420p", _TICK
            picture = av.VideoFrame.from_ndarray(pixels, "rgb24")
            picture.pts, picture.time_base = round(frame.time / _TICK), _TICK
            container.mux(container.streams.video[0].encode(picture))

        yield add
        for stream in container.streams.video:
            container.mux(stream.encode())
