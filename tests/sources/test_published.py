"""Miniatures of well-known datasets, as they are downloaded."""

import json
import pickle
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from support import assert_same, reference
from support.commanding import write_images

import feedline as fl
from feedline.sources.open import survey

pytestmark = pytest.mark.filterwarnings("error")
WNIDS = ["n01440764", "n01443537", "n01484850"]
VAL = [f"ILSVRC2012_val_{number:08}" for number in (1, 2, 3)]


def put(top, images, texts):
    files = {name: seed for seed, name in enumerate(images)}
    return write_images(top, files | {name: text.encode() for name, text in texts.items()})


def rows(path, split=None):
    """Each file's name and label, once the dataset has survived JSON and pickling."""
    dataset = fl.open(path, split)
    assert_same(pickle.loads(pickle.dumps(fl.from_json(dataset.to_json())))[-1], dataset[-1])
    return [(Path(row["path"]).name, row["label"].tolist() if "label" in row else None) for row in dataset]


def imagenet(top):
    train = [f"train/{wnid}/{wnid}_{number}.JPEG" for wnid in WNIDS for number in (1, 2)]
    return put(top, [*train, *(f"val/{stem}.JPEG" for stem in VAL), "test/t.JPEG"], {})


def solution(top):
    lines = [
        f"{VAL[2]},{WNIDS[0]} 1 2 3 4 {WNIDS[0]} 5 6 7 8 ",
        *(f"{each},{WNIDS[2]} 1 2 3 4 " for each in VAL[:2]),
    ]
    mapping = "".join(f"{wnid} a fish, or another\n" for wnid in WNIDS)
    answers = "\n".join(["ImageId,PredictionString", *lines, ""])
    return put(top, [], {"LOC_val_solution.csv": answers, "LOC_synset_mapping.txt": mapping})


VAL_ROWS = [(f"{stem}.JPEG", label) for stem, label in zip(VAL, (2, 2, 0), strict=True)]


def test_imagenet_from_kaggle(tmp_path):
    images = imagenet(solution(tmp_path) / "ILSVRC/Data/CLS-LOC")
    assert survey(tmp_path) == ("ImageNet", ("train", "val", "test"))
    for top in tmp_path, images:
        assert fl.open(top) == fl.image_folder(str(images / "train"), classes=WNIDS)
        assert rows(top, "val") == VAL_ROWS
        assert fl.open(top, "val").classes == WNIDS
        assert rows(top, "test") == [("t.JPEG", None)]
    assert rows(images / "val") == VAL_ROWS
    with pytest.raises(fl.DataError, match="no labels for 'test'"):
        fl.open(tmp_path, "all")


def test_imagenet_with_a_flat_val(tmp_path):
    shutil.rmtree(imagenet(tmp_path) / "test")
    with pytest.raises(fl.DataError, match="LOC_val_solution.csv.*fl.image_folder"):
        fl.open(tmp_path, "val")
    devkit = tmp_path / "ILSVRC2012_devkit_t12"
    put(devkit, [], {"data/ILSVRC2012_validation_ground_truth.txt": "1\n1\n2\n"})
    synsets = np.array([(1, WNIDS[2]), (2, WNIDS[0]), (3, WNIDS[1])], [("ILSVRC2012_ID", "O"), ("WNID", "O")])
    reference("scipy.io").savemat(devkit / "data/meta.mat", {"synsets": synsets[:, None]})
    assert rows(tmp_path, "val") == VAL_ROWS
    with tarfile.open(packed := tmp_path / f"{devkit.name}.tar.gz", "w:gz") as archive:
        archive.add(devkit, devkit.name)
    shutil.rmtree(devkit)
    assert rows(tmp_path, "all")[6:] == VAL_ROWS
    packed.write_bytes(packed.read_bytes()[:100])
    with pytest.raises(fl.DataError, match="Cannot read .*devkit"):
        fl.open(tmp_path, "val")
    assert rows(solution(tmp_path), "val") == VAL_ROWS


