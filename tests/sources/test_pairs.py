"""Images with a second file each. Every file is painted with its pair's number, so a wrong partner shows."""

import os
import pickle
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import numbers_of, paint, shared

import feedline as fl
import feedline.transforms as T
from feedline.sources.folders.pairs import list_unpaired_files


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("files", "images", "masks"),
    [
        (["i/{}.jpg", "m/{}.png"], "i", "m"),
        (["i/{}.jpg", "m/{}_mask.bmp"], "i/", Path("m")),
        (["i/{}_training.tif", "m/{}_manual1.png"], "i", "m"),
        (["i/{}_sat.jpg", "m/{}.png"], "i", "m"),
        (["i/{}x4.png", "m/{}.png"], "i", "m"),
        (["i/{}.jpg", "m/{}.jpg.png"], "i", "m"),
        (["i/a{}/0.png", "m/a{}/0.png"], "i", "m"),
        (["i/{0}/x{0}.png", "m/x{}.png"], "i", "m"),
        (["d/{}.color.png", "d/{}.class.png"], "d/*.color.png", "d/*.class.png"),
        (["d/{}.png", "d/{}_mask.png"], "d", "d/*_mask.png"),
        (["d/{}.jpg", "d/{}.png"], "d/*.jpg", "d"),
        (["d/{}.png", "d/masks/{}.png"], "d", "d/masks"),
        (["d/{}/images/0.png", "d/{}/masks/0.png"], "d/*/images", "d/*/masks/*"),
        (["d/{}/image.png", "d/{}/label.png"], "d/*/image.png", "d/**/label.png"),
        (["i[1]/{}.png", "m[1]/{}.png"], "i[1]", "m[1]"),
    ],
)
def test_layouts(files, images, masks):
    paint(*files)
    dataset = fl.mask_folder(images, masks)
    assert sorted(numbers_of(dataset)) == [1, 2, 10]
    assert dataset[0]["path"] in [files[0].format(number) for number in (1, 2, 10)]
    assert fl.from_json(dataset.to_json()) == dataset


def test_lists_pair_by_name_in_the_order_of_the_images():
    paint("i/{}.png", "m/{}_m.png")
    dataset = fl.mask_folder(["i/2.png", "i/10.png", "i/1.png"], Path("m").absolute().glob("*"))
    assert numbers_of(dataset) == numbers_of(fl.from_json(dataset.to_json())) == [2, 10, 1]
    assert numbers_of(fl.mask_folder(["i/2.png"], ["m/2_m.png"])) == [2]


def test_a_shared_last_digit_is_no_ending():
    paint("i/{}.png", numbers=[11, 21])
    paint("m/{}.png", numbers=[12, 22])
    with pytest.raises(
        fl.DataError, match=r"'11.png', is named like one of the masks \(m\), such as '12.png'"
    ):
        fl.mask_folder("i", "m")


def test_files_with_no_partner_stop_opening_unless_they_are_skipped_or_not_listed():
    paint("i/f{}.png", numbers=[10, 20, 31])
    paint("m/f{}_L.png", numbers=[10, 20, 40])
    with pytest.raises(fl.DataError, match='f31.png: it has no mask.* 1 more.*missing="skip"'):
        fl.mask_folder("i", "m")
    for dataset in fl.mask_folder("i", "m", missing="skip"), fl.mask_folder("i/f?0.png", "m"):
        assert numbers_of(dataset) == [10, 20]
        assert [os.path.relpath(path) for path, _ in list_unpaired_files(dataset)] == ["m/f40_L.png"]


def test_cityscapes_needs_a_glob_and_the_refusal_gives_it():
    paint("leftImg8bit/train/ulm/ulm_{}_leftImg8bit.png", "gtFine/train/ulm/ulm_{}_gtFine_labelIds.png")
    paint("gtFine/train/ulm/ulm_{}_gtFine_color.png", "gtFine/train/ulm/ulm_{}_gtFine_instanceIds.png")
    with pytest.raises(fl.DataError, match="_gtFine_color.png") as caught:
        fl.mask_folder("leftImg8bit/train", "gtFine/train")
    glob = str(caught.value).split("'")[-2]
    assert glob == "gtFine/train/**/*_gtFine_labelIds.png"
    assert numbers_of(fl.mask_folder("leftImg8bit/train", glob)) == [10, 1, 2]


