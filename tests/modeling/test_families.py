"""Every detector family, through training, testing, graphs and export."""

import functools
import re
from pathlib import Path

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional as F
from torchvision.ops import sigmoid_focal_loss

from detlib import engine, ops, precision
from detlib.engine import load_config
from detlib.errors import DetlibError
from detlib.export import export
from detlib.graphs.escapes import escaping_ops
from detlib.inference import Predictor
from detlib.inference.step import inference_step
from detlib.modeling import build_detection_model
from detlib.structures.keypoint import PERSON_NAMES, mirror_order
from detlib.utils.nested import flatten
from detlib.utils.tensors import map_tensors

from families import FAMILIES, add_keypoints, family_values
from helpers import (
    DEVICE,
    changed,
    edited,
    logged_rows,
    pairs,
    random_boxes,
    read_json,
    training_batches,
)
from parity_cases import Case
from steps import TOLERANCE, make_step

each_family = pytest.mark.parametrize("name", FAMILIES)


@pytest.fixture
def family(cfg, name, shapes, tmp_path):
    return changed(cfg, family_values(name, shapes, tmp_path))


@each_family
@pytest.mark.parametrize("dtype", ["bfloat16", "torchscript_half"])
def test_it_trains_tests_predicts_and_exports(family, name, dtype, shapes):
    (metrics,) = engine.train(changed(family, {"DTYPE": dtype})).values()
    assert metrics["precision"]["observed"] == ("bfloat16" if dtype == "bfloat16" else "float16")
    tasks = {"box_proposal"} if name == "rpn" else {"bbox"}
    tasks |= {
        task
        for task, key in (
            ("segm", "MASK_ON"),
            ("panoptic", "PANOPTIC_ON"),
            ("keypoints", "KEYPOINT_ON"),
        )
        if family.MODEL[key]
    }
    assert metrics["per_class"].keys() == tasks
    assert all(0 < row["loss"] < 20 for row in logged_rows(family.OUTPUT_DIR))
    checkpoint = Path(family.OUTPUT_DIR, "model_final.pth")
    prediction = Predictor(checkpoint)(shapes.with_suffix("") / "0001.png")
    assert len(prediction) == len(prediction.to_json()) > 0
    if "keypoints" in name:
        assert prediction.keypoints.shape == (len(prediction), 3, 3)
    if dtype == "bfloat16":
        outputs = export(checkpoint, "torchscript", "model.pt", overrides=["DTYPE", "float32"])[
            "outputs"
        ]
        assert len(outputs) == 2 + len(tasks)


@pytest.mark.parametrize(
    "name", ["retinanet", "keypoints", "c4", "cascade", "panoptic", "retinanet_torchvision"]
)
@pytest.mark.slow
def test_it_exports_to_onnx(family):
    pytest.importorskip("onnxruntime")
    engine.train(family, skip_test=True)
    assert (
        export(Path(family.OUTPUT_DIR, "model_final.pth"), "onnx", "model.onnx")["dtype"]
        == "float32"
    )


@each_family
def test_graphs_replay_what_the_references_compute(family, graphs):
    family = changed(family, {"DATALOADER.ASPECT_RATIO_GROUPING": False, "SOLVER.BASE_LR": 0.001})
    batches, results = training_batches(family, 5, DEVICE, bucketed=True), []
    for kernels in (True, False):
        with ops.force_kernels(kernels):
            step, _ = make_step(family)
            values = torch.stack([step.run([batch]) for batch in batches])
            detect = inference_step(family, step.model.eval(), step.strategy)
            results.append((values, [detect(images).scores for images, _ in batches]))
        escapes = any(family.MODEL.RESNETS.STAGE_WITH_DCN) and escaping_ops()
        assert step.gradients.replays == detect.replays == (2 if kernels and not escapes else 0)
    torch.testing.assert_close(*results, **TOLERANCE)


@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "deformable"])
def test_no_shape_depends_on_the_data(family):
    model, (batch,) = build_detection_model(family), training_batches(family, 1)
    with FakeTensorMode(allow_non_fake_inputs=True) as mode, ops.force_kernels(True):
        images, targets = map_tensors(mode.from_tensor, batch)
        if hasattr(model, "sample"):
            sampled = model.sample(images, targets)
            losses = model.instance_losses(sampled, model.box_losses(sampled), 8)
        else:
            losses = model.losses(images, targets)
        trained = [p for p in model.parameters() if p.requires_grad]
        assert len(torch.autograd.grad(sum(losses.values()), trained)) == len(trained)
        assert model.eval().detect(images).boxes.size(0) == 2


