"""Every config key and its default. Keys marked "detlib" are not in maskrcnn-benchmark."""

from collections.abc import Mapping
from typing import Any

from detlib.config.node import Config
from detlib.errors import DetlibError
from detlib.structures.conventions import UPSTREAM_NAME
from detlib.utils.nested import flatten

_C = Config()

# A precision strategy's name. "auto": the checkpoint's, else the best that the device has.
_C.DTYPE = "auto"
_C.AMP_VERBOSE = False  # log the loss scale and skipped steps on every log line
_C.SEED = 0  # detlib: decides the initial weights, the data order and all sampling
_C.OUTPUT_DIR = "."
_C.PATHS_CATALOG = ""  # a Python file that defines DatasetCatalog and ModelCatalog

_C.MODEL = Config()
_C.MODEL.META_ARCHITECTURE = "GeneralizedRCNN"  # a registered detector
_C.MODEL.DEVICE = "auto"  # "auto": CUDA if there is a GPU, else the CPU
_C.MODEL.COMPILE = False  # detlib: torch.compile on the backbone and the dense head
_C.MODEL.CUDA_GRAPHS = True  # detlib: replay steps of recurring shapes as CUDA graphs
_C.MODEL.WEIGHT = ""  # a path, a URL, catalog://... or hf://owner/name
_C.MODEL.CONVENTIONS = UPSTREAM_NAME  # detlib: or "detectron2" or "torchvision"; weights bring it
_C.MODEL.FROM_WEIGHTS = ()  # detlib: a record of the keys that another library's weights have set
_C.MODEL.CLASS_NAMES = ()  # detlib: labels 1, 2, ... Empty: from the data or the checkpoint
_C.MODEL.KEYPOINT_NAMES = ()  # detlib: they tell which swap in a mirror. Empty: from the data
_C.MODEL.MASK_ON = False
_C.MODEL.KEYPOINT_ON = False
_C.MODEL.PANOPTIC_ON = False  # detlib: add a semantic head, and merge its stuff with the masks
_C.MODEL.RETINANET_ON = False
_C.MODEL.RPN_ONLY = False
_C.MODEL.CLS_AGNOSTIC_BBOX_REG = False

_C.INPUT = Config()
_C.INPUT.MIN_SIZE_TRAIN = (800,)  # the shorter side; each image picks one entry
_C.INPUT.MAX_SIZE_TRAIN = 1333
_C.INPUT.MIN_SIZE_TEST = 800
_C.INPUT.MAX_SIZE_TEST = 1333
# These three, and RESNETS.STRIDE_IN_1X1, give way to the conventions of the weights.
_C.INPUT.PIXEL_MEAN = [102.9801, 115.9465, 122.7717]
_C.INPUT.PIXEL_STD = [1.0, 1.0, 1.0]
_C.INPUT.TO_BGR255 = True  # BGR in 0..255; otherwise RGB in 0..1
_C.INPUT.BIT_DEPTH = 0  # detlib: the least that 16-bit files hold. 0: from the data, or each image
_C.INPUT.BRIGHTNESS = 0.0
_C.INPUT.CONTRAST = 0.0
_C.INPUT.SATURATION = 0.0
_C.INPUT.HUE = 0.0
_C.INPUT.HORIZONTAL_FLIP_PROB_TRAIN = 0.5
_C.INPUT.VERTICAL_FLIP_PROB_TRAIN = 0.0
_C.INPUT.COPY_PASTE = 0.0  # detlib: the chance that an image gets up to three of another's objects
_C.INPUT.ZOOM_TRAIN = (1.0, 1.0)  # detlib: a random scale in this range; above 1 it crops

# An entry is a catalog name, a dataset's folder or file, or annotations.json::image_folder.
_C.DATASETS = Config()
_C.DATASETS.TRAIN = ()
_C.DATASETS.TEST = ()
_C.DATASETS.FIELDS = ()  # detlib: keys of a COCO file's objects or images to give to the model
_C.DATASETS.HOLD_OUT = 0.0  # detlib: with no TEST and no splits, test on this share of TRAIN

_C.DATALOADER = Config()
_C.DATALOADER.NUM_WORKERS = 4
_C.DATALOADER.SIZE_DIVISIBILITY = 0  # pad to a multiple of this; with an FPN, also of 32
_C.DATALOADER.ASPECT_RATIO_GROUPING = True
_C.DATALOADER.FILTER_EMPTY_ANNOTATIONS = False  # detlib: train on no image that has no objects
_C.DATALOADER.REPEAT_THRESHOLD = -1.0  # detlib: repeat classes rarer than this. -1: for LVIS