def test_tiny_imagenet(tmp_path):
    train = [f"train/{wnid}/images/{wnid}_0.JPEG" for wnid in WNIDS]
    texts = {f"train/{wnid}/{wnid}_boxes.txt": "x" for wnid in WNIDS} | {
        "wnids.txt": "\n".join(WNIDS[::-1]),
        "val/val_annotations.txt": f"val_0.JPEG\t{WNIDS[2]}\t0\t1\t6\t7\nval_1.JPEG\t{WNIDS[0]}\t1\t0\t7\t5\n",
    }
    flat = ["val/images/val_0.JPEG", "val/images/val_1.JPEG", "test/images/test_0.JPEG"]
    top = put(tmp_path / "tiny-imagenet-200", train + flat, texts)
    assert [label for _, label in rows(tmp_path)] == [0, 1, 2]
    assert rows(tmp_path, "val") == rows(top / "val") == [("val_0.JPEG", 2), ("val_1.JPEG", 0)]
    sheet = fl.image_folder(top / "val", labels=top / "val/val_annotations.txt", classes=WNIDS)
    assert [row["label"] for row in sheet] == [2, 0]
    assert rows(tmp_path, "test") == [("test_0.JPEG", None)]
    for name, wnid in ("val_0.JPEG", WNIDS[1]), ("val_1.JPEG", WNIDS[0]):  # as many scripts rearrange it
        (top / "val" / wnid).mkdir()
        (top / "val/images" / name).rename(top / "val" / wnid / name)
    (top / "val/val_annotations.txt").unlink()
    assert rows(top, "val") == [("val_1.JPEG", 0), ("val_0.JPEG", 1)]


def test_cub200(tmp_path):
    names = ["001.Albatross/a.jpg", "001.Albatross/b.jpg", "002.Auklet/c.jpg", "002.Auklet/d.jpg"]
    texts = {
        "images.txt": "".join(f"{row + 1} {name}\n" for row, name in enumerate(names)),
        "image_class_labels.txt": "4 2\n1 1\n2 1\n3 2\n",
        "train_test_split.txt": "1 0\n2 1\n3 1\n4 0\n",
        "classes.txt": "1 001.Albatross\n2 002.Auklet\n",
        "parts/parts.txt": "1 back\n",
    }
    top = put(tmp_path / "CUB_200_2011", [f"images/{name}" for name in names], texts)
    assert rows(tmp_path) == [("b.jpg", 0), ("c.jpg", 1)]
    assert rows(top, "test") == [("a.jpg", 0), ("d.jpg", 1)]
    assert fl.open(top, "all").classes == ["001.Albatross", "002.Auklet"]
    with pytest.raises(FileNotFoundError, match="It has the splits 'train', 'test'"):
        fl.open(top, "val")
    (top / "images.txt").write_text("2 ../../b.jpg\n3 c.jpg\n")
    with pytest.raises(fl.DataError, match="a name that is not in"):
        fl.open(top)
    for text, problem in ("1 1\n2\n", "line 2"), ("1 1\n", "has '2'"), ("2 1\n3 9\n", "'9'"), ("", "empty"):
        (top / "image_class_labels.txt").write_text(text)
        with pytest.raises(fl.DataError, match=problem):
            fl.open(top)


def test_food101_equals_torchvision(tmp_path):
    kinds = ["cheesecake", "cheese_plate", "waffles"]
    texts = {"meta/classes.txt": "\n".join(kinds)}
    for split, number in ("train", 11), ("test", 7):
        texts[f"meta/{split}.txt"] = "".join(f"{kind}/{number}\n" for kind in kinds)
        texts[f"meta/{split}.json"] = json.dumps({kind: [f"{kind}/{number}"] for kind in kinds})
    put(tmp_path / "food-101", [f"images/{kind}/{number}.jpg" for kind in kinds for number in (7, 11)], texts)
    assert rows(tmp_path) == [("11.jpg", 1), ("11.jpg", 0), ("11.jpg", 2)]
    for split in "train", "test":
        ours, theirs = fl.open(tmp_path, split), reference("torchvision.datasets").Food101(tmp_path, split)
        assert ours.classes == theirs.classes
        for row, (image, label) in zip(ours, theirs, strict=True):
            assert row["label"] == label
            assert_same(row["image"], np.asarray(image))


