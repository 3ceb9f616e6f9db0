"""The default decode refuses a file when most of an image's content does not survive it."""

import struct

import numpy as np
import pytest
from PIL import Image
from support import assert_same, noise
from support.deep_files import png16, samples, saved, tiff

import feedline as fl
from feedline import transforms as T

SCAN = np.arange(1024, dtype=np.uint16).reshape(32, 32)
RAMP = np.linspace(0, 65535, 256).astype(np.uint16)[None].repeat(4, 0)


def drawing(ink=(0, 0, 0, 255)):
    image = Image.new("RGBA", (16, 16), (0, 0, 0, 0))
    image.paste(ink, (4, 4, 12, 12))
    return image


def two_blacks():
    image = Image.fromarray((SCAN % 2).astype(np.uint8))
    image.putpalette(bytes(6))
    return saved(image, transparency=0)


@pytest.mark.parametrize(
    ("make", "remedy"),
    [
        (lambda: saved(Image.fromarray(SCAN), "TIFF"), "range.*raw"),
        (lambda: saved(Image.fromarray(SCAN + 32768)), "range.*raw"),
        (lambda: saved(Image.fromarray(SCAN * 16)), "range.*raw"),
        (lambda: saved(Image.fromarray(SCAN), "PPM"), "range.*raw"),
        (lambda: png16(np.dstack([SCAN] * 3)), "range.*raw"),
        (lambda: tiff(np.dstack([SCAN] * 3), photometric="rgb"), "range.*raw"),
        (lambda: saved(drawing()), "alpha.*background="),
        (lambda: saved(drawing().convert("LA")), "alpha.*background="),
        (two_blacks, "alpha.*background="),
        (lambda: tiff(noise(9, 13, 4), photometric="rgb", extrasamples=["unspecified"]), "bands.*raw"),
        (lambda: tiff(noise(9, 13, 4), photometric="rgb"), "bands.*raw"),
        (lambda: tiff(noise(5, 9, 13)), "bands.*raw"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_loss_is_refused_unless_the_decode_is_lenient(make, remedy):
    with pytest.raises(fl.DataError, match=remedy):
        T.Decode()(make())
    assert T.Decode(strict=False)(make()).shape[2] == 3


@pytest.mark.parametrize(
    "content",
    [
        saved(Image.fromarray(RAMP)),
        saved(Image.fromarray(np.full((4, 4), 7, np.uint16))),
        png16(samples("uint16", 9, 13, 3)),
        saved(drawing((200, 0, 0, 255))),
        saved(drawing((200, 0, 0, 255)), "TIFF"),
        saved(Image.new("RGBA", (4, 4), "red")),
        saved(Image.fromarray(noise(9, 13, 4))),
        saved(Image.new("L", (16, 16)), "TIFF", save_all=True, append_images=[Image.new("L", (4, 4))]),
    ],
    ids=lambda _: "",
)
def test_what_survives_gives_no_warning(content, recwarn):
    T.Decode()(content)
    assert not recwarn.list


@pytest.mark.parametrize(
    "read",
    [
        lambda dataset: [dataset[row] for row in range(6)],
        lambda dataset: dataset.arrays(),
        lambda dataset: [*fl.Loader(dataset, 2, fuse=False)],
        lambda dataset: [*(loader := fl.Loader(dataset.map(T.RandomCrop(8)), 2)), *loader],
        lambda dataset: [*fl.Loader(dataset, 2, workers=2, executor="processes")],
    ],
    ids=["rows", "arrays", "unfused", "two epochs", "processes"],
)
def test_a_folder_of_scans_is_refused_but_one_dark_photo_is_not(tmp_path, read):
    for number in range(6):
        Image.fromarray(SCAN).save(tmp_path / f"{number}.png")
    with pytest.raises(fl.DataError, match=r"0\.png.*range.*raw"):
        read(fl.image_folder(tmp_path))
    for photo in SCAN * 64, noise(32, 32):
        for number in range(1, 6):
            Image.fromarray(photo).save(tmp_path / f"{number}.png")
        dataset = fl.image_folder(tmp_path)
        assert read(dataset)
        assert_same(dataset[0]["image"][..., 0], (SCAN >> 8).astype(np.uint8))


@pytest.mark.parametrize("fuse", [True, False])
def test_a_background_shows_through(tmp_path, fuse):
    Image.fromarray(rgba := noise(9, 13, 4)).save(tmp_path / "a.png")
    dataset = fl.image_folder(tmp_path).map(T.Decode(background=(255, 128, 0)))
    share = rgba[..., 3:] / 255
    expected = rgba[..., :3] * share + (1 - share) * (255, 128, 0)
    assert np.abs(fl.Loader(dataset, 1, fuse=fuse).peek()["image"][0] - expected).max() <= 0.51


def test_a_background_brings_ink_back():
    assert T.Decode("L", background=255)(saved(drawing()))[[0, 8], 8, 0].tolist() == [255, 0]
    assert T.Decode(background=9)(two_blacks())[0, :2, 0].tolist() == [9, 0]


def test_16_bit_tiffs_give_their_true_pixels_or_are_refused():
    expected = np.dstack([RAMP >> 8] * 3).astype(np.uint8)
    planes = {"photometric": "rgb", "planarconfig": "separate"}
    for compression in (None, "zlib"):
        assert_same(T.Decode()(tiff(~RAMP, photometric="miniswhite", compression=compression)), expected)
    assert_same(T.Decode()(tiff(np.stack([RAMP] * 3), compression="zlib", **planes)), expected)
    with pytest.raises(fl.DataError, match="planes.*raw"):
        T.Decode()(tiff(np.stack([RAMP] * 3), **planes))


def test_heic_is_named():
    with pytest.raises(fl.DataError, match="HEIC.*register_heif_opener.*convert it"):
        T.Decode()(struct.pack(">I", 24) + b"ftypheic" + bytes(4) + b"mif1heic" + bytes(64))
