"""Where a `DATASETS` entry lives on disk."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from detlib.errors import DetlibError, suggest

_OWN_DATA = (
    "To use your own data, give a COCO JSON file: "
    "DATASETS.TRAIN train.json DATASETS.TEST val.json (or file.json::image_folder).\n"
    "To try detlib with no data, run `make demo` or `detlib demo`."
)


def _coco_entries() -> dict[str, tuple[str, str]]:
    entries = {}
    splits = [("2017", "train"), ("2017", "val")]
    splits += [("2014", split) for split in ("train", "val", "minival", "valminusminival")]
    for year, split in splits:
        images = f"coco/{'train' if split == 'train' else 'val'}{year}"
        for prefix, kind in (("", "instances"), ("keypoints_", "person_keypoints")):
            file = f"coco/annotations/{kind}_{split}{year}.json"
            entries[f"{prefix}coco_{year}_{split}"] = (file, images)
    return entries


_CATALOG = _coco_entries()


@dataclass(frozen=True)
class DatasetLocation:
    entry: str
    name: str  # safe as a folder name
    annotations: Path
    images: Path | None  # None: where the annotation file's layout implies

    def check(self) -> None:
        """Say where the dataset was looked for, if it is not there."""
        if self.entry in _CATALOG:
            if not (self.annotations.is_file() and self.images and self.images.is_dir()):
                raise DetlibError(
                    f"The dataset {self.entry} is not on disk. It needs\n"
                    f"  the COCO annotation file {self.annotations}\n"
                    f"  and its images in {self.images}\n"
                    "Get them from https://cocodataset.org, or set DETLIB_DATASETS to the folder "
                    f"that holds coco/.\n{_OWN_DATA}"
                )
        elif not self.annotations.is_file():
            raise DetlibError(
                f"The dataset {self.entry!r} is not a catalog name, and there is no file "
                f"{self.annotations}.{suggest(self.entry, _CATALOG)}\n{_OWN_DATA}"
            )
        elif self.images is not None and not self.images.is_dir():
            raise DetlibError(f"The image folder {self.images} does not exist.")


def locate_dataset(entry: str) -> DatasetLocation:
    if entry in _CATALOG:
        root = _absolute(os.environ.get("DETLIB_DATASETS") or "datasets")
        file, folder = _CATALOG[entry]
        return DatasetLocation(entry, entry, root / file, root / folder)
    file, _, folder = entry.partition("::")
    path = _absolute(file)
    return DatasetLocation(entry, path.stem, path, _absolute(folder) if folder else None)


def dataset_names(entries: tuple[str, ...]) -> list[str]:
    """A distinct folder name for each entry: files that share a name add their folder's."""
    locations = [locate_dataset(entry) for entry in entries]
    plain = [location.name for location in locations]
    names: list[str] = []
    for location in locations:
        name = location.name
        if plain.count(name) > 1:
            name = f"{location.annotations.parent.name}_{name}"
        name = re.sub(r"^\.+$", "_", name)
        names.append(f"{name}_{len(names) + 1}" if name in names else name)
    return names


def _absolute(path: str) -> Path:
    return Path(path).expanduser().absolute()
