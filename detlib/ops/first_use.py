"""Trying each kernel against its reference, before a card is trusted with real work."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from detlib import ops
from detlib.utils.devices import side_stream

# A probe runs one op, forward and backward, on small inputs of a given device and dtype. The
# inputs are small whole numbers, which every dtype holds exactly.
Probe = Callable[["Inputs"], Sequence[Tensor]]

_TOLERANCE = 0.02  # As a share of the largest value. bfloat16 rounds by 0.4%.
_POISONED_MIB = 16


class Inputs:
    """Makes the same values for the kernel and for the reference."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self._generator = torch.Generator().manual_seed(0)

    def integers(self, low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, generator=self._generator).to(self.device)

    def values(self, *shape: int) -> Tensor:
        return self.integers(-2, 3, *shape).to(self.dtype).requires_grad_()

    def boxes(self, *shape: int) -> Tensor:
        corners = self.integers(0, 40, *shape, 2)
        return torch.cat([corners, corners + self.integers(4, 30, *shape, 2)], -1).float()

    def with_gradients(self, output: Tensor, *inputs: Tensor) -> list[Tensor]:
        weights = self.integers(1, 3, *output.shape).to(output.dtype)
        return [output, *torch.autograd.grad(output, inputs, weights)]


def _conv_relu(make: Inputs) -> list[Tensor]:
    results = []
    for size, has_residual in ((3, False), (1, True)):
        tensors = [make.values(2, 16, 6, 6), make.values(16, 16, size, size), make.values(16)]
        residual = make.values(2, 16, 6, 6) if has_residual else None
        output = ops.conv_relu(tensors[0], tensors[1], tensors[2], residual, 1, size // 2, 1, 1)
        results += make.with_gradients(output, *tensors)
    first, second = ops.conv_relu_twice(
        tensors[0], tensors[1], tensors[2], make.values(2, 16, 6, 6), (1, 0, 1, 1)
    )
    results += make.with_gradients(first + 2 * second, *tensors)
    return results


def _fold_norm(make: Inputs) -> list[Tensor]:
    weight = make.values(16, 16, 3, 3).float()
    folded, shift = ops.fold_norm(weight, list(make.integers(1, 5, 4, 16).float()), make.dtype)
    return [shift, *make.with_gradients(folded, weight)]


def _add_upsampled(make: Inputs) -> list[Tensor]:
    tensors = make.values(2, 256, 4, 6), make.values(256).float(), make.values(2, 256, 2, 3)
    return make.with_gradients(ops.add_upsampled(*tensors), *tensors)


def _max_pool(make: Inputs) -> list[Tensor]:
    x = make.values(2, 64, 7, 10).detach()
    return [ops.max_pool(x, bias) for bias in (make.values(64).detach() - 1, None)]


def _normalise(make: Inputs) -> list[Tensor]:
    pixels, sizes = make.integers(0, 9, 2, 3, 7, 10).byte(), make.integers(3, 8, 2, 2)
    scale, shift = make.integers(1, 4, 2, 3, 1, 1).float()
    return [
        ops.normalise(pixels, sizes, scale, shift, x, [8, 16], make.dtype) for x in (False, True)
    ]


def _roi_align(make: Inputs) -> list[Tensor]:
    features, images = make.values(2, 256, 10, 12), make.integers(0, 2, 4)
    valid = torch.arange(4, device=make.device) < 3
    pyramid = ops.share_gradient([features])
    pooled = [
        ops.roi_align(pyramid, make.boxes(4), images, valid, [0.25], size, ratio, aligned, aligned)
        for ratio, aligned in ((2, False), (0, True))
        for size in (7, 14)
    ]
    return make.with_gradients(torch.cat([x.flatten() for x in pooled]), features)


def _focal_loss(make: Inputs) -> list[Tensor]:
    logits = make.values(40, 80)
    return make.with_gradients(ops.focal_loss(logits, make.integers(-1, 81, 40), 0.25, 2.0), logits)


def _batched_nms(make: Inputs) -> list[Tensor]:
    boxes, labels = make.boxes(2, 150), make.integers(0, 3, 2, 150)
    return [ops.batched_nms(boxes, labels > 0, 0.3, 40, own) for own in (labels, None)]


def _match_boxes(make: Inputs) -> list[Tensor]:
    valid = make.integers(0, 4, 2, 6) > 0
    boxes, objects = make.boxes(2, 600), make.boxes(2, 6)
    return [ops.match_boxes(boxes, objects, valid, 0.5, 0.25, True, x) for x in (False, True)]


def _rasterize(make: Inputs) -> list[Tensor]:
    points = make.integers(0, 70, 9, 2)
    last = torch.arange(9, device=make.device)[:, None] == 8
    edges = torch.cat([points, points.roll(-1, 0), last], 1).float()
    ranges = torch.tensor([[0, 9], [0, 9], [0, 0]], device=make.device)
    return [ops.rasterize(edges, ranges, make.boxes(3), 28, 28)]


PROBES: dict[str, Probe] = {
    "conv_relu": _conv_relu,
    "fold_norm": _fold_norm,
    "add_upsampled": _add_upsampled,
    "max_pool": _max_pool,
    "normalise": _normalise,
    "roi_align": _roi_align,
    "focal_loss": _focal_loss,
    "batched_nms": _batched_nms,
    "match_boxes": _match_boxes,
    "rasterize": _rasterize,
}


def failing_kernels(device: torch.device) -> dict[str, str]:
    """What is wrong with each kernel that raises or differs from its reference on the CPU."""
    # Triton's interpreter, which runs the kernels on a CPU, cannot compute in bfloat16.
    usual = torch.bfloat16 if device.type == "cuda" else torch.float16
    failures = {}
    for op, probe in PROBES.items():
        with ops.force_kernels(False):
            expected = probe(Inputs(torch.device("cpu"), torch.float32))
        # A Triton kernel is one program for all dtypes, but cuDNN has an engine for each.
        dtypes = {usual, torch.float16, torch.float32} if op == "conv_relu" else {usual}
        try:
            for dtype in dtypes:
                with _on_poisoned_memory(device), ops.force_kernels(True):
                    actual = [result.cpu() for result in probe(Inputs(device, dtype))]
                if not all(map(_is_close, actual, expected)):
                    failures[op] = f"gives wrong results in {dtype}"
        except Exception as error:
            first_line = str(error).strip().partition("\n")[0]
            failures[op] = f"raises {type(error).__name__} ({first_line})"
    return failures


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    if not expected.is_floating_point():
        return actual.equal(expected)
    tolerance = _TOLERANCE * expected.abs().max().item()
    return actual.shape == expected.shape and bool(((actual - expected).abs() <= tolerance).all())


@contextlib.contextmanager
def _on_poisoned_memory(device: torch.device) -> Iterator[None]:
    """New memory holds zeros, which would hide a kernel that reads what it has not written.

    torch keeps freed blocks apart for each stream, so all that this stream hands out is what was
    filled here. Bytes of 255 are NaN in every float type.
    """
    if device.type != "cuda":
        yield
        return
    with torch.cuda.stream(side_stream(device, "first use")):
        blocks = [
            torch.empty(2**20, dtype=torch.uint8, device=device) for _ in range(_POISONED_MIB)
        ]
        while blocks:
            blocks.pop().fill_(255)
        yield
