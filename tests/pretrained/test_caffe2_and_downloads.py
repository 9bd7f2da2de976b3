import hashlib
import http.server
import os
import pickle
import threading
from pathlib import Path
from unittest.mock import Mock

import huggingface_hub.errors
import numpy as np
import pytest
import torch
from torchvision.models import detection, get_model_weights, list_models

from detlib import engine
from detlib.checkpoint import load_weights
from detlib.config.weights import read_weights
from detlib.errors import DetlibError
from detlib.modeling import build_detection_model
from detlib.pretrained import caffe2, download, model_catalog, zoo

from helpers import assert_identical, changed, read_json, run

CONFIGS = {
    "e2e_mask_rcnn_R_50_FPN_1x": "e2e_mask_rcnn_R_50_FPN_1x.yaml",
    "e2e_faster_rcnn_R_50_C4_1x": "e2e_faster_rcnn_R_50_C4_1x.yaml",
    "e2e_keypoint_rcnn_R_50_FPN_1x": "e2e_keypoint_rcnn_R_50_FPN_1x.yaml",
    "e2e_mask_rcnn_R_50_FPN_1x_gn": "gn_baselines/e2e_mask_rcnn_R_50_FPN_1x_gn.yaml",
    "e2e_faster_rcnn_mdconv_R_50_FPN_1x": "dcn/e2e_faster_rcnn_mdconv_R_50_FPN_1x.yaml",
}


@pytest.mark.parametrize("name", CONFIGS)
def test_each_blob_fills_the_key_that_it_does_upstream(reference, name):
    names = read_json(reference / "parity" / "caffe2_names.json")[name]
    cfg = engine.load_config(reference / "upstream-configs" / CONFIGS[name], ["MODEL.WEIGHT", ""])
    model = build_detection_model(cfg)
    state = model.state_dict()
    blobs = {
        b: np.full(state[k].shape if k else 1, n + 2, np.float32)
        for n, (b, k) in enumerate(names.items())
    }
    extras = {"conv1_w_momentum": np.zeros(3, np.float32), "lr": np.float32(0.1)}
    Path("w.pkl").write_bytes(pickle.dumps({"blobs": blobs | extras, "cfg": "text"}, 2))
    weights = read_weights("w.pkl")
    is_detector = any(key and key.startswith("rpn.") for key in names.values())
    assert weights.conventions == (
        {"MODEL.CONVENTIONS": "maskrcnn-benchmark"} if is_detector else {}
    )
    load_weights(model, weights, complete="gn" not in name and "mdconv" not in name)
    for blob, key in names.items():
        assert key is None or (state[key] == blobs[blob].flat[0]).all(), blob
    assert all((value == 1).all() for key, value in state.items() if key.endswith("running_var"))


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


@pytest.mark.parametrize("file", ["w.pkl", "w.pth"])
def test_nothing_that_is_loaded_can_run_code(file):
    contents = {
        "conv1_w": np.zeros(1, np.float32) if "pkl" in file else torch.zeros(1),
        "x": Trap(),
    }
    Path(file).write_bytes(pickle.dumps(contents, 2)) if "pkl" in file else torch.save(
        contents, file
    )
    with pytest.raises(DetlibError, match="could run code"):
        read_weights(file)
    assert not Path("sprung").exists()


def test_blob_names():
    assert caffe2.rename("res4_22_branch2c_bn_s") == "layer3.22.bn3.weight"
    assert caffe2.rename("fpn_inner_res4_35_sum_lateral_b") == "fpn_inner3.bias"


