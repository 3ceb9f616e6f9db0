import io
import os
import sys

import numpy as np
import pytest
from PIL import Image
from support import assert_same, noise
from support.mindrecords import assert_same_rows, every_kind, header_of

import feedline as fl
from feedline import transforms as T
from feedline.tools.cli import main


@pytest.fixture
def convert(tmp_path, monkeypatch, capsys):
    """Runs the command in `tmp_path`, and gives its exit status and all that it printed."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["feedline", "convert", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code, "".join(capsys.readouterr())

    return run


def write_cifar(folder, names, *, labels=1):
    folder.mkdir()
    for seed, name in enumerate(names):
        records = noise(7, labels + 3072, seed=seed)
        records[:, :labels] %= 10
        records.tofile(folder / name)


@pytest.fixture
def cifar(tmp_path):
    write_cifar(tmp_path / "cifar", [*(f"data_batch_{n}.bin" for n in range(1, 6)), "test_batch.bin"])
    return "cifar"


@pytest.fixture
def photos(tmp_path):
    for seed, name in enumerate(["cat/1.jpg", "cat/2.png", "dog/3.JPEG"]):
        (path := tmp_path / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(noise(20 + seed, 41, 3, seed=seed)).save(path)
    return "photos"


def fields(path):
    return {name: field["type"] for name, field in header_of(path)["schema"][0]["schema"].items()}


def pillow(contents):
    return [np.atleast_3d(Image.open(io.BytesIO(content))) for content in contents]


def test_cifar10(convert, cifar, tmp_path):
    status, said = convert(cifar, "out/c.mindrecord")
    assert status == 0
    assert "35 rows" in said
    assert len(os.listdir("out")) == 4
    for split, name in {"train": "c.mindrecord", "test": "c.mindrecord_test"}.items():
        path, source = tmp_path / "out" / name, fl.cifar10(cifar, split)
        assert fields(path) == {"id": "int64", "label": "int64", "data": "bytes"}
        rows, expected = fl.mindrecord(path).arrays(), source.arrays()
        assert_same(pillow(rows["data"]), list(expected["image"]))
        assert_same([rows["id"], rows["label"]], [np.arange(len(source)), expected["label"]])
        assert_same_rows(fl.open("out", split).keep("label"), source.keep("label"))
        assert_same(fl.open(path).keep(["image", "label"]).arrays(), expected)
        assert_same(fl.open(path)[1]["data"], expected["image"][1])


def test_cifar100(convert, tmp_path):
    write_cifar(tmp_path / "cifar-100-binary", ["train.bin"], labels=2)
    assert convert("cifar-100-binary", "c")[0] == 0
    rows, expected = fl.mindrecord("c").arrays(), fl.cifar100("cifar-100-binary").arrays()
    assert list(rows) == ["id", "fine_label", "coarse_label", "data"]
    assert_same([rows["fine_label"], rows["coarse_label"]], [expected["label"], expected["coarse_label"]])


def test_mnist(convert, tmp_path):
    (tmp_path / "mnist").mkdir()
    images = noise(5, 28, 28, 1)
    for name, array in {"images-idx3": images[..., 0], "labels-idx1": np.arange(5, dtype=np.uint8)}.items():
        head = np.array([0x800 + array.ndim, *array.shape], ">u4")
        (tmp_path / f"mnist/t10k-{name}-ubyte").write_bytes(head.tobytes() + array.tobytes())
    assert convert("mnist", "m", "--shards", 2)[0] == 0
    assert fields(tmp_path / "m_test.mindrecord1") == {"label": "int64", "data": "bytes"}
    assert_same(pillow(fl.mindrecord("m_test.mindrecord0").arrays()["data"]), list(images))


def test_options(convert, cifar):
    assert convert(cifar, "out/c", "--split", "TEST", "--encode", "raw", "--resize", "8X12")[0] == 0
    assert sorted(os.listdir("out")) == ["c_test", "c_test.db"]
    expected = fl.cifar10(cifar, "test").map(T.Resize((8, 12))).arrays()["image"]
    assert_same(fl.mindrecord("out").arrays()["data"], expected)


def test_raw_pixels_open_as_the_image(convert, cifar):
    assert convert(cifar, "raw/c", "--encode", "raw")[0] == 0
    assert_same(fl.open("raw").arrays()["image"], fl.cifar10(cifar).arrays()["image"])


def test_shards_that_name_no_split_are_the_training_set(convert, cifar):
    assert convert(cifar, "both/c", "--split", "train")[0] == 0
    fl.write_mindrecord(fl.mindrecord("both/c").select([0]), "both/c_val")
    assert (len(fl.open("both")), len(fl.open("both", "val"))) == (len(fl.cifar10(cifar)), 1)


def test_photos_keep_their_bytes(convert, photos, tmp_path):
    assert convert(photos, "p")[0] == 0
    assert fields(tmp_path / "p") == {"image": "bytes", "label": "int32", "file_name": "string"}
    dataset = fl.mindrecord("p")
    assert dataset.classes == ["cat", "dog"]
    assert dataset[2]["file_name"] == os.path.join("photos", "dog", "3.JPEG")
    assert [row["image"] for row in dataset] == [
        (tmp_path / row["file_name"]).read_bytes() for row in dataset
    ]


def test_resized_photos_lose_nothing_more_unless_asked(convert, photos):
    assert convert(photos, "p", "--resize", 10)[0] == convert(photos, "j", "--encode", "jpg")[0] == 0
    expected = [row["image"] for row in fl.image_folder(photos).map(T.Resize(10))]
    assert_same(pillow(fl.mindrecord("p").arrays()["image"]), expected)
    assert {row["image"][:3] for row in fl.mindrecord("j")} == {b"\xff\xd8\xff"}


def test_mindrecord_keeps_its_fields(convert, cifar):
    fl.write_mindrecord(every_kind(), "kinds")
    convert(cifar, "c")
    for name in ("kinds", "c"):
        assert convert(name, f"copy/{name}", "--shards", 2)[0] == 0
        assert_same_rows(fl.mindrecord(f"copy/{name}0"), fl.mindrecord(name))
    assert convert("c", "small", "--resize", 4)[0] == 0
    assert pillow([fl.mindrecord("small")[0]["data"]])[0].shape == (4, 4, 3)


def test_a_bad_photo_is_named_and_nothing_is_left(convert, photos, tmp_path):
    (tmp_path / "photos/dog/4.jpg").write_bytes(b"\xff\xd8\xff nonsense")
    status, said = convert(photos, "p", "--resize", 8)
    assert (status, "4.jpg" in said, os.listdir()) == (1, True, ["photos"])


def test_one_existing_split_stops_both(convert, cifar):
    convert(cifar, "out/c", "--split", "test")
    status, said = convert(cifar, "out/c")
    assert (status, "--overwrite" in said, len(os.listdir("out"))) == (1, True, 2)
    assert convert(cifar, "out/c", "--overwrite")[0] == 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["absent", "a"], "does not exist"),
        (["labels", "a", "--resize", "0"], "HEIGHTxWIDTH"),
        (["labels", "a", "--resize", "8"], "need images"),
        (["labels", "a", "--encode", "gif"], "png"),
        (["labels", "a", "--shards", "0"], "at least 1"),
    ],
)
def test_mistakes(convert, arguments, cause):
    fl.write_mindrecord(fl.from_arrays({"label": [1]}), "labels")
    status, said = convert(*arguments)
    assert status
    assert cause in said
