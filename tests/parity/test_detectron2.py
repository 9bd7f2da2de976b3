"""Against what detectron2 itself computed, from its own config and weights files."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools import mask as coco_mask

from detlib import Predictor, engine, ops
from detlib.checkpoint import load_weights
from detlib.config import load_config, resolve
from detlib.config.weights import read_weights
from detlib.data import build_transforms
from detlib.data.from_config import open_datasets, with_classes
from detlib.errors import DetlibError
from detlib.export import export
from detlib.export.torchscript import load as load_torchscript
from detlib.formats.images import to_tensor
from detlib.inference.loading import find_trained, load_trained
from detlib.modeling import build_detection_model
from detlib.pretrained.from_detectron2 import body_from_detectron2, from_detectron2

from helpers import pairs, read_json, run
from parity_cases import pair_up

NAMES = ["mask_rcnn_fpn", "cascade_mask_rcnn", "panoptic_fpn", "retinanet", "keypoint_rcnn_fpn"]
each_case = pytest.mark.parametrize("name", NAMES)
LOSSES = {
    "loss_cls": ("loss_classifier", "loss_retina_cls"),
    "loss_box_reg": ("loss_box_reg", "loss_retina_reg"),
    "loss_rpn_cls": ("loss_objectness",),
    "loss_rpn_loc": ("loss_rpn_box_reg",),
    "loss_keypoint": ("loss_kp",),
}


class Case:
    def __init__(self, reference, name):
        self.folder, data = reference / "parity/detectron2" / name, reference / "parity/data"
        self.files = self.folder / "model_final.pkl", self.folder / "config.yaml"
        self.data = str(data / f"{'keypoints' if 'keypoint' in name else 'instances'}_val.json")
        if name == "panoptic_fpn":
            self.data += f"::{data / 'val'}::{self.folder / 'data/panoptic_val.json'}"
        self.expected = read_json(self.folder / "expected.json")
        self.arrays = {
            k: torch.from_numpy(v) for k, v in np.load(self.folder / "expected.npz").items()
        }

    def overrides(self, values=None):
        return pairs({"DATASETS.TEST": self.data, "DTYPE": "float32", **(values or {})})

    def load(self, values=None):
        return load_trained(*find_trained(*self.files, self.overrides(values)))

    def samples(self, cfg, image_ids, is_train):
        """Through our transforms, but for the resize, which is Pillow's."""
        dataset = with_classes(cfg, open_datasets(cfg, is_train=False)[0])
        ids = [dataset.get_img_info(index)["id"] for index in range(len(dataset))]
        transform, images, targets = build_transforms(cfg, is_train), [], []
        for image_id in image_ids:
            image, target, _ = dataset[ids.index(image_id)]
            targets.append(transform(image, target)[1])
            pixels = to_tensor(image.resize(targets[-1].size, Image.BILINEAR))
            images.append(pixels.flip(2) if transform.flip_probabilities[0] else pixels)
        return images, targets


@pytest.fixture
def case(reference, name):
    return Case(reference, name)


def paired(found, case, prefix):
    boxes = case.arrays[f"{prefix}/boxes"].clamp(min=0).minimum(torch.tensor(found.size * 2))
    labels, wanted = found.get_field("labels"), case.arrays[f"{prefix}/labels"] + 1
    found = found[pair_up(ops.to_continuous(found.bbox), boxes, labels, wanted)]
    scores = case.arrays[f"{prefix}/scores"]
    torch.testing.assert_close(found.get_field("scores"), scores, atol=5e-4, rtol=0)
    return found


@each_case
def test_detections(case):
    trained, capped = case.load(), case.load(case.expected["capped"]["overrides"])
    for row in case.expected["reference_images"]:
        key = row["image_id"]
        images, _ = case.samples(trained.cfg, [key], is_train=False)
        assert list(images[0].shape[1:]) == row["input_hw"]
        paired(capped.model(images)[0], case, f"capped/{key}")
        found = paired(trained.model(images)[0], case, key)
        if found.has_field("mask"):
            wanted = case.arrays[f"{key}/mask_probs"].float().view(-1, 1, 28, 28)
            torch.testing.assert_close(found.get_field("mask"), wanted, atol=2e-3, rtol=0)
        if found.has_field("keypoints"):
            ours, wanted = found.get_field("keypoints").keypoints, case.arrays[f"{key}/keypoints"]
            errors = (ours[..., :2] + 0.5 - wanted[..., :2]).abs().amax(2)
            assert (errors > 0.02).float().mean() <= 0.02
            torch.testing.assert_close(ours[..., 2], wanted[..., 2], rtol=5e-3, atol=1e-6)
        if "semantic" in found.image_fields:
            logits, wanted = found.image_fields["semantic"], case.arrays[f"{key}/sem_seg_logits"]
            torch.testing.assert_close(logits[:, ::2, ::2], wanted.float(), atol=2e-3, rtol=0)


