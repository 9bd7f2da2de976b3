"""Batched non-maximum suppression."""

import torch
import torchvision  # noqa: F401  (registers torch.ops.torchvision)
from torch import Tensor

from detlib.ops.boxes import to_continuous
from detlib.ops.dispatch import use_kernel


def batched_nms(
    boxes: Tensor, valid: Tensor, threshold: float, limit: int, labels: Tensor | None = None
) -> Tensor:
    """Greedy NMS on each row of `boxes` [B, N, 4], which are sorted best first.

    A box suppresses later ones whose IoU with it is above `threshold` and, given `labels`
    [B, N], whose label is the same. A threshold of 0 or less suppresses nothing. Returns the
    indices of the first `limit` survivors, [B, limit], padded with -1.
    """
    if threshold <= 0:
        threshold = 2.0
    if use_kernel(boxes, "batched_nms"):
        return torch.ops.detlib.batched_nms(boxes.float(), valid, threshold, limit, labels)
    return _reference(boxes.float(), valid, threshold, limit, labels)


def _reference(
    boxes: Tensor, valid: Tensor, threshold: float, limit: int, labels: Tensor | None
) -> Tensor:
    boxes = to_continuous(boxes)
    rows: list[Tensor] = []
    for row in range(boxes.size(0)):
        index = torch.nonzero(valid[row])[:, 0]
        candidates = boxes[row].index_select(0, index)
        if labels is None:
            kept = _survivors(candidates, threshold)
        else:
            kept = _survivors_by_label(candidates, labels[row].index_select(0, index), threshold)
        padding = torch.full([limit], -1, dtype=torch.int64, device=boxes.device)
        first = torch.arange(limit, device=boxes.device)  # Unlike a slice, it fixes the length.
        rows.append(torch.cat([index.index_select(0, kept), padding]).index_select(0, first))
    return torch.stack(rows)


def _survivors(boxes: Tensor, threshold: float) -> Tensor:
    if not torch.jit.is_scripting():
        if torch.compiler.is_exporting() and not torch.onnx.is_in_onnx_export():
            # torchvision tells the exporter that two boxes or more survive. Empty ones always do.
            kept = _greedy(torch.cat([boxes, boxes.new_zeros(2, 4)]), threshold)
            return kept[:-2]
    return _greedy(boxes, threshold)


def _greedy(boxes: Tensor, threshold: float) -> Tensor:
    rank = torch.arange(boxes.size(0), dtype=boxes.dtype, device=boxes.device)
    return torch.ops.torchvision.nms(boxes, -rank, threshold)


def _survivors_by_label(boxes: Tensor, labels: Tensor, threshold: float) -> Tensor:
    if not torch.jit.is_scripting():
        if torch.onnx.is_in_onnx_export():
            return torch.ops.detlib.survivors_by_label(boxes, labels, threshold)
        if torch.compiler.is_exporting():  # It can hold no loop, and float64 has the digits.
            return _survivors(boxes.double() + labels[:, None].double() * 2.0**17, threshold)
    return _loop_over_labels(boxes, labels, threshold)


def _loop_over_labels(boxes: Tensor, labels: Tensor, threshold: float) -> Tensor:
    # Shifting each label's boxes apart would need no loop, but costs float32 its sub-pixel digits.
    kept = [labels.new_zeros([0], dtype=torch.int64)]
    for label in torch.unique(labels):
        members = torch.nonzero(labels == label)[:, 0]
        kept.append(members[_survivors(boxes[members], threshold)])
    return torch.cat(kept).sort()[0]


# The length of that loop depends on the data, so the ONNX exporter is given it as one operator.
_by_label = torch.library.custom_op(
    "detlib::survivors_by_label", _loop_over_labels, mutates_args=()
)


@_by_label.register_fake
def _(boxes: Tensor, labels: Tensor, threshold: float) -> Tensor:
    return labels.new_empty(torch.library.get_ctx().new_dynamic_size())


@torch.library.custom_op("detlib::batched_nms", mutates_args=())
def _kernel(
    boxes: Tensor, valid: Tensor, threshold: float, limit: int, labels: Tensor | None
) -> Tensor:
    from detlib.ops.kernels import nms

    return nms.run(boxes, valid, threshold, limit, labels)


@_kernel.register_fake
def _(boxes: Tensor, valid: Tensor, threshold: float, limit: int, labels: Tensor | None) -> Tensor:
    return boxes.new_empty(boxes.size(0), limit, dtype=torch.int64)
