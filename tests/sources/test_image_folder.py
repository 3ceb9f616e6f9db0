import io
import os
import pickle
import shutil
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import assert_same, noise, reference, shared

import feedline as fl
from feedline.sources.folders.table import StringArray

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs links")


def fill(top, *names):
    """Files that hold their own names."""
    for name in names:
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_bytes(os.fsencode(name))
    return top


def rows(top, **options):
    dataset = fl.image_folder(top, decode=False, **options)
    data = dataset.arrays()
    assert data["image"] == [Path(path).read_bytes() for path in data["path"]]
    names = [Path(path).relative_to(top).as_posix() for path in data["path"]]
    return list(zip(names, data["label"].tolist(), strict=True)) if "label" in data else names


def test_order_and_labels_equal_torchvision(tmp_path):
    folders = ["a", "a b", "a-1", "B", "10", "9", "é", "a/x", "a/x y", "a/x/deep/er", "a/x.y", "a/Z"]
    fill(
        tmp_path,
        *(f"{folder}/{name}" for folder in folders for name in ("2.jpg", "10.PNG", "b.JpEg", "B1.bmp")),
    )
    theirs = reference("torchvision.datasets").ImageFolder(str(tmp_path))
    ours = fl.image_folder(tmp_path, decode=False)
    assert ours.classes == theirs.classes
    assert [(row["path"], row["label"]) for row in ours] == theirs.samples


def test_real_photos_equal_pillow():
    photos = fl.image_folder(shared("data/photos"))
    assert list(photos.columns) == ["image", "label", "path"]
    assert photos.keep("label").arrays()["label"].tolist() == np.repeat(range(5), 30).tolist()
    with Image.open(photos[77]["path"]) as image:
        assert_same(photos[77]["image"], np.asarray(image))


def test_no_classes_means_no_label(tmp_path):
    (fill(tmp_path, "b.jpg", "a.png") / "empty").mkdir()
    assert rows(tmp_path) == ["a.png", "b.jpg"]
    assert fl.image_folder(tmp_path, decode=False).classes is None


def test_classes_keep_labels_in_line(tmp_path):
    (fill(tmp_path, "ant/1.jpg", "cat/2.jpg") / "bee").mkdir()
    assert rows(tmp_path) == [("ant/1.jpg", 0), ("cat/2.jpg", 2)]
    assert rows(tmp_path, classes=["dog", "cat", "x", "ant"]) == [("ant/1.jpg", 3), ("cat/2.jpg", 1)]
    with pytest.raises(fl.DataError, match="class 'cat', which is not in classes. Did you mean 'Cats'"):
        rows(tmp_path, classes=["ant", "Cats"])


@pytest.mark.parametrize(
    "folders", ["train val test", "Training Testing", "train valid labels", "seg_train seg_test"]
)
def test_splits_are_not_taken_for_classes(tmp_path, folders):
    fill(tmp_path, *(f"{folder}/cat/1.jpg" for folder in folders.split()))
    with pytest.raises(fl.DataError, match="holds the splits.*fl.open"):
        rows(tmp_path)
    assert len(rows(tmp_path, classes=folders.split())) == len(folders.split())


def test_a_train_can_be_a_class(tmp_path):
    assert len(rows(fill(tmp_path, "bus/1.jpg", "train/1.jpg", "test_tube/1.jpg", "bullet_train/1.jpg"))) == 4


def test_clutter(tmp_path):
    fill(tmp_path, "a/1.jpg", "a/._1.jpg", "a/.ipynb_checkpoints/1.jpg", ".git/1.jpg", "__MACOSX/a/1.jpg")
    assert rows(fill(tmp_path, "b/album.jpg/2.jpg", ".DS_Store")) == [
        ("a/1.jpg", 0),
        ("b/album.jpg/2.jpg", 1),
    ]
    assert len(rows(fill(tmp_path, "a/notes.txt", "a/1.heic", "cover.jpg"))) == 2
    for name in "a/phone.HEIC", "second.jpg":
        with pytest.raises(fl.DataError, match=f'{name}|cover.*missing="skip"'):
            rows(fill(tmp_path, name))
        assert len(rows(tmp_path, missing="skip")) == 2
        (tmp_path / name).unlink()