@each_case
def test_losses_and_gradients(case):
    for variant in case.expected["train"].values():
        values = variant["overrides"] | {"MODEL.WEIGHTS": case.files[0]}
        values["INPUT.HORIZONTAL_FLIP_PROB_TRAIN"] = float(variant["flip"])
        cfg = resolve(load_config(case.files[1], case.overrides(values)))
        model = build_detection_model(cfg)
        load_weights(model, read_weights(case.files[0]), complete=True)
        batch = case.samples(cfg, variant["image_ids"], is_train=True)
        losses = model(*batch)
        assert_same_losses(losses, variant["losses"])
        sum(losses.values()).backward()
        parameters = dict(model.named_parameters())
        total = torch.stack([p.grad.norm() for p in parameters.values() if p.requires_grad]).norm()
        assert total.item() == pytest.approx(variant["total_grad_norm"], rel=1e-2)
        for key, norm in variant["grad_norms"].items():
            assert parameters[own_name(key)].grad.norm().item() == pytest.approx(
                norm, rel=1e-2, abs=1e-6
            ), key
        if "second_call" in variant:
            assert_same_losses(model(*batch), variant["second_call"]["losses"])


def assert_same_losses(losses, expected):
    assert len(losses) == len(expected)
    for name, value in expected.items():
        (own,) = [losses[key] for key in LOSSES.get(name, [name]) if key in losses]
        assert own.item() == pytest.approx(value, rel=1e-3), name


def own_name(key):
    (name,) = body_from_detectron2({key: torch.zeros(1)})
    if name.startswith("semantic.branches"):
        return (
            name.replace(".norm.", ".1.")
            if ".norm." in name
            else name.replace(".weight", ".0.weight")
        )
    return name


@each_case
def test_the_test_command_scores_as_detectron2_does(case):
    arguments = "--ckpt", case.files[0], "--config-file", case.files[1], *case.overrides()
    assert run("test", *arguments, "OUTPUT_DIR", "out") == 0
    (folder,) = Path("out/inference").iterdir()
    metrics = read_json(folder / "metrics.json")
    for task, expected in case.expected["coco_ap"].items():
        assert metrics[task]["AP"] == pytest.approx(expected["AP"], abs=0.005)
    if "pq" in case.expected:
        assert metrics["panoptic"]["PQ"] == pytest.approx(
            case.expected["pq"]["All"]["pq"], abs=0.005
        )


@pytest.fixture
def with_pillows_resize(monkeypatch):
    def resize(pixels, shape, antialias):
        image = Image.fromarray(pixels.permute(1, 2, 0).numpy())
        return to_tensor(image.resize(shape[::-1], Image.BILINEAR))

    monkeypatch.setattr("detlib.data.transforms.resize", resize)


@each_case
@pytest.mark.usefixtures("with_pillows_resize")
def test_exported_results(case):
    engine.test(*case.files, case.overrides({"OUTPUT_DIR": "out"}))
    (folder,) = Path("out/inference").iterdir()

    def rows(place, task):
        found = read_json(place / f"{task}.json")
        return sorted(found, key=lambda row: (row["image_id"], row["category_id"], -row["score"]))

    ours, theirs = rows(folder, "bbox"), rows(case.folder, "bbox")
    keys = [
        torch.tensor([1000 * x["image_id"] + x["category_id"] for x in y]) for y in (ours, theirs)
    ]
    order = pair_up(*(torch.tensor([x["bbox"] for x in y]) for y in (ours, theirs)), *keys).tolist()
    for task in case.expected["coco_ap"].keys() - {"bbox"}:
        own = rows(folder, task)
        for index, wanted in zip(order, rows(case.folder, task), strict=True):
            if task == "segm":
                masks = coco_mask.decode([own[index]["segmentation"], wanted["segmentation"]])
                assert (masks[..., 0] != masks[..., 1]).sum() <= 5
            else:
                errors = np.abs(np.subtract(own[index]["keypoints"], wanted["keypoints"]))
                assert (errors > 0.02).sum() <= 2


@pytest.mark.parametrize("name", ["panoptic_fpn"])
@pytest.mark.parametrize("ending", ["", "_loose"])
@pytest.mark.usefixtures("with_pillows_resize")
def test_panoptic_maps_and_quality(case, ending):
    expected = case.expected["loose"] if ending else case.expected
    values = expected.get("overrides", {}) | {"OUTPUT_DIR": "out"}
    metrics = engine.test(*case.files, case.overrides(values))["instances_val"]["panoptic"]
    for group, suffix in (("All", ""), ("Things", "_th"), ("Stuff", "_st")):
        for key in ("pq", "sq", "rq"):
            assert metrics[key.upper() + suffix] == pytest.approx(
                expected["pq"][group][key], abs=0.002
            )
    for wanted in sorted((case.folder / f"panoptic{ending}").iterdir()):
        own = np.asarray(Image.open(f"out/inference/instances_val/panoptic/{wanted.name}"))
        assert (own != np.asarray(Image.open(wanted))).any(2).sum() <= 5


