"""YOLO's folders, as tools write them."""

import os
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import paint, shared

import feedline as fl
import feedline.transforms as T
from feedline.sources.folders.pairs import list_unpaired_files
from feedline.sources.open import survey


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("split", ["train", "val", "test"])
def test_roboflow_is_as_plain_parsing(split):
    top = shared("data/dense/roboflow-yolo")
    dataset = fl.yolo(top / "data.yaml", split)
    assert (dataset.classes, survey(top)) == (["cone", "cube"], ("YOLO", ("train", "val", "test")))
    assert len(dataset) == len([*(top / split.replace("val", "valid") / "images").iterdir()])
    for sample in dataset:
        text = Path(sample["path"].replace("/images/", "/labels/")).with_suffix(".txt").read_text()
        rows = np.array(text.split(), float).reshape(-1, 5)
        corners = np.hstack([rows[:, 1:3] - rows[:, 3:] / 2, rows[:, 1:3] + rows[:, 3:] / 2]).clip(0, 1)
        with Image.open(sample["path"]) as image:
            np.testing.assert_allclose(sample["objects"]["boxes"], corners * (image.size * 2), atol=1e-3)
        assert sample["objects"]["labels"].tolist() == rows[:, 0].tolist()
    assert fl.from_json(dataset.to_json()) == dataset


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())


def one_image(rows, yaml=""):
    """Of 40 by 20 pixels."""
    paint("d/images/{}.png", numbers=[1], size=(40, 20))
    write("d/labels/1.txt", rows)
    write("d/data.yaml", f"train: images\nnames: [a, b]\n{yaml}")


def first(**options):
    return {name: values.tolist() for name, values in fl.yolo("d", **options)[0]["objects"].items()}


def test_each_row_is_a_box_or_a_polygon():
    one_image("1 .5 .5 .5 .5\n0 0 0 .5 0 .5 .5 .25 .5 .25 1 0 1\n")
    assert first() == {"boxes": [[10, 5, 30, 15], [0, 0, 20, 20]], "labels": [1, 0]}
    masks = first(masks=True)["masks"]
    expected = np.zeros((2, 20, 40))
    expected[0, 5:15, 10:30] = expected[1, :10, :20] = expected[1, :, :10] = 1
    assert masks == expected.tolist()
    assert (first(background=True)["labels"], fl.yolo("d", background=True).classes) == (
        [2, 1],
        ["background", "a", "b"],
    )


@pytest.mark.parametrize(("width", "points"), [(3, ".25 .5 2 0 0 0 .5 .25 2"), (2, ".25 .5 0 0 .5 .25")])
def test_poses_swap_in_a_mirror(width, points):
    one_image(f"0 .5 .5 .5 .5 {points}", f"kpt_shape: [3, {width}]\nflip_idx: [2, 1, 0]")
    assert first() == {"boxes": [[10, 5, 30, 15]], "labels": [0]}
    dataset = fl.from_json(fl.yolo("d", keypoints=True).to_json())
    assert dataset[0]["objects"]["keypoints"].tolist() == [[[10, 10, 2], [0, 0, 0], [20, 5, 2]]]
    mirrored = dataset.map(T.RandomHorizontalFlip(1.0))[0]["objects"]
    assert mirrored["keypoints"].tolist() == [[[20, 5, 2], [0, 0, 0], [30, 10, 2]]]
    one_image(f"0 .5 .5 .5 .5 {points}", f"kpt_shape: [3, {width}]")
    with pytest.raises(fl.DataError, match="pairs are unknown"):
        fl.yolo("d", keypoints=True).map(T.RandomHorizontalFlip())
    one_image(f"0 .5 .5 .5 .5 {points}", f"kpt_shape: [3, {5 - width}]")
    with pytest.raises(fl.DataError, match="line 1.*with kpt_shape"):
        fl.yolo("d")


@pytest.mark.parametrize(
    "rows",
    [
        "\r\n 1\t0.5  0.5 0.5 0.5 \r\n\r\n",
        "1.0 5e-1 +.5 0.05E+1 0.50000000000000000000000001\r",
        "1\xa00.5 0.5 0.5 0.5".encode("utf-8-sig"),
        "1 0.5 0.5 0.5 0.5\r\n".encode("utf-16"),
    ],
)
def test_spellings(rows):
    one_image(rows)
    assert first() == {"boxes": [[10, 5, 30, 15]], "labels": [1]}