_C.MODEL.BACKBONE = Config()
_C.MODEL.BACKBONE.CONV_BODY = "R-50-C4"
_C.MODEL.BACKBONE.FREEZE_CONV_BODY_AT = 2  # n freezes the stem and n - 1 stages
_C.MODEL.BACKBONE.NORM = "frozen"  # detlib: or "batch", which trains, or "group"
_C.MODEL.BACKBONE.PYRAMID = "auto"  # detlib: "auto" gives a plain ViT the simple one; or "fpn"

_C.MODEL.FPN = Config()
_C.MODEL.FPN.USE_GN = False
_C.MODEL.FPN.USE_RELU = False

_C.MODEL.GROUP_NORM = Config()
_C.MODEL.GROUP_NORM.DIM_PER_GP = -1  # set this or NUM_GROUPS, and the other to -1
_C.MODEL.GROUP_NORM.NUM_GROUPS = 32
_C.MODEL.GROUP_NORM.EPSILON = 1e-5

_C.MODEL.RESNETS = Config()
_C.MODEL.RESNETS.NUM_GROUPS = 1
_C.MODEL.RESNETS.WIDTH_PER_GROUP = 64
_C.MODEL.RESNETS.STRIDE_IN_1X1 = True
_C.MODEL.RESNETS.TRANS_FUNC = "BottleneckWithFixedBatchNorm"
_C.MODEL.RESNETS.STEM_FUNC = "StemWithFixedBatchNorm"
_C.MODEL.RESNETS.NORM_EPSILON = -1.0  # detlib: that of the loaded batch norms. -1: by the file
_C.MODEL.RESNETS.RES5_DILATION = 1
_C.MODEL.RESNETS.BACKBONE_OUT_CHANNELS = 1024
_C.MODEL.RESNETS.RES2_OUT_CHANNELS = 256
_C.MODEL.RESNETS.STEM_OUT_CHANNELS = 64
_C.MODEL.RESNETS.STAGE_WITH_DCN = (False, False, False, False)
_C.MODEL.RESNETS.WITH_MODULATED_DCN = False
_C.MODEL.RESNETS.DEFORMABLE_GROUPS = 1

_C.MODEL.RPN = Config()
_C.MODEL.RPN.NAME = "RPN"  # detlib: a registered proposal head
_C.MODEL.RPN.USE_FPN = False
_C.MODEL.RPN.RPN_HEAD = "SingleConvRPNHead"
_C.MODEL.RPN.TWO_CONVS = False  # detlib: a second 3 x 3 convolution in that head
_C.MODEL.RPN.ANCHOR_SIZES = (32, 64, 128, 256, 512)
_C.MODEL.RPN.ANCHOR_STRIDE = (16,)
_C.MODEL.RPN.ASPECT_RATIOS = (0.5, 1.0, 2.0)
_C.MODEL.RPN.STRADDLE_THRESH = 0  # anchors further outside the image get no loss; -1: all do
_C.MODEL.RPN.FG_IOU_THRESHOLD = 0.7
_C.MODEL.RPN.BG_IOU_THRESHOLD = 0.3
_C.MODEL.RPN.BATCH_SIZE_PER_IMAGE = 256
_C.MODEL.RPN.POSITIVE_FRACTION = 0.5
_C.MODEL.RPN.PRE_NMS_TOP_N_TRAIN = 12000  # this and the next three: for each image and level
_C.MODEL.RPN.PRE_NMS_TOP_N_TEST = 6000
_C.MODEL.RPN.POST_NMS_TOP_N_TRAIN = 2000
_C.MODEL.RPN.POST_NMS_TOP_N_TEST = 1000
_C.MODEL.RPN.NMS_THRESH = 0.7
_C.MODEL.RPN.MIN_SIZE = 0
_C.MODEL.RPN.BBOX_REG_LOSS = "smooth_l1"  # detlib: or "l1", "giou" or a registered one
_C.MODEL.RPN.BBOX_REG_BETA = 1.0 / 9  # detlib: where smooth L1 turns linear; 0: plain L1
_C.MODEL.RPN.FPN_POST_NMS_TOP_N_TRAIN = 2000
_C.MODEL.RPN.FPN_POST_NMS_TOP_N_TEST = 2000
_C.MODEL.RPN.FPN_POST_NMS_PER_BATCH = True  # in training, each two images share the limit

