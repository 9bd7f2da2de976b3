import pytest
import torch

from detlib.errors import DetlibError
from detlib.modeling import build_detection_model
from detlib.modeling.dense_heads.proposals import _best_of_each_pair
from detlib.modeling.dense_heads.rpn_layers import RPNHead
from detlib.modeling.fusion import defines_after
from detlib.modeling.roi_heads.mask_layers import MaskPredictor
from detlib.structures import BoxList, Images
from detlib.utils.torchscript import script

from helpers import DEVICE, changed, training_batches


def losses_and_gradients(model, batch):
    torch.manual_seed(1)
    losses = model(*batch)
    return losses, torch.autograd.grad(sum(losses.values()), list(model.parameters()))


def test_the_shortcuts_give_the_dense_heads_gradients(cfg):
    model, (batch,) = build_detection_model(cfg), training_batches(cfg, 1)
    assert model.rpn.fused
    assert model.roi_heads.mask.fused
    quick = losses_and_gradients(model, batch)
    for layer in (model.rpn.head.cls_logits, model.roi_heads.mask.predictor):
        layer.register_forward_hook(lambda *_: None)
    assert not model.rpn.fused
    assert not model.roi_heads.mask.fused
    torch.testing.assert_close(quick, losses_and_gradients(model, batch), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    ("base", "method"), [(RPNHead, "forward_patches"), (MaskPredictor, "forward_class")]
)
def test_a_subclass_with_its_own_forward_runs_densely(base, method):
    assert defines_after(type("Same", (base,), {}), method, "forward")
    assert not defines_after(type("Own", (base,), {"forward": None}), method, "forward")


def test_padding_the_mask_rois_changes_nothing(cfg):
    cfg = changed(cfg, {"MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 128})
    model, (batch,) = build_detection_model(cfg), training_batches(cfg, 1)
    sampled = model.sample(*batch)
    assert 0 < sampled.instances < sampled.most_instances
    exact, padded = (model.instance_losses(sampled, {}, n) for n in (None, sampled.most_instances))
    torch.testing.assert_close(exact, padded)


@pytest.mark.parametrize("masks", [False, True])
def test_it_scripts_and_matches_eager(cfg, masks):
    model, (batch,) = (
        build_detection_model(changed(cfg, {"MODEL.MASK_ON": masks})),
        training_batches(cfg, 1),
    )
    scripted = script(model)
    assert "PythonOp" not in str(scripted.inlined_graph)
    expected = losses_and_gradients(model, batch)
    assert ("loss_mask" in expected[0]) == masks
    torch.testing.assert_close(losses_and_gradients(scripted, batch), expected)
    with torch.no_grad():
        detections = model.eval()(batch[0])
        assert detections.valid.any()
        torch.testing.assert_close(tuple(scripted.eval()(batch[0])), tuple(detections))


def test_the_scripted_model_takes_the_kernel_path_too(cfg, graphs):
    model, (batch,) = build_detection_model(cfg).to(DEVICE), training_batches(cfg, 1, DEVICE)
    with torch.profiler.profile() as profile:
        actual = losses_and_gradients(script(model), batch)
    called = {event.name for event in profile.events()}
    assert {"detlib::roi_align_backward", "detlib::conv_relu", "detlib::batched_nms"} <= called
    torch.testing.assert_close(actual, losses_and_gradients(model, batch), rtol=1e-2, atol=1e-3)


def test_a_batch_without_objects_trains_every_parameter(cfg):
    model = build_detection_model(cfg)
    images = [torch.randint(255, (3, 50, 70), dtype=torch.uint8)] * 2
    losses, gradients = losses_and_gradients(model, (images, [BoxList([], (70, 50))] * 2))
    assert losses["loss_mask"] == losses["loss_box_reg"] == 0 < losses["loss_classifier"]
    assert all(gradient.isfinite().all() for gradient in gradients)


@torch.no_grad()
def test_float_images_are_taken_as_normalised(cfg):
    model = build_detection_model(cfg).eval()
    image = torch.randint(255, (3, 50, 70), dtype=torch.uint8)
    sizes = torch.tensor([[50, 70]])
    raw = model.normalizer(Images(image[None], sizes))
    assert raw.shape == (1, 3, 64, 96)
    torch.testing.assert_close(
        raw, model.normalizer(Images((image.flip(0)[None] - 80.0) / 60, sizes))
    )
    (result,) = model(image)
    assert result.size == (70, 50)
    assert result.get_field("mask").shape == (len(result), 1, 28, 28)
    assert result.get_field("labels").diff().min() >= 0


@torch.no_grad()
def test_postprocess_masks_pastes_into_the_image(cfg):
    model = build_detection_model(changed(cfg, {"MODEL.ROI_MASK_HEAD.POSTPROCESS_MASKS": True}))
    (result,) = model.eval()(torch.rand(3, 50, 70))
    assert result.get_field("mask").shape == (10, 1, 50, 70)


def test_each_two_images_share_the_proposal_limit():
    scores = torch.tensor([[9.0, 8, 7], [6, 5, 4], [3, 1, 0], [2, 1.5, 0], [1, 1, 1]])
    assert _best_of_each_pair(scores, 3).sum(1).tolist() == [3, 0, 1, 2, 3]


def test_saved_anchors_never_replace_the_configured_ones(cfg):
    model = build_detection_model(changed(cfg, {"MODEL.RPN.ANCHOR_SIZES": (8, 16, 32, 64, 128)}))
    key = "rpn.anchor_generator.cell_anchors.0"
    model.load_state_dict(build_detection_model(cfg).state_dict())
    assert model.state_dict()[key].tolist() == [[-2, -2, 5, 5]]


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("MODEL.RPN.ANCHOR_STRIDE", (8, 16, 32, 64, 128), "gives strides"),
        ("MODEL.ROI_MASK_HEAD.RESOLUTION", 14, "the head gives 28"),
        ("MODEL.ROI_MASK_HEAD.SHARE_BOX_FEATURE_EXTRACTOR", True, "gives vectors"),
        ("MODEL.RPN.USE_FPN", False, "several entries"),
        ("MODEL.RPN.ANCHOR_SIZES", (32, 64), "an entry for each"),
        ("MODEL.ROI_MASK_HEAD.POOLER_SCALES", (0.0625,), "ROI_MASK_HEAD.POOLER_SCALES"),
        ("MODEL.BACKBONE.CONV_BODY", "R50-FPN", "Did you mean R-50-FPN"),
    ],
)
def test_parts_that_do_not_fit_are_refused(cfg, key, value, message):
    with pytest.raises(DetlibError, match=message):
        build_detection_model(changed(cfg, {key: value}))
