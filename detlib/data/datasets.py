"""The built-in dataset formats, under upstream's names.

Each takes `annotations`, if those have been read already, and `decode`, to check whole images.
"""

from pathlib import Path
from typing import Any

from detlib.data.annotated_dataset import AnnotatedDataset
from detlib.formats.annotations import Annotations
from detlib.formats.cityscapes import read_cityscapes
from detlib.formats.coco import read_coco
from detlib.formats.voc import read_voc
from detlib.utils.files import PathLike


class COCODataset(AnnotatedDataset):
    def __init__(
        self,
        ann_file: PathLike,
        root: PathLike | None = None,
        remove_images_without_annotations: bool = False,
        transforms: Any = None,
        decode: bool = False,
        annotations: Annotations | None = None,
        panoptic: PathLike | None = None,
    ) -> None:
        annotations = annotations or read_coco(
            Path(ann_file), (), Path(panoptic) if panoptic else None
        )
        super().__init__(annotations, Path(root) if root else None, transforms, decode)
        if remove_images_without_annotations:
            self.keep_images_with(self.trainable, 1)


class PascalVOCDataset(AnnotatedDataset):
    """Difficult objects are left out of training, unless `use_difficult`, and never scored."""

    def __init__(
        self,
        data_dir: PathLike,
        split: str | None = None,
        use_difficult: bool = False,
        transforms: Any = None,
        decode: bool = False,
        annotations: Annotations | None = None,
        img_dir: PathLike | None = None,
    ) -> None:
        images = Path(img_dir) if img_dir else None
        annotations = annotations or read_voc(Path(data_dir), split, images)
        super().__init__(annotations, None, transforms, decode)
        if use_difficult:
            self.trainable = self.has_area


class CityScapesDataset(AnnotatedDataset):
    def __init__(
        self,
        img_dir: PathLike,
        ann_dir: PathLike,
        split: str,
        mode: str = "mask",
        mini: int | None = None,
        transforms: Any = None,
        decode: bool = False,
        annotations: Annotations | None = None,
    ) -> None:
        if annotations is None:
            annotations = read_cityscapes(Path(img_dir), Path(ann_dir), split, mode, mini)
        super().__init__(annotations, Path(img_dir), transforms, decode)
