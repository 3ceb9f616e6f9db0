"""Geometry, blur and statistics on every dtype and any number of channels."""

import platform

import numpy as np
import pytest
from PIL import Image
from support import assert_same, joined, noise
from support.augmenting import gap, many, on_pil, on_tensor, theirs

import feedline as fl
from feedline import transforms as T

BLENDED = ["uint16", "int16", ">u2", "uint32", "float16", "float32", "float64"]
TURN = {"degrees": (20, 20), "scale": (0.7, 0.7), "shear": (10, 10, -5, -5), "center": (10, 20)}
COPYING = [
    T.Resize((19, 70), "nearest"),
    T.RandomResizedCrop(17, interpolation="nearest"),
    T.RandomRotation(50, fill=1),
    T.RandomRotation(50, expand=True, fill=1),
    T.RandomAffine(0, (0.3, 0.3), shear=30, fill=1),
    T.RandomAffine(0, scale=(0.5, 2), fill=1),
    T.RandomPerspective(0.8, interpolation="nearest", fill=1),
    T.ElasticTransform(60, 2, "nearest", fill=1),
    T.Pad((1, 2, 3, 4), fill=1),
    T.RandomCrop(30, 9, padding_mode="reflect"),
    T.RandomHorizontalFlip(),
    T.RandomVerticalFlip(),
    T.Compose([T.CenterCrop(21), T.RandomRotate90()]),
    T.RandomRotate90(),
]


def random_values(dtype, *shape):
    """Over most of the dtype's range, and for floats from -2 to 2."""
    random = np.random.default_rng(0)
    if np.dtype(dtype).kind == "f":
        return random.uniform(-2, 2, shape).astype(dtype)
    return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, endpoint=True).astype(dtype)


def by_plane(function, image):
    return np.dstack([function(np.ascontiguousarray(plane)) for plane in np.moveaxis(image, 2, 0)])


def load_padded(op, images, layout="HWC"):
    dataset = fl.from_arrays({"image": images}, layout=layout).map([op, T.PadTo(100, fill=1)])
    return joined(fl.Loader(dataset, len(images), seed=3, workers=0))["image"]


@pytest.mark.parametrize("op", COPYING, ids=repr)
@pytest.mark.parametrize(
    ("dtype", "channels"), [("int64", 1), ("bool", 2), ("float16", 5), ("float32", 3), ("uint8", 4)]
)
def test_copying_keeps_every_value_and_picks_the_pixel_of_uint8(op, dtype, channels):
    levels = noise(6, 37, 53, 1)
    table = np.random.default_rng(0).bytes(256 * channels * np.dtype(dtype).itemsize)
    table = np.frombuffer(table, dtype).reshape(256, channels).copy()  # any bits, and so also NaNs
    table = table.view(np.uint8) > 127 if dtype == "bool" else table
    table[1] = 1
    images, expected = table[levels[..., 0]], table[load_padded(op, levels)[..., 0]]
    assert load_padded(op, images).tobytes() == expected.tobytes()
    planar = load_padded(op, images.transpose(0, 3, 1, 2).copy(), "CHW")
    assert planar.transpose(0, 2, 3, 1).tobytes() == expected.tobytes()


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "lanczos"])
@pytest.mark.parametrize("size", [(16, 21), (50, 41), (37, 9), (1, 200)])
@pytest.mark.parametrize("dtype", ["uint16", "float32"])
def test_resizing_is_pillows(dtype, size, interpolation):
    def resize(plane):
        filter = Image.Resampling[interpolation.upper()]
        return np.asarray(Image.fromarray(plane).resize((size[1], 37), filter).resize(size[::-1], filter))

    image = random_values(dtype, 37, 53, 5)
    image = image // 3 + 20_000 if dtype == "uint16" else image  # Pillow does not clip what overshoots
    # On ARM, Pillow's compiler fuses a multiply and an add, which moves ties.
    pillow_fuses = platform.machine().lower() in ("aarch64", "arm64")
    allowed = 1e-6 if dtype == "float32" else int(pillow_fuses)
    assert gap(T.Resize(size, interpolation)(image), by_plane(resize, image)).max() <= allowed


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_warps_are_pillows(interpolation):
    image, fills = random_values("float32", 37, 53, 5), (1, 2, 3, 4, 5)
    expected = [
        on_pil(
            theirs("RandomAffine", **TURN, interpolation=interpolation, fill=fill), image[..., band].copy()
        )
        for band, fill in enumerate(fills)
    ]
    ours = T.RandomAffine(**TURN, interpolation=interpolation, fill=fills)(image)
    assert gap(ours, np.dstack(expected)).max() < 1e-5


