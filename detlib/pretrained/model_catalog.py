"""The addresses of Detectron's published weights, by their `catalog://` names."""

from detlib.errors import DetlibError, suggest

DETECTRON = "https://dl.fbaipublicfiles.com/detectron/"

_IMAGENET = {
    "MSRA/R-50": "MSRA/R-50",
    "MSRA/R-101": "MSRA/R-101",
    "MSRA/R-50-GN": "47261647/R-50-GN",
    "MSRA/R-101-GN": "47592356/R-101-GN",
    "FAIR/20171220/X-101-32x8d": "20171220/X-101-32x8d",
}
# A finished model, and the signature of the job that trained it.
_COCO = {
    "35857197/e2e_faster_rcnn_R-50-C4_1x": "01_33_49.iAX0mXvW",
    "35857345/e2e_faster_rcnn_R-50-FPN_1x": "01_36_30.cUF7QR7I",
    "35857890/e2e_faster_rcnn_R-101-FPN_1x": "01_38_50.sNxI7sX7",
    "36761737/e2e_faster_rcnn_X-101-32x8d-FPN_1x": "06_31_39.5MIHi1fZ",
    "35858791/e2e_mask_rcnn_R-50-C4_1x": "01_45_57.ZgkA7hPB",
    "35858933/e2e_mask_rcnn_R-50-FPN_1x": "01_48_14.DzEQe4wC",
    "35861795/e2e_mask_rcnn_R-101-FPN_1x": "02_31_37.KqyEK4tT",
    "36761843/e2e_mask_rcnn_X-101-32x8d-FPN_1x": "06_35_59.RZotkLKI",
    "37129812/e2e_mask_rcnn_X-152-32x8d-FPN-IN5k_1.44x": "09_35_36.8pzTQKYK",
    "37697547/e2e_keypoint_rcnn_R-50-FPN_1x": "08_42_54.kdzV35ao",
}


def _addresses() -> dict[str, str]:
    paths = {f"ImageNetPretrained/{k}": f"ImageNetPretrained/{v}.pkl" for k, v in _IMAGENET.items()}
    for model, signature in _COCO.items():
        job, name = model.split("/")
        data = "keypoints_coco_2014" if "keypoint" in name else "coco_2014"
        paths[f"Caffe2Detectron/COCO/{model}"] = (
            f"{job}/12_2017_baselines/{name}.yaml.{signature}/output/train/"
            f"{data}_train%3A{data}_valminusminival/generalized_rcnn/model_final.pkl"
        )
    return {name: DETECTRON + path for name, path in paths.items()}


class ModelCatalog:
    @staticmethod
    def get(name: str) -> str:
        addresses = _addresses()
        if name not in addresses:
            raise DetlibError(f"The catalog has no weights named {name}.{suggest(name, addresses)}")
        return addresses[name]
