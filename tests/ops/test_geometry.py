"""Padding, cropping and flipping against torchvision."""

import numpy as np
import pytest
from PIL import Image
from support import assert_same, joined, noise, reference
from support.augmenting import UNLIKELY, many, on_pil, on_tensor, theirs, torchvision

import feedline as fl
from feedline import transforms as T

RGB = noise(11, 14, 3)
MODES = ["constant", "edge", "reflect", "symmetric"]


def assert_both_routes_give(op, image, expected):
    assert_same(op(image), expected)
    assert_same(many(op, image, 2)[1], expected)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("padding", [0, 3, [2], (1, 4), (5, 0, 2, 7), (31, 25)])
def test_pad(padding, mode):
    for image, fill in [(RGB, (9, 0, 255)), (RGB[..., 0], 77), (RGB[:1, :2], 1)]:
        expected = on_pil(theirs("Pad", padding, fill, mode), image)
        assert_both_routes_give(T.Pad(padding, fill, mode), image, expected)


@pytest.mark.parametrize("mode", MODES)
def test_pad_on_planar_floats(mode):
    image = noise(3, 11, 14).astype(np.float32) / 7
    assert_same(
        T.Pad((1, 2, 3, 4), -0.5, mode)(image), on_tensor(theirs("Pad", (1, 2, 3, 4), -0.5, mode), image)
    )


def list_torchvision_crops(arguments, image):
    """torchvision pads, and is then made to take each window in turn."""
    crop, (height, width) = theirs("RandomCrop", **arguments), arguments["size"]
    crop.get_params = lambda padded, size: (0, 0, padded.height, padded.width)
    windows = np.lib.stride_tricks.sliding_window_view(on_pil(crop, image), (height, width, 3))
    return [window.tobytes() for window in windows.reshape(-1, height, width, 3)]


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "arguments",
    [
        {"size": (8, 9)},
        {"size": (11, 14), "padding": 2},
        {"size": (12, 15), "padding": (1, 0, 3, 4)},
        {"size": (14, 11), "pad_if_needed": True},
        {"size": (16, 21), "padding": (2, 1), "pad_if_needed": True},
    ],
    ids=str,
)
def test_random_crop_takes_torchvisions_windows_equally_often(arguments, mode, fuse):
    arguments = {**arguments, "padding_mode": mode, "fill": (1, 2, 3)}
    windows = list_torchvision_crops(arguments, RGB)
    copies = fl.from_arrays({"image": np.stack([RGB] * 1000)}).map(T.RandomCrop(**arguments))
    crops = [
        crop.tobytes() for crop in joined(fl.Loader(copies, 1000, seed=0, workers=0, fuse=fuse))["image"]
    ]
    assert set(crops) == set(windows)
    counts = [(crops.count(crop), windows.count(crop) * 1000 / len(windows)) for crop in set(windows)]
    assert reference("scipy.stats").chisquare(*zip(*counts, strict=True)).pvalue > UNLIKELY


@pytest.mark.parametrize("size", [1, 4, 5, (6, 7), (11, 14), (12, 3), (2, 17), (14, 18), [9]])
def test_center_crop(size):
    for image in (RGB, RGB[1:, 1:], RGB[..., 2]):
        assert_both_routes_give(T.CenterCrop(size), image, on_pil(theirs("CenterCrop", size), image))


@pytest.mark.parametrize("name", ["RandomHorizontalFlip", "RandomVerticalFlip"])
def test_flips(name):
    flip, flipped = getattr(T, name), on_pil(theirs(name, 1), RGB)
    assert_both_routes_give(flip(1), RGB, flipped)
    assert_both_routes_give(flip(0), RGB, RGB)
    planar = RGB.transpose(2, 0, 1)
    assert_both_routes_give(flip(1), RGB[..., 0], flipped[..., 0])
    assert_same(flip(1)(planar), on_tensor(getattr(torchvision(), name)(1), planar))
    count = int((many(flip(p=0.3), RGB, 2000) == flipped).all(axis=(1, 2, 3)).sum())
    assert reference("scipy.stats").binomtest(count, 2000, 0.3).pvalue > UNLIKELY