@posix_only
def test_links_are_followed_and_cycles_end(tmp_path):
    top = fill(tmp_path, "data/a/real/1.jpg", "store/x/2.jpg", "3.jpg") / "data"
    links = {"b": "../store", "a/4.jpg": "../../3.jpg", "a/alias": "real", "a/real/up": "..", "self": "."}
    for link, target in (links | {"a/out": "../..", "b/x/back": "..", "b/home": "../data"}).items():
        (top / link).symlink_to(target)
    assert rows(top) == [("a/4.jpg", 0), ("a/real/1.jpg", 0), ("b/x/2.jpg", 1)]
    (top / "a/gone.jpg").symlink_to("nowhere")
    (top / "a/loop.jpg").symlink_to("loop.jpg")
    os.mkfifo(top / "a/pipe.jpg")
    with pytest.raises(fl.DataError, match="gone.jpg: it is a broken link.* 2 more"):
        rows(top)
    assert len(rows(top, missing="skip")) == 3


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_names_that_are_not_utf8(tmp_path):
    name = os.fsdecode(b"caf\xe9/\xff\n.jpg")
    assert rows(fill(tmp_path, name)) == [(name, 0)]


def test_survives_pickling_json_and_a_change_of_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(fill(tmp_path, "top/a/1.jpg", "top/b/2.jpg"))
    for dataset in fl.image_folder("top", decode=False), fl.image_files(["top/b/2.jpg"], decode=False):
        expected = dataset.arrays()
        assert fl.from_json(dataset.to_json()) == dataset
        with monkeypatch.context() as elsewhere:
            elsewhere.chdir("top")
            assert_same(pickle.loads(pickle.dumps(dataset)).arrays(), expected)


def test_identity_follows_names_and_labels(tmp_path):
    def identity(**options):
        return fl.image_folder(tmp_path, decode=False, **options)._pipeline.source.identity()

    fill(tmp_path, "a/1.jpg", "b/2.jpg")
    seen = [identity(), identity(classes=["b", "a"])]
    assert identity() == seen[0]
    shutil.move(tmp_path / "b/2.jpg", tmp_path / "b/3.jpg")
    assert len({*seen, identity()}) == 3


def test_names_are_compact():
    tracemalloc.start()
    try:
        names = StringArray(f"n01440764/n01440764_{number:05}.JPEG" for number in range(50_000))
        assert tracemalloc.get_traced_memory()[1] < 70 * len(names)
    finally:
        tracemalloc.stop()
    assert names[49_999] == list(names)[-1] == "n01440764/n01440764_49999.JPEG"


def test_mistakes(tmp_path):
    fill(tmp_path, "notes.txt")
    with pytest.raises(FileNotFoundError, match="Looked for images.*'notes.txt'"):
        fl.image_folder(tmp_path)
    with pytest.raises(NotADirectoryError, match="notes.txt is a file"):
        fl.image_folder(tmp_path / "notes.txt")
    with pytest.raises(ValueError, match="repeats 'a'"):
        fl.image_folder(tmp_path, classes=["a", "a"])
    for wrong in {"classes": "ab"}, {"labels": [0, 1]}, {"decode": 1}:
        with pytest.raises(TypeError, match=next(iter(wrong))):
            fl.image_folder(tmp_path, **wrong)


def test_image_files_keep_their_order(tmp_path):
    pixels, paths = noise(3, 5, 7, 3), [tmp_path / name for name in ("z", "a.png", "m.jpg")]
    for image, path in zip(pixels, paths, strict=True):
        Image.fromarray(image).save(encoded := io.BytesIO(), "PNG")
        path.write_bytes(encoded.getvalue())
    for given in paths, iter(paths), np.array([*map(str, paths)]):
        data = fl.image_files(given).with_columns(age=[3, 1, 2]).arrays()
        assert_same(data, {"image": pixels, "path": [*map(str, paths)], "age": np.array([3, 1, 2])})
    paths[1].unlink()
    with pytest.raises(fl.DataError, match="a.png"):
        fl.image_files(paths)[1]


@pytest.mark.parametrize("paths", ["folder", {"a.jpg"}, ["a.jpg", float("nan")], 3, [], ["a\0b"]])
def test_image_files_refuses(paths):
    with pytest.raises(ValueError if paths in ([], ["a\0b"]) else TypeError, match="paths"):
        fl.image_files(paths)
