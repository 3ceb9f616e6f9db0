"""What `fl.open` makes of a tree: every format under every nesting, and trees that have two readings."""

import json
import os
import re
from pathlib import Path

import pyarrow as pa
import pytest
from PIL import Image
from pyarrow import parquet
from support.commanding import Commands
from support.shards import picture, write_tar

import feedline as fl
from feedline.sources.open import choose_candidates, survey

pytestmark = pytest.mark.filterwarnings("error")

CLASSES = ["ant", "bee", "cat"]
# The later splits lack a class, so a numbering of their own would show.
ROWS = {
    "train": {"t1": "ant", "t2": "bee", "t3": "cat"},
    "val": {"v1": "ant", "v2": "cat"},
    "test": {"x1": "cat"},
}


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)


def put(*names, value=None):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        (Image.new("RGB", (16, 12), "red") if value is None else Image.new("L", (16, 12), value)).save(name)


# Each writer is given one split's rows, and where to put a part of it such as "images".


def class_folders(rows, at):
    put(*(f"{at('')}/{kind}/{stem}.jpg" for stem, kind in rows.items()))


def masks(rows, at):
    for stem, kind in rows.items():
        put(f"{at('images')}/{stem}.jpg")
        put(f"{at('masks')}/{stem}.png", value=CLASSES.index(kind))


def masks_by_ending(rows, at):
    for stem, kind in rows.items():
        put(f"{at('')}/{stem}.jpg")
        put(f"{at('')}/{stem}_mask.png", value=CLASSES.index(kind))
    write(f"{at('')}/_classes.csv", "Pixel Value, Class\n0, ant\n1, bee\n2, cat\n")


def yolo(rows, at, labels="labels", images="images"):
    for stem, kind in rows.items():
        put(f"{at(images)}/{stem}.jpg")
        write(f"{at(labels)}/{stem}.txt", f"{CLASSES.index(kind)} .5 .5 .25 .25\n")


def yolo_side_by_side(rows, at):
    yolo(rows, at, "", "")


def voc(rows, at, notes="annotations", images="images"):
    box = "<bndbox><xmin>2</xmin><ymin>2</ymin><xmax>9</xmax><ymax>9</ymax></bndbox>"
    for stem, kind in rows.items():
        put(f"{at(images)}/{stem}.jpg")
        write(
            f"{at(notes)}/{stem}.xml", f"<annotation><object><name>{kind}</name>{box}</object></annotation>"
        )


def voc_side_by_side(rows, at):
    voc(rows, at, "", "")


def coco(rows, at, notes="annotations", images="images"):
    put(*(f"{at(images)}/{stem}.jpg" for stem in rows))
    ids = {kind: number for number, kind in enumerate(sorted({*rows.values()}), 1)}
    document = {
        "images": [{"id": stem, "file_name": f"{stem}.jpg"} for stem in rows],
        "annotations": [
            {"image_id": stem, "category_id": ids[kind], "bbox": [2, 2, 5, 5]} for stem, kind in rows.items()
        ],
        "categories": [{"id": number, "name": kind} for kind, number in ids.items()],
    }
    write(f"{at(notes)}/objects.json", json.dumps(document))


def coco_side_by_side(rows, at):
    coco(rows, at, "", "")


def table(rows, at, name="labels.csv", heading="image_id"):
    put(*(f"{at('')}/{stem}.jpg" for stem in rows))
    write(
        f"{at('')}/{name}",
        f"{heading},label\n" + "".join(f"{stem}.jpg,{kind}\n" for stem, kind in rows.items()),
    )


def metadata(rows, at):
    table(rows, at, "metadata.csv", "file_name")


def columns_of(rows):
    return {
        "image": [picture(0)] * len(rows),
        "path": [*rows],
        "label": [*map(CLASSES.index, rows.values())],
    }


def parquet_shards(rows, at):
    Path(at("")).mkdir(parents=True)
    parquet.write_table(pa.table(columns_of(rows)), f"{at('')}/0.parquet")


def tar_shards(rows, at):
    samples = (
        [(f"{stem}.png", picture(0)), (f"{stem}.cls", b"%d" % CLASSES.index(kind))]
        for stem, kind in rows.items()
    )
    write_tar(Path(at(""), "0.tar"), [file for sample in samples for file in sample])


