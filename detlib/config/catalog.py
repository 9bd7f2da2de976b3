"""What a `DATASETS` entry means: a catalog name, a COCO JSON file, or a Pascal VOC folder."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from detlib.config.node import Config
from detlib.config.user_code import import_file
from detlib.errors import DetlibError, suggest
from detlib.formats.annotations import Annotations
from detlib.formats.cityscapes import read_cityscapes
from detlib.formats.coco import read_coco
from detlib.formats.names import Names, declared_classes
from detlib.formats.voc import read_voc, xml_files
from detlib.utils.paths import entries, files_ending, find_path

_OWN_DATA = (
    "To use your own data, give a COCO JSON file: "
    "DATASETS.TRAIN train.json DATASETS.TEST val.json (or file.json::image_folder). "
    "--config-file finetune.yaml suits small datasets, and needs only DATASETS.TRAIN.\n"
    "To try detlib with no data, run `make demo` or `detlib demo`."
)
_BUILT_IN_CLASSES = ("COCODataset", "PascalVOCDataset", "CityScapesDataset")
_PATHS = {
    "ann_file": "the COCO annotation file",
    "root": "its images in",
    "panoptic": "the panoptic file",
    "data_dir": "the Pascal VOC folder",
    "img_dir": "the images in",
    "ann_dir": "the annotations in",
}


def _built_in() -> dict[str, dict[str, Any]]:
    root = _absolute(os.environ.get("DETLIB_DATASETS") or "datasets")
    datasets = {}

    def add(name: str, factory: str, **args: Any) -> None:
        datasets[name] = {
            "factory": factory,
            "args": {k: str(root / v) if k in _PATHS else v for k, v in args.items()},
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


class DatasetCatalog:
    """Datasets by name. A `factory` is a dataset class, or the name of a built-in one."""

    _registered: ClassVar[dict[str, dict[str, Any]]] = {}

    @classmethod
    def register(cls, name: str, factory: Any, **args: Any) -> None:
        if name in cls._registered:
            raise DetlibError(f"The dataset {name!r} is already registered.")
        cls._registered[name] = {"factory": factory, "args": args}

    @classmethod
    def get(cls, name: str) -> dict[str, Any]:
        """Raises a KeyError for an unknown name."""
        return (_built_in() | cls._registered)[name]


def own_catalog(cfg: Config) -> dict[str, Any]:
    """The names that the `PATHS_CATALOG` file defines. Only a user's own config can name one."""
    path = _absolute(cfg.PATHS_CATALOG)
    # A config.yml that upstream dumped names the catalog inside its own installation.
    if not cfg.PATHS_CATALOG or (path.match("maskrcnn_benchmark/config/*") and not path.exists()):
        return {}
    if not path.is_file():
        raise DetlibError(f"PATHS_CATALOG names {path}, which does not exist.")
    return vars(import_file(path))


@dataclass(frozen=True)
class DatasetSpec:
    entry: str
    name: str
    factory: Any
    args: dict[str, Any]
    in_catalog: bool = False

    def _paths(self) -> dict[str, Path]:
        known = isinstance(self.factory, str)
        return {key: _absolute(self.args[key]) for key in _PATHS if known and self.args.get(key)}

    def check(self) -> None:
        """Say where the dataset was looked for, if it is not there."""
        paths = self._paths()
        if all(path.exists() for path in paths.values()):
            return
        if self.in_catalog:
            needs = "".join(f"  {_PATHS[key]} {path}\n" for key, path in paths.items())
            raise DetlibError(
                f"The dataset {self.entry} is not on disk. It needs\n{needs}Download it to there, "
                f"or set DETLIB_DATASETS to the folder that holds your datasets.\n{_OWN_DATA}"
            )
        if "ann_file" not in paths or paths["ann_file"].exists():
            missing = next(path for path in paths.values() if not path.exists())
            kind = "file" if missing == paths.get("panoptic") else "image folder"
            raise DetlibError(f"The {kind} {missing} does not exist.")
        raise DetlibError(
            f"The dataset {self.entry!r} is not a catalog name, and there is no file "
            f"{paths['ann_file']}.{suggest(self.entry, _built_in())}\n{_OWN_DATA}"
        )

    def annotations(self, cfg: Config) -> Annotations:
        """Those of a built-in format, read once for `cfg`."""
        paths, fields = self._paths(), cfg.DATASETS.FIELDS

        def read() -> Annotations:
            if self.factory == "COCODataset":
                return read_coco(paths["ann_file"], fields, paths.get("panoptic"))
            if self.factory == "PascalVOCDataset":
                return read_voc(paths["data_dir"], self.args.get("split"), paths.get("img_dir"))
            options = self.args["split"], self.args.get("mode", "mask"), self.args.get("mini")
            return read_cityscapes(paths["img_dir"], paths["ann_dir"], *options)

        options = tuple(self.args.get(key) for key in ("split", "mode", "mini"))
        files = tuple(path for key, path in paths.items() if key != "root")
        return cfg.sources.once(("annotations", files, options, fields), read)

    def names(self, cfg: Config) -> Names | None:
        """Its class and keypoint names; None if it is not on disk, or does not say."""
        if not all(path.exists() for key, path in self._paths().items() if key != "root"):
            return None
        if isinstance(self.factory, str):
            return self.annotations(cfg).names
        classes = declared_classes(self.factory)
        return Names(classes, tuple(getattr(self.factory, "KEYPOINTS", ()))) if classes else None


