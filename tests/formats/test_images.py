"""One frame and one depth for an image, in every path that takes one."""

import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, PngImagePlugin, features

from detlib import Predictor
from detlib.formats.images import read_image, upright_rgb
from detlib.inference.inputs import image_files, pixels_of
from detlib.structures import BoxList
from detlib.visualization import captions
from detlib.visualization.overlay import draw

from helpers import saved, train

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8).repeat(8, 0).repeat(8, 1)


@pytest.mark.parametrize("suffix", ["tif", "png", "webp", "jpg"])
@pytest.mark.parametrize("orientation", [3, 6, 7])
def test_every_format_is_upright_by_path_and_when_opened(suffix, orientation):
    upright = Image.fromarray(PIXELS).convert("L").convert("RGB")
    undo = {3: "ROTATE_180", 6: "ROTATE_90", 7: "TRANSVERSE"}[orientation]
    stored, exif = upright.transpose(Image.Transpose[undo]), Image.Exif()
    exif[274] = orientation
    options = {"webp": {"lossless": True}, "jpg": {"quality": 100}}.get(suffix, {})
    stored.save(path := f"a.{suffix}", exif=exif, **options)
    loaded = Image.open(path)
    loaded.load()
    read = [read_image(path), read_image(path, upright.size), upright_rgb(Image.open(path))]
    for image in (*read, upright_rgb(loaded), upright_rgb(read_image(path))):
        np.testing.assert_allclose(np.asarray(image, int), upright, atol=2)
    if orientation != 3:  # Labels that were drawn on the stored frame keep it.
        np.testing.assert_allclose(np.asarray(read_image(path, stored.size), int), stored, atol=2)


def write_png(path, pixels):
    """Pillow cannot write 16-bit colour."""

    def chunk(kind, data):
        return (
            len(data).to_bytes(4, "big") + kind + data + zlib.crc32(kind + data).to_bytes(4, "big")
        )

    header = np.array(pixels.shape[1::-1], ">u4").tobytes() + bytes([16, 2, 0, 0, 0])
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels))
    chunks = chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")
    Path(path).write_bytes(b"\x89PNG\r\n\x1a\n" + chunks)


@pytest.mark.parametrize("bits", [8, 10, 12, 16])
def test_deep_images_are_scaled_by_their_real_depth(bits):
    deep = (PIXELS * ((2**bits - 1) / 255)).round().astype(np.uint16)
    write_png("colour.png", deep)
    for image in ("colour.png", Image.open("colour.png"), deep):
        np.testing.assert_array_equal(pixels_of(image, 0).permute(1, 2, 0), PIXELS)
    for name in ("grey.png", "grey.tif"):
        Image.fromarray(deep[..., 0]).save(name)
        np.testing.assert_array_equal(pixels_of(name, 0)[2], PIXELS[..., 0])


def test_a_dark_image_is_scaled_like_the_training_data(cfg, shapes):
    data = Path(shutil.copytree(shapes.parent, "data"))
    for path in (data / "train").iterdir():
        Image.fromarray(np.asarray(Image.open(path).convert("L"), np.uint16) * 16).save(path)
    folder = train(cfg, {"DATASETS.TRAIN": data / "train.json", "MODEL.ROI_HEADS.SCORE_THRESH": 0})
    assert saved(folder)["config"]["INPUT"]["BIT_DEPTH"] == 12
    dark = PIXELS[..., 0] // 20
    deep, plain = Predictor(folder)([dark.astype(np.uint16) * 16, dark])
    assert len(plain)
    assert torch.equal(deep.scores, plain.scores)


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_damaged_metadata_does_not_spoil_a_sound_image():
    Image.fromarray(PIXELS).save("a.jpg", exif=b"Exif\0\0II*\0\xff\xff\xff\x7fjunk")
    assert read_image("a.jpg").size == (48, 32)
    text = PngImagePlugin.PngInfo()
    text.add_text("note", "hello")
    Image.fromarray(PIXELS).save("a.png", pnginfo=text)
    Path("a.png").write_bytes(Path("a.png").read_bytes().replace(b"hello", b"jello"))
    np.testing.assert_array_equal(read_image("a.png"), PIXELS)


def test_a_folder_gives_all_that_pillow_reads_and_counts_the_rest(caplog):
    Path("photos").mkdir()
    Path("elsewhere").mkdir()
    Path("photos/linked").symlink_to("../elsewhere")
    Path("elsewhere/back").symlink_to("../photos")
    names = {"a.JFIF": "JPEG", "b.jp2": "JPEG2000", "linked/d.png": "PNG"}
    if features.check("avif"):
        names["c.avif"] = "AVIF"
    for name, format in names.items():
        Image.fromarray(PIXELS).save(f"photos/{name}", format)
    Path("photos/notes.txt").touch()
    with caplog.at_level("INFO"):
        found = image_files("photos")
    assert found == sorted(Path("photos", name) for name in names)
    assert {read_image(path).size for path in found} == {(48, 32)}
    assert "1 other files in photos: 1 .txt" in caplog.text


@pytest.mark.parametrize("fonts", [(), captions._SYSTEM_FONTS])
def test_captions_tell_names_apart_in_any_script(monkeypatch, fonts):
    monkeypatch.setattr(captions, "_SYSTEM_FONTS", fonts)
    box = BoxList([[2, 20, 60, 30]], (96, 32))
    box.add_field("labels", torch.tensor([1]))
    names = ["p\xe9", "p\xe3", "\u0434\u043e\u043c", "\u043b\u0435\u0441", "\u732b", "\u72ac"]
    assert len({draw(Image.new("RGB", box.size), box, [x]).tobytes() for x in names}) == len(names)