_C.MODEL.ROI_HEADS = Config()
_C.MODEL.ROI_HEADS.EXTRA_HEADS = ()  # detlib: further registered instance heads
_C.MODEL.ROI_HEADS.USE_FPN = False
_C.MODEL.ROI_HEADS.FG_IOU_THRESHOLD = 0.5
_C.MODEL.ROI_HEADS.BG_IOU_THRESHOLD = 0.5
_C.MODEL.ROI_HEADS.BBOX_REG_WEIGHTS = (10.0, 10.0, 5.0, 5.0)
_C.MODEL.ROI_HEADS.BBOX_REG_LOSS = "smooth_l1"  # detlib: as the RPN's
_C.MODEL.ROI_HEADS.BBOX_REG_BETA = 1.0  # detlib: as the RPN's
_C.MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE = 512
_C.MODEL.ROI_HEADS.POSITIVE_FRACTION = 0.25
_C.MODEL.ROI_HEADS.SCORE_THRESH = 0.05
_C.MODEL.ROI_HEADS.NMS = 0.5
_C.MODEL.ROI_HEADS.DETECTIONS_PER_IMG = 100


def _roi_head(extractor: str, predictor: str) -> Config:
    head = Config()
    head.FEATURE_EXTRACTOR = extractor
    head.PREDICTOR = predictor
    head.POOLER_RESOLUTION = 14
    head.POOLER_SAMPLING_RATIO = 0  # 0: as many samples as a bin has cells
    head.POOLER_SCALES = (1.0 / 16,)
    head.MLP_HEAD_DIM = 1024
    return head


_C.MODEL.ROI_BOX_HEAD = _roi_head("ResNet50Conv5ROIFeatureExtractor", "FastRCNNPredictor")
_C.MODEL.ROI_BOX_HEAD.NAME = "BoxHead"  # detlib: a registered box head
_C.MODEL.ROI_BOX_HEAD.NUM_CLASSES = 0  # with the background. 0: from the data or the checkpoint
_C.MODEL.ROI_BOX_HEAD.USE_GN = False
_C.MODEL.ROI_BOX_HEAD.DILATION = 1
_C.MODEL.ROI_BOX_HEAD.CONV_HEAD_DIM = 256
_C.MODEL.ROI_BOX_HEAD.NUM_STACKED_CONVS = 4

# The stages of the CascadeBoxHead after its first, which follows ROI_HEADS.
_C.MODEL.CASCADE = Config()
_C.MODEL.CASCADE.IOU_THRESHOLDS = (0.6, 0.7)  # detlib
_C.MODEL.CASCADE.BBOX_REG_WEIGHTS = ([20.0, 20.0, 10.0, 10.0], [30.0, 30.0, 15.0, 15.0])  # detlib

_C.MODEL.ROI_MASK_HEAD = _roi_head("ResNet50Conv5ROIFeatureExtractor", "MaskRCNNC4Predictor")
_C.MODEL.ROI_MASK_HEAD.NAME = "MaskHead"  # detlib: a registered instance head
_C.MODEL.ROI_MASK_HEAD.SKIPPED_CLASSES = ()  # detlib: they get empty masks; follows the data
_C.MODEL.ROI_MASK_HEAD.LOSS_WEIGHT = 1.0  # detlib
_C.MODEL.ROI_MASK_HEAD.CONV_LAYERS = (256, 256, 256, 256)
_C.MODEL.ROI_MASK_HEAD.RESOLUTION = 14
_C.MODEL.ROI_MASK_HEAD.SHARE_BOX_FEATURE_EXTRACTOR = True
_C.MODEL.ROI_MASK_HEAD.POSTPROCESS_MASKS = False  # `model(images)` pastes masks into the image
_C.MODEL.ROI_MASK_HEAD.POSTPROCESS_MASKS_THRESHOLD = 0.5
_C.MODEL.ROI_MASK_HEAD.DILATION = 1
_C.MODEL.ROI_MASK_HEAD.USE_GN = False

_C.MODEL.ROI_KEYPOINT_HEAD = _roi_head("KeypointRCNNFeatureExtractor", "KeypointRCNNPredictor")
_C.MODEL.ROI_KEYPOINT_HEAD.NAME = "KeypointHead"  # detlib: a registered instance head
_C.MODEL.ROI_KEYPOINT_HEAD.SKIPPED_CLASSES = ()  # detlib: as the mask head's
_C.MODEL.ROI_KEYPOINT_HEAD.CONV_LAYERS = (512,) * 8
_C.MODEL.ROI_KEYPOINT_HEAD.RESOLUTION = 14
_C.MODEL.ROI_KEYPOINT_HEAD.NUM_CLASSES = 17  # left at this, it follows the data
_C.MODEL.ROI_KEYPOINT_HEAD.SHARE_BOX_FEATURE_EXTRACTOR = True

