"""Records as other tools leave them: img2dataset, Hugging Face, and the sets that borrow MNIST's format."""

import contextlib
import gzip
import pickle
import struct

import numpy as np
import pytest
from support import assert_same, noise, reference
from support.shards import picture, write_images, write_table, write_tar

import feedline as fl
from feedline import transforms as T


def pixels(seed):
    return noise(9, 13, 3, seed=seed)


def test_img2dataset(tmp_path):
    for shard in "00000", "00001":
        members = [(f"{shard}0.png", picture(int(shard))), (f"{shard}0.txt", f"é{shard}".encode())]
        write_tar(tmp_path / "tars" / f"{shard}.tar", members)
        (tmp_path / "files" / shard).mkdir(parents=True)
        for name, content in members:
            (tmp_path / "files" / shard / name).write_bytes(content)
        for layout in "tars", "files":
            write_table(tmp_path / layout / f"{shard}.parquet", {"status": ["success", "failed"]})
            (tmp_path / layout / f"{shard}_stats.json").write_text("{}")
    for name in "tars", "tars/*", "files":
        dataset = fl.from_json(fl.open(tmp_path / name).to_json())
        assert "label" not in dataset.columns
        assert dataset.arrays()["txt"] == ["é00000", "é00001"]
        assert_same(dataset.cache(tmp_path / ".cache")[1]["image"], pixels(1))
    assert len(fl.open(tmp_path / "tars/*.parquet")) == 4


def test_parquet_with_images_is_not_a_note_on_a_tar(tmp_path):
    write_images(tmp_path / "a.parquet", range(3))
    write_tar(tmp_path / "a.tar", [("0.png", picture(0))])
    assert len(fl.open(tmp_path)) == 3


@pytest.mark.parametrize("form", ["parquet", "arrow"])
def test_a_null_beside_an_image_is_a_blank(tmp_path, form):
    arrow = reference("pyarrow")
    columns = {
        "jpg": [None] * 9 + [picture(0), picture(1), picture(2)],
        "error": ["gone"] * 9 + [None, "x", None],
        "score": [0.5] * 10 + [None, 1.0],
        "width": [None] * 10 + [13, 13],
        "tags": [[1.0]] * 9 + [None, [2.0], None],
        "exif": [None] * 10 + [{"make": "a"}, None],
        "label": [0] * 11 + [None],
    }
    path = write_table(tmp_path / "a.parquet", columns)
    if form == "arrow":
        with arrow.ipc.new_stream(path := tmp_path / "a.arrow", arrow.table(columns).schema) as out:
            out.write_table(arrow.table(columns))
    with pytest.warns(UserWarning, match="kip"):
        (batch,) = fl.Loader(
            fl.open(path)
            .select([8, 9, 10, 11])
            .keep(["image", "error", "score", "width", "exif.make", "label"]),
            4,
            on_error="skip",
            workers=0,
        )
    assert_same(batch["image"], np.stack([pixels(0), pixels(1)]))
    assert (batch["error"], batch["exif.make"]) == (["", "x"], ["", "a"])
    np.testing.assert_array_equal(batch["width"], [np.nan, 13])
    np.testing.assert_array_equal(batch["score"], [0.5, np.nan])
    assert fl.open(path).keep("tags")[9]["tags"].shape == (0,)


def test_parquet_with_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    paths = [str(tmp_path / "0.png"), "1.png", "2.png", "3.png", "secret.txt", "gone.png"]
    images = [{"bytes": picture(3) if row == 3 else None, "path": path} for row, path in enumerate(paths)]
    write_table(tmp_path / "set/a.parquet", {"photo": images}, row_group_size=2)
    for seed, name in enumerate(["0.png", "set/1.png", "2.png", "secret.txt"]):
        (tmp_path / name).write_bytes(picture(seed))
    dataset = fl.open(tmp_path / "set/a.parquet")
    monkeypatch.chdir(tmp_path.parent)
    assert_same(dataset.select([3, 0, 1, 2]).arrays()["image"], np.stack([*map(pixels, [3, 0, 1, 2])]))
    for row, message in (4, "no local image file"), (5, "is gone"):
        with pytest.raises(fl.DataError, match=message):
            dataset[row]
    for seed in 0, 9:
        (tmp_path / "0.png").write_bytes(picture(seed))
        assert_same(fl.open(tmp_path / "set/a.parquet").cache(tmp_path / "c")[0]["image"], pixels(seed))