@pytest.mark.parametrize("name", ["panoptic_fpn"])
def test_a_panoptic_file_alone_trains_and_its_model_predicts(case, reference):
    data = f"{case.folder / 'data/panoptic_val.json'}::{reference / 'parity/data/val'}"
    values = {"DATASETS.TRAIN": data, "DATASETS.TEST": data, "MODEL.WEIGHTS": case.files[0]}
    values |= {"SOLVER.MAX_ITER": 2, "OUTPUT_DIR": "out"}
    (metrics,) = engine.train(load_config(case.files[1], pairs(values))).values()
    assert metrics["panoptic"]["PQ"] == pytest.approx(0.683, abs=0.03)
    photo = reference / "parity/data/val/000102.png"
    assert run("predict", "--ckpt", "out", "--input", photo, "--output", "found") == 0
    segments = read_json("found/predictions.json")[0]["panoptic"]
    assert [x["class_name"] for x in segments if not x["isthing"]] == ["moss"]
    assert [coco_mask.area(x["segmentation"]) for x in segments] == [x["area"] for x in segments]
    wanted = np.asarray(Image.open(case.folder / "sem_seg/000102.png"))
    assert (Predictor("out")(photo).semantic.numpy() != wanted).mean() < 0.02


@pytest.mark.parametrize("name", ["mask_rcnn_fpn"])
def test_the_trainers_file_holds_the_same_weights_and_is_never_overwritten(case, tmp_path):
    saved = case.folder / "model_final.pth"
    torch.testing.assert_close(read_weights(saved).tensors, read_weights(case.files[0]).tensors)
    (tmp_path / "last_checkpoint").write_text(str(saved))
    with pytest.raises(DetlibError, match="holds a run of detectron2's"):
        engine.train(load_config(case.files[1], ["OUTPUT_DIR", tmp_path]))


def test_the_full_size_key_lists_load_with_nothing_left_over(reference, caplog):
    files = sorted((reference / "parity/detectron2/state_dict_keys").iterdir())
    assert len(files) == 7
    for file in files:
        one = torch.ones(1)
        torch.save({"model": {k: one.expand(x) for k, x in read_json(file).items()}}, "model.pth")
        with caplog.at_level("INFO"):
            trained = load_trained(*find_trained("model.pth", None, ["DTYPE", "float32"]))
        assert "not used" not in caplog.text
        assert trained.classes[0] == "person"
        assert ("X_101" not in file.name) == trained.cfg.MODEL.RESNETS.STRIDE_IN_1X1
        assert len(trained.cfg.MODEL.PANOPTIC.STUFF_NAMES) == (53 if "panoptic" in file.name else 0)


@pytest.mark.parametrize("name", ["mask_rcnn_fpn"])
@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("MODEL.ROI_BOX_HEAD.POOLER_TYPE", "ROIPool"),
        ("MODEL.ROI_HEADS.NAME", "Res5ROIHeads"),
        ("MODEL.BACKBONE.NAME", "build_regnet_fpn_backbone"),
        ("INPUT.CROP.ENABLED", True),
        ("MODEL.ROI_BOX_HEAD.NUM_FC", 3),
        ("MODEL.POINT_HEAD.NUM_FC", 3),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(case, key, value):
    with pytest.raises(DetlibError, match=key):
        load_config(case.files[1], [key, value])


def test_a_layer_that_detlib_lacks_is_named():
    with pytest.raises(DetlibError, match="roi_heads.mask_head.point_head.fc1"):
        from_detectron2({"roi_heads.mask_head.point_head.fc1.weight": torch.zeros(1)})


@pytest.mark.parametrize("name", ["panoptic_fpn", "keypoint_rcnn_fpn"])
def test_an_export_gives_what_the_predictor_gives(case, reference):
    export(case.files[0], "torchscript", "model.pt", case.files[1], case.overrides())
    image = to_tensor(Image.open(reference / "parity/data/val/000102.png"))
    boxes, _, labels, *rest = load_torchscript(Path("model.pt"), torch.device("cpu"))(image)
    wanted = Predictor(*case.files, case.overrides())(image).above(0.5)
    order = pair_up(boxes[: len(wanted)], wanted.boxes, labels[: len(wanted)], wanted.labels, 0.3)
    if wanted.keypoints is not None:
        assert (rest[0][order] - wanted.keypoints)[..., :2].abs().median() < 0.1
    else:
        logits = torch.nn.functional.interpolate(rest[1][None], image.shape[1:], mode="bilinear")
        assert (logits[0].argmax(0) != wanted.semantic).float().mean() < 0.02