def test_two_flips_draw_apart():
    results = many([T.RandomHorizontalFlip(), T.RandomVerticalFlip(), T.RandomHorizontalFlip()], RGB, 2000)
    _, counts = np.unique(results.reshape(2000, -1), axis=0, return_counts=True)
    assert len(counts) == 4
    assert reference("scipy.stats").chisquare(counts).pvalue > UNLIKELY


def test_a_crop_that_cannot_fit_is_refused_at_map():
    with pytest.raises(fl.DataError, match=r"step 1, RandomCrop.* 13x16 with its padding.*pad_if_needed"):
        fl.from_arrays({"image": RGB[None]}).map(T.RandomCrop(15, padding=1))


@pytest.mark.parametrize("fuse", [True, False])
def test_the_sample_that_is_too_small_is_named(fuse):
    dataset = fl.from_arrays({"image": [RGB, RGB[1:], RGB[:5], RGB]}).map(T.RandomCrop(8))
    with pytest.raises(fl.DataError, match=r"sample 2\b.*5x14, too small for 8x8"):
        fl.Loader(dataset, 4, workers=0, fuse=fuse).peek()


@pytest.mark.parametrize(
    ("fill", "message"), [(256, "cannot be stored"), (0.5, "cannot be stored"), ((1, 2), "Give 1 or 3")]
)
def test_a_fill_that_the_image_cannot_hold(fill, message):
    with pytest.raises(fl.DataError, match=message):
        T.Pad(1, fill)(RGB)


def test_a_random_step_refuses_an_image_with_its_mask():
    dataset = fl.from_arrays({"image": RGB[None], "mask": RGB[None, ..., 0]})
    with pytest.raises(fl.DataError, match="one column, not 2"):
        dataset.map(T.RandomCrop(4), ["image", "mask"])
    batch = dataset.map(T.CenterCrop(4), ["image", "mask"]).arrays()
    assert_same(batch["mask"], batch["image"][..., 0])


@pytest.mark.parametrize(
    ("shape", "align", "inner", "corner"),
    [
        ((37, 61), "center", (19, 32), (10, 0)),
        ((61, 13), "center", (40, 9), (0, 11)),
        ((5, 3), "top_left", (40, 24), (0, 0)),
        ((1, 900), "center", (1, 32), (19, 0)),
    ],
)
def test_letterbox_is_pillows_resize_pasted_on_grey(shape, align, inner, corner):
    image, expected = noise(*shape, 3), Image.new("RGB", (32, 40), (114,) * 3)
    across_first = Image.fromarray(image).resize((inner[1], shape[0]), Image.BILINEAR)
    expected.paste(across_first.resize(inner[::-1], Image.BILINEAR), corner[::-1])
    assert_same(T.Letterbox((40, 32), align=align)(image), np.asarray(expected))


@pytest.mark.parametrize(
    ("step", "borders"),
    [(T.PadTo(20, fill=7), (1, 0)), (T.PadTo(multiple=8, fill=7), (5, 1)), (T.PadTo((26, 2), 5, 7), (11, 2))],
)
def test_pad_to_pads_on_the_right_and_below(step, borders):
    image = noise(19, 23)
    assert_same(step(image), np.pad(image, [(0, side) for side in borders], constant_values=7))


def test_quarter_turns_are_numpys_and_equally_likely():
    image = noise(5, 7, 3)
    turned = [np.rot90(image, turns).tobytes() for turns in range(4)]
    counts = np.bincount(
        [turned.index(T.RandomRotate90()(image, seed=seed).tobytes()) for seed in range(400)]
    )
    assert len(counts) == 4
    assert counts.min() > 70


def test_specs_follow_from_the_moves():
    ragged = fl.from_arrays({"image": [noise(5, 7, 3), noise(9, 4, 3)]})
    steps = [T.RandomRotate90(), T.Letterbox((8, 6)), T.PadTo(multiple=4), T.RandomRotate90()]
    shapes = [ragged.map(steps[: last + 1]).columns["image"].shape for last in range(4)]
    assert shapes == [(None, None, 3), (8, 6, 3), (8, 8, 3), (8, 8, 3)]