def mindrecord(rows, at):
    Path(at("")).mkdir(parents=True)
    fl.write_mindrecord(fl.from_arrays(columns_of(rows)), f"{at('')}/a.mindrecord")


FORMATS = [
    *(
        class_folders,
        masks,
        masks_by_ending,
        yolo,
        yolo_side_by_side,
        voc,
        voc_side_by_side,
        coco,
        coco_side_by_side,
    ),
    *(table, metadata, parquet_shards, tar_shards, mindrecord),
]
NESTINGS = {
    "split/part": "d/{split}/{part}",
    "part/split": "d/{part}/{split}",
    "split_part": "d/{split}_{part}",
    "wrapped": "d/archive/My Set/{split}/{part}",
    "unzipped twice": "d/{split}/{split}/{part}",
}
SPELLINGS = [
    ("train", "val", "test"),
    ("Train", "Validation", "Test"),
    ("TRAINING", "valid", "testing"),
    ("train2017", "val2017", "test2017"),
    ("train_set", "dev_set", "test_set"),
]


def read_back(dataset):
    """The class of each row, by its name."""
    rows = {}
    for row in dataset:
        label = (
            row["label"]
            if "label" in row
            else row["mask"][0, 0]
            if "mask" in row
            else row["objects"]["labels"][0]
        )
        rows[Path(row.get("path") or row["__key__"]).stem] = CLASSES[label]
    assert (len(rows), dataset.classes or CLASSES) == (len(dataset), CLASSES)
    return rows


def lay_out(writer, nesting, spelling):
    for split, word in zip(ROWS, spelling, strict=True):
        writer(
            ROWS[split],
            lambda part, word=word: os.path.normpath(nesting.format(split=word, part=part)).rstrip("_"),
        )
    for note in "README.md", "LICENSE.txt", ".DS_Store", "Thumbs.db":
        write(f"d/{note}", "See t1.jpg and t2.jpg.")


@pytest.mark.parametrize("spelling", SPELLINGS, ids="-".join)
@pytest.mark.parametrize("nesting", NESTINGS)
@pytest.mark.parametrize("writer", FORMATS)
def test_every_format_under_every_nesting_and_spelling(writer, nesting, spelling):
    lay_out(writer, NESTINGS[nesting], spelling)
    assert survey("d").splits == ("train", "val", "test")
    for split, rows in {
        **ROWS,
        None: ROWS["train"],
        "all": ROWS["train"] | ROWS["val"] | ROWS["test"],
    }.items():
        assert read_back(fl.open("d", split)) == rows
    (reading,) = choose_candidates("d", "val")
    assert (
        read_back(eval(str(reading.call)))
        == read_back(fl.from_json(fl.open("d", "val").to_json()))
        == ROWS["val"]
    )


@pytest.mark.parametrize("writer", FORMATS)
def test_one_splits_folder_has_the_training_numbers_and_is_no_other_split(writer):
    lay_out(writer, NESTINGS["split/part"], SPELLINGS[2])
    for split in None, "val":
        assert read_back(fl.open("d/valid", split)) == ROWS["val"]
    with pytest.raises((FileNotFoundError, fl.DataError), match="split"):
        fl.open("d/valid", "test")


@pytest.mark.parametrize("writer", FORMATS)
def test_data_with_no_splits_is_never_a_test_set(writer):
    writer(ROWS["train"], lambda part: f"d/{part}")
    assert survey("d").splits == ()
    assert read_back(fl.open("d")) == read_back(fl.open("d", "all")) == ROWS["train"]
    for split in "val", "test":
        with pytest.raises((FileNotFoundError, fl.DataError), match="split"):
            fl.open("d", split)


@pytest.mark.parametrize(
    ("writer", "read"),
    [
        (class_folders, fl.image_folder),
        (masks, lambda path: fl.mask_folder(f"{path}/images", f"{path}/masks")),
        (parquet_shards, fl.parquet),
        (tar_shards, fl.webdataset),
        (mindrecord, fl.mindrecord),
    ],
)
def test_a_reader_does_not_join_the_splits_of_a_folder(writer, read):
    lay_out(writer, NESTINGS["part/split"], SPELLINGS[1])
    with pytest.raises(fl.DataError, match="splits"):
        read("d")