@pytest.fixture
def server(checkpoint, monkeypatch, tmp_path):
    """Serves the checkpoint on loopback at any path; `cut` in the path stops it half way."""
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            if "gone" in self.path:
                return self.send_error(404)
            body = checkpoint.read_bytes()
            if "login" in self.path:
                body = b"<html>Sign in</html>"
            elif self.path.endswith(".pkl"):
                body = pickle.dumps({"conv1_w": np.zeros(1, np.float32)}, 2)
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body[: len(body) // 2] if "cut" in self.path else body)

        def log_message(self, *_):
            pass

    monkeypatch.setenv("TORCH_MODEL_ZOO", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{running.server_port}/", requests
        running.shutdown()


def test_a_url_is_downloaded_once_and_names_do_not_clash(server, checkpoint):
    address, requests = server
    for path in ("a/model.pth", "a/model.pth", "b/model.pth"):
        assert_identical(read_weights(address + path).tensors, read_weights(checkpoint).tensors)
    assert requests == ["/a/model.pth", "/b/model.pth"]


@pytest.mark.parametrize(
    ("name", "cause"), [("cut", "may have closed"), ("gone", "404"), ("login", "web page")]
)
def test_a_failed_download_leaves_no_file(server, name, cause):
    with pytest.raises(DetlibError, match=f"Cannot download .*{cause}"):
        read_weights(f"{server[0]}{name}.pth")
    assert not list(Path("cache").glob("*"))


def test_catalog_names_use_upstreams_cache_names(server, monkeypatch):
    for module in (download, model_catalog):
        monkeypatch.setattr(module, "DETECTRON", server[0])
    assert read_weights("catalog://ImageNetPretrained/MSRA/R-50").path.name == "R-50.pkl"
    final = read_weights("catalog://Caffe2Detectron/COCO/35857197/e2e_faster_rcnn_R-50-C4_1x")
    assert final.path.name == server[1][-1].replace("/", "_")
    with pytest.raises(DetlibError, match="Did you mean ImageNetPretrained/MSRA/R-50"):
        read_weights("catalog://ImageNetPretrained/MSRA/R50")


def test_an_own_model_catalog(server, cfg):
    Path("c.py").write_text(
        f"class ModelCatalog:\n    get = staticmethod(lambda name: '{server[0]}' + name)"
    )
    engine.train(
        changed(cfg, {"PATHS_CATALOG": "c.py", "MODEL.WEIGHT": "catalog://mine.pth"}),
        skip_test=True,
    )
    assert server[1] == ["/mine.pth"]


@pytest.mark.parametrize(
    ("kind", "code", "advice"),
    [
        ("GatedRepoError", 403, "It is gated"),
        ("RepositoryNotFoundError", 404, "Check the spelling"),
    ],
)
def test_a_refusal_by_the_hub_is_not_blamed_on_the_network(monkeypatch, kind, code, advice):
    def refuse(repository, file, local_files_only=False):
        if local_files_only:
            raise FileNotFoundError
        response = Mock(status_code=code, headers={})
        raise getattr(huggingface_hub.errors, kind)("No.", response=response)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    with pytest.raises(DetlibError, match=advice):
        read_weights("hf://owner/name")


def test_the_zoo_downloads_once_checks_the_hash_and_says_what_to_fetch(
    server, checkpoint, shapes, monkeypatch, capsys
):
    address, requests = server
    monkeypatch.setenv("TORCH_HOME", "home")
    monkeypatch.setitem(zoo.ADDRESSES, "torchvision", address)
    digest = hashlib.sha256(checkpoint.read_bytes()).hexdigest()[:8]
    names = {"good": digest, "cut": digest, "other": "0" * 8, "gone": digest}
    models = [
        zoo.Published("torchvision", x, f"{x}-{end}.pth", end, "1") for x, end in names.items()
    ]
    monkeypatch.setattr(zoo, "MODELS", models)
    photo = shapes.with_suffix("") / "0001.png"
    for _ in range(2):
        assert (
            run(
                "predict", "--ckpt", "zoo://torchvision/good", "--input", photo, "--output", "found"
            )
            == 0
        )
    assert requests == [f"/good-{digest}.pth"]
    for name, cause in (("cut", "published hash"), ("other", "published hash"), ("gone", "404")):
        with pytest.raises(DetlibError, match=f"(?s){cause}.*fetch {address}{name}.*finetune.yaml"):
            read_weights(f"zoo://torchvision/{name}")
    (kept,) = Path("home/hub/checkpoints").iterdir()
    kept.write_bytes(b"damaged")
    with pytest.raises(DetlibError, match="does not have the hash in its name"):
        read_weights("zoo://torchvision/good")
    with pytest.raises(DetlibError, match="Did you mean zoo://torchvision/good"):
        read_weights("zoo://torchvision/god")


def test_the_zoo_agrees_with_torchvisions_own_records(capsys):
    published = {
        weights.url: weights.meta["_metrics"]["COCO-val2017"]
        for name in list_models(detection)
        for weights in get_model_weights(name)
        if "resnet50" in name and "fcos" not in name
    }
    own = {model.url: model.scores for model in zoo.MODELS if model.library == "torchvision"}
    assert own == {url: "/".join(map(str, scores.values())) for url, scores in published.items()}
    assert run("zoo") == 0
    assert capsys.readouterr().out.count("zoo://") == 22