def test_many_files_are_as_plain_parsing(monkeypatch):
    monkeypatch.setattr("feedline.sources.detection.yolo_labels._CHUNK_BYTES", 300)
    random, expected = np.random.default_rng(0), []
    for number in range(40):
        paint("d/images/{:02}.png", numbers=[number], size=(1, 1))
        rings = [random.random((random.integers(3, 9), 2)) for _ in range(number % 4)]
        style = ["{:.6f}", "{!r}", "{:e}"][number % 3].format
        if number % 8:
            write(
                f"d/labels/{number:02}.txt",
                "\n".join(" ".join(["7", *map(style, each.ravel().tolist())]) for each in rings),
            )
        expected.append(np.reshape([[*each.min(axis=0), *each.max(axis=0)] for each in rings], (-1, 4)))
    for sample, boxes in zip(fl.open("d"), expected, strict=True):
        np.testing.assert_allclose(sample["objects"]["boxes"], boxes, atol=1e-6)


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ("0 0,5 0,5 0,2 0,2", "only numbers"),
        ("cat .5 .5 .2 .2", "only numbers"),
        ("0 nan .5 .2 1e999", "only numbers"),
        ("0 .5 .5 .2 1e", "only numbers"),
        ("0 .5 .5 .2", "box of 4"),
        ("0", "box of 4"),
        ("0 .5 .5 .2 .2 .1 .1 2", "Poses need kpt_shape"),
        ("2 .5 .5 .2 .2", "not among the dataset's 2 names"),
        ("-1 .5 .5 .2 .2", "whole number"),
        (".5 .5 .2 .2 1", "whole number"),
        ("0 .5 .5 -.2 .2", "negative"),
        ("0 .5 .5 .2 .2 45", "oriented boxes are not supported"),
    ],
)
def test_a_row_that_cannot_be_right(row, problem):
    one_image(f"0 .5 .5 .1 .1\r\n\r\n{row}\r\n")
    with pytest.raises(fl.DataError, match=rf"1.txt, line 3 \(of 1.png\).*{problem}"):
        fl.yolo("d")


def test_one_warning_counts_what_is_left_out():
    one_image(
        "0 .5 .5 .5 .5\n1 .5 .5 .5 .5\n0 0.50 .5 .5 .5\n1 .5 .5 1.000001 1 .9\n0 .5 .5 0 .1\n0 1 .5 1 1"
    )
    paint("d/images/{}.png", numbers=[2, 3])
    for name in "3", "4", "classes":
        write(f"d/labels/{name}.txt", "")
    with pytest.raises(fl.DataError, match="4.txt: it has no image"):
        fl.yolo("d")
    with pytest.warns(UserWarning, match="split 'train'") as caught:
        dataset = fl.yolo("d", missing="skip")
    (warning,) = caught
    for part in "no area.*line 5", "clipped.*line 6":
        assert re.search(part, str(warning.message))
    assert [len(each["objects"]["boxes"]) for each in dataset] == [4, 0, 0]
    assert [Path(path).name for path, _ in list_unpaired_files(dataset)] == ["2.png"]


def test_what_only_the_whole_shows():
    one_image("0 20 10 8 8")
    with pytest.raises(fl.DataError, match="in pixels"):
        fl.yolo("d")
    one_image("0 .5 .1 .9 .4 .6 .9 .2 .6")
    assert first() == {"boxes": [[8, 2, 36, 18]], "labels": [0]}
    for rows in "0 .1 .1 .9 .1 .9 .9 .1 .9", "0 .5 .1 .9 .4 .6 .9 .1 .2":
        one_image(rows)
        assert first()["labels"] == [0]
    one_image("".join(f"0 .5 .5 .2 .2 .5 .5 .5 .6 .4 .5{number}\n" for number in range(10)))
    with pytest.raises(fl.DataError, match="as poses do.*kpt_shape.*masks=True"):
        fl.yolo("d")
    one_image("0 .5 .5 .2 .2")
    for option in "masks", "keypoints":
        with pytest.raises(fl.DataError, match=f"eave {option}=True out"):
            fl.yolo("d", **{option: True})
    one_image("")
    with pytest.warns(UserWarning, match="have no objects"):
        assert first() == {"boxes": [], "labels": []}
    Path("d/labels/1.txt").unlink()
    with pytest.raises(fl.DataError, match="None of the 1 images.*d/labels"):
        fl.yolo("d")


def two_splits(images="d/{}/images", labels="d/{}/labels"):
    for split, number in ("train", 1), ("valid", 2):
        paint(images.format(split) + "/{}.png", numbers=[number])
        write(f"{labels.format(split)}/{number}.txt", "0 .5 .5 .2 .2")


def found(*arguments):
    return [(each["path"], len(each["objects"]["boxes"])) for each in fl.open(*arguments)]


@pytest.mark.parametrize(
    "paths",
    [
        "train: ../train/images\nval: ../valid/images\ntest: ../test/images",
        "train: C:/Users/me/set/train/images\nvalid: D:\\set\\valid\\images\\",
        "path: ../datasets/mine\ntrain: train/images\nval: [valid/images]\ntest:",
        "path: /content/drive\ntrain: ./train\nval: valid\ntest: null",
        "train: lists/train.txt\nval: /home/me/lists/val.txt",
    ],
)
def test_paths_as_they_are_written(paths):
    two_splits()
    paint("train/images/{}.png")  # another dataset
    write("d/lists/train.txt", "./train/images/1.png\r\n")
    write("d/lists/val.txt", "C:\\old\\valid\\images\\2.png")
    write("d/set.yaml", f"{paths}\nnames: [a]\ndownload: touch ran")
    assert survey("d") == ("YOLO", ("train", "val"))
    assert found("d/set.yaml", "all") == [("d/train/images/1.png", 1), ("d/valid/images/2.png", 1)]


