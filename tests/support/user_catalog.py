"""A `PATHS_CATALOG` file that defines its own dataset class."""

CATALOG = """
import torch
from PIL import Image
from detlib.structures import BoxList, SegmentationMask

class Squares:
    CLASSES = ("__background__", "square")

    def __init__(self, count, label=1, transforms=None):
        self.count, self.label, self.transforms = count, label, transforms

    def __len__(self):
        return self.count

    def get_img_info(self, index):
        return {"height": 48, "width": 64}

    def __getitem__(self, index):
        image, mask = Image.new("RGB", (64, 48)), torch.zeros(1, 48, 64)
        image.paste("white", (index, 8, index + 30, 38))
        mask[0, 8:38, index : index + 30] = 1
        target = BoxList([[index, 8, 30, 30]], image.size, "xywh")
        target.add_field("labels", torch.tensor([self.label]))
        target.add_field("masks", SegmentationMask(mask, image.size, "mask"))
        return *self.transforms(image, target), index

class DatasetCatalog:
    @staticmethod
    def get(name):
        if name == "squares":
            return {"factory": "Squares", "args": {"count": 6}}
        raise RuntimeError("Dataset not available")
"""
