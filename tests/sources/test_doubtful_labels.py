"""Labels that cannot be meant, and folders that are no classes."""

import os
from pathlib import Path

import numpy as np
import pytest
from commanding import Commands, write_images

import feedline as fl
from feedline.sources.labels import DoubtfulLabels, judge

pytestmark = pytest.mark.filterwarnings("error")


def put(top, *names):
    return write_images(top, {name: seed for seed, name in enumerate(names)})


def pets(*folders):
    return [
        f"{folder}/{kind}/{number}.png" for folder in folders for kind in ("cat", "dog") for number in (1, 2)
    ]


def named(dataset):
    data = dataset.keep(["label", "path"]).arrays()
    assert all(map(os.path.isfile, data["path"]))
    return [dataset.classes[label] for label in data["label"]]


PETS = ["cat", "cat", "dog", "dog"]


@pytest.mark.parametrize(
    ("labels", "classes", "column", "doubt"),
    [
        ([1, 1, -1], ["a", "b"], None, "all 2 rows have the one class 'b'"),
        ([0, *range(30)], None, None, "30 classes for 31 rows"),
        (range(1, 22), None, None, "as row numbers do"),
        ([0, 1], ["Images", "cat"], None, "parts of a dataset .'Images'"),
        ([0, 1], ["data", "test"], None, "'data', 'test'"),
        ([0, 1], ["n01 3 4 50 60", "n01 1 2 3 4 n01 5 6 7 8"], None, "hold coordinates"),
        ([10, 14], None, "xmin", "'xmin' is named like one of coordinates"),
        ([0, 1], None, "Unnamed: 0", "row numbers"),
    ],
)
def test_doubts(labels, classes, column, doubt):
    with pytest.warns(DoubtfulLabels, match=f"labels of here .*{doubt}.* Do this$"):
        judge("here", np.array(labels), classes, remedy="Do this", column=column)


@pytest.mark.parametrize("classes", ["bus train", "valid invalid", "masks no_masks", "0 1 2 3 4 5 6 7 8 9"])
def test_sound_labels_pass(classes):
    judge("here", np.arange(len(classes.split())), classes.split(), remedy="", column="y")


@pytest.mark.parametrize(
    "names",
    [
        ["cat/1.png", "cat/2.png"],
        [f"person{number}/1.png" for number in range(21)],
        ["images/pie/1.png", "images/soup/2.png", "extra/3.png"],
        ["CUB_200_2011/birds/1.png", "segmentations/birds/1.png"],
    ],
)
def test_folders_are_judged_unless_classes_settle_them(tmp_path, names):
    put(tmp_path, *names)
    for reader in fl.open, fl.image_folder:
        with pytest.warns(DoubtfulLabels, match=r"fl.image_folder\(.*classes=") as caught:
            doubted = reader(tmp_path)
        assert [warning.filename for warning in caught] == [__file__]
    assert named(fl.image_folder(tmp_path, classes=doubted.classes)) == named(doubted)


def test_classes_that_a_split_lends_are_judged(tmp_path):
    put(tmp_path, "train/images/1.png", "train/images/2.png", "val/images/3.png")
    for split in "train", "val", "all":
        with pytest.warns(DoubtfulLabels, match="'images'") as caught:
            fl.open(tmp_path, split)
        assert len(caught) == 1


@pytest.mark.parametrize("junk", ["@eaDir", "$RECYCLE.BIN", "System Volume Information", "__pycache__"])
def test_what_systems_leave_is_neither_class_nor_row(tmp_path, junk):
    put(tmp_path, *pets("."), f"{junk}/1.png", f"cat/{junk}/1.png/THUMB.png")
    assert fl.open(tmp_path).classes == ["cat", "dog"]
    assert named(fl.image_folder(tmp_path)) == PETS


@pytest.mark.parametrize("wrapper", ["Pets", "archive/Pets", "seg_train/seg_train", "images"])
def test_wrappers_are_descended(tmp_path, wrapper):
    put(tmp_path, *pets(wrapper))
    for dataset in fl.open(tmp_path), fl.image_folder(tmp_path, classes=PETS[1:3]):
        assert named(dataset) == named(fl.from_json(dataset.to_json())) == PETS
    outer = Path(wrapper).parts[0]
    with pytest.warns(UserWarning, match=rf"wrapper.*classes=\['{outer}'\]"):
        assert named(fl.image_folder(tmp_path)) == PETS
    assert named(fl.image_folder(tmp_path, classes=[outer])) == [outer] * 4


def test_wrapped_splits_stay_apart(tmp_path):
    put(tmp_path, *pets("data/train/Pets"), "data/test/dog/1.png", "data/test/dog/2.png")
    assert named(fl.open(tmp_path)) == PETS
    assert fl.open(tmp_path, "test").keep("label").arrays()["label"].tolist() == [1, 1]
    with pytest.raises(fl.DataError, match="holds the splits"):
        fl.image_folder(tmp_path)


def test_a_train_of_classes_is_a_split_whatever_is_beside_it(tmp_path):
    write_images(put(tmp_path, *pets("train")), {"annotations/notes.json": b"{}"})
    assert named(fl.open(tmp_path)) == PETS
    put(tmp_path, "to_predict/1.png")
    with pytest.warns(UserWarning, match="Skipped 'to_predict'"):
        assert named(fl.open(tmp_path)) == PETS
    with pytest.warns(UserWarning, match="Skipped"), pytest.warns(DoubtfulLabels, match="fl.open.*train"):
        fl.image_folder(tmp_path)


def test_a_train_among_classes_of_videos_is_a_class(tmp_path):
    put(tmp_path, *(f"{kind}/{kind}-{video}/1.png" for kind in ("bus", "car", "train") for video in (1, 2)))
    assert fl.open(tmp_path).classes == ["bus", "car", "train"]


class TestCommands(Commands):
    def test_report_the_same_doubt(self, tmp_path):
        top = put(tmp_path / "photos", "cat/1.png", "cat/2.png")
        with pytest.warns(DoubtfulLabels) as caught:
            fl.open(str(top))
        doubt = str(caught[0].message)
        assert self.feedline("info", top, "--json").json["splits"]["all"]["doubtful_labels"] == [doubt]
        assert [each["error"] for each in self.feedline("check", top, "--json").json["doubtful_labels"]] == [
            doubt
        ]
        assert "one class" in " ".join(self.feedline("info", top).out.split())
        done = self.feedline("check", top, "--html", "page.html")
        assert done.status == 0
        assert "Doubtful labels: 1" in done.out
        assert "one class" in Path("page.html").read_text()