def test_blur_is_torchvisions():
    image = random_values("float32", 37, 53, 5)
    expected = on_tensor(theirs("GaussianBlur", (9, 5), 1.7), image.transpose(2, 0, 1)).transpose(1, 2, 0)
    assert gap(T.GaussianBlur((9, 5), 1.7)(image), expected).max() < 1e-5


@pytest.mark.parametrize("dtype", BLENDED)
@pytest.mark.parametrize(
    "op",
    [
        T.Resize((37, 80), "bicubic"),
        T.RandomPerspective(0.5, 1, "bicubic", fill=7),
        T.GaussianBlur(5),
    ],
    ids=repr,
)
def test_blending_rounds_and_clips_what_float64_gives(op, dtype):
    image = random_values(dtype, 37, 53, 2)
    ours, exact = op(image, seed=1), op(image.astype(np.float64), seed=1)
    assert ours.dtype.name == image.dtype.name
    if image.dtype.kind == "f":
        np.testing.assert_allclose(ours, exact, atol=4 * np.finfo(dtype).eps)
    else:  # 16 bits are blurred in float32
        assert np.abs(ours - exact.clip(np.iinfo(dtype).min, np.iinfo(dtype).max)).max() < 0.53


@pytest.mark.parametrize("channels", [2, 4, 7])
def test_further_channels_of_uint8_are_treated_as_grey_is(channels):
    image, fills = noise(37, 53, channels), tuple(range(10, 10 + channels))
    for make in (lambda fill: T.RandomRotation(40, "bicubic", fill=fill), lambda _: T.GaussianBlur(7)):
        planes = [make(fill)(image[..., band], seed=2) for band, fill in enumerate(fills)]
        assert_same(make(fills)(image, seed=2), np.dstack(planes))
    assert many(T.RandomRotation(40, "bicubic", fill=fills), image, 3).shape == (3, *image.shape)


@pytest.mark.parametrize("dtype", ["bool", "int64", "uint64"])
@pytest.mark.parametrize(
    "op", [T.Resize(5), T.RandomRotation(5, "bilinear"), T.ElasticTransform(), T.GaussianBlur(3)], ids=repr
)
def test_class_numbers_are_not_blended(op, dtype):
    with pytest.raises(fl.DataError, match="integers of up to 32 bits.*Cast it"):
        op(np.ones((8, 9), dtype))


def test_a_fill_must_suit_the_image():
    with pytest.raises(fl.DataError, match="fill has 3 values"):
        T.ElasticTransform(fill=(1, 2, 3))(random_values("uint16", 8, 9, 5))
    with pytest.raises(fl.DataError, match="cannot be stored in uint16"):
        T.RandomRotation(5, fill=-1)(random_values("uint16", 8, 9, 5))


@pytest.mark.parametrize("layout", ["HWC", "CHW"])
@pytest.mark.parametrize("dtype", ["uint16", "int16", "int32", "float32", "float64"])
def test_stats_are_what_normalize_needs(dtype, layout):
    images = random_values(dtype, 5, 9, 11, 13)
    stored = images if layout == "HWC" else images.transpose(0, 3, 1, 2).copy()
    dataset = fl.from_arrays({"image": stored}, layout=layout)
    stats = fl.stats(dataset)
    np.testing.assert_allclose(stats["mean"], images.mean(axis=(0, 1, 2), dtype=np.float64))
    np.testing.assert_allclose(stats["std"], images.std(axis=(0, 1, 2), dtype=np.float64))
    normalised = dataset.map([T.Normalize(stats["mean"], stats["std"]), T.ToTensor()]).arrays()["image"]
    expected = (images - np.array(stats["mean"])) / stats["std"]
    np.testing.assert_allclose(normalised, expected.transpose(0, 3, 1, 2), atol=1e-5)