@pytest.mark.parametrize("line", ["{stem}.jpg {kind}", "{stem},{kind}", "{kind}/{stem}.jpg"])
def test_lists_split_one_folder(line):
    for split, rows in ROWS.items():
        class_folders(rows, lambda part: "d/photos")
        write(
            f"d/lists/{split}.txt",
            "\n".join(line.format(stem=stem, kind=kind) for stem, kind in rows.items()),
        )
    assert {split: read_back(fl.open("d", split)) for split in survey("d").splits} == ROWS
    Path("d/lists/train.txt").unlink()
    with pytest.raises(fl.DataError, match="does not read 'lists/test.txt', 'lists/val.txt'"):
        fl.open("d")


def test_splits_inside_classes():
    put(*(f"d/{kind}/{split}/{stem}.jpg" for split, rows in ROWS.items() for stem, kind in rows.items()))
    assert {split: read_back(fl.open("d", split)) for split in ROWS} == ROWS
    assert len(fl.image_folder("d", split="all")) == 6


def test_classes_that_the_training_split_lacks_come_last_unless_none_is_shared():
    put(
        "d/train/good/1.png",
        "d/test/broken/2.png",
        "d/test/good/3.png",
        "d/val/new/4.png",
        "d/val/other/5.png",
    )
    assert [fl.image_folder(f"d/{split}").classes for split in ("test", "val")] == [
        ["good", "broken"],
        ["new", "other"],
    ]


def numbered(*folders, name="{}.jpg", count=3):
    return [f"{folder}/{name.format(number)}" for folder in folders for number in range(count)]


PETS = numbered("cat", "dog")
ORDINARY = {
    "one class": (numbered("cat"), {}, ["cat"]),
    "a lone images": (numbered("images"), {}, None),
    "wrappers": (numbered("archive/Pets/cat", "archive/Pets/dog"), {}, ["cat", "dog"]),
    "a wrapper named for training": (
        numbered("training_data/train/cat", "training_data/val/cat"),
        {},
        ["cat"],
    ),
    "vehicles": (numbered("bus", "train"), {}, ["bus", "train"]),
    "videos": (
        numbered(*(f"{kind}/{kind}{n}" for kind in ("bus", "car", "train") for n in (1, 2))),
        {},
        ["bus", "car", "train"],
    ),
    "kinds of train": (numbered("freight_train", "test_tube"), {}, ["freight_train", "test_tube"]),
    "faces": (numbered("face", "mask"), {}, ["face", "mask"]),
    "augmented copies": ([*PETS, *numbered("cat", "dog", name="{}_flip.jpg")], {}, ["cat", "dog"]),
    "a further split": (numbered("seg_train/cat", "seg_test/cat", "seg_pred"), {}, ["cat"]),
    "a train beside anything": (
        numbered("train/cat", "train/dog", "to_predict"),
        {"annotations/a.json": "{}"},
        ["cat", "dog"],
    ),
    "what systems leave": (
        [*PETS, "@eaDir/1.jpg", "cat/$RECYCLE.BIN/1.jpg", "cover.png"],
        {},
        ["cat", "dog"],
    ),
    "a list of classes": (
        PETS,
        {"classes.txt": "0 cat\n1 dog", "info.json": '{"version": 1, "size": 2}'},
        ["cat", "dog"],
    ),
    "a table that agrees": (
        PETS,
        {"a.csv": "path,label\n" + "\n".join(f"{n},{n[0]}" for n in PETS)},
        ["cat", "dog"],
    ),
    "noisy labels": (
        PETS,
        {"a.csv": "path,noise_0,noise_50\n" + "\n".join(f"{n},{n[:3]},cat" for n in PETS)},
        ["cat", "dog"],
    ),
    "a table in each class": (
        PETS,
        {f"{k}/gt.csv": f"Filename;Width;ClassId\n0.jpg;9;{k}\n1.jpg;8;{k}" for k in ("cat", "dog")},
        ["cat", "dog"],
    ),
    "a log of training": (PETS, {"results.csv": "epoch,loss\n0,.9\n1,.5\n2,.3"}, ["cat", "dog"]),
    "weather": (numbered("clear", "fog", "rainy"), {}, ["clear", "fog", "rainy"]),
    "a list of every file": (PETS, {"files.txt": "\n".join(PETS)}, ["cat", "dog"]),
    "flags": (
        numbered("."),
        {"_classes.csv": "filename, a, b\n0.jpg, 1, 0\n1.jpg, 1, 1\n2.jpg, 0, 0"},
        ["a", "b"],
    ),
}


