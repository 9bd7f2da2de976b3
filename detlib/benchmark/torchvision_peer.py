"""torchvision as a contender, at its best."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from detlib import ops
from detlib.benchmark.ours import Weights, timing_config
from detlib.benchmark.torchvision_model import build_model
from detlib.config import Config, detector_name
from detlib.data.loader import Batch
from detlib.modeling.normalizer import PixelAffine
from detlib.precision.optimizers import create_momentum


class Torchvision:
    """Channels-last and fused SGD, in float32 or under autocast to a 16-bit dtype."""

    def __init__(
        self, cfg: Config, weights: Weights, dtype: str, mode: str, batch_size: int
    ) -> None:
        self.cfg, self.mode, self.device = cfg, mode, torch.device(cfg.MODEL.DEVICE)
        self.dtype = getattr(torch, dtype)
        self.model: Any = build_model(cfg, weights).train(mode == "train")
        self.model.to(self.device, memory_format=torch.channels_last)
        self._rois: dict[str, int] = {}
        if mode == "train":
            solver = timing_config(cfg, batch_size).SOLVER
            parameters = [p for p in self.model.parameters() if p.requires_grad]
            self.optimizer = torch.optim.SGD(
                parameters, solver.BASE_LR, solver.MOMENTUM, 0, solver.WEIGHT_DECAY, fused=True
            )
            create_momentum(self.optimizer)
            self.scaler = torch.amp.GradScaler(self.device.type, enabled=dtype == "float16")
            for name, head in getattr(self.model, "roi_heads", nn.Module()).named_children():
                if name in ("box_head", "mask_head", "keypoint_head"):
                    head.register_forward_pre_hook(functools.partial(self._count, name))
                if name == "keypoint_predictor":  # Its loss fails on channels-last logits.
                    head.register_forward_hook(lambda _module, _inputs, x: x.contiguous())

    def _count(self, name: str, _: nn.Module, inputs: tuple[Tensor]) -> None:
        self._rois["box_rois" if name == "box_head" else "mask_rois"] = len(inputs[0])

    def convert(self, batch: Batch) -> tuple[list[Tensor], list[dict[str, Tensor]]]:
        inputs, packed = self.cfg.INPUT, batch.targets
        assert packed is not None
        affine = PixelAffine(inputs.PIXEL_MEAN, inputs.PIXEL_STD, inputs.TO_BGR255).to(self.device)
        images, targets = [], []
        first_label = 1 if detector_name(self.cfg) == "RetinaNet" else 0  # It has no background.
        for image, (height, width) in enumerate(batch.images.sizes.tolist()):
            images.append(
                affine(batch.images.pixels[image, None, :, :height, :width])[0].contiguous()
            )
            valid = packed.valid[image]
            boxes = packed.boxes[image, valid]
            target = {
                "boxes": boxes + boxes.new_tensor([0, 0, 1, 1]),
                "labels": packed.labels[image, valid] - first_label,
            }
            if self.cfg.MODEL.MASK_ON and self.mode == "train":
                frames = boxes.new_tensor([0, 0, width, height]).expand(len(boxes), 4)
                ranges = packed.edge_ranges[image, valid]
                target["masks"] = ops.rasterize(packed.edges, ranges, frames, height, width).byte()
            if self.cfg.MODEL.KEYPOINT_ON:
                target["keypoints"] = packed.keypoints[image, valid]
            targets.append(target)
        return images, targets

    def run(self, inputs: tuple[list[Tensor], list[dict[str, Tensor]]]) -> Any:
        images, targets = inputs
        autocast = torch.autocast(self.device.type, self.dtype, self.dtype != torch.float32)
        if self.mode != "train":
            with torch.inference_mode(), autocast:
                return {
                    "detections": sum(len(r["boxes"]) for r in self.model(images)) / len(images)
                }
        with autocast:
            loss: Any = sum(self.model(images, targets).values())
        self.optimizer.zero_grad()
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return {"loss": loss.detach(), **{k: n / len(images) for k, n in self._rois.items()}}

    def work(self, result: dict[str, Any]) -> dict[str, float]:
        return {name: float(value) for name, value in result.items()}
