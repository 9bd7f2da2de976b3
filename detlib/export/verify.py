"""Comparing an exported file with the eager model."""

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from detlib import ops
from detlib.config import Config
from detlib.data.from_config import open_datasets
from detlib.data.resizing import resize
from detlib.errors import DetlibError
from detlib.formats.images import to_tensor
from detlib.structures.label_map import SEMANTIC

Model = Callable[[Tensor], Sequence[Tensor]]


class Tolerance(NamedTuple):
    iou: float
    score: float
    instance: float  # It bounds the mean difference of a mask's probabilities.
    unmatched: float  # This share may differ, as a close NMS decision can fall either way.


TOLERANCES = {
    torch.float32: Tolerance(iou=0.99, score=0.002, instance=0.005, unmatched=0.05),
    torch.float16: Tolerance(iou=0.9, score=0.03, instance=0.05, unmatched=0.25),
    torch.int8: Tolerance(iou=0.7, score=0.2, instance=0.15, unmatched=0.35),
}


def probe_images(cfg: Config, size: Sequence[int] | None = None) -> dict[str, Tensor]:
    """A blank image, and three from the test set or of blotches, in various shapes or `size`."""
    generator = torch.Generator().manual_seed(0)
    sources = [
        torch.randint(256, (3, 9, 9), generator=generator, dtype=torch.uint8) for _ in range(3)
    ]
    with contextlib.suppress(DetlibError, IndexError):
        dataset = open_datasets(cfg, is_train=False)[0]
        sources = [to_tensor(dataset[index % len(dataset)][0]) for index in range(3)]
    side = cfg.INPUT.MIN_SIZE_TEST
    shapes = [(side * 3 // 5, side * 4 // 5 + 1), (side * 3 // 2, side + 7), (side * 2 // 5, side)]
    shapes.append((side // 2, side // 2))
    if size:
        shapes = [(size[0], size[1])] * 4
    images = {
        f"image {number}, of {w}x{h}": resize(x, (h, w))
        for number, (x, (h, w)) in enumerate(zip(sources, shapes, strict=False), 1)
    }
    return {**images, "a blank image": torch.zeros(3, *shapes[3], dtype=torch.uint8)}


def compare(
    exported: Model,
    eager: Model,
    names: Sequence[str],
    images: dict[str, Tensor],
    dtype: torch.dtype,
    path: Path,
) -> int:
    """Raise on a mismatch. Returns the number of detections that were compared."""
    tolerance, total, unmatched = TOLERANCES[dtype], 0, {}
    for name, image in images.items():
        actual, expected = exported(image), [output.cpu() for output in eager(image)]
        if SEMANTIC in names:  # It is the last output.
            found, wanted = actual[-1].softmax(0), expected[-1].softmax(0)
            is_alike = (
                found.shape == wanted.shape
                and (found - wanted).abs().amax(0).mean() <= tolerance.instance
            )
            if not is_alike:
                raise DetlibError(f"{path} was not written: its semantic logits differ on {name}.")
            actual, expected = actual[:-1], expected[:-1]
        forms = [[(x.dtype, x.shape[1:]) for x in outputs] for outputs in (actual, expected)]
        if forms[0] != forms[1] or len({len(output) for output in actual}) != 1:
            raise DetlibError(
                f"{path} was not written: on {name} it gives {forms[0]}, not {forms[1]}."
            )
        if not all(output.isfinite().all() for output in actual):
            raise DetlibError(
                f"{path} was not written: on {name} its output is NaN or infinite. "
                "If it is in float16, export with DTYPE float32."
            )
        # Near the lowest score that both sides report, a detection may fall on either side.
        floor = max(
            (side[1].min().item() for side in (actual, expected) if len(side[1])), default=0
        )
        counts = len(actual[1]), len(expected[1])
        comparable = abs(counts[0] - counts[1]) <= max(2, tolerance.unmatched * max(counts))
        unmatched[name] = 0
        for ours, theirs in ((actual, expected), (expected, actual)):
            marginal = comparable & (ours[1] <= floor + tolerance.score) & (ours[1] < 0.3)
            matched = _matched(names, ours, theirs, tolerance)
            unmatched[name] += int((~matched & ~marginal).sum())
            total += int((matched | ~marginal).sum())
    if sum(unmatched.values()) > tolerance.unmatched * total:
        raise DetlibError(
            f"{path} was not written: {sum(unmatched.values())} of {total} detections differ from "
            f"the eager model's, most of them on {max(unmatched, key=unmatched.__getitem__)}."
        )
    return total // 2


def _matched(
    names: Sequence[str], ours: Sequence[Tensor], theirs: Sequence[Tensor], tolerance: Tolerance
) -> Tensor:
    """Which of our detections has a like one among theirs."""
    alike = ops.box_iou(ours[0], theirs[0]) >= tolerance.iou
    alike &= (ours[1][:, None] - theirs[1]).abs() <= tolerance.score
    alike &= ours[2][:, None] == theirs[2]
    rows, columns = alike.nonzero().T
    for name, found, wanted in zip(names[3:], ours[3:], theirs[3:], strict=False):
        errors = (found[rows] - wanted[columns]).abs().float()
        if name == "keypoints":  # A few may jump between peaks.
            scale = wanted[columns, :, 2].abs().mean(1).clamp(min=1)
            close = errors[..., 2].mean(1) <= 4 * tolerance.instance * scale
            alike[rows, columns] &= close & (errors[..., :2].amax(2).median(1)[0] <= 1.5)
        else:
            errors = errors / wanted[columns].abs().clamp(min=1)  # A user's field may be large.
            alike[rows, columns] &= errors[..., None].flatten(1).mean(1) <= tolerance.instance
    return alike.any(1)
