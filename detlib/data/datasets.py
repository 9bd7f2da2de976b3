"""The built-in dataset formats. Those that upstream has keep its names.

Each takes `annotations`, if those have been read already, and `decode`, to check whole images.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from detlib.data.annotated_dataset import AnnotatedDataset
from detlib.formats.annotations import Annotations
from detlib.formats.cityscapes import read_cityscapes
from detlib.formats.coco import read_coco
from detlib.formats.labelme import read_labelme
from detlib.formats.png_masks import read_png_masks
from detlib.formats.voc import read_voc
from detlib.formats.yolo import read_yolo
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
        annotations = annotations or read_coco(Path(ann_file), (), _optional(panoptic))
        super().__init__(annotations, _optional(root), transforms, decode)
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
        annotations = annotations or read_voc(Path(data_dir), split, _optional(img_dir))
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


class YOLODataset(AnnotatedDataset):
    """Each of `images` is a folder, or a text file that lists images."""

    def __init__(
        self,
        images: Sequence[PathLike],
        yaml_file: PathLike | None = None,
        transforms: Any = None,
        decode: bool = False,
        annotations: Annotations | None = None,
    ) -> None:
        annotations = annotations or read_yolo(list(map(Path, images)), _optional(yaml_file))
        super().__init__(annotations, None, transforms, decode)


class LabelMeDataset(AnnotatedDataset):
    def __init__(
        self,
        data_dir: PathLike,
        img_dir: PathLike | None = None,
        transforms: Any = None,
        decode: bool = False,
        annotations: Annotations | None = None,
    ) -> None:
        annotations = annotations or read_labelme(Path(data_dir), _optional(img_dir))
        super().__init__(annotations, None, transforms, decode)


class MaskDataset(AnnotatedDataset):
    """Images with PNG instance masks and, for several classes, PNG maps of those."""

    def __init__(
        self,
        img_dir: PathLike,
        mask_dir: PathLike,
        class_dir: PathLike | None = None,
        transforms: Any = None,
        decode: bool = False,
        annotations: Annotations | None = None,
    ) -> None:
        if annotations is None:
            annotations = read_png_masks(Path(img_dir), Path(mask_dir), _optional(class_dir))
        super().__init__(annotations, None, transforms, decode)


def _optional(path: PathLike | None) -> Path | None:
    return Path(path) if path else None
