"""Summing gradients over processes while the backward pass is still running.

NCCL lets a collective be captured in a CUDA graph only if every rank captures it alike, and
ranks capture at different times, for different shapes. So no collective is captured. The
backward pass only records an event as each bucket of gradients fills, which a graph repeats on
replay, and each all-reduce waits for its event on another stream.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from detlib.precision.base import GradientBuffer
from detlib.utils.devices import side_stream

_BUCKET_BYTES = 25 * 2**20


@dataclass
class _Bucket:
    gradients: Tensor
    parameters: list[Tensor]
    event: Any
    waiting: int  # The backward pass has yet to reach so many parameters.


class GradientReducer:
    """Buckets always go in one order, so ranks agree whichever parameters got a gradient."""

    def __init__(self, buffers: Sequence[GradientBuffer], device: torch.device) -> None:
        on_gpu = device.type == "cuda"
        self._stream = side_stream(device, "gradients") if on_gpu else None
        self._buckets: list[_Bucket] = []
        for flat, parameters, offsets in buffers:
            end = len(parameters)
            for start in reversed(range(end)):  # The last layers' gradients come first.
                gradients = flat[offsets[start] : offsets[end]]
                if gradients.nbytes >= _BUCKET_BYTES or start == 0:
                    event = torch.cuda.Event(external=True) if on_gpu else None
                    self._buckets.append(
                        _Bucket(gradients, parameters[start:end], event, end - start)
                    )
                    end = start
        for bucket in self._buckets:
            for parameter in bucket.parameters:
                parameter.register_post_accumulate_grad_hook(
                    functools.partial(self._filled, bucket)
                )
        self._armed = False
        self._work: list[Any] = []

    def arm(self) -> None:
        """The next backward pass is the step's last, so its gradients are to be summed."""
        self._armed = True

    def end_of_backward(self) -> None:
        """Call after every backward pass, inside its capture if it has one."""
        for bucket in self._buckets:
            if bucket.waiting > 0 and bucket.event is not None:
                bucket.event.record()
            bucket.waiting = len(bucket.parameters)

    def finish(self) -> None:
        """Start what has not started, and make the device wait for the sums."""
        if self._armed:
            for bucket in self._buckets[len(self._work) :]:
                self._start(bucket)
            for work in self._work:
                work.wait()
        self._armed, self._work = False, []

    def _filled(self, bucket: _Bucket, _: Tensor) -> None:
        bucket.waiting -= 1
        if bucket.waiting == 0 and bucket.event is not None:
            bucket.event.record()
        for following in self._buckets[len(self._work) :] if self._armed else ():
            if following.waiting:
                break
            self._start(following)

    def _start(self, bucket: _Bucket) -> None:
        if self._stream is None:
            self._work.append(dist.all_reduce(bucket.gradients, async_op=True))
            return
        self._stream.wait_event(bucket.event)
        with torch.cuda.stream(self._stream):
            self._work.append(dist.all_reduce(bucket.gradients, async_op=True))