@pytest.mark.parametrize("name", ["cascade", "panoptic", "retinanet_detectron2"])
def test_every_strategy_gives_float32s_losses(family):
    batch, losses = training_batches(family, 1, DEVICE), {}
    for dtype in precision.names(training=True):
        step, _ = make_step(family, dtype)
        losses[dtype] = step.run(batch)[: len(step.loss_names)].sum().item()
    assert losses == pytest.approx(dict.fromkeys(losses, losses["float32"]), rel=0.1)


def upstream_configs(reference):
    return sorted((reference / "upstream-configs").rglob("*.yaml"))


def test_fbnet_configs_say_that_it_is_left_out(reference):
    files = [file for file in upstream_configs(reference) if "fbnet" in file.name]
    assert len(files) == 7
    for file in files:
        with pytest.raises(DetlibError, match="FBNet is not supported"):
            load_config(file)


@functools.cache
def architectures(reference):
    """One file for each distinct `MODEL` section, apart from the weights."""
    files = [file for file in upstream_configs(reference) if "fbnet" not in file.name]
    assert len(files) == 59
    configs = [load_config(file, ["MODEL.WEIGHT", ""]) for file in files]
    return list({repr((cfg.MODEL, cfg.TEST.BBOX_AUG)): cfg for cfg in configs}.values())


@pytest.mark.parametrize("part", range(4))
def test_upstream_configs_build_at_full_size(reference, part):
    for cfg in architectures(reference)[part::4]:
        model = build_detection_model(cfg)
        assert sum(parameter.numel() for parameter in model.parameters()) > 8e6


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("part", range(2))
def test_upstream_architectures_train_and_test_when_narrowed(
    reference, shapes, tmp_path, dtype, part
):
    def edit(data):
        add_keypoints(data)
        data["images"] = data["images"][:2]
        data["annotations"] = [row for row in data["annotations"] if row["image_id"] <= 2]

    data, narrowed = edited(shapes, tmp_path, edit), {}
    for cfg in architectures(reference):
        values = {
            key: 16
            for key in flatten(cfg)
            if re.search("_TOP_N|_HEAD_DIM|ROI_HEADS.BATCH|STEM_OUT|RES2", key)
        }
        values |= {key: (8, 8) for key in flatten(cfg) if key.endswith("CONV_LAYERS")}
        values |= {key: 64 for key in flatten(cfg) if "_SIZE_T" in key or key.endswith("MAX_SIZE")}
        values |= {
            "MODEL.RESNETS.BACKBONE_OUT_CHANNELS": 16
            if "FPN" in cfg.MODEL.BACKBONE.CONV_BODY
            else 64,
            "MODEL.RESNETS.NUM_GROUPS": min(2, cfg.MODEL.RESNETS.NUM_GROUPS),
            "MODEL.RESNETS.WIDTH_PER_GROUP": 4,
            "MODEL.GROUP_NORM.NUM_GROUPS": 2,
            "MODEL.ROI_BOX_HEAD.NUM_CLASSES": 0,
            "TEST.BBOX_AUG.SCALES": (48,),
            "INPUT.PIXEL_STD": [5000] * 3,  # no trained norms keep a deep network's values small
            "DATASETS.TRAIN": data,
            "DATASETS.TEST": data,
            "DATALOADER.NUM_WORKERS": 0,
            "SOLVER.IMS_PER_BATCH": 1,
            "SOLVER.MAX_ITER": 1,
            "SOLVER.BASE_LR": 1e-6,
            "DTYPE": dtype,
        }
        cfg = changed(cfg, values)
        narrowed[repr((cfg.MODEL, cfg.TEST.BBOX_AUG))] = cfg
    for number, cfg in list(enumerate(narrowed.values()))[part::2]:
        (metrics,) = engine.train(changed(cfg, {"OUTPUT_DIR": number})).values()
        assert metrics["precision"]["observed"] == dtype
        assert logged_rows(str(number))[0]["loss"] > 0


def test_focal_loss_equals_torchvisions_and_survives_confidence():
    logits, labels = torch.randn(200, 5) * 3, torch.randint(-1, 6, (200,))
    one_hot = F.one_hot(labels.clamp(min=0), 6)[:, 1:].float()
    expected = sigmoid_focal_loss(logits, one_hot, 0.25, 2.0)[labels >= 0].sum()
    torch.testing.assert_close(ops.focal_loss(logits, labels, 0.25, 2.0), expected)
    confident = torch.tensor([[20.0, -20]], requires_grad=True)
    loss = ops.focal_loss(confident, torch.tensor([1]), 0.25, 2.0)
    assert loss < 1e-20
    assert torch.autograd.grad(loss, confident)[0].abs().max() < 1e-20


