import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import reference

import feedline as fl
from feedline.tools.convert import plan_exports
from feedline.tools.data import DataArgument
from feedline.tools.export import WriteOptions
from feedline.tools.write_mindrecord import check_destination, write_exports


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def put(*names):
    for shade, name in enumerate(names):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (5, 3), (shade, 0, 0)).save(name)


def describe(path, *rows):
    lines = [",".join(rows[0]), *(",".join(map(str, row.values())) for row in rows)]
    Path(path).write_text("\n".join(lines if path.endswith("csv") else map(json.dumps, rows)))


def values(dataset, name):
    return [np.asarray(each).tolist() for each in dataset.keep(name).arrays()[name]]


@pytest.mark.parametrize("name", ["metadata.csv", "metadata.jsonl"])
@pytest.mark.parametrize("top", ["set", "set/data"])
def test_splits_share_the_training_classes(name, top):
    put(*(f"{top}/{each}.png" for each in ("train/a", "train/b", "validation/c", "test/d")))
    rows = [{"file_name": f"{n}.png", "label": k, "text": n * 2} for n, k in zip("bac", "yxy", strict=True)]
    describe(f"{top}/train/{name}", *rows[:2])
    describe(f"{top}/validation/{name}", rows[2])
    train, val = fl.open("set"), fl.open("set", "val")
    assert (values(train, "label"), values(train, "text")) == ([1, 0], ["bb", "aa"])
    assert (values(val, "label"), val.classes) == ([1], ["x", "y"])
    assert values(val, "path") == [f"{top}/validation/c.png"]
    assert list(fl.open("set", "test").columns) == ["image", "path"]
    assert fl.from_json(val.to_json()) == val


def test_as_hugging_face_reads_it(tmp_path):
    put("set/train/images/a.png", "set/train/images/b.png")
    rows = [
        {"file_name": "images/b.png", "day": "2020-01-02", "label": 0.5, "objects": {"bbox": [[0, 0, 2, 2]]}},
        {"file_name": "images/a.png", "day": "2020-01-03", "label": 2.0, "objects": {"bbox": [[1, 1, 2, 1]]}},
    ]
    describe("set/train/metadata.jsonl", *rows)
    ours = fl.open("set")
    assert (ours.classes, values(ours, "day")) == (None, ["2020-01-02", "2020-01-03"])
    datasets = reference("datasets")
    from datasets.packaged_modules.imagefolder.imagefolder import ImageFolder

    builder = ImageFolder(data_dir="set", data_files={"train": f"{tmp_path}/set/train/**"}, cache_dir="cache")
    builder.download_and_prepare(verification_mode=datasets.VerificationMode.NO_CHECKS)
    for mine, theirs in zip(ours, builder.as_dataset("train"), strict=True):
        np.testing.assert_array_equal(mine["image"], theirs["image"])
        assert (mine["label"], mine["objects.bbox"].tolist()) == (theirs["label"], theirs["objects"]["bbox"])


def test_one_table_above_the_splits():
    put("set/train/a.png", "set/train/unlisted.png", "set/test/a.png")
    describe(
        "set/metadata.csv", *({"file_name": f"{each}/a.png", "text": each} for each in ("test", "train"))
    )
    assert values(fl.open("set", "all"), "text") == ["train", "test"]


def test_class_folders_keep_their_rows_and_labels():
    put("set/cat/a.png", "set/cat/b.png", "set/dog/c.png")
    describe(
        "set/metadata.csv", {"file_name": "dog/c.png", "text": "c"}, {"file_name": "cat/a.png", "text": "a"}
    )
    pets = fl.open("set")
    assert (values(pets, "label"), pets.classes) == ([0, 0, 1], ["cat", "dog"])
    assert values(pets, "text") == ["a", "", "c"]


def test_labels_that_cut_across_the_folders_win():
    put("set/0/a.png", "set/0/b.png", "set/1/c.png")
    pairs = {"0/a.png": "dog", "0/b.png": "cat", "1/c.png": "cat"}
    describe("set/metadata.csv", *({"file_name": name, "label": kind} for name, kind in pairs.items()))
    assert (values(fl.open("set"), "label"), fl.open("set").classes) == ([1, 0, 0], ["cat", "dog"])


def test_metadata_of_other_images_is_an_error():
    put("set/a.png")
    describe("set/metadata.csv", {"file_name": "lost.png"})
    with pytest.raises(fl.DataError, match="metadata.csv: line 2 names 'lost.png'"):
        fl.open("set")


@pytest.mark.parametrize("top", ["set/pets", "set/archive/pets", "set/pets/train"])
def test_below_a_wrapper(top):
    pairs = {"0/a.png": "dog", "0/b.png": "cat", "1/c.png": "cat"}
    put(*(f"{top}/{name}" for name in pairs))
    describe(f"{top}/metadata.csv", *({"file_name": name, "label": kind} for name, kind in pairs.items()))
    assert (values(fl.open("set"), "label"), fl.open("set").classes) == ([1, 0, 0], ["cat", "dog"])


def test_converting_keeps_the_fields_of_class_folders():
    put("set/cat/a.png", "set/dog/b.png")
    describe("set/metadata.csv", *({"file_name": f"{n}.png", "text": n} for n in ("cat/a", "dog/b")))
    write_exports(
        check_destination("out"),
        plan_exports(DataArgument("set"), "out", None, None, None),
        WriteOptions(1, False, "auto", False, 0),
        lambda _: None,
    )
    stored = fl.mindrecord("out")
    assert {*stored.columns} == {"image", "label", "file_name", "text"}
    assert (stored.columns["label"].dtype, values(stored, "text")) == (np.int32, ["cat/a", "dog/b"])


def test_names_without_their_class_folders():
    put("set/cat/a.png", "set/dog/b.png")
    describe("set/metadata.csv", *({"file_name": f"{name}.png", "text": name} for name in "ba"))
    assert (values(fl.open("set"), "label"), values(fl.open("set"), "text")) == ([0, 1], ["a", "b"])


def test_metadata_that_does_not_fit_class_folders():
    put("set/cat/a.png", "set/dog/b.png")
    describe("set/metadata.csv", *({"original_file_name": f"IMG_{n}.jpg", "size": 3} for n in (1, 2)))
    assert values(fl.open("set"), "label") == [0, 1]
    describe("set/metadata.csv", *({"file_name": name} for name in ("cat/a.png", "cat/a.png", "dog/b.png")))
    with pytest.raises(fl.DataError, match="several rows for one image.*fl.from_table.*fl.image_folder"):
        fl.open("set")


def test_folders_of_partners_are_no_classes():
    put("set/before/a.png", "set/after/a.png")
    describe("set/metadata.csv", {"file_name": "before/a.png", "edited": "after/a.png"})
    assert (fl.open("set").classes, values(fl.open("set"), "path")) == (None, ["set/before/a.png"])