def locate_dataset(cfg: Config, entry: str) -> DatasetSpec:
    defined = own_catalog(cfg)
    for catalog in filter(None, (defined.get("DatasetCatalog"), DatasetCatalog)):
        try:
            found = catalog.get(entry)
        except (KeyError, RuntimeError):  # Upstream's catalogs raise the latter.
            continue
        factory = found["factory"]
        if getattr(factory, "__module__", "") == "detlib.data.datasets":
            factory = factory.__name__
        if isinstance(factory, str) and factory not in _BUILT_IN_CLASSES:
            if factory not in defined:
                raise DetlibError(
                    f"PATHS_CATALOG neither defines nor imports {factory}, for {entry}."
                )
            factory = defined[factory]
        return DatasetSpec(entry, entry, factory, dict(found["args"]), in_catalog=True)

    return _at_path(entry)


def _at_path(entry: str) -> DatasetSpec:
    file, folder, panoptic = (*entry.split("::", 2), "", "")[:3]
    path, images = find_path(_absolute(file)), folder and find_path(_absolute(folder))
    folders = [part.lower() for part in path.parts[-3:-1]]
    if path.suffix.lower() == ".txt" and folders == ["imagesets", "main"] and path.is_file():
        arguments = {"data_dir": path.parents[2], "split": path.stem, "img_dir": images}
        return DatasetSpec(entry, path.stem, "PascalVOCDataset", arguments)
    if path.is_dir():
        if xml_files(path):
            arguments = {"data_dir": path, "split": None, "img_dir": images}
            return DatasetSpec(entry, path.name, "PascalVOCDataset", arguments)
        path = _only_json_in(path)
    arguments = {
        "ann_file": path,
        "root": images,
        "panoptic": panoptic and find_path(_absolute(panoptic)),
    }
    return DatasetSpec(entry, path.stem, "COCODataset", arguments)


def _only_json_in(folder: Path) -> Path:
    places = [folder, *filter(Path.is_dir, entries(folder))]
    files = [file for place in places for file in files_ending(place, {".json"})]
    if len(files) != 1:
        found = ", ".join(str(file.relative_to(folder)) for file in files[:8]) or "none"
        raise DetlibError(f"Name the annotation file to use in {folder}. Its JSON files: {found}.")
    return files[0]


def holds_out(cfg: Config) -> bool:
    return not cfg.DATASETS.TEST and cfg.DATASETS.HOLD_OUT > 0


def dataset_entries(cfg: Config, is_train: bool) -> tuple[str, ...]:
    return cfg.DATASETS.TRAIN if is_train or holds_out(cfg) else cfg.DATASETS.TEST


def dataset_names(cfg: Config, is_train: bool = False) -> list[str]:
    """A distinct folder name for each dataset: files that share a name add their folder's."""
    specs = [locate_dataset(cfg, entry) for entry in dataset_entries(cfg, is_train)]
    plain = [spec.name for spec in specs]
    names: list[str] = []
    for spec in specs:
        name = spec.name
        if plain.count(name) > 1 and not spec.in_catalog and "ann_file" in spec.args:
            name = f"{spec.args['ann_file'].parent.name}_{name}"
        name = re.sub(r"^\.+$|[/\\]", "_", name)
        names.append(f"{name}_{len(names) + 1}" if name in names else name)
    return names


def _absolute(path: str | Path) -> Path:
    return Path(os.path.expanduser(path)).absolute()
