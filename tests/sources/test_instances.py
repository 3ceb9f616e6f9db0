"""Masks whose numbers are objects."""

import numpy as np
import pytest
from PIL import Image
from support import paint

import feedline as fl


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    paint("images/{}.png", "masks/{}_mask.png", numbers=[0, 1, 2], size=(37, 23))


def test_each_number_is_an_object():
    numbers = np.random.default_rng(0).choice(np.arange(0, 60_000, 200, np.uint16), (23, 37))
    Image.fromarray(numbers).save("masks/1_mask.png")
    dataset = fl.from_json(fl.mask_folder("images", "masks", instances=True).to_json())
    assert (dataset.classes, [*dataset[0]]) == (["background", "object"], ["image", "objects", "path"])
    none, many, whole = fl.Loader(dataset, 3).peek()["objects"]
    expected = numbers == np.unique(numbers[numbers > 0])[:, None, None]
    np.testing.assert_array_equal(many["masks"], expected)
    assert many["boxes"].tolist() == [
        [x.min(), y.min(), x.max() + 1, y.max() + 1] for y, x in map(np.nonzero, expected)
    ]
    assert many["labels"].tolist() == [1] * len(expected)
    assert (none["masks"].shape, whole["boxes"].tolist()) == ((0, 23, 37), [[0, 0, 37, 23]])
    assert dataset[0]["objects"]["boxes"].shape == (0, 4)


def test_values_can_drop_a_number():
    dataset = fl.mask_folder("images", "masks", values={0: 0, 1: 1, 2: 0}, instances=True)
    assert [len(each["objects"]["boxes"]) for each in dataset] == [0, 1, 0]


def test_a_void_border_is_no_object():
    numbers = np.zeros((23, 37), np.uint8)
    numbers[2:9, 3:12] = 255
    numbers[3:8, 4:11] = 1
    Image.fromarray(numbers).save("masks/1_mask.png")
    with pytest.raises(fl.DataError, match="1_mask.png holds 255.*fill=255.*fill=0"):
        fl.mask_folder("images", "masks", instances=True)
    for fill, boxes in (0, [[4, 3, 11, 8], [3, 2, 12, 9]]), (255, [[4, 3, 11, 8]]):
        dataset = fl.from_json(fl.mask_folder("images", "masks", fill=fill, instances=True).to_json())
        assert dataset.cache("cache")[1]["objects"]["boxes"].tolist() == boxes
    Image.fromarray(np.resize(np.arange(256, dtype=np.uint8), (23, 37))).save("masks/1_mask.png")
    assert len(fl.mask_folder("images", "masks", instances=True)[1]["objects"]["boxes"]) == 255


def test_a_bad_mask_is_named_when_it_is_read():
    paint("masks/{}_mask.png", numbers=[1], size=(9, 9))
    Image.new("RGB", (37, 23), (1, 2, 3)).save("masks/2_mask.png")
    dataset = fl.mask_folder("images", "masks", instances=True)
    with pytest.raises(fl.DataError, match="1.png.*1_mask.png.*23x37.*9x9"):
        dataset[1]
    with pytest.raises(fl.DataError, match="2.png.*2_mask.png.*has colours"):
        dataset[2]
    assert len([*dataset.keep("image")]) == 3
