"""What a `DATASETS` entry means: a catalog name, or a path."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from detlib.config.node import Config
from detlib.config.public_datasets import PATHS, built_in_datasets
from detlib.config.user_code import import_file
from detlib.errors import DetlibError, suggest
from detlib.formats.annotations import Annotations
from detlib.formats.cityscapes import read_cityscapes
from detlib.formats.coco import read_coco
from detlib.formats.labelme import read_labelme
from detlib.formats.layouts import SPLITS, Layouts, recognise
from detlib.formats.names import Names, declared_classes
from detlib.formats.png_masks import read_png_masks
from detlib.formats.voc import read_voc
from detlib.formats.yolo import read_yolo
from detlib.utils.paths import absolute, find_path

_OWN_DATA = (
    "To use your own data, give its folder or its COCO JSON file: "
    "DATASETS.TRAIN train.json DATASETS.TEST val.json (or file.json::image_folder). "
    "--config-file finetune.yaml suits small datasets, and needs only DATASETS.TRAIN.\n"
    "To try detlib with no data, run `make demo` or `detlib demo`."
)
_BUILT_IN_CLASSES = (
    "COCODataset", "PascalVOCDataset", "CityScapesDataset", "YOLODataset", "LabelMeDataset",
    "MaskDataset",
)  # fmt: skip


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
        return (built_in_datasets() | cls._registered)[name]


def own_catalog(cfg: Config) -> dict[str, Any]:
    """The names that the `PATHS_CATALOG` file defines. Only a user's own config can name one."""
    path = absolute(cfg.PATHS_CATALOG)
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
    is_final: bool = False  # It is a `test` split beside a `val` one, so nothing is chosen by it.

    def _paths(self) -> dict[str, Path]:
        known = isinstance(self.factory, str)
        return {key: absolute(self.args[key]) for key in PATHS if known and self.args.get(key)}

    def check(self) -> None:
        """Say where the dataset was looked for, if it is not there."""
        paths = self._paths()
        if all(path.exists() for path in paths.values()):
            return
        if self.in_catalog:
            needs = "".join(f"  {PATHS[key]} {path}\n" for key, path in paths.items())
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
            f"{paths['ann_file']}.{suggest(self.entry, built_in_datasets())}\n{_OWN_DATA}"
        )

    def annotations(self, cfg: Config) -> Annotations:
        """Those of a built-in format, read once for `cfg`."""
        paths, fields = self._paths(), cfg.DATASETS.FIELDS

        def read() -> Annotations:
            if self.factory == "COCODataset":
                return read_coco(paths["ann_file"], fields, paths.get("panoptic"))
            if self.factory == "PascalVOCDataset":
                return read_voc(paths["data_dir"], self.args.get("split"), paths.get("img_dir"))
            if self.factory == "YOLODataset":
                return read_yolo(list(map(absolute, self.args["images"])), paths.get("yaml_file"))
            if self.factory == "LabelMeDataset":
                return read_labelme(paths["data_dir"], paths.get("img_dir"))
            if self.factory == "MaskDataset":
                return read_png_masks(paths["img_dir"], paths["mask_dir"], paths.get("class_dir"))
            options = self.args["split"], self.args.get("mode", "mask"), self.args.get("mini")
            return read_cityscapes(paths["img_dir"], paths["ann_dir"], *options)

        options = tuple(self.args.get(key) for key in ("split", "mode", "mini"))
        files = tuple(path for key, path in paths.items() if key != "root")
        files += tuple(self.args.get("images", ()))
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
    return _in_catalog(cfg, entry) or _at_path(cfg, entry)


def _in_catalog(cfg: Config, entry: str) -> DatasetSpec | None:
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
    return None


def _at_path(cfg: Config, entry: str) -> DatasetSpec:
    """An entry that has splits, and names none of them, means the one to train on."""
    layouts, split = _layouts(cfg, entry)
    split = split or ("" if "" in layouts else "train")
    if split not in layouts:
        raise DetlibError(f"{entry} has no {split} split, only {' and '.join(layouts)}.")
    name, factory, arguments = layouts[split]
    if panoptic := "".join(entry.split("::", 2)[2:]):
        if panoptic.lower() not in SPLITS:
            arguments = arguments | {"panoptic": find_path(absolute(panoptic))}
    return DatasetSpec(
        entry, name, factory, arguments, is_final=split == "test" and "val" in layouts
    )


def _layouts(cfg: Config, entry: str) -> tuple[Layouts, str]:
    """What lies at `path[::images][::split]`, and the split that the entry names."""

    def at(file: str, folder: str = "", *_: str) -> Layouts:
        path = find_path(absolute(file))
        images = find_path(absolute(folder)) if folder else None
        if not path.exists():
            return recognise(path, images)
        return cfg.sources.once(("layouts", path, images), lambda: recognise(path, images))

    *parts, last = entry.split("::", 2)
    if parts and last.lower() in SPLITS:
        # For a dataset with no splits, the same word is the name of its images' folder.
        if "" not in (layouts := at(*parts)):
            return layouts, SPLITS[last.lower()]
    return at(*parts, last), ""


def _tested_splits(cfg: Config, entry: str) -> tuple[str, ...]:
    """An entry for each of the dataset's own splits that is not for training."""
    if _in_catalog(cfg, entry):
        return ()
    layouts, named = _layouts(cfg, entry)
    return () if named else tuple(f"{entry}::{x}" for x in ("val", "test") if x in layouts)


def _named_test_entries(cfg: Config) -> tuple[str, ...]:
    if cfg.DATASETS.TEST:
        return tuple(
            x for entry in cfg.DATASETS.TEST for x in _tested_splits(cfg, entry) or [entry]
        )
    return tuple(x for entry in cfg.DATASETS.TRAIN for x in _tested_splits(cfg, entry))


def holds_out(cfg: Config) -> bool:
    return cfg.DATASETS.HOLD_OUT > 0 and not _named_test_entries(cfg)


def dataset_entries(cfg: Config, is_train: bool) -> tuple[str, ...]:
    return cfg.DATASETS.TRAIN if is_train or holds_out(cfg) else _named_test_entries(cfg)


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
