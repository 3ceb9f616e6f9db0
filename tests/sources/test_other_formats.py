"""Pillow's plugins, files of any extension, and a table's ids."""

import struct

import numpy as np
import pytest
from PIL import Image, ImageFile
from support import reference

import feedline as fl


class GreyFile(ImageFile.ImageFile):
    format = "GREY"

    def _open(self):
        self._size, self._mode = struct.unpack("4xHH", self.fp.read(8)), "L"
        self.tile = [ImageFile._Tile("raw", (0, 0, *self.size), 8, "L")]


def is_grey(start):
    return start.startswith(b"GREY")


@pytest.fixture
def folder(tmp_path):
    for number, name in enumerate(["a/007.grey", "a/008.GREY", "b/009.grey"]):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(b"GREY" + struct.pack("HH", 3, 2) + bytes([number]) * 6)
    return tmp_path


@pytest.mark.parametrize("executor", ["threads", "processes"])
def test_a_registered_plugin_is_listed_and_decoded(folder, monkeypatch, executor):
    with pytest.raises(fl.DataError):
        fl.open(folder)
    Image.init()
    monkeypatch.setitem(Image.OPEN, "GREY", (GreyFile, is_grey))
    monkeypatch.setitem(Image.EXTENSION, ".grey", "GREY")
    (batch,) = fl.Loader(fl.open(folder), 3, executor=executor, workers=1)
    np.testing.assert_array_equal(
        batch["image"], np.broadcast_to(np.arange(3)[:, None, None, None], (3, 2, 3, 3))
    )
    assert batch["label"].tolist() == [0, 0, 1]


def test_pillow_heif(tmp_path, monkeypatch):
    pillow_heif = reference("pillow_heif")
    pixels = np.random.default_rng(0).integers(0, 256, (33, 47, 3), np.uint8)
    pillow_heif.from_pillow(Image.fromarray(pixels)).save(tmp_path / "a.HEIC")
    with pytest.raises(fl.DataError, match="register_heif_opener"):
        fl.open(tmp_path)
    Image.init()
    for name in "OPEN", "EXTENSION", "SAVE", "SAVE_ALL", "MIME", "ID":
        monkeypatch.setattr(Image, name, getattr(Image, name).copy())
    pillow_heif.register_heif_opener()
    with Image.open(tmp_path / "a.HEIC") as image:
        np.testing.assert_array_equal(fl.open(tmp_path)[0]["image"], np.asarray(image))


@pytest.mark.parametrize("extensions", ["grey", ".GREY", ["*.grey", ".dcm"], "*"])
def test_a_folder_lists_any_extension_undecoded(folder, extensions):
    dataset = fl.image_folder(folder, extensions=extensions, decode=False)
    assert [row["image"][-1] for row in fl.from_json(dataset.to_json())] == [0, 1, 2]
    assert dataset.classes == ["a", "b"]


@pytest.mark.parametrize("ending", ["", ".dcm"])
def test_a_table_lists_them_too_and_keeps_its_ids(folder, ending):
    for file in folder.glob("*/*"):
        file.rename(file.with_suffix(".dcm"))
    (folder / "train.csv").write_text(f"id,label,age\n009{ending},x,30\n007{ending},y,41\n")
    dataset = fl.from_table(
        folder / "train.csv", image="id", label="label", keep=["id", "label"], extensions=".dcm", decode=False
    )
    rows = [
        (row["id"], row["table.label"], row["age"], row["image"][-1])
        for row in fl.from_json(dataset.to_json())
    ]
    assert rows == [(f"009{ending}", "x", 30, 2), (f"007{ending}", "y", 41, 0)]
