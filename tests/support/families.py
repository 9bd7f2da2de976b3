"""Tiny versions of each detector family, and data with keypoints for them."""

import json
from pathlib import Path

import numpy as np
from PIL import Image

from helpers import edited, read_json

_SCALES = (0.25, 0.125, 0.0625, 0.03125)
_C4 = {
    "MODEL.BACKBONE.CONV_BODY": "R-14-C4",
    "MODEL.RESNETS.BACKBONE_OUT_CHANNELS": 32,
    "MODEL.RPN.USE_FPN": False,
    "MODEL.RPN.ANCHOR_STRIDE": 16,
    "MODEL.RPN.POST_NMS_TOP_N_TEST": 20,
    "MODEL.ROI_BOX_HEAD.FEATURE_EXTRACTOR": "ResNet50Conv5ROIFeatureExtractor",
    "MODEL.ROI_BOX_HEAD.POOLER_SCALES": 0.0625,
    "MODEL.ROI_BOX_HEAD.POOLER_SAMPLING_RATIO": 0,
    "MODEL.ROI_MASK_HEAD.SHARE_BOX_FEATURE_EXTRACTOR": True,
    "MODEL.ROI_MASK_HEAD.RESOLUTION": 8,
}
_KEYPOINTS = {
    "MODEL.KEYPOINT_ON": True,
    "MODEL.ROI_KEYPOINT_HEAD.SHARE_BOX_FEATURE_EXTRACTOR": False,
    "MODEL.ROI_KEYPOINT_HEAD.CONV_LAYERS": 8,
    "MODEL.ROI_KEYPOINT_HEAD.POOLER_SCALES": _SCALES,
    "MODEL.ROI_KEYPOINT_HEAD.RESOLUTION": 56,
}
_GROUP_NORM = {
    "MODEL.RESNETS.STEM_FUNC": "StemWithGN",
    "MODEL.RESNETS.TRANS_FUNC": "BottleneckWithGN",
    "MODEL.GROUP_NORM.NUM_GROUPS": 2,
    "MODEL.FPN.USE_GN": True,
    "MODEL.ROI_BOX_HEAD.USE_GN": True,
    "MODEL.ROI_MASK_HEAD.USE_GN": True,
}
_RETINANET = {
    "MODEL.MASK_ON": False,
    "MODEL.RETINANET_ON": True,
    "MODEL.BACKBONE.CONV_BODY": "R-14-FPN-RETINANET",
    "MODEL.RETINANET.NUM_CONVS": 1,
    "MODEL.RETINANET.INFERENCE_TH": 0.001,
    "MODEL.RETINANET.PRE_NMS_TOP_N": 30,
    "TEST.DETECTIONS_PER_IMG": 10,
}
FAMILIES = {
    "c4": _C4,
    "retinanet": _RETINANET,
    "retinanet_detectron2": _RETINANET | {"MODEL.CONVENTIONS": "detectron2"},
    "retinanet_torchvision": _RETINANET
    | {
        "MODEL.CONVENTIONS": "torchvision",
        "MODEL.RETINANET.USE_GN": True,
        "MODEL.GROUP_NORM.NUM_GROUPS": 2,
    },
    "torchvision_keypoints": _KEYPOINTS
    | {"MODEL.CONVENTIONS": "torchvision", "MODEL.RPN.TWO_CONVS": True},
    "cascade": {
        "MODEL.CONVENTIONS": "detectron2",
        "MODEL.ROI_BOX_HEAD.NAME": "CascadeBoxHead",
        "MODEL.ROI_BOX_HEAD.POOLER_SAMPLING_RATIO": 0,
    },
    "panoptic": {
        "MODEL.CONVENTIONS": "detectron2",
        "MODEL.PANOPTIC_ON": True,
        "MODEL.PANOPTIC.CONV_DIM": 8,
        "MODEL.GROUP_NORM.NUM_GROUPS": 2,
    },
    "basic_blocks": {"MODEL.BACKBONE.CONV_BODY": "R-18-FPN", "MODEL.ROI_MASK_HEAD.LOSS_WEIGHT": 2},
    "keypoints": _KEYPOINTS | {"MODEL.MASK_ON": False},
    "masks_and_keypoints": _KEYPOINTS,
    "rpn": {"MODEL.MASK_ON": False, "MODEL.RPN_ONLY": True},
    "xconv_gn": _GROUP_NORM
    | {
        "MODEL.ROI_BOX_HEAD.FEATURE_EXTRACTOR": "FPNXconv1fcFeatureExtractor",
        "MODEL.ROI_BOX_HEAD.CONV_HEAD_DIM": 8,
    },
    "batch_norm": {"MODEL.BACKBONE.NORM": "batch", "MODEL.BACKBONE.FREEZE_CONV_BODY_AT": 1},
    "deformable": {
        "MODEL.RESNETS.STAGE_WITH_DCN": (False, True, True, True),
        "MODEL.RESNETS.WITH_MODULATED_DCN": True,
        "MODEL.RESNETS.DEFORMABLE_GROUPS": 2,
        "MODEL.RESNETS.NUM_GROUPS": 2,
    },
    "options": _GROUP_NORM
    | {
        "MODEL.FPN.USE_GN": False,
        "MODEL.FPN.USE_RELU": True,
        "MODEL.CLS_AGNOSTIC_BBOX_REG": True,
        "MODEL.RPN.BBOX_REG_LOSS": "l1",
        "MODEL.ROI_HEADS.BBOX_REG_LOSS": "giou",
        "MODEL.RESNETS.STAGE_WITH_DCN": (False, False, False, True),
        "MODEL.ROI_MASK_HEAD.PREDICTOR": "MaskRCNNConv1x1Predictor",
        "MODEL.ROI_MASK_HEAD.RESOLUTION": 14,
        "MODEL.ROI_MASK_HEAD.DILATION": 2,
        "INPUT.VERTICAL_FLIP_PROB_TRAIN": 0.5,
        "INPUT.SATURATION": 0.2,
    },
}


def add_keypoints(data):
    for category in data["categories"]:
        category["keypoints"] = ["left tip", "centre", "right tip"]
    for row in data["annotations"]:
        x, y, width, height = row["bbox"]
        row["keypoints"] = [
            v for share in (0.2, 0.5, 0.8) for v in (x + share * width, y + height / 2, 2)
        ]


def write_panoptic(shapes, folder):
    """Sky above and ground below, with a void row between them."""
    contents, rows = read_json(shapes), []
    Path(folder, "panoptic").mkdir(exist_ok=True)
    for image in contents["images"]:
        ids = np.zeros((image["height"], image["width"], 3), np.uint8)
        ids[:50, :, 0], ids[51:, :, 1] = 1, 1
        Image.fromarray(ids).save(Path(folder, "panoptic", image["file_name"]))
        segments = [{"id": 1, "category_id": 8}, {"id": 256, "category_id": 9}]
        rows.append(
            {"image_id": image["id"], "file_name": image["file_name"], "segments_info": segments}
        )
    stuff = [{"id": 8, "name": "sky", "isthing": 0}, {"id": 9, "name": "ground", "isthing": 0}]
    categories = [row | {"isthing": 1} for row in contents["categories"]] + stuff
    path = Path(folder, "panoptic.json")
    path.write_text(json.dumps(contents | {"annotations": rows, "categories": categories}))
    return path


def family_values(name, shapes, folder: Path):
    data = edited(shapes, folder, add_keypoints)
    if name == "panoptic":
        data += f"::{write_panoptic(shapes, folder)}"
    return FAMILIES[name] | {"DATASETS.TRAIN": data, "DATASETS.TEST": data}
