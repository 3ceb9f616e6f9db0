"""Resize, RandomResizedCrop, FiveCrop and TenCrop against Pillow and torchvision."""

import numpy as np
import pytest
from PIL import Image
from support import assert_same, joined, noise, reference, shared
from support.augmenting import assert_alike, gap, many, on_pil, on_tensor, theirs

import feedline as fl
from feedline import transforms as T

FILTERS = ["nearest", "bilinear", "bicubic", "lanczos"]
RGB = noise(37, 53, 3)


def across_then_down(image, height, width, interpolation):
    """Pillow's two passes, in the order that it kept to until version 13."""
    image, method = Image.fromarray(image), Image.Resampling[interpolation.upper()]
    return np.asarray(image.resize((width, image.height), method).resize((width, height), method))


@pytest.mark.parametrize("interpolation", FILTERS)
@pytest.mark.parametrize(("size", "every"), [((97, 131), 1), ((101, 499), 5), ((601, 223), 10)])
def test_photographs_have_pillows_pixels(size, every, interpolation):
    paths = sorted(shared("data/photos").glob("*/*.jpg"))[::every]
    images = joined(fl.Loader(fl.image_files(paths).map(T.Resize(size, interpolation)), 16))["image"]
    expected = []
    for image, path in zip(images, paths, strict=True):
        with Image.open(path) as photo:
            assert_same(image, across_then_down(np.asarray(photo), *size, interpolation))
            expected.append(photo.resize(size[::-1], Image.Resampling[interpolation.upper()]))
    gaps = gap(images, np.stack(expected))
    assert gaps.max() <= {"nearest": 0, "bilinear": 1}.get(interpolation, 255)
    assert gaps.mean() < 0.3


@pytest.mark.parametrize("interpolation", FILTERS)
@pytest.mark.parametrize(
    "arguments",
    [
        *({"size": size} for size in [1, 16, [20], 37, 80, (37, 9), (5, 53), (1, 200)]),
        {"size": 30, "max_size": 31},
        {"size": 30, "max_size": 99},
    ],
    ids=str,
)
def test_resize(arguments, interpolation):
    op = T.Resize(**arguments, interpolation=interpolation)
    for image in (RGB, RGB.transpose(1, 0, 2), RGB[..., 0], RGB[:2, :1]):
        height, width = on_pil(theirs("Resize", **arguments), image).shape[:2]
        expected = across_then_down(image, height, width, interpolation)
        assert_same(op(image), expected)
        assert_same(many(op, image, 2)[1], expected)


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
@pytest.mark.parametrize("size", [16, (50, 41)])
def test_floats_are_resized_as_torchvisions_tensors(size, interpolation):
    image = noise(3, 37, 53).astype(np.float32) / 64 - 2
    expected = on_tensor(theirs("Resize", size, interpolation=interpolation), image)
    # torch works out its weights in float32, and Pillow in float64.
    np.testing.assert_allclose(T.Resize(size, interpolation)(image), expected, atol=5e-5, strict=True)


def test_four_channels_are_resized_apart():
    image = noise(37, 53, 4)
    expected = np.dstack([on_pil(theirs("Resize", 16), image[..., channel]) for channel in range(4)])
    assert_same(T.Resize(16)(image), expected)
    assert_same(many(T.Resize(16), image, 2)[1], expected)


def test_a_mask_of_class_numbers_needs_nearest():
    mask = RGB[..., 0].astype(np.int64) << 40
    expected = on_pil(theirs("Resize", 16, interpolation="nearest"), RGB[..., 0])
    assert_same(T.Resize(16, "nearest")(mask), expected.astype(np.int64) << 40)
    with pytest.raises(fl.DataError, match='interpolation="nearest"'):
        T.Resize(16)(mask)


@pytest.mark.parametrize("fuse", [True, False])
def test_a_sliver_cannot_become_gigantic(fuse):
    dataset = fl.from_arrays({"image": [RGB, noise(1, 9000, 3)]}).map([T.Resize(256), T.CenterCrop(224)])
    with pytest.raises(fl.DataError, match=r"sample 1\b.*max_size"):
        fl.Loader(dataset, 2, workers=0, fuse=fuse).peek()


