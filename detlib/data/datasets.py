"""The built-in dataset formats. All are read into COCO's form, and then treated alike."""

from pathlib import Path
from typing import Any

from detlib.data.annotated_dataset import LabelledImages
from detlib.formats.annotations import Annotations
from detlib.formats.cityscapes import read_cityscapes
from detlib.formats.coco import read_coco_file
from detlib.formats.voc import read_voc
from detlib.utils.files import PathLike


class COCODataset(LabelledImages):
    def __init__(
        self,
        ann_file: PathLike,
        root: PathLike | None = None,
        remove_images_without_annotations: bool = False,
        transforms: Any = None,
        decode: bool = False,
    ) -> None:
        annotations = Annotations(read_coco_file(Path(ann_file)), Path(ann_file))
        super().__init__(annotations, Path(root) if root else None, transforms, decode)
        if remove_images_without_annotations:
            self.keep_images_with(self.trainable, 1)


class PascalVOCDataset(LabelledImages):
    """Difficult objects are left out of training, unless `use_difficult`, and never scored."""

    def __init__(
        self,
        data_dir: PathLike,
        split: str | None = None,
        use_difficult: bool = False,
        transforms: Any = None,
        decode: bool = False,
    ) -> None:
        folder = Path(data_dir)
        super().__init__(
            Annotations(read_voc(folder, split), folder), folder / "JPEGImages", transforms, decode
        )
        if use_difficult:
            self.trainable = self.has_area


class CityScapesDataset(LabelledImages):
    def __init__(
        self,
        img_dir: PathLike,
        ann_dir: PathLike,
        split: str,
        mode: str = "mask",
        mini: int | None = None,
        transforms: Any = None,
        decode: bool = False,
    ) -> None:
        contents = read_cityscapes(Path(img_dir), Path(ann_dir), split, mode, mini)
        super().__init__(
            Annotations(contents, Path(ann_dir) / split), Path(img_dir), transforms, decode
        )
