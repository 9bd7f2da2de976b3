"""Against checkpoints and outputs of maskrcnn-benchmark, within that data's stated tolerances."""

import shutil

import pytest
import torch
from PIL import Image
from pycocotools import mask as coco_mask

from detlib import ops, precision
from detlib.checkpoint import DetectronCheckpointer
from detlib.cli import main
from detlib.data import transforms
from detlib.engine import load_config
from detlib.engine.step import TrainStep
from detlib.formats.images import to_tensor
from detlib.modeling import build_detection_model
from detlib.solver import make_lr_scheduler, make_optimizer
from detlib.structures import pack_images, pack_targets, to_image_list
from detlib.utils.tensors import map_tensors

from helpers import DEVICE, read_json
from parity_cases import Case, pair_up

CASES = [
    "mask_rcnn_fpn",
    "mask_rcnn_c4",
    "retinanet",
    "keypoint_rcnn_fpn",
    "mask_rcnn_gn_xconv",
    "faster_rcnn_resnext_mdcn",
]
VARIANTS = [(name, variant) for name in CASES for variant in ("plain", "flipped")]
VARIANTS += [("mask_rcnn_fpn", "per_image_top_n"), ("mask_rcnn_fpn", "large")]


@pytest.fixture(autouse=True)
def _without_tf32():
    with precision.build("float32_ieee", DEVICE).autocast():
        yield


def check_detections(case, result, prefix):
    arrays = case.arrays
    index = pair_up(
        result.bbox,
        arrays[f"{prefix}/boxes"],
        result.get_field("labels"),
        arrays[f"{prefix}/labels"],
    )
    result = result.to("cpu")[index]
    torch.testing.assert_close(
        result.get_field("scores"), arrays[f"{prefix}/scores"], atol=1e-4, rtol=0
    )
    if f"{prefix}/mask_probs" in arrays:
        masks = result.get_field("mask")[:, 0]
        torch.testing.assert_close(masks, arrays[f"{prefix}/mask_probs"], atol=2e-3, rtol=0)
    if f"{prefix}/keypoints" in arrays:
        keypoints = result.get_field("keypoints")
        moved = (keypoints.keypoints - arrays[f"{prefix}/keypoints"]).abs().amax(2)
        assert (moved > 0.02).float().mean() <= 0.02
        assert moved.max() <= 1.02
        torch.testing.assert_close(
            keypoints.get_field("logits"), arrays[f"{prefix}/keypoint_logits"], atol=2e-3, rtol=0
        )


@pytest.mark.parametrize("capped", [False, True])
@pytest.mark.parametrize("name", CASES)
@torch.no_grad()
def test_detections(reference, name, capped):
    case = Case(reference, name)
    cfg = case.config(case.expected["capped"]["overrides"] if capped else None)
    model = case.model(cfg).to(DEVICE).eval()
    for entry in case.expected["reference_images"]:
        images, _ = case.samples(cfg, [entry["image_id"]], is_train=False)
        assert list(images[0].shape[1:]) == entry["input_hw"]
        check_detections(case, model(images)[0], f"{'capped/' * capped}{entry['image_id']}")


@torch.no_grad()
def test_features_and_proposals(reference):
    case = Case(reference)
    cfg = case.config()
    model = case.model(cfg).eval()
    for entry in case.expected["reference_images"]:
        key = entry["image_id"]
        images = pack_images(to_image_list(case.samples(cfg, [key], is_train=False)[0]))
        features = model.backbone(model.normalizer(images))
        means = torch.stack([feature[0].mean((1, 2)) for feature in features])
        torch.testing.assert_close(means, case.arrays[f"{key}/feature_means"], atol=2e-3, rtol=0)
        proposals = model.rpn.propose(model.rpn(features), images.sizes)
        index = pair_up(proposals.boxes[proposals.valid], case.arrays[f"{key}/proposals"])
        scores = proposals.logits[proposals.valid][index].sigmoid()
        torch.testing.assert_close(scores, case.arrays[f"{key}/objectness"], atol=1e-4, rtol=0)


@torch.no_grad()
@pytest.mark.slow
def test_one_image_through_the_kernels(reference):
    case = Case(reference)
    cfg = case.config({"MODEL.ROI_HEADS.DETECTIONS_PER_IMG": 8})
    model = case.model(cfg).to(DEVICE).eval()
    with ops.force_kernels(True):
        (result,) = model(case.samples(cfg, [104], is_train=False)[0])
    check_detections(case, result, 104)


@pytest.mark.parametrize(
    ("name", "variant", "sparse"), [(*v, False) for v in VARIANTS] + [(CASES[0], "plain", True)]
)
def test_losses_and_gradients(reference, name, variant, sparse, monkeypatch):
    case = Case(reference, name)
    expected = case.expected["train"][variant]
    cfg = case.config(expected["overrides"])
    model = case.model(cfg).to(DEVICE)
    if sparse:  # these cases sample every anchor, for which the model would choose the dense head
        monkeypatch.setattr(model.rpn, "_is_sparse", lambda _: True)
    losses = model(*case.samples(cfg, expected["image_ids"], is_train=True))
    sum(losses.values()).backward()

    assert {k: v.item() for k, v in losses.items()} == pytest.approx(expected["losses"], rel=1e-3)
    norms = {k: p.grad.norm().item() for k, p in model.named_parameters() if p.requires_grad}
    wanted = expected["grad_norms"]
    assert {key: norms[key] for key in wanted} == pytest.approx(wanted, rel=1e-2, abs=1e-6)
    total = torch.tensor(list(norms.values())).norm().item()
    assert total == pytest.approx(expected["total_grad_norm"], rel=1e-2)