def test_heatmap_peaks_equal_the_argmax_of_a_full_resize():
    boxes = torch.cat([random_boxes(6, largest=100), random_boxes(6, largest=1300)])
    heatmaps = torch.randn(12, 4, 56, 56)
    # Any map will do for a small box, all of whose pixels are read. A large one needs a peak.
    cells, centres = torch.arange(56.0), torch.rand(2, 6, 4, 1, 1) * 55
    heatmaps[6:] = (
        0.3 * heatmaps[6:] - ((cells[:, None] - centres[0]) ** 2 + (cells - centres[1]) ** 2) / 2
    )
    for box, heatmap, peaks in zip(
        boxes, heatmaps, ops.heatmap_peaks(heatmaps, boxes), strict=True
    ):
        sides = (box[2:] - box[:2]).clamp(min=1)
        width, height = sides.ceil().int().tolist()
        logits, index = (
            F.interpolate(heatmap[None], (height, width), mode="bicubic")[0].flatten(1).max(1)
        )
        points = (
            torch.stack([index % width, index // width], 1) + 0.5
        ) * sides / sides.ceil() + box[:2]
        torch.testing.assert_close(peaks[:, 2], logits, atol=1e-4, rtol=0)
        torch.testing.assert_close(peaks[:, :2], points, atol=1.01, rtol=0)


@pytest.mark.parametrize(
    ("names", "axis", "order"),
    [
        (PERSON_NAMES[:5], 0, [0, 2, 1, 4, 3]),
        (["right ear", "nose", "Left Ear"], 1, [2, 1, 0]),
        (["LShoulder", "RShoulder", "paw_l", "paw_r"], 0, [1, 0, 3, 2]),
        (["topLeft", "topRight", "bottomLeft", "bottomRight"], 1, [2, 3, 0, 1]),
        (["corner1", "corner2"], 0, None),
        (["left eye", "tail"], 0, None),
        ([], 0, None),
    ],
)
def test_names_decide_which_keypoints_swap(names, axis, order):
    assert mirror_order(names, axis) == order


@pytest.mark.parametrize("name", ["mask_rcnn_fpn", "retinanet", "keypoint_rcnn_fpn"])
def test_box_augmentation(reference, name):
    case = Case(reference, name)

    def scores(folder, values):
        values = {
            "DATASETS.TEST": case.data,
            "OUTPUT_DIR": folder,
            **{f"TEST.BBOX_AUG.{k}": v for k, v in values.items()},
        }
        (metrics,) = engine.test(case.weights, case.config_file, pairs(values)).values()
        return {task: metrics[task]["AP"] for task in case.expected["coco_ap"]}

    plain = scores("plain", {})
    assert scores("one view", {"ENABLED": True}) == pytest.approx(plain, abs=1e-3)
    pooled = scores(
        "pooled", {"ENABLED": True, "H_FLIP": True, "SCALES": (184,), "SCALE_H_FLIP": True}
    )
    assert pooled != plain
    assert pooled == pytest.approx(plain, abs=0.06)
    counts = [
        len(read_json(f"{folder}/inference/{case.data.stem}/bbox.json"))
        for folder in ("plain", "pooled")
    ]
    assert (
        counts[0] < counts[1] < 2 * counts[0]
    )  # a view that was mapped back wrongly would double them


def test_proposals_from_a_trained_rpn_have_high_recall(reference):
    case = Case(reference)
    values = {"DATASETS.TEST": case.data, "MODEL.MASK_ON": False, "MODEL.RPN_ONLY": True}
    (metrics,) = engine.test(case.weights, case.config_file, pairs(values)).values()
    assert len(metrics["box_proposal"]) == 8
    assert 0.5 < metrics["box_proposal"]["AR@100"] < 1
    assert torch.load("inference/instances_val/box_proposals.pth")[102].shape == (100, 5)
    cfg = case.config(values | {"DATASETS.TEST": str(case.data)})
    (result,) = case.model(cfg).eval()(case.samples(cfg, [102], is_train=False)[0])
    torch.testing.assert_close(
        result.get_field("objectness"), case.arrays["102/objectness"], atol=1e-4, rtol=0
    )