def test_refusals():
    paint("i/{}.png", "m/{}.png", "m/2.bmp")
    with pytest.raises(
        fl.DataError, match=r"'2.bmp', '2.png' would have the same partner. Give masks as a glob"
    ):
        fl.mask_folder("i", "m")
    with pytest.raises(fl.DataError, match="are the same files"):
        fl.mask_folder("i", "./i/*.png")
    with pytest.raises(FileNotFoundError, match=r"Looked for masks .* like .*\*.tif. .* holds '1.png'"):
        fl.mask_folder("i", "m/*.tif")
    with pytest.raises(FileNotFoundError, match="the folder of images"):
        fl.mask_folder("absent", "m")
    with pytest.raises(NotADirectoryError, match="a folder, a glob or a list"):
        fl.mask_folder("i/1.png", "m")
    with pytest.raises(TypeError, match=r"masks\[0\] must be a str"):
        fl.mask_folder("i", [3])


def test_a_bad_pair_names_both_files():
    paint("i/{}.png", "m/{}.png")
    paint("m/2.png", size=(5, 7))
    with pytest.raises(fl.DataError) as caught:
        list(fl.mask_folder("i", "m"))
    assert "i/2.png" in str(caught.value)
    assert "m/2.png" in str(caught.value)


def test_arguments_survive_json_and_pickling():
    paint("i/{}.png", "m/{}.png")
    dataset = fl.mask_folder("i", "m", classes=["a", "b"], values={1: 1, 2: 0, 10: 255}, fill=255)
    for copy in fl.from_json(dataset.to_json()), pickle.loads(pickle.dumps(dataset)):
        assert copy == dataset
        assert copy.classes == ["a", "b"]
        assert [np.unique(each["mask"]).tolist() for each in copy.map(T.Pad(1))] == [
            [1, 255],
            [255],
            [0, 255],
        ]


def test_a_folder_cache_notices_a_new_mask():
    paint("i/{}.png", "m/{}.png")
    assert numbers_of(fl.mask_folder("i", "m").cache("cache")) == [1, 10, 2]
    paint("m/1.png", numbers=[9])
    assert fl.mask_folder("i", "m").cache("cache")[0]["mask"][0, 0] == 9


def test_an_image_may_be_its_own_target():
    paint("i/{}.png")
    assert numbers_of(fl.image_pairs("i", "i"), "target") == [1, 10, 2]


@pytest.mark.parametrize(
    ("images", "masks", "values", "divisor"),
    [
        ("camvid/train", "camvid/trainannot", None, 1),
        ("membrane-0-255/image", "membrane-0-255/label", "binary", 255),
    ],
)
def test_real_masks(images, masks, values, divisor):
    top = shared("data/dense")
    dataset = fl.mask_folder(top / images, top / masks, values=values)
    assert len(dataset) == len(os.listdir(top / images))
    for sample in dataset:
        stored = np.asarray(Image.open(top / masks / Path(sample["path"]).name))
        np.testing.assert_array_equal(sample["mask"], stored // divisor)


def test_set5():
    top = shared("data/dense/set5-x4")
    dataset = fl.image_pairs(top / "*_LR.png", top / "*_HR.png")
    assert len(dataset) == 5
    assert fl.from_json(dataset.to_json()) == dataset
    for sample in dataset:
        large = Image.open(sample["path"].replace("_LR", "_HR")).convert("RGB")
        np.testing.assert_array_equal(sample["target"], large)
    batch = fl.Loader(dataset.map(T.RandomCrop(24)), 5).peek()
    assert batch["target"].shape == (5, 96, 96, 3)


def test_raw_pairs_keep_each_sides_values():
    top = shared("data/dense/deep-pixels/rgbd")
    dataset = fl.image_pairs(top / "*.color.png", top / "*.depth.png", interpolation="nearest", mode="raw")
    assert fl.from_json(dataset.to_json()) == dataset
    for sample in dataset.map(T.Resize((101, 77))):
        depth = Image.open(sample["path"].replace("color", "depth")).resize((77, 101), Image.NEAREST)
        assert (sample["image"].dtype, sample["target"].dtype) == (np.uint8, np.uint16)
        np.testing.assert_array_equal(sample["target"][..., 0], depth)


def test_raw_pairs_take_arrays_and_grey_pairs_have_one_channel():
    paint("i/{}.png", "t/{}.png", numbers=[1])
    assert fl.image_pairs("i", "t", mode="L")[0]["target"].shape == (5, 7, 1)
    Path("n").mkdir()
    np.save("n/1.npy", bands := np.linspace(0, 1, 10 * 14 * 6, dtype=np.float32).reshape(10, 14, 6))
    np.testing.assert_array_equal(fl.image_pairs("i", "n", mode="raw")[0]["target"], bands)