def test_rois_and_mask_targets(reference):
    case = Case(reference)
    expected = case.expected["train"]["plain"]
    cfg = case.config(expected["overrides"])
    images, boxlists = case.samples(cfg, expected["image_ids"], is_train=True)
    targets = pack_targets(boxlists)
    samples = case.model(cfg).sample(pack_images(to_image_list(images)), targets).samples
    for image, image_id in enumerate(expected["image_ids"]):
        rois, labels, masks = (
            case.arrays[f"train/{image_id}/{key}"] for key in ("rois", "roi_labels", "mask_targets")
        )
        objects = samples.objects[image]
        ours = (targets.labels[image, objects] * samples.positive[image])[samples.valid[image]]
        index = pair_up(samples.boxes[image, samples.valid[image]], rois, ours, labels)
        ranges = targets.edge_ranges[image, objects[index][labels > 0]]
        drawn = ops.rasterize(targets.edges, ranges, rois[labels > 0], 28, 28)
        assert torch.equal(drawn, masks.bool())


@pytest.mark.parametrize("start", ["fresh", "resumed"])
def test_five_sgd_steps(reference, start, tmp_path):
    case = Case(reference)
    expected = case.expected["sgd"][start]
    cfg = case.config(expected["overrides"])
    model = build_detection_model(cfg).to(DEVICE)
    optimizer = make_optimizer(cfg, model)
    scheduler = make_lr_scheduler(cfg, optimizer)
    if start == "resumed":
        shutil.copy(case.weights, tmp_path / "model_0000100.pth")
        (tmp_path / "last_checkpoint").write_text("old/place/model_0000100.pth")
    extras = DetectronCheckpointer(cfg, model, optimizer, scheduler, tmp_path).load(case.weights)
    assert extras.get("iteration", 0) == expected["steps"][0]["iteration"] - 1
    before = {name: p.detach().clone() for name, p in model.named_parameters()}
    strategy = precision.build("float32_ieee", DEVICE)
    step = TrainStep(cfg, strategy.prepare(model, optimizer), strategy)
    images, targets = case.samples(cfg, expected["image_ids"], is_train=True)
    batch = pack_images(to_image_list(images)), pack_targets(targets)

    for wanted in expected["steps"]:
        assert float(optimizer.param_groups[0]["lr"]) == pytest.approx(wanted["lr"])
        values = step.run([map_tensors(lambda x: x.to(DEVICE), batch)]).tolist()
        losses = dict(zip(step.loss_names, values, strict=False))
        assert losses == pytest.approx(wanted["losses"], rel=1e-3)
        scheduler.step()
    moved = {
        k: (model.get_parameter(k) - before[k]).norm().item() for k in expected["update_norms"]
    }
    assert moved == pytest.approx(expected["update_norms"], rel=1e-2, abs=1e-6)


@pytest.mark.parametrize("name", CASES)
def test_ap_through_the_command(reference, name, tmp_path):
    case = Case(reference, name)
    arguments = ["--config-file", case.config_file, "--ckpt", case.weights]
    assert main(map(str, ["test", *arguments, "DATASETS.TEST", case.data])) == 0
    metrics = read_json(tmp_path / "inference" / case.data.stem / "metrics.json")
    for task, expected in case.expected["coco_ap"].items():
        assert metrics[task]["AP"] == pytest.approx(expected["AP"], abs=0.005)
    assert metrics["precision"] == {"strategy": "float32", "observed": "float32"}


@pytest.mark.parametrize("name", CASES)
def test_exports_and_ap_with_pillows_resize(reference, name, tmp_path, monkeypatch):
    def resize(pixels, shape, antialias):
        image = Image.fromarray(pixels.permute(1, 2, 0).numpy())
        return to_tensor(image.resize(shape[::-1], Image.BILINEAR))

    monkeypatch.setattr(transforms, "resize", resize)
    case = Case(reference, name)
    arguments = ["--config-file", case.config_file, "--ckpt", case.weights]
    assert main(map(str, ["test", *arguments, "DATASETS.TEST", case.data])) == 0
    folder = tmp_path / "inference" / case.data.stem
    metrics = read_json(folder / "metrics.json")
    for task, expected in case.expected["coco_ap"].items():
        assert metrics[task] == pytest.approx(expected, abs=0.002)

    def columns(path):
        rows = read_json(path)
        ids = [row["image_id"] * 1000 + row["category_id"] for row in rows]
        return torch.tensor([row["bbox"] for row in rows]), torch.tensor(ids)

    (boxes, ids), (wanted, wanted_ids) = (columns(f / "bbox.json") for f in (folder, case.folder))
    index = pair_up(boxes, wanted, ids, wanted_ids)
    if "segm" in metrics:
        ours, theirs = (
            [r["segmentation"] for r in read_json(f / "segm.json")] for f in (folder, case.folder)
        )
        same = [
            ours[i] == rle or coco_mask.iou([ours[i]], [rle], [0])[0, 0] >= 0.99
            for i, rle in zip(index, theirs, strict=True)
        ]
        assert sum(same) >= 0.95 * len(same)


@pytest.mark.parametrize(
    "name",
    [
        "e2e_mask_rcnn_R_50_FPN_1x",
        "e2e_faster_rcnn_R_50_C4_1x",
        "e2e_keypoint_rcnn_R_50_FPN_1x",
        "retinanet_R-50-FPN_1x",
    ],
)
def test_full_size_state_dict(reference, name):
    overrides = ["MODEL.WEIGHT", ""] + ["MODEL.CLASS_NAMES", "person"] * ("keypoint" in name)
    model = build_detection_model(load_config(f"{name}.yaml", overrides))
    shapes = [(key, list(value.shape)) for key, value in model.state_dict().items()]
    assert shapes == list(
        read_json(reference / "parity" / "state_dict_keys" / f"{name}.json").items()
    )