def test_paths_as_plain_text_point_to_from_table(tmp_path):
    with pytest.warns(UserWarning, match="from_table.*image='file'"):
        fl.open(write_table(tmp_path / "a.parquet", {"id": ["a"], "file": ["a.jpg"]}))


@pytest.mark.parametrize(
    ("names", "is_merged"),
    [
        ([f"cat.{row}.png" for row in range(5)], True),
        (["ann.lee.png", "ann.ray.png", "bob.lee.png", "bob.poe.png", "eve.low.png"], True),
        ([f"{row}.{view}.png" for row in range(5) for view in ("cam0", "cam1")], False),
        (["0.left.png", "0.right.png"], False),
    ],
)
def test_dots_that_merge_samples(tmp_path, names, is_merged):
    path = write_tar(tmp_path / "a.tar", [(name, picture(0)) for name in names])
    with pytest.raises(fl.DataError, match="first dot") if is_merged else contextlib.nullcontext():
        fl.open(path)
    assert len(fl.image_folder(path)) == len(names)


@pytest.mark.parametrize(
    ("names", "card", "is_joined"),
    [
        (["en/train-0", "fr/train-0"], "", True),
        (["en/train/0000", "fr/train/0000"], "", True),
        (["data/en-train", "data/fr-train"], "", True),
        (["a/0", "b/0"], "---\nconfigs:\n- config_name: a\n- config_name: b\n---", True),
        (["data/train-0", "data/train-1"], "---\nconfigs:\n- config_name: default\n---", False),
        (["year=1/train", "year=2/train"], "", False),
        (["9-train", "10-train", "train/a/0", "train/b/0"], "", False),
    ],
)
def test_configurations(tmp_path, names, card, is_joined):
    for name in names:
        write_images(tmp_path / f"{name}.parquet", [0])
    (tmp_path / "README.md").write_text(card)
    for reader in fl.open, fl.parquet:
        with pytest.raises(fl.DataError, match="several datasets") if is_joined else contextlib.nullcontext():
            reader(tmp_path)
        assert len(reader(tmp_path / "**/*.parquet")) == len(names)


def write_pair(folder, start, images, labels, end=""):
    folder.mkdir(parents=True, exist_ok=True)
    for kind, array in ("images-idx3", images), ("labels-idx1", np.array(labels, np.uint8)):
        content = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()
        (folder / f"{start}-{kind}-ubyte{end}").write_bytes(gzip.compress(content) if end else content)


@pytest.mark.parametrize(
    ("folder", "labels"), [("KMNIST/raw", [1, 2, 3]), ("raw", [8, 7, 0, 1, 4, 2, 4, 8, 1, 1])]
)
def test_kmnist_has_nobody_elses_names(tmp_path, folder, labels):
    write_pair(raw := tmp_path / folder, "train", images := noise(len(labels), 28, 28), labels)
    for path in tmp_path, raw.parent, raw, raw / "train-labels-idx1-ubyte":
        assert fl.open(path).classes is None
        assert_same(fl.open(path).arrays(), {"image": images[..., None], "label": np.array(labels)})
        for other in fl.mnist, fl.fashion_mnist:
            with pytest.raises(fl.DataError, match="another idx set"):
                other(path)


@pytest.mark.parametrize(("shape", "labels"), [((5, 7), [0, 1]), ((28, 28), [0, 40])])
def test_any_size_and_any_classes(tmp_path, shape, labels):
    write_pair(tmp_path, "train", images := noise(2, *shape), labels, ".gz")
    assert_same(fl.open(tmp_path).arrays(), {"image": images[..., None], "label": np.array(labels)})


def test_emnist_is_upright(tmp_path):
    raw = tmp_path / "EMNIST/raw"
    for seed, name in enumerate(["letters-train", "letters-test", "digits-train"]):
        write_pair(raw, f"emnist-{name}", noise(3, 28, 28, seed=seed), [26, 1, seed])
    with pytest.raises(fl.DataError, match="2 sets.*digits.*letters"):
        fl.open(tmp_path)
    theirs = reference("torchvision.datasets").EMNIST(str(tmp_path), "letters", train=False)
    upright = theirs.data.numpy().swapaxes(1, 2)[..., None]
    ours = fl.open(raw / "emnist-letters-train-images-idx3-ubyte", "test")
    for same in ours, fl.from_json(ours.to_json()), pickle.loads(pickle.dumps(ours)):
        assert_same(same.arrays(), {"image": upright, "label": theirs.targets.numpy()})
    assert_same(
        ours.map([T.CenterCrop(10), T.RandomHorizontalFlip(1)]).arrays()["image"], upright[:, 9:19, 18:8:-1]
    )
