"""What `fl.open` makes of folders that may hold masks, and Pascal VOC."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import noise, numbers_of, paint, reference, shared

import feedline as fl
import feedline.transforms as T
from feedline.sources.open import survey


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("images", "masks"),
    [
        ("images", "masks"),
        ("image", "label"),
        ("imgs", "gt"),
        ("Images", "Ground Truth"),
        ("train", "trainannot"),
        ("train", "masks"),
        ("train_images", "train_masks"),
        ("CXR_images", "lung_masks_v2"),
        ("Kvasir-SEG/images", "Kvasir-SEG/masks"),
        ("images", "annotations/trimaps"),
        (".", "masks"),
    ],
)
def test_images_beside_masks(images, masks):
    paint(f"d/{images}/{{}}.jpg", f"d/{masks}/{{}}.png")
    dataset = fl.open("d")
    assert (numbers_of(dataset), dataset.classes) == ([1, 10, 2], None)
    assert fl.from_json(dataset.to_json()) == dataset
    with pytest.raises(FileNotFoundError, match="split 'test'"):
        fl.open("d", "test")


@pytest.mark.parametrize(
    "folders",
    [
        ("train/images", "train/masks", "valid/images", "valid/masks", "test/images"),
        (
            "images/training",
            "annotations/training",
            "images/validation",
            "annotations/validation",
            "images/testing",
        ),
        ("train", "trainannot", "val", "valannot", "test"),
        ("images", "masks", "val_images", "val_masks", "test_images"),
        ("img_dir/train", "ann_dir/train", "img_dir/val", "ann_dir/val", "img_dir/test"),
    ],
)
def test_splits(folders):
    for folder, number in zip(folders, [1, 1, 2, 2, 3], strict=True):
        paint(f"d/{folder}/0.png", numbers=[number])
    assert survey("d") == ("mask folder", ("train", "val"))
    assert [numbers_of(fl.open("d", split)) for split in (None, "val", "all")] == [[1], [2], [1, 2]]
    assert [*fl.open("d", "test").columns] == ["image", "path"]


@pytest.mark.parametrize(
    ("files", "doubt"),
    [
        (["LR/{}x4.png", "HR/{}.png"], r"fl.image_pairs\('d/LR', 'd/HR'\)"),
        (["train/input/{}.png", "train/target/{}.png"], "d/train/target could hold masks, other images"),
        (["images/{}.png", "1st_manual/{}.png", "mask/{}.png"], "could be those in 'd/1st_manual', 'd/mask'"),
        (["photos/a{}.png", "masks/b{}.png"], "is named like"),
        (["images/{}.png", "labels/{}.jpg"], r"JPEG.*fl.mask_folder\('d/images', 'd/labels'\)"),
        (
            ["a/images/{}.png", "a/masks/{}.png", "b/images/{}.png", "b/masks/{}.png"],
            r"'d/\*/images', 'd/\*/masks'",
        ),
        (
            [
                f"{name}.png"
                for name in ("leftImg8bit/train/ulm/{}_leftImg8bit", "gtFine/train/ulm/{}_gtFine_color")
            ]
            + ["gtFine/train/ulm/{}_gtFine_labelIds.png"],
            r"d/gtFine/train/\*\*/\*_gtFine_labelIds.png",
        ),
    ],
)
def test_doubt_is_refused_with_the_call_that_settles_it(files, doubt):
    paint(*(f"d/{each}" for each in files))
    with pytest.raises(fl.DataError, match=doubt):
        fl.open("d")


def test_a_grey_photo_is_not_taken_for_a_mask():
    paint("d/input/{}.png", "d/gt/{}.png", numbers=[1], size=(21, 19))
    Image.fromarray(noise(19, 21)).save("d/gt/1.png")
    with pytest.raises(fl.DataError, match="so many values"):
        fl.open("d")


@pytest.mark.parametrize(
    "classes",
    [
        ["cat", "dog"],
        ["mask", "no_mask"],
        ["with_mask", "without_mask"],
        ["bus", "car", "mask", "sofa", "train"],
        ["face_images", "mask_images"],
        ["blur", "sharp"],
        ["0", "1", "label"],
    ],
)
def test_classes_open_as_before(classes):
    numbered_alike = classes[0] in ("cat", "mask")
    paint(*(f"d/{name}/{'' if numbered_alike else name}{{}}.png" for name in classes))
    assert fl.open("d") == fl.image_folder("d")
    assert fl.open("d").classes == classes


def test_splits_of_classes_beside_notes_open_as_before():
    paint("d/train/cat/{}.png", "d/val/cat/{}.png", "d/unlabeled/{}.png")
    Path("d/annotations").mkdir()
    assert fl.open("d", "val").classes == ["cat"]


def test_real_folders():
    top = shared("data/dense")
    assert fl.open(top / "camvid") == fl.mask_folder(top / "camvid/train", top / "camvid/trainannot")
    with pytest.raises(fl.DataError, match="only 0 and 255"):
        fl.open(top / "membrane-0-255")
    with pytest.raises(fl.DataError, match="so many values"):
        fl.open(top / "deep-pixels/nyu")
    assert fl.open(top / "roboflow-yolo") == fl.yolo(top / "roboflow-yolo")
    assert fl.open(top / "voc/VOC2012") == fl.voc(top / "voc/VOC2012", task="segmentation")
    with pytest.raises(fl.DataError, match=r"(?s)fl.voc\(.*fl.coco\("):
        fl.open(top / "voc")


def write_list(root, name, ids):
    (lists := Path(root, "ImageSets/Segmentation")).mkdir(parents=True, exist_ok=True)
    (lists / f"{name}.txt").write_text("".join(f"{each}\r\n" for each in ids))


def test_voc_is_torchvisions():
    root = shutil.copytree(
        shared("data/dense/voc/VOC2012"), "VOCdevkit/VOC2012", copy_function=shutil.copyfile
    )
    Path(root).chmod(0o755)
    write_list(root, "train", ["2007_000039", "2007_000032", "2007_000033"])
    theirs = reference("torchvision").datasets.VOCSegmentation(".", image_set="train")
    ours = fl.voc(".", task="segmentation")
    assert (len(ours.classes), ours.classes[15]) == (21, "person")
    for sample, (image, mask) in zip(ours, theirs, strict=True):
        np.testing.assert_array_equal(sample["mask"], mask)
        assert sample["image"].shape[1::-1] == image.size
    assert ours.map(T.Pad(1))[0]["mask"][0, 0] == 255
    assert fl.from_json(ours.to_json()) == ours


def test_voc_splits():
    paint("v/JPEGImages/{}.jpg", numbers=[1, 2, 3, 4])
    paint("v/SegmentationClass/{}.png", numbers=[1, 2, 3])
    assert numbers_of(fl.open("v")) == [1, 2, 3]
    with pytest.raises(FileNotFoundError, match="There are no splits"):
        fl.open("v", "val")
    for name, ids in {"train": [3, 1], "val": [2], "trainval": [1, 2, 4, 5], "test": [4]}.items():
        write_list("v", name, ids)
    assert [numbers_of(fl.open("v", split)) for split in (None, "val", "all")] == [[3, 1], [2], [1, 2, 3]]
    with pytest.raises(fl.DataError, match="4.png: it is listed.* 1 more"):
        fl.voc("v", "trainval", task="segmentation")
    assert numbers_of(fl.voc("v", "trainval", task="segmentation", missing="skip")) == [1, 2]
    with pytest.raises(fl.DataError, match="'4', and none has a mask"):
        fl.open("v", "test")
    with pytest.raises(FileNotFoundError, match='pass task="segmentation"'):
        fl.voc("v")
    shutil.copytree("v", "w")
    with pytest.raises(fl.DataError, match="several sets: 'v', 'w'"):
        fl.open(".")


def test_voc_exports_have_their_own_classes():
    paint("v/JPEGImages/{}.jpg", "v/SegmentationClass/{}.png", numbers=[1])
    Path("v/class_names.txt").write_text("_background_\nroad sign\n")
    assert fl.open("v").classes == ["_background_", "road sign"]
    Path("v/labelmap.txt").write_text("# label:color_rgb:parts:actions\nbackground:0,0,0::\nsky:9,8,7::\n")
    Image.new("RGB", (7, 5), (9, 8, 7)).save("v/SegmentationClass/1.png")
    assert (fl.open("v").classes, numbers_of(fl.open("v"))) == (["background", "sky"], [1])


def test_voc_masks_in_colour_are_those_of_its_palette():
    real = shared("data/dense/voc/VOC2012")
    shutil.copytree(real / "JPEGImages", "v/JPEGImages", copy_function=shutil.copyfile)
    Path("v/SegmentationClass").mkdir()
    for file in (real / "SegmentationClass").iterdir():
        Image.open(file).convert("RGB").save(f"v/SegmentationClass/{file.name}")
    for ours, stored in zip(fl.open("v"), fl.voc(real, "all", task="segmentation"), strict=True):
        np.testing.assert_array_equal(ours["mask"], stored["mask"])