@pytest.mark.parametrize("case", ORDINARY)
def test_ordinary_trees_open_without_a_word(case):
    images, texts, classes = ORDINARY[case]
    put(*(f"d/{name}" for name in images))
    for name, text in texts.items():
        write(f"d/{name}", text)
    assert fl.open("d").classes == classes


FLAT = numbered("images")
STOPPED = {
    "variants": (
        numbered(*(f"{a}/{b}" for a in ("color", "grey") for b in ("rust", "well"))),
        {},
        "same names",
    ),
    "parts": (numbered("images/pie", "extra"), {}, "'images' for classes"),
    "a copy inside": ([*PETS, *numbered("pets/cat", "pets/dog")], {}, "'pets' for classes"),
    "folds": (
        numbered(*(f"f{n}/{split}/{kind}" for n in "01" for split in ("train", "val") for kind in "ab")),
        {},
        "'f0', 'f1'",
    ),
    "change detection": (numbered("A", "B", "label"), {}, "d/label"),
    "dark and bright": (numbered("our/low", "our/high", "more/low", "more/high"), {}, "image_pairs"),
    "a table that disagrees": (
        PETS,
        {"a.csv": "file,label\n" + "\n".join(f"{n},cat" for n in PETS)},
        "other labels",
    ),
    "two domains": (numbered("trainA", "trainB", "testA", "testB"), {}, "'trainA', 'trainB' for classes"),
    "two formats of each": ([*FLAT, *numbered("images", name="{}.png")], {}, "could be masks"),
    "CVAT": (
        FLAT,
        {"annotations.xml": '<annotations><image name="0.jpg"/><image name="1.jpg"/></annotations>'},
        "annotations.xml",
    ),
    "labelme": (FLAT, dict.fromkeys(numbered("images", name="{}.json"), '{"shapes": []}'), "one to an image"),
    "KITTI": (FLAT, dict.fromkeys(numbered("label_2", name="{}.txt"), "Car 0.0 0 1.5 1 2 3 4"), "label_2"),
    "captions": (FLAT, {"a.csv": "image,text\n0.jpg,A cat\n1.jpg,A dog\n2.jpg,Both"}, "'text' for labels"),
    "boxes in a table": (FLAT, {"a.csv": "file,class,xmin,ymin\n0.jpg,a,1,2\n1.jpg,b,1,2"}, "has boxes"),
    "splits within a split": (
        FLAT,
        {"train.csv": "file,label,set\n0.jpg,a,train\n1.jpg,b,val"},
        "column 'set'",
    ),
    "a few corrections": (
        PETS,
        {"fix.csv": "file,label\ncat/0.jpg,dog\ncat/1.jpg,cat"},
        "other labels",
    ),
    "two tables": (FLAT, dict.fromkeys(["a.csv", "b.csv"], "file,label\n0.jpg,a\n1.jpg,b"), "'b.csv'"),
    "metadata and a table": (
        FLAT,
        {"images/metadata.csv": "file_name,label\n0.jpg,a\n1.jpg,b", "b.csv": "file,label\n0.jpg,b\n1.jpg,a"},
        "image='file_name'",
    ),
    "a failed export": (FLAT, {"train.csv": "file,label\n"}, "train.csv"),
    "MATLAB's labels": (FLAT, {"imagelabels.mat": "MATLAB 5.0"}, "imagelabels.mat"),
}


@pytest.mark.parametrize("case", STOPPED)
def test_a_tree_that_no_reading_accounts_for_stops_with_calls_that_work(case):
    images, texts, cause = STOPPED[case]
    put(*(f"d/{name}" for name in images))
    for name, text in texts.items():
        write(f"d/{name}", text)
    with pytest.raises(fl.DataError, match=cause) as caught:
        fl.open("d")
    calls = re.findall(r"(?m)^  (fl\.(?!mask_folder).*)$", str(caught.value))
    assert calls
    assert all(len(eval(call)) for call in calls)


@pytest.mark.parametrize("more", [{}, {"d/mine.csv": "id,label\n0,a\n1,a\n2,a\n3,a"}])
def test_a_test_set_takes_no_labels_from_the_training_table_or_a_placeholder(more):
    put(*numbered("d/train", name="t{}.jpg" if more else "{}.jpg"), *numbered("d/test", count=4))
    for name, text in (more or {"d/labels.csv": "id,label\n0,a\n1,b\n2,a"}).items():
        write(name, text)
    assert [*fl.open("d", "test").columns] == ["image", "path"]