_C.MODEL.PANOPTIC = Config()
_C.MODEL.PANOPTIC.STUFF_NAMES = ()  # detlib: labels 1, 2, ... Empty: from the data or checkpoint
_C.MODEL.PANOPTIC.NUM_CLASSES = 0  # detlib: the stuff, and one for all objects. 0: as the names
_C.MODEL.PANOPTIC.CONV_DIM = 128  # detlib
_C.MODEL.PANOPTIC.LOSS_WEIGHT = 0.5  # detlib
_C.MODEL.PANOPTIC.SCORE_THRESH = 0.5  # detlib: the least that an object needs to be merged
_C.MODEL.PANOPTIC.OVERLAP_THRESH = 0.5  # detlib: an object is left out if more of it is taken
_C.MODEL.PANOPTIC.STUFF_AREA = 4096  # detlib: the fewest pixels that a segment of stuff has

_C.MODEL.RETINANET = Config()
_C.MODEL.RETINANET.NUM_CLASSES = 0  # as ROI_BOX_HEAD.NUM_CLASSES
_C.MODEL.RETINANET.ANCHOR_SIZES = (32, 64, 128, 256, 512)
_C.MODEL.RETINANET.ANCHOR_STRIDES = (8, 16, 32, 64, 128)
_C.MODEL.RETINANET.ASPECT_RATIOS = (0.5, 1.0, 2.0)
_C.MODEL.RETINANET.STRADDLE_THRESH = 0
_C.MODEL.RETINANET.OCTAVE = 2.0
_C.MODEL.RETINANET.SCALES_PER_OCTAVE = 3
_C.MODEL.RETINANET.USE_C5 = True
_C.MODEL.RETINANET.NUM_CONVS = 4
_C.MODEL.RETINANET.BBOX_REG_WEIGHT = 4.0  # divides the box loss
_C.MODEL.RETINANET.USE_GN = False  # detlib: group norm in the towers
_C.MODEL.RETINANET.BBOX_REG_WEIGHTS = (10.0, 10.0, 5.0, 5.0)  # detlib: those of the box coder
_C.MODEL.RETINANET.BBOX_REG_LOSS = "smooth_l1"  # detlib: as the RPN's
_C.MODEL.RETINANET.BBOX_REG_BETA = 0.11
_C.MODEL.RETINANET.PRE_NMS_TOP_N = 1000
_C.MODEL.RETINANET.FG_IOU_THRESHOLD = 0.5
_C.MODEL.RETINANET.BG_IOU_THRESHOLD = 0.4
_C.MODEL.RETINANET.LOSS_ALPHA = 0.25
_C.MODEL.RETINANET.LOSS_GAMMA = 2.0
_C.MODEL.RETINANET.PRIOR_PROB = 0.01
_C.MODEL.RETINANET.INFERENCE_TH = 0.05
_C.MODEL.RETINANET.NMS_TH = 0.4

# FBNet is not built. Its keys are here so that its configs get a message that says so.
_C.MODEL.FBNET = Config()
_C.MODEL.FBNET.ARCH = "default"
_C.MODEL.FBNET.ARCH_DEF = ""
_C.MODEL.FBNET.BN_TYPE = "bn"
_C.MODEL.FBNET.SCALE_FACTOR = 1.0
_C.MODEL.FBNET.WIDTH_DIVISOR = 1
_C.MODEL.FBNET.DW_CONV_SKIP_BN = True
_C.MODEL.FBNET.DW_CONV_SKIP_RELU = True
_C.MODEL.FBNET.RPN_HEAD_BLOCKS = 0
_C.MODEL.FBNET.RPN_BN_TYPE = ""
for _head, _last_scale in (("DET", 1.0), ("KPTS", 0.0), ("MASK", 0.0)):
    _C.MODEL.FBNET[f"{_head}_HEAD_LAST_SCALE"] = _last_scale
    _C.MODEL.FBNET[f"{_head}_HEAD_BLOCKS"] = []
    _C.MODEL.FBNET[f"{_head}_HEAD_STRIDE"] = 0