def draw_boxes(height, width, **arguments):
    """Top, left, height and width, read from a picture of each pixel's own place."""
    coords = np.dstack(np.indices((height, width), np.uint8))
    crops = many(T.RandomResizedCrop(max(height, width), interpolation="nearest", **arguments), coords, 2000)
    first, last = crops[:, 0, 0].astype(int), crops[:, -1, -1].astype(int)
    return np.hstack([first, last - first + 1])


@pytest.mark.parametrize(
    ("height", "width", "arguments"),
    [
        (37, 53, {}),
        (53, 37, {"scale": (0.5, 0.9), "ratio": (0.3, 2)}),
        (9, 60, {}),
        (60, 9, {"scale": (0.9, 1.0)}),
        (20, 21, {"scale": (2, 3)}),
    ],
)
def test_random_resized_crop_draws_as_torchvision_does(height, width, arguments):
    torch, crop = reference("torch"), theirs("RandomResizedCrop", 8, **arguments)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        image = torch.empty(1, height, width)
        expected = np.array([crop.get_params(image, crop.scale, crop.ratio) for _ in range(2000)])
    assert_alike(draw_boxes(height, width, **arguments), expected)


@pytest.mark.parametrize("interpolation", FILTERS)
def test_random_resized_crop_resizes_its_box_alone(interpolation):
    crops = many(T.RandomResizedCrop((19, 26), interpolation=interpolation), RGB, 30)
    for crop, (top, left, height, width) in zip(crops, draw_boxes(37, 53), strict=False):
        assert_same(
            crop, across_then_down(RGB[top : top + height, left : left + width], 19, 26, interpolation)
        )


@pytest.mark.parametrize("size", [8, (10, 7), (37, 53)])
@pytest.mark.parametrize(("name", "more"), [("FiveCrop", ()), ("TenCrop", ()), ("TenCrop", (True,))])
def test_fixed_crops(name, more, size):
    expected = tuple(map(np.asarray, theirs(name, size, *more)(Image.fromarray(RGB))))
    op = getattr(T, name)(size, *more)
    assert_same(op(RGB), expected)
    assert_same(op(RGB.transpose(2, 0, 1)), tuple(crop.transpose(2, 0, 1) for crop in expected))


def test_fixed_crops_are_columns_that_later_steps_take_in_turn():
    dataset, names = fl.from_arrays({"image": RGB[None]}), list("abcde")
    batch = joined(fl.Loader(dataset.map([T.FiveCrop(8), T.PILToTensor()], output_columns=names), 1))
    assert_same(batch["d"][0], RGB[-8:, -8:].transpose(2, 0, 1))
    with pytest.raises(fl.DataError, match="output_columns"):
        dataset.map(T.FiveCrop(8))
    with pytest.raises(fl.DataError, match="too small for 40x40"):
        dataset.map(T.TenCrop(40))


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("RandomResize", (9, 40)),
        ("RandomShortestSize", ([11, 20, 33], 45)),
        ("ScaleJitter", ((30, 50), (0.5, 2))),
        ("RandomZoomOut", (0, (1.5, 3), 0.7)),
    ],
)
def test_random_sizes_are_distributed_as_torchvisions(name, arguments):
    torch, v2 = reference("torch"), reference("torchvision.transforms.v2")
    image, ours, theirs = (
        np.ones((3, 19, 31), np.uint8),
        getattr(T, name)(*arguments),
        getattr(v2, name)(*arguments),
    )

    def describe(result):
        return [*result.shape[1:], *np.argwhere(np.asarray(result[0]))[0]]

    torch.manual_seed(0)
    got = np.array([describe(ours(image, seed=seed)) for seed in range(800)])
    expected = np.array([describe(theirs(torch.from_numpy(image))) for _ in range(800)])
    for our_values, their_values in zip(got.T, expected.T, strict=True):
        levels = np.arange(their_values.max() + 2)[:, None]
        assert np.abs((our_values < levels).mean(axis=1) - (their_values < levels).mean(axis=1)).max() < 0.09