@pytest.mark.parametrize("writers", [(class_folders, table), (table, class_folders)])
def test_splits_in_two_formats_share_their_numbering(writers):
    for writer, split in zip(writers, ("train", "val"), strict=True):
        writer(ROWS[split], lambda part, split=split: f"d/{split}")
    if writers[0] is table:
        Path("d/train/labels.csv").rename("d/train.csv")
    assert read_back(fl.open("d", "val")) == ROWS["val"]


def test_numbers_in_a_table_are_the_names_of_the_training_folders():
    put(*numbered("d/train/1", "d/train/2", "d/train/10"), *numbered("d/test", name="x{}.jpg"))
    write("d/test.csv", "file,label\nx0.jpg,1\nx1.jpg,2\nx2.jpg,10")
    assert [row["label"] for row in fl.open("d", "test")] == [0, 2, 1]


def test_held_out_folders_as_they_are_published():
    put(*numbered("d/train/cat", "d/train/dog", "d/test/unknown", "d/val/val/dog", "d/d/train/cat"))
    assert [row["label"] for row in fl.open("d/val")] == [1] * 3
    assert (len(fl.open("d")), [*fl.open("d", "test").columns]) == (6, ["image", "path"])


def test_a_list_beside_masks_stops_opening_only_if_it_could_change_the_rows():
    masks(ROWS["train"], lambda part: f"d/{part}")
    write("d/scenes.txt", "t1 beach\nt2 street\nt3 beach")
    assert read_back(fl.open("d")) == ROWS["train"]
    write("d/fold0.txt", "t1\nt3")
    with pytest.raises(fl.DataError, match="does not read 'fold0.txt'"):
        fl.open("d")


def test_a_competition():
    put(*numbered("d/train_images", name="a{}.jpg"), *numbered("d/test_images", name="b{}.jpg"))
    write("d/train.csv", "image_id,age,label\na2,30,1\na0,40,0\na1,50,1")
    write("d/test.csv", "image_id,age\nb0,20\nb1,30\nb2,40")
    write("d/sample_submission.csv", "image_id,label\nb0,0\nb1,0\nb2,0")
    assert [(row["age"], row["label"]) for row in fl.open("d")] == [(30, 1), (40, 0), (50, 1)]
    assert [*fl.open("d", "test").columns] == ["image", "path", "age"]
    assert fl.open("d/train.csv") == fl.open("d")


def test_each_folder_is_listed_once(monkeypatch):
    lay_out(yolo, NESTINGS["part/split"], SPELLINGS[0])
    listed, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: listed.append(path) or scandir(path))
    fl.open("d", "all")
    assert len(listed) == len({*listed}) == 9


@pytest.mark.parametrize(
    ("name", "content", "kind"),
    [
        ("a.dcm", bytes(128) + b"DICM", "DICOM"),
        ("a", b"\0\0\0\x1cftypisom", "video"),
        ("a.tfrecord", b"1", "TFRecord"),
    ],
)
def test_a_sound_file_of_another_kind_is_called_what_it_is(name, content, kind):
    write(f"d/{name}", content)
    for path in "d", f"d/{name}":
        with pytest.raises(fl.DataError, match=f"{kind}.*does not read") as caught:
            fl.open(path)
        assert "damaged" not in str(caught.value)


class TestCommands(Commands):
    def test_one_split_can_be_asked_for_though_another_stops(self, tmp_path):
        put(
            *numbered(
                *(f"{tmp_path}/d/{name}" for name in ("train/cat", "train/dog", "val/images", "val/cat"))
            )
        )
        assert self.feedline("info", tmp_path / "d").status == 1
        assert (
            self.feedline("info", tmp_path / "d", "--split", "train", "--json").json["splits"]["train"][
                "rows"
            ]
            == 6
        )

    def test_info_prints_the_call_and_every_command_takes_missing_and_encoding(self, tmp_path):
        put(*numbered(tmp_path / "d/images"))
        write(tmp_path / "d/a.csv", "file,label\n0.jpg,café\n1.jpg,thé\n9.jpg,thé".encode("cp1252"))
        options = tmp_path / "d", "--encoding", "cp1252", "--missing", "skip"
        call = self.feedline("info", *options, "--json").json["splits"]["all"]["call"]
        assert call in self.feedline("info", *options).out
        assert (len(eval(call)), eval(call).classes) == (2, ["café", "thé"])
        for command, *rest in [["stats"], ["check"], ["preview"], ["convert", tmp_path / "out"]]:
            assert self.feedline(command, options[0], *rest, *options[1:]).status == 0
            assert self.feedline(command, options[0], *rest, *options[1:3]).status == 1


