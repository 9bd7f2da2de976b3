"""CUDA graph semantics on a CPU, so that the graph runners are tested without a GPU.

As in a real capture, recording has no effect, fixes every Python value and every buffer, and
fails on a wait for the device. A replay repeats the recorded ops and no Python.
"""

import contextlib
import gc
import itertools
import sys
import traceback
import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from detlib import ops
from detlib.graphs import cuda
from detlib.graphs.escapes import watching_for_escapes
from detlib.ops import matching, nms
from detlib.ops.fold import norm_affine
from detlib.utils.tensors import tensors_in

aten = torch.ops.aten
_NUMBERS = itertools.count()
# Reads from the device, shapes that depend on data, and uploads of Python values.
WAITS = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.lift_fresh, aten._unique2}


def waits(func, args):
    masks = func.overloadpacket in (aten.index, aten.index_put_, aten.index_put) and any(
        index is not None and index.dtype == torch.bool for index in args[1]
    )
    return masks or func.overloadpacket in WAITS


def written(func, args, kwargs):
    if func.name() == "aten::native_batch_norm":  # Its schema hides that it moves the statistics.
        return tensors_in(args[3:5])
    names = [argument.name for argument in func._schema.arguments]
    values = dict(zip(names, args, strict=False)) | kwargs
    changed = [a.name for a in func._schema.arguments if a.alias_info and a.alias_info.is_write]
    return [t for t in tree_leaves([values.get(name) for name in changed]) if t is not None]


class FindWaits(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.places = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if waits(func, args):
            frames = [f for f in traceback.extract_stack() if f.name != "__torch_dispatch__"]
            frame = [f for f in frames if "/torch/" not in f.filename][-1]
            self.places.append(f"{frame.filename}:{frame.lineno}")
        return func(*args, **(kwargs or {}))


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.overwritten = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if waits(func, args):
            raise RuntimeError(f"{func} is not permitted when stream is capturing")
        if func.namespace == "profiler":
            return func(*args, **kwargs)
        self.overwritten += [(t.data, t.clone()) for t in written(func, args, kwargs)]
        result = func(*args, **kwargs)
        if not func.is_view:
            self.calls.append((func, *map(buffers, (args, kwargs, result))))
        return result

    def replay(self):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for func, args, kwargs, result in self.calls:
                fresh = func(*args, **kwargs)
                for old, new in zip(tree_leaves(result), tree_leaves(fresh), strict=True):
                    if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                        old.copy_(new)


def buffers(tree):
    """The memory that tensors point at now, whatever becomes of the tensor objects."""
    return torch.utils._pytree.tree_map_only(torch.Tensor, lambda t: t.data, tree)


class Allocations(TorchDispatchMode):
    """Notes the storage of each tensor that an op makes."""

    def __init__(self, storages):
        super().__init__()
        self.storages = storages

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        in_place = func._schema.is_mutable or func.namespace == "c10d"
        if not func.is_view and not in_place:
            for tensor in tensors_in(result):
                storage = tensor.untyped_storage()
                self.storages[next(_NUMBERS)] = storage
        return result


class SimulatedRecorder:
    def __init__(self, device):
        self.storages = weakref.WeakValueDictionary()

    @staticmethod
    def supports(device):
        return True

    def renew(self):
        self.storages.clear()

    def taking_a_turn(self):
        return contextlib.nullcontext()

    def in_pool(self):
        return Allocations(self.storages)

    def blocks_in_use(self, collect=False):
        if collect:
            gc.collect()
        return set(self.storages)

    def finding_escapes(self):
        return watching_for_escapes()

    @contextlib.contextmanager
    def finding_waits(self):
        with FindWaits() as finder:
            yield finder.places

    def record(self, function):
        tape = Tape()
        try:
            with torch.random.fork_rng([]), tape:
                outputs = function()
        finally:
            # What the recording itself made must keep its values: a later one computes on them.
            made = created(tape)
            for tensor, value in reversed(tape.overwritten):
                if tensor.untyped_storage().data_ptr() not in made:
                    tensor.copy_(value)
        return tape.replay, outputs


def created(tape):
    results = tree_leaves([call[3] for call in tape.calls if not call[0]._schema.is_mutable])
    return {t.untyped_storage().data_ptr() for t in results if isinstance(t, torch.Tensor)}


def stand_in_for_kernels(monkeypatch):
    """Keep the kernel path and its static shapes, but compute quickly, with the references."""
    from detlib.ops.kernels import fold, pointwise, rasterize, roi_align
    from detlib.ops.kernels import matching as matching_kernel
    from detlib.ops.kernels import nms as nms_kernel

    pooling, drawing = sys.modules["detlib.ops.roi_align"], sys.modules["detlib.ops.rasterize"]

    def pool(pooled, features, boxes, images, levels, scales, *rest):
        pooled.copy_(
            pooling._reference(features, boxes, images, levels, scales, pooled.size(2), *rest)
        )

    def unpool(gradients, poolings, scales, aligned):
        for level, gradient in enumerate(gradients):
            gradient.zero_()
            for grad, boxes, images, levels, ratio in poolings:
                rois = torch.cat([images[:, None].float(), boxes], 1)
                rows, size = levels == level, grad.size(2)
                arguments = rois[rows], scales[level], size, size, *gradient.shape, ratio, aligned
                gradient += torch.ops.torchvision._roi_align_backward(
                    grad[rows].float(), *arguments
                )

    def relu_backward(passed, grad, output, other, _):
        passed.copy_((grad if other is None else grad + other) * (output > 0))
        return passed.float().sum((0, 2, 3))

    def by_reference(op, *more):
        def run(output, *inputs):
            with ops.force_kernels(False):
                output.copy_(op(*inputs, *(get(output) for get in more)))

        return run

    def scale(folded, shift, weight, *norm):
        factor, offset = norm_affine(list(norm))
        folded.copy_(weight * factor[:, None, None, None])
        shift.copy_(offset)

    def match(boxes, objects, valid, *rest):
        rows = zip(boxes, objects, valid, strict=True)
        return torch.stack([matching._reference(*row, *rest) for row in rows])

    monkeypatch.setattr(nms_kernel, "run", nms._reference)
    monkeypatch.setattr(matching_kernel, "run", match)
    monkeypatch.setattr(rasterize, "run", drawing._reference)
    monkeypatch.setattr(roi_align, "forward", pool)
    monkeypatch.setattr(roi_align, "backward", unpool)
    monkeypatch.setattr(fold, "run", scale)
    monkeypatch.setattr(pointwise, "add_upsampled", by_reference(ops.add_upsampled))
    monkeypatch.setattr(pointwise, "max_pool", by_reference(ops.max_pool))
    normalise = by_reference(ops.normalise, lambda x: list(x.shape[2:]), lambda x: x.dtype)
    monkeypatch.setattr(pointwise, "normalise", normalise)
    monkeypatch.setattr(pointwise, "relu_backward", relu_backward)


@contextlib.contextmanager
def graphs_on_this_machine(monkeypatch):
    """Real graphs on a GPU; simulated ones without."""
    if torch.cuda.is_available():
        yield
        return
    stand_in_for_kernels(monkeypatch)
    monkeypatch.setattr(cuda, "GraphRecorder", SimulatedRecorder)
    with ops.force_kernels(True):
        yield