def test_fgvc_aircraft_equals_torchvision(tmp_path):
    lists = {"variants.txt": "DC-10\nCessna 172\n", "images_family_train.txt": "01 Cessna\n02 DC\n"}
    lists |= {"images_variant_train.txt": "02 Cessna 172\n01 DC-10\n", "images_variant_val.txt": "03 DC-10\n"}
    top = put(tmp_path / "fgvc-aircraft-2013b/data", [f"images/0{n}.jpg" for n in (1, 2, 3)], lists)
    for split in "train", "val":
        theirs = reference("torchvision.datasets").FGVCAircraft(tmp_path, split)
        assert fl.open(tmp_path, split).classes == theirs.classes
        assert rows(tmp_path, split) == [
            *zip((Path(each).name for each in theirs._image_files), theirs._labels, strict=True)
        ]
    (top / "images/02.jpg").unlink()
    with pytest.raises(fl.DataError, match="02.jpg: it is listed"):
        fl.open(tmp_path)
    assert [row["label"] for row in fl.open(tmp_path, missing="skip")] == [0]


def test_places365_equals_torchvision(tmp_path, monkeypatch):
    train = ["/a/airfield/00000001.jpg", "/a/apartment_building/outdoor/00000001.jpg"]
    texts = {
        "categories_places365.txt": "/a/airfield 0\n/a/apartment_building/outdoor 1",
        "places365_train_standard.txt": f"{train[0]} 0\n{train[1]} 1\n",
        "places365_val.txt": "Places365_val_00000001.jpg 1\n",
        "places365_test.txt": "Places365_test_00000001.jpg\n",
    }
    flat = [f"{split}_256/Places365_{split}_00000001.jpg" for split in ("val", "test")]
    put(tmp_path, [*(f"data_256_standard{name}" for name in train), *flat], texts)
    assert rows(tmp_path, "val") == [("Places365_val_00000001.jpg", 1)]
    places = reference("torchvision.datasets").Places365
    monkeypatch.setattr(places, "_check_integrity", lambda *_: True)
    for split, their_split in ("train", "train-standard"), ("val", "val"), ("test", "test"):
        ours, theirs = fl.open(tmp_path, split), places(tmp_path, their_split, small=True)
        assert ours.classes == theirs.classes
        assert [(Path(row["path"]), row.get("label")) for row in ours] == [
            (Path(a), b) for a, b in theirs.imgs
        ]


@pytest.mark.parametrize("kind", ["torchvision", "authors", "kaggle"])
def test_celeba(tmp_path, kind):
    names, signs, sides = (
        [f"00000{row}.jpg" for row in range(1, 5)],
        ["-1  1", " 1  1", " 1 -1", "-1 -1"],
        "0012",
    )
    attributes = [f"{name} {each}" for name, each in zip(names, signs, strict=True)]
    partition = [f"{name} {side}" for name, side in zip(names, sides, strict=True)]
    if kind == "kaggle":
        folder = "img_align_celeba/img_align_celeba"
        lists = {
            "list_attr_celeba.csv": [",".join(line.split()) for line in ["image_id Bald Young", *attributes]],
            "list_eval_partition.csv": [
                line.replace(" ", ",") for line in ["image_id partition", *partition]
            ],
        }
    else:
        images, notes, evaluation = ("Img/", "Anno/", "Eval/") if kind == "authors" else ("", "", "")
        folder = f"{images}img_align_celeba"
        lists = {
            f"{notes}list_attr_celeba.txt": ["4", "Bald Young ", *attributes],
            f"{notes}identity_CelebA.txt": [f"{name} {70 + row}" for row, name in enumerate(names)],
            f"{evaluation}list_eval_partition.txt": partition,
        }
    put(tmp_path, [f"{folder}/{name}" for name in names], {name: "\r\n".join(lists[name]) for name in lists})
    assert rows(tmp_path, "all") == [*zip(names, [[0, 1], [1, 1], [1, 0], [0, 0]], strict=True)]
    assert rows(put(tmp_path / "val", ["own.jpg"], {})) == [("own.jpg", None)]
    val = fl.open(tmp_path, "val")
    assert (len(val), val.classes, val[0].get("identity")) == (
        1,
        ["Bald", "Young"],
        None if kind == "kaggle" else 72,
    )