@pytest.mark.parametrize("path", ["d", "d/labels.csv"])
@pytest.mark.parametrize(
    ("heading", "training", "held_out", "split"),
    [
        ("split", "train", "val", "val"),
        ("Data Set", "Training", "VALID", "val"),
        ("part", "train", "test", "test"),
        ("is_valid", "False", "True", "val"),
        ("is_training_image", "1", "0", "test"),
    ],
)
def test_a_column_of_splits_is_read_with_one_numbering(path, heading, training, held_out, split):
    put(*numbered("d/images", count=5))
    rows = zip("badca", [training, held_out, training, held_out, training], strict=True)
    write(
        "d/labels.csv",
        f"file,label,{heading}\n" + "".join(f"{n}.jpg,{a},{b}\n" for n, (a, b) in enumerate(rows)),
    )

    def labels(dataset):
        return [(Path(row["path"]).stem, row["label"]) for row in dataset]

    assert labels(fl.open(path)) == labels(fl.open(path, "train")) == [("0", 1), ("2", 2), ("4", 0)]
    assert labels(fl.open(path, split)) == [("1", 0), ("3", 3)]
    assert labels(fl.from_json(fl.open(path, split).to_json())) == [("1", 0), ("3", 3)]
    assert labels(fl.image_folder("d/images", labels="d/labels.csv", split=split)) == [("1", 0), ("3", 3)]
    assert len(fl.open(path, "all")) == len(fl.from_table("d/labels.csv", image="file", root="d/images")) == 5
    with pytest.raises(fl.DataError, match="must not mix"):
        fl.image_folder("d/images", labels="d/labels.csv")
    with pytest.raises(fl.DataError, match="has no split"):
        fl.open(path, "test" if split == "val" else "val")


def test_a_train_among_vehicles_is_no_split():
    put(*numbered("d/images"))
    write("d/labels.csv", "file,label,vehicle\n0.jpg,a,train\n1.jpg,b,bus\n2.jpg,a,car")
    assert len(fl.open("d")) == 3
    with pytest.raises(FileNotFoundError, match="no splits"):
        fl.open("d/labels.csv", "val")


@pytest.mark.parametrize(
    "values", ["train holdout train", "Training PublicTest PrivateTest", "train eval test", "train  val"]
)
def test_rows_that_a_column_gives_to_no_split_stop_opening(values):
    put(*numbered("d/images"))
    rows = "".join(f"{row}.jpg,{'ab'[row % 2]},{value}\n" for row, value in enumerate(values.split(" ")))
    write("d/labels.csv", "file,label,usage\n" + rows)
    with pytest.raises(fl.DataError, match="leaves out the rows whose 'usage'") as caught:
        fl.open("d")
    call = re.search(r"fl\.from_table.*", str(caught.value))[0]
    assert len(eval(call)) == values.lower().count("train")
    with pytest.raises(fl.DataError, match="must not mix"):
        fl.image_folder("d/images", labels="d/labels.csv")


@pytest.mark.parametrize(
    "cells",
    [
        ["dataset,split", "train,train", "train,val", "train,train"],
        ["is_train,is_val", "1,0", "0,1", "1,0"],
        ["is_valid", "0.0", "1.0", "0.0"],
    ],
)
def test_the_columns_that_name_the_most_splits_count(cells):
    put(*numbered("d/images"))
    starts = ["file,label", "0.jpg,a", "1.jpg,b", "2.jpg,b"]
    write("d/labels.csv", "\n".join(map(",".join, zip(starts, cells, strict=True))))
    assert [[Path(row["path"]).stem for row in fl.open("d", split)] for split in ("train", "val")] == [
        ["0", "2"],
        ["1"],
    ]


def test_metadata_with_a_column_of_splits_is_not_joined():
    put(*numbered("d"))
    write("d/metadata.csv", "file_name,label,split\n0.jpg,a,train\n1.jpg,b,val\n2.jpg,b,train")
    with pytest.raises(fl.DataError, match="must not mix.*from_table"):
        fl.open("d", "train")
