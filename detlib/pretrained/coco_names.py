"""The class names of models that were trained on COCO."""

_STUFF = """
banner blanket bridge cardboard counter curtain door-stuff floor-wood flower fruit gravel
house light mirror-stuff net pillow platform playingfield railroad river road roof sand sea shelf
snow stairs tent towel wall-brick wall-stone wall-tile wall-wood water-other window-blind
window-other tree-merged fence-merged ceiling-merged sky-other-merged cabinet-merged table-merged
floor-other-merged pavement-merged mountain-merged grass-merged dirt-merged paper-merged
food-other-merged building-other-merged rock-merged wall-other-merged rug-merged"""
STUFF = tuple(_STUFF.split())


def coco_classes(library: str, count: int, keypoints: int) -> tuple[str, ...]:
    """The names, if a model of `count` classes is laid out as that library's COCO models are.

    torchvision's labels are COCO's ids, of which ten are not in use.
    """
    if (count, keypoints) == (1, 17):
        return ("person",)
    if (library, count) not in (("torchvision", 90), ("detectron2", 80)):
        return ()
    from torchvision.models.detection import MaskRCNN_ResNet50_FPN_Weights

    by_id = MaskRCNN_ResNet50_FPN_Weights.COCO_V1.meta["categories"][1:]
    if library == "detectron2":
        return tuple(name for name in by_id if name != "N/A")
    return tuple(unused_name(n) if name == "N/A" else name for n, name in enumerate(by_id, 1))


def unused_name(label: int) -> str:
    return f"unused {label}"
