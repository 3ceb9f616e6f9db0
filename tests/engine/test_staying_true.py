"""What must change beside an image when it is moved: undeclared places, areas, left and right, and EXIF's turns."""

import numpy as np
import pytest
from support import assert_same, noise
from support.jpegs import encoded

import feedline as fl
from feedline import transforms as T
from feedline.targets import Aligned, Mask, Objects

IMAGES = noise(3, 21, 33, 3)
PLACES = {
    "mask": noise(3, 21, 33),
    "depth": np.ones((3, 21, 33, 1), np.float32),
    "target": IMAGES,
    "large": noise(3, 42, 66, 3),
    "objects.bbox": np.ones((3, 2, 4)),
    "landmarks": np.ones((3, 5, 2)),
    "xmin": np.ones(3),
}
OTHERS = {
    "other": IMAGES,
    "embedding": np.ones((3, 77, 8)),
    "attention_mask": np.ones((3, 4)),
    "box_id": np.ones(3),
}
READS = [lambda ds: ds[0], lambda ds: ds.arrays(), lambda ds: fl.Loader(ds, 2)]


@pytest.mark.parametrize("step", [T.Resize(7), T.RandomApply([T.RandomHorizontalFlip()]), T.Mosaic(9)])
@pytest.mark.parametrize("name", PLACES)
def test_places_that_were_not_declared_cannot_be_delivered(name, step):
    dataset = fl.from_arrays({"image": IMAGES, name: PLACES[name]})
    for moved in (
        dataset.map(step),
        dataset.map(step).rename(image="pixels"),
        dataset.concat(dataset.map(step)),
    ):
        for read in READS:
            with pytest.raises(fl.DataError, match=f"'{name}' would stay behind.*with_targets"):
                read(moved)
    assert len(fl.Loader(dataset.map(step), 3, as_tuple="image").peek()[0]) == 3
    for kept in dataset.map(T.ColorJitter(0.1)), dataset.map(step).map(lambda values: values, name):
        assert_same(kept[0][name], PLACES[name][0])


def test_other_columns_bar_nothing():
    assert [*fl.from_arrays({"image": IMAGES, **OTHERS}).map(T.Resize(7))[0]] == ["image", *OTHERS]


@pytest.mark.parametrize(
    ("step", "area"),
    [
        (T.Identity(), 80),
        (T.Resize((7, 11)), 80 / 9),
        (T.RandomHorizontalFlip(1.0), 80),
        (T.RandomRotation((30, 30), expand=True), 80),
        (T.CenterCrop((21, 13)), 40),
    ],
)
def test_an_area_is_in_the_pixels_of_the_delivered_image(step, area):
    objects = [{"boxes": [[5.0, 5, 15, 15]], "area": [80.0]}] * 3
    dataset = fl.from_arrays({"image": IMAGES, "objects": objects}).with_targets(objects=Objects("xyxy"))
    assert dataset.map(step)[0]["objects"]["area"] == pytest.approx([area], rel=1e-4)


SIDES = np.zeros((3, 21, 33), np.uint8)
SIDES[..., :4], SIDES[..., -4:] = 1, 2


@pytest.mark.parametrize(
    ("classes", "target", "swaps"),
    [
        (["ground", "right_arm", "left_arm"], Mask(), True),
        (["ground", "Left-shoe", "Right-shoe"], Mask(), True),
        (["ground", "l_eye", "r_eye"], Mask(), True),
        (None, Mask(flip_pairs=[(1, 2)]), True),
        (["ground", "right_arm", "left_arm"], Mask(flip_pairs=()), False),
        (["ground", "right_arm", "left_leg"], Mask(), False),
        (["A", "L", "R"], Mask(), False),
        (["letter_M", "letter_L", "letter_R"], Mask(), False),
    ],
)
def test_a_mirror_swaps_left_and_right_classes(classes, target, swaps):
    dataset = fl.from_arrays({"image": IMAGES, "mask": SIDES}, classes=classes).with_targets(mask=target)
    batch = fl.Loader(dataset.select([0] * 16).map(T.RandomHorizontalFlip()), 16, seed=0).peek()
    mirrored = (batch["image"] != IMAGES[0]).any(axis=(1, 2, 3))
    assert 0 < mirrored.sum() < 16
    assert_same(batch["mask"][:, 0, 0] == 2, mirrored & (not swaps))


def test_a_mirror_swaps_the_labels_of_objects():
    objects = [{"boxes": [[1.0, 1, 5, 5]] * 3, "labels": [0, 1, 2]}] * 3
    dataset = fl.from_arrays({"image": IMAGES, "objects": objects}).with_targets(objects=Objects("xyxy"))
    names, flip = ["face", "leftHand", "rightHand"], T.RandomHorizontalFlip(1.0)
    assert dataset.with_classes(names).map(flip)[0]["objects"]["labels"].tolist() == [0, 2, 1]
    with pytest.raises(ValueError, match="with_classes before map"):
        dataset.map(flip).with_classes(names)


@pytest.mark.parametrize(
    ("values", "target", "orientation"),
    [
        (np.ones((21, 33), np.uint8), Mask(), 3),
        (np.ones((21, 33), np.float32), Aligned(), 2),
        ({"boxes": [[1.0, 1, 5, 5]]}, Objects("xyxy"), 3),
        ({"boxes": [[1.0, 1, 5, 5]]}, Objects("xyxy"), 6),
    ],
)
def test_exif_does_not_turn_an_image_apart_from_its_target(values, target, orientation):
    rows = {"image": [encoded(IMAGES[0], orientation=orientation)], "other": [values]}
    dataset = fl.from_arrays(rows).with_targets(other=target)
    with pytest.raises(fl.DataError, match="apply_exif=False"):
        dataset[0]
    assert dataset.map(T.Decode(apply_exif=False))[0]["image"].shape == (21, 33, 3)


def test_files_that_exif_turns_alike_need_no_word():
    files = [encoded(IMAGES[0], orientation=3)]
    sample = fl.from_arrays({"image": files, "twin": files}).with_targets(twin=Aligned())[0]
    assert_same(sample["twin"], T.Decode()(files[0]))
