"""Compiles every kernel for a GPU that is not there, with the arguments that the ops really pass.

Run in a process without TRITON_INTERPRET. Prints each kernel's module, name and shared memory.
"""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from detlib import ops
from detlib.ops.kernels import launch

# The least that any card of capability 8 or more gives a block.
SHARED_MEMORY = 99 * 1024


class AbsentGpu:
    def get_current_target(self):
        return GPUTarget("cuda", int(sys.argv[1]), 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def compile_only(self, *args, warmup, run=JITFunction.run, **kwargs):
    kernel = run(self, *args, warmup=True, **kwargs)
    assert kernel.asm["cubin"]
    assert kernel.metadata.shared <= SHARED_MEMORY
    print(self.fn.__module__.rpartition(".")[2], kernel.name, kernel.metadata.shared)


def call_every_op():
    boxes, valid, labels = torch.ones(2, 64, 4), torch.ones(2, 64).bool(), torch.ones(2, 64).long()
    launch.try_launch(torch.device("cpu"))
    ops.batched_nms(boxes, valid, 0.7, 10)
    ops.batched_nms(boxes, valid, 0.5, 10, labels)
    ops.match_boxes(boxes, boxes, valid, 0.7, 0.3, True)
    ops.match_boxes(boxes, boxes, valid, 0.7, 0.3, True, continuous=True)
    ops.rasterize(torch.ones(8, 5), labels.view(64, 2), boxes[0], 28, 28)
    for dtype, size, ratio in (
        (torch.bfloat16, 7, 2),
        (torch.float16, 14, 0),
        (torch.float32, 14, 2),
    ):
        feature = torch.ones(2, 256, 8, 8, dtype=dtype, requires_grad=True)
        pyramid, rois = ops.share_gradient([feature]), (boxes[0], labels[0], valid[0], [0.25])
        pooled = ops.roi_align(pyramid, *rois, size, ratio, True, ratio == 0).sum()
        if size == 7:  # The box head and the mask head share one launch.
            pooled = pooled + ops.roi_align(pyramid, *rois, 14, ratio).sum()
        pooled.backward()
        pixels, affine = torch.ones(2, 3, 8, 8).byte(), torch.ones(2, 3, 1, 1)
        ops.normalise(pixels, labels[:, :2], *affine, size == 7, [32, 32], dtype)
        bias = torch.ones(256, requires_grad=True)
        ops.add_upsampled(
            feature,
            bias,
            ops.add_upsampled(ops.max_pool(feature.detach(), bias.detach()), bias, None),
        )
        plain = feature.detach()
        torch.ops.detlib.relu_and_bias_backward(plain, plain, None, True)
        torch.ops.detlib.relu_and_bias_backward(plain, plain, plain, False)
        ops.focal_loss(
            feature.flatten(2)[..., :40], torch.ones(2, 256).long(), 0.25, 2.0
        ).backward()
        weight = torch.ones(16, 16, 3, 3, requires_grad=True)
        ops.fold_norm(weight, list(torch.ones(4, 16)), dtype)[0].sum().backward()


if __name__ == "__main__":
    triton.runtime.driver.set_active(AbsentGpu())
    JITFunction.run = compile_only
    with ops.force_kernels(True):
        call_every_op()