def test_a_missing_split_is_never_another_splits_images():
    one_image(
        "0 .5 .5 .2 .2",
        "val: valid/images\ntest: ../other/images\ndownload: !!python/object/apply:os.mkdir [ran]",
    )
    for split in "val", "test":
        with pytest.raises(FileNotFoundError, match="never runs `download`"):
            fl.yolo("d", split)
    assert not Path("ran").exists()


def test_layouts_with_no_yaml():
    two_splits("a/images/{}", "a/labels/{}")
    write("a/classes.txt", "cat\nroad sign\n")
    assert (found("a", "val"), fl.open("a").classes) == ([("a/images/valid/2.png", 1)], ["cat", "road sign"])
    two_splits("b/obj_{}_data", "b/obj_{}_data")
    write("b/obj.names", "cat")
    write("b/train.txt", "data/obj_train_data/1.png\ndata/obj_train_data/9.png")
    with pytest.raises(fl.DataError, match="9.png: train.txt lists it"):
        found("b")
    assert [row["path"] for row in fl.open("b", missing="skip")] == ["b/obj_train_data/1.png"]


def test_labels_lie_beside_a_link_to_images():
    paint("elsewhere/{}.png", numbers=[1])
    write("d/labels/1.txt", "0 .5 .5 .2 .2")
    Path("d/images").symlink_to("../elsewhere")
    assert found("d") == [("d/images/1.png", 1)]


def test_a_yaml_alone_does_not_make_a_folder_yolo():
    paint("c/train/cat/{}.png", "c/val/cat/{}.png", "d/masks/{}.png")
    write("c/data.yaml", "train: train\nval: val\nnames: [cat]")
    one_image("0 .5 .5 .2 .2")
    assert survey("c").format == "image folder"
    with pytest.raises(fl.DataError, match=r"(?s)fl.yolo\(.*fl.mask_folder\("):
        fl.open("d")


@pytest.mark.parametrize(
    ("yaml", "classes"),
    [
        ("names: [no, 007, é]", ["no", "007", "é"]),
        ("names: {3: c, 1: a}", ["0", "a", "2", "c"]),
        ("nc: 2", ["0", "1"]),
    ],
)
def test_names(yaml, classes):
    one_image("1 .5 .5 .2 .2")
    write("d/data.yaml", f"train: images\n{yaml}")
    assert (fl.yolo("d").classes, first()["labels"]) == (classes, [1])


ALIASES = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(99))


@pytest.mark.parametrize(
    ("yaml", "problem"),
    [
        ("nc: 3", "nc is 3, but names has 2"),
        ("names: {99999999999: a}", "whole number"),
        ("kpt_shape: [17]", "kpt_shape must be"),
        ("kpt_shape: [3, 2]\nflip_idx: [1, 2, 0]", "swap in pairs"),
        ("val: [a", "not YAML"),
        pytest.param(ALIASES + "names: *a99", "plain list", id="aliases"),
        pytest.param("val:\n" + "- " * 5000, "(not YAML|plain list)", id="deep"),  # by the recursion limit
        pytest.param("#" * 2**20, "too large", id="large"),
    ],
)
def test_a_yaml_that_cannot_be_right(yaml, problem):
    one_image("0 .5 .5 .2 .2", yaml)
    with pytest.raises(fl.DataError, match=f"data.yaml.*{problem}"):
        fl.open("d")


def test_extensions_in_capitals():
    one_image("1 .5 .5 .5 .5")
    Path("d/data.yaml").rename("d/data.YAML")
    Path("d/labels/1.txt").rename("d/labels/1.TXT")
    assert (fl.yolo("d").classes, first()["labels"]) == (["a", "b"], [1])


@pytest.mark.parametrize(("image", "label"), [("café 1", "caf%C3%A9%201"), ("a", "a.png"), ("IMG", "img")])
def test_label_files_as_tools_name_them(image, label):
    paint(f"d/images/{image}.png", numbers=[1])
    write(f"d/labels/{label}.txt", "0 .5 .5 .2 .2")
    assert found("d") == [(f"d/images/{image}.png", 1)]


def test_cvats_subsets_are_the_splits():
    two_splits()
    write("d/data.yaml", "Train: train/images\nValidation: valid/images\nnames: [a]")
    assert found("d", "val") == [("d/valid/images/2.png", 1)]


def test_a_huge_label_file_is_refused_by_its_size():
    one_image("")
    os.truncate("d/labels/1.txt", 65 << 20)
    with pytest.raises(fl.DataError, match="1.txt: it is over 64 MiB"):
        fl.yolo("d")
