"""torchvision's detector at its best, built from our config and holding our weights.

With the same weights both sides propose, sample and detect alike, so they do the same work.
"""

import functools
import re
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models import ResNet, detection
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.resnet import Bottleneck
from torchvision.ops import FrozenBatchNorm2d

from detlib import ops
from detlib.benchmark.ours import Weights, timing_config
from detlib.config import Config
from detlib.data.loader import Batch
from detlib.errors import DetlibError
from detlib.modeling.normalizer import PixelAffine
from detlib.precision.optimizers import create_momentum

_NAMES: list[tuple[str, Any]] = [
    (r"body\.stem\.", "body."),
    (r"fpn_inner(\d)", lambda match: f"inner_blocks.{int(match[1]) - 1}.0"),
    (r"fpn_layer(\d)", lambda match: f"layer_blocks.{int(match[1]) - 1}.0"),
    (r"rpn\.head\.conv", "rpn.head.conv.0.0"),
    (r"mask\.feature_extractor\.mask_fcn(\d)", lambda match: f"mask_head.{int(match[1]) - 1}.0"),
    (r"box\.feature_extractor", "box_head"),
    (r"(box|mask)\.predictor", r"\1_predictor"),
]


def build_model(cfg: Config, weights: Weights) -> Any:
    blocks = [
        sum(
            bool(re.fullmatch(rf"backbone\.body\.layer{stage}\.\d+\.conv1\.weight", k))
            for k in weights
        )
        for stage in (1, 2, 3, 4)
    ]
    resnets, rpn, heads = cfg.MODEL.RESNETS, cfg.MODEL.RPN, cfg.MODEL.ROI_HEADS
    body = ResNet(
        Bottleneck,
        blocks,
        groups=resnets.NUM_GROUPS,
        width_per_group=resnets.WIDTH_PER_GROUP,
        norm_layer=functools.partial(FrozenBatchNorm2d, eps=0.0),
    )
    for block in body.modules():
        if isinstance(block, Bottleneck) and resnets.STRIDE_IN_1X1:
            block.conv1.stride, block.conv2.stride = block.conv2.stride, block.conv1.stride
    for part in (body.conv1, body.layer1, body.layer2, body.layer3, body.layer4)[
        : cfg.MODEL.BACKBONE.FREEZE_CONV_BODY_AT
    ]:
        part.requires_grad_(False)
    stages = {f"layer{stage + 1}": str(stage) for stage in range(4)}
    model = (detection.MaskRCNN if cfg.MODEL.MASK_ON else detection.FasterRCNN)(
        BackboneWithFPN(body, stages, [256, 512, 1024, 2048], 256),
        cfg.MODEL.ROI_BOX_HEAD.NUM_CLASSES,
        rpn_pre_nms_top_n_train=rpn.PRE_NMS_TOP_N_TRAIN,
        rpn_pre_nms_top_n_test=rpn.PRE_NMS_TOP_N_TEST,
        rpn_post_nms_top_n_train=rpn.FPN_POST_NMS_TOP_N_TRAIN // (1 + rpn.FPN_POST_NMS_PER_BATCH),
        rpn_post_nms_top_n_test=rpn.FPN_POST_NMS_TOP_N_TEST,
        rpn_batch_size_per_image=rpn.BATCH_SIZE_PER_IMAGE,
        box_batch_size_per_image=heads.BATCH_SIZE_PER_IMAGE,
        box_positive_fraction=heads.POSITIVE_FRACTION,
        box_score_thresh=heads.SCORE_THRESH,
        box_nms_thresh=heads.NMS,
        box_detections_per_img=heads.DETECTIONS_PER_IMG,
    )
    renamed = {
        functools.reduce(lambda key, rule: re.sub(rule[0], rule[1], key), _NAMES, name): tensor
        for name, tensor in weights.items()
        if ".cell_anchors." not in name
    }
    try:
        model.load_state_dict(renamed)
    except RuntimeError as error:
        raise DetlibError(
            "torchvision has no model of this shape, so there is no peer to time. "
            "It has ResNet-FPN detectors of the standard widths."
        ) from error
    # Our side is given resized images and stops at the masks' own size, so this side is too.
    model.transform.normalize = lambda image: image
    model.transform.resize = lambda image, target: (image, target)
    model.transform.postprocess = lambda result, *_: result
    return model


class Torchvision:
    """Channels-last and fused SGD, with float16 autocast on a GPU."""

    def __init__(self, cfg: Config, weights: Weights, mode: str, batch_size: int) -> None:
        self.cfg, self.mode, self.device = cfg, mode, torch.device(cfg.MODEL.DEVICE)
        self.half = self.device.type == "cuda"
        self.dtype = self.observed = "float16" if self.half else "float32"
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
            self.scaler = torch.amp.GradScaler(self.device.type, enabled=self.half)
            for name, head in self.model.roi_heads.named_children():
                if name in ("box_head", "mask_head"):
                    head.register_forward_pre_hook(functools.partial(self._count, name))

    def _count(self, name: str, _: nn.Module, inputs: tuple[Tensor]) -> None:
        self._rois[name.replace("head", "rois")] = len(inputs[0])

    def convert(self, batch: Batch) -> tuple[list[Tensor], list[dict[str, Tensor]]]:
        inputs, packed = self.cfg.INPUT, batch.targets
        assert packed is not None
        affine = PixelAffine(inputs.PIXEL_MEAN, inputs.PIXEL_STD, inputs.TO_BGR255).to(self.device)
        images, targets = [], []
        for image, (height, width) in enumerate(batch.images.sizes.tolist()):
            images.append(
                affine(batch.images.pixels[image, None, :, :height, :width])[0].contiguous()
            )
            valid = packed.valid[image]
            boxes = packed.boxes[image, valid]
            target = {
                "boxes": boxes + boxes.new_tensor([0, 0, 1, 1]),
                "labels": packed.labels[image, valid],
            }
            if self.cfg.MODEL.MASK_ON and self.mode == "train":
                frames = boxes.new_tensor([0, 0, width, height]).expand(len(boxes), 4)
                ranges = packed.edge_ranges[image, valid]
                target["masks"] = ops.rasterize(packed.edges, ranges, frames, height, width).byte()
            targets.append(target)
        return images, targets

    def run(self, inputs: tuple[list[Tensor], list[dict[str, Tensor]]]) -> Any:
        images, targets = inputs
        autocast = torch.autocast(self.device.type, torch.float16, enabled=self.half)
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