_C.SOLVER = Config()
_C.SOLVER.OPTIMIZER = "SGD"  # detlib: Muon, any of torch.optim's, or a registered one
_C.SOLVER.MAX_ITER = 40000  # 0: EPOCHS passes over the data, and at least MIN_ITER steps
_C.SOLVER.EPOCHS = 12.0  # detlib
_C.SOLVER.MIN_ITER = 1000  # detlib
_C.SOLVER.IMS_PER_BATCH = 16  # images in one update, in total
_C.SOLVER.ACCUMULATE_STEPS = 1  # detlib: split that batch into this many passes, to save memory
_C.SOLVER.BASE_LR = 0.001
_C.SOLVER.BIAS_LR_FACTOR = 2.0
_C.SOLVER.BACKBONE_LR_FACTOR = 1.0  # detlib: scales the rate of the backbone's body
_C.SOLVER.MOMENTUM = 0.9
_C.SOLVER.WEIGHT_DECAY = 0.0005
_C.SOLVER.WEIGHT_DECAY_BIAS = 0.0
_C.SOLVER.WEIGHT_DECAY_NORM = -1.0  # detlib: for the parameters of norms. -1: as for any others
_C.SOLVER.CLIP_GRAD_NORM = 0.0  # detlib: the most the gradients' L2 norm may be; 0: no limit
_C.SOLVER.DECAY = "steps"  # detlib: by GAMMA at each of STEPS; "cosine"; or a registered one
_C.SOLVER.GAMMA = 0.1
_C.SOLVER.STEPS = (30000,)
_C.SOLVER.WARMUP_FACTOR = 1.0 / 3
_C.SOLVER.WARMUP_ITERS = 500
_C.SOLVER.WARMUP_METHOD = "linear"  # or "constant"
_C.SOLVER.EMA_DECAY = 0.0  # detlib: above 0, test and save a moving average of the weights
_C.SOLVER.PATIENCE = 0  # detlib: stop after this many validations with no better score; 0: never
_C.SOLVER.CHECKPOINT_PERIOD = 2500
_C.SOLVER.KEEP_CHECKPOINTS = 0  # detlib: how many periodic ones stay on disk; 0: all
_C.SOLVER.TEST_PERIOD = 0
_C.SOLVER.VALIDATIONS = 0  # detlib: if TEST_PERIOD is 0, validate this many times in the run
_C.SOLVER.LOG_PERIOD = 20  # detlib

_C.TEST = Config()
_C.TEST.IMS_PER_BATCH = 8
_C.TEST.DETECTIONS_PER_IMG = 100  # the limit of any detector with no ROI heads
_C.TEST.TILE = 0  # detlib: detect on overlapping tiles of this many pixels a side; 0: whole images
_C.TEST.KEYPOINT_SIGMAS = ()  # detlib: for OKS. Empty: COCO's for 17 keypoints, else 0.05 each
_C.TEST.EXPECTED_RESULTS = []  # rows of [task, metric, [mean, deviation]]
_C.TEST.EXPECTED_RESULTS_SIGMA_TOL = 4.0

_C.TEST.BBOX_AUG = Config()
_C.TEST.BBOX_AUG.ENABLED = False
_C.TEST.BBOX_AUG.H_FLIP = False
_C.TEST.BBOX_AUG.SCALES = ()
_C.TEST.BBOX_AUG.MAX_SIZE = 4000
_C.TEST.BBOX_AUG.SCALE_H_FLIP = False


_C.mark_as_defaults()
BUILT_IN_KEYS = tuple(flatten(_C))

# The defaults, for a script to fill in. detlib itself reads only the config that it is passed.
cfg = _C.clone()


def default_config() -> Config:
    """A fresh copy of the defaults."""
    return _C.clone()


def add_keys(defaults: Mapping[str, Any]) -> None:
    """Add dotted keys of your own. Each default also gives the type that values are read as."""
    for key, value in flatten(defaults).items():
        is_section = any(f"{own}.".startswith(f"{key}.") for own in BUILT_IN_KEYS)
        if is_section or any(key.startswith(f"{own}.") for own in BUILT_IN_KEYS):
            raise DetlibError(f"The config key {key} clashes with one of detlib's own.")
        if not _is_plain(value):
            raise DetlibError(
                f"The default of {key} must be a number, a bool, text or a tuple of those, so "
                f"that a checkpoint can hold it, not {value!r}."
            )
        for node in (_C, cfg):
            node.add_key(key, value)


def _is_plain(value: Any) -> bool:
    if type(value) in (tuple, list):
        return all(map(_is_plain, value))
    return value is None or type(value) in (bool, int, float, str)
