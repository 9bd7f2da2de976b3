"""The public datasets that have catalog names, and where each is looked for."""

import os
from typing import Any

from detlib.utils.paths import absolute

# The arguments of a dataset class that are paths, and what a message calls each.
PATHS = {
    "ann_file": "the annotation file",
    "root": "its images in",
    "panoptic": "the panoptic file",
    "data_dir": "the folder",
    "img_dir": "the images in",
    "ann_dir": "the annotations in",
    "mask_dir": "the masks in",
    "class_dir": "the maps of classes in",
    "yaml_file": "the YAML file",
}


def built_in_datasets() -> dict[str, dict[str, Any]]:
    root = absolute(os.environ.get("DETLIB_DATASETS") or "datasets")
    datasets = {}

    def add(name: str, factory: str, **args: Any) -> None:
        datasets[name] = {
            "factory": factory,
            "args": {k: str(root / v) if k in PATHS else v for k, v in args.items()},
        }

    splits = [("2017", "train"), ("2017", "val")]
    splits += [("2014", split) for split in ("train", "val", "minival", "valminusminival")]
    for year, split in splits:
        images = f"coco/{'train' if split == 'train' else 'val'}{year}"
        for prefix, kind in (("", "instances"), ("keypoints_", "person_keypoints")):
            file = f"coco/annotations/{kind}_{split}{year}.json"
            add(f"{prefix}coco_{year}_{split}", "COCODataset", ann_file=file, root=images)
    for split in ("train", "val"):
        files = {"ann_file": "instances", "panoptic": "panoptic"}
        files = {key: f"coco/annotations/{kind}_{split}2017.json" for key, kind in files.items()}
        for ending in ("panoptic", "panoptic_separated"):  # The second is detectron2's name.
            add(f"coco_2017_{split}_{ending}", "COCODataset", root=f"coco/{split}2017", **files)
    for name in ("lvis_v1_train", "lvis_v1_val", "lvis_v0.5_train", "lvis_v0.5_val"):
        add(name, "COCODataset", ann_file=f"lvis/{name}.json", root="coco")
    for split in ("train", "val", "test"):
        for year in ("2007", "2012"):
            folder = f"voc/VOC{year}"
            add(f"voc_{year}_{split}", "PascalVOCDataset", data_dir=folder, split=split)
            file = f"{folder}/Annotations/pascal_{split}{year}.json"
            add(
                f"voc_{year}_{split}_cocostyle",
                "COCODataset",
                ann_file=file,
                root=f"{folder}/JPEGImages",
            )
        file = f"cityscapes/annotations/instancesonly_filtered_gtFine_{split}.json"
        add(
            f"cityscapes_fine_instanceonly_seg_{split}_cocostyle",
            "COCODataset",
            ann_file=file,
            root="cityscapes/images",
        )
    for mode in ("poly", "mask"):
        common = {"img_dir": "cityscapes/leftImg8bit", "ann_dir": "cityscapes/gtFine", "mode": mode}
        for split in ("train", "val"):
            add(f"cityscapes_{mode}_instance_{split}", "CityScapesDataset", split=split, **common)
        add(
            f"cityscapes_{mode}_instance_minival",
            "CityScapesDataset",
            split="val",
            mini=10,
            **common,
        )
    return datasets
