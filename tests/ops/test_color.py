"""Colour transforms against Pillow and torchvision: their pixels, their draws and their errors."""

import colorsys

import numpy as np
import pytest
from support import assert_same, noise, reference
from support.augmenting import (
    IMAGES,
    assert_alike,
    gap,
    many,
    many_of_theirs,
    on_pil,
    on_tensor,
    scene,
    theirs,
)

import feedline as fl
from feedline import transforms as T

pytestmark = pytest.mark.usefixtures("truncating_pillow")
ALWAYS = {"p": 1}
FOR_FLOATS = [
    *(
        ("ColorJitter", (), {name: (f, f)})
        for name in ("brightness", "contrast", "saturation")
        for f in (0, 0.37, 1.9)
    ),
    *(("ColorJitter", (), {"hue": (turn, turn)}) for turn in (-0.5, -0.21, 0.001, 0.1)),
    *((name, (), ALWAYS) for name in ("RandomGrayscale", "RandomInvert", "RandomAutocontrast")),
    *(("RandomAdjustSharpness", (factor,), ALWAYS) for factor in (0, 0.6, 2.3)),
]
FOR_BYTES = [
    *(("RandomPosterize", (bits,), ALWAYS) for bits in (1, 3, 8)),
    *(("RandomSolarize", (threshold,), ALWAYS) for threshold in (0, 100, 100.5, 255, 256)),
    ("RandomEqualize", (), ALWAYS),
    ("ColorJitter", (), {}),
]


@pytest.mark.parametrize(("name", "arguments", "keywords"), FOR_FLOATS + FOR_BYTES, ids=str)
def test_pixels_are_pillows(name, arguments, keywords):
    # Equal on x86. A Pillow built for ARM may fuse a multiply and an add, which can move a blend by a level.
    tolerance = 1 if name in ("ColorJitter", "RandomAdjustSharpness") else 0
    for image in [*IMAGES.values(), noise(1, 1, 3), noise(2, 9, 3), noise(9, 1, 3)]:
        expected = on_pil(theirs(name, *arguments, **keywords), image)
        wrong = gap(getattr(T, name)(*arguments, **keywords)(image), expected)
        assert wrong.max() <= tolerance
        assert wrong.size < 100 or wrong.mean() < 0.02


def test_hue_is_pillows_all_over_the_color_cube():
    colors = np.arange(0, 1 << 24, 17, dtype="<u4")[: 900 * 1096].view(np.uint8).reshape(900, -1, 4)[..., :3]
    expected = on_pil(theirs("ColorJitter", hue=(0.13, 0.13)), colors)
    assert_same(T.ColorJitter(hue=(0.13, 0.13))(colors), expected)


@pytest.mark.parametrize("channels", [1, 3])
def test_grayscale_is_pillows(channels):
    for image in IMAGES.values():
        expected = np.atleast_3d(on_pil(theirs("Grayscale", channels), image))
        assert_same(np.atleast_3d(T.Grayscale(channels)(image)), expected)
        planar = np.atleast_3d(image).transpose(2, 0, 1).copy()
        assert_same(T.Grayscale(channels)(planar), expected.transpose(2, 0, 1))


@pytest.mark.parametrize(("size", "sigma"), [(23, 2.0), (23, 0.1), (23, 9.0), ((3, 9), 1.3), (1, 1.0)])
def test_blur_is_torchvisions(size, sigma):
    # Both round a float32 sum, but ours is taken in two passes and leaves out weights under 2e-5.
    for image in IMAGES.values():
        wrong = gap(T.GaussianBlur(size, sigma)(image), on_pil(theirs("GaussianBlur", size, sigma), image))
        assert wrong.max() <= 1
        assert wrong.mean() < 0.01


@pytest.mark.parametrize(
    ("name", "arguments", "keywords"),
    [
        *FOR_FLOATS,
        ("RandomSolarize", (0.4,), ALWAYS),
        ("GaussianBlur", ((7, 3), 1.4), {}),
        ("Grayscale", (), {}),
    ],
    ids=str,
)
def test_floats_are_as_torchvisions_tensors(name, arguments, keywords):
    for image in map(T.ToTensor(), IMAGES.values()):
        expected = on_tensor(theirs(name, *arguments, **keywords), image)
        assert gap(getattr(T, name)(*arguments, **keywords)(image), expected).max() < 1e-5


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("ColorJitter", (1.5,)),
        ("ColorJitter", (0, (0.2, 0.9))),
        ("ColorJitter", (0, 0, 0.5)),
        ("ColorJitter", (0, 0, 0, 0.2)),
        ("ColorJitter", (0.8, 0.8, 0.8, 0.2)),
        ("ColorJitter", ((3, 3), (0.2, 0.2), (2, 2), (0.3, 0.3))),  # only the order varies
        ("RandomGrayscale", ()),
        ("RandomInvert", ()),
        ("RandomPosterize", (2, 0.8)),
        ("RandomSolarize", (60,)),
        ("RandomAutocontrast", ()),
        ("RandomEqualize", ()),
        ("RandomAdjustSharpness", (4,)),
        ("GaussianBlur", (5,)),
    ],
    ids=str,
)
def test_draws_are_distributed_as_torchvisions(name, arguments):
    image = scene(17, 19)
    ours = many(getattr(T, name)(*arguments), image, 5000)
    expected = many_of_theirs(theirs(name, *arguments), image, 600)
    assert_alike(*(results[:, 3::6, 4::7].reshape(len(results), -1) for results in (ours, expected)))


@pytest.mark.parametrize(
    ("op", "image", "message"),
    [
        (T.ColorJitter(0.4), noise(8, 8, 4), "grey or RGB images, not uint8 8x8x4"),
        (T.Grayscale(), noise(8, 8, 2), "grey or RGB"),
        (T.RandomInvert(), noise(8, 8, 3).astype(np.int64), "uint8 pixels or floats, not int64"),
        (T.RandomEqualize(), np.zeros((3, 8, 8), np.float32), "before T.ToTensor"),
        (T.RandomInvert(1), np.full((3, 8, 8), -1.5, np.float32), "before T.Normalize"),
        (T.RandomSolarize(128), np.zeros((3, 8, 8), np.float32), "Divide it by 255"),
        (T.RandomSolarize(0.5), noise(8, 8, 3), "Multiply it by 255"),
        (T.GaussianBlur(23), noise(11, 40, 3), "kernel_size under twice"),
        (T.RandomInvert(), b"\xff\xd8", "T.Decode"),
        (T.RandomInvert(), noise(8), "two or three axes"),
        (T.RandomInvert(), noise(2, 70_000), "Resize it first"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_input_that_cannot_be_taken_is_refused(op, image, message):
    with pytest.raises(fl.DataError, match=message):
        op(image)


@pytest.mark.parametrize(
    ("build", "error"),
    [
        (lambda: T.ColorJitter(-0.1), ValueError),
        (lambda: T.ColorJitter((1.2, 0.8)), ValueError),
        (lambda: T.ColorJitter(hue=0.6), ValueError),
        (lambda: T.ColorJitter(hue=float("nan")), ValueError),
        (lambda: T.ColorJitter("0.4"), TypeError),
        (lambda: T.RandomPosterize(9), ValueError),
        (lambda: T.RandomPosterize(True), TypeError),
        (lambda: T.GaussianBlur(4), ValueError),
        (lambda: T.GaussianBlur(3, 0), ValueError),
        (lambda: T.Grayscale(2), ValueError),
        (lambda: T.Grayscale(True), TypeError),
    ],
)
def test_bad_arguments_are_refused(build, error):
    with pytest.raises(error, match="must be"):
        build()


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"p": 0.8, "hue": (-0.3, 0.1), "brightness": (0.2, 2)},
        # Only the place of contrast and the order of the channels vary.
        {"p": 1, "brightness": (1, 1), "contrast": (4, 4), "saturation": (3, 3), "hue": (0.2, 0.2)},
    ],
    ids=str,
)
def test_photometric_distortion_is_distributed_as_torchvisions(arguments):
    image, their_op = (
        scene(17, 19),
        reference("torchvision.transforms.v2").RandomPhotometricDistort(**arguments),
    )
    ours, expected = (
        many(T.RandomPhotometricDistort(**arguments), image, 5000),
        many_of_theirs(their_op, image, 600),
    )
    assert_alike(*(results[:, 3::6, 4::7].reshape(len(results), -1) for results in (ours, expected)))
    if arguments.get("p") == 1:
        assert {result.tobytes() for result in ours} == {result.tobytes() for result in expected}


def test_photometric_distortion_fuses_and_does_the_same_to_floats():
    op, images = T.RandomPhotometricDistort(), fl.from_arrays({"image": np.stack([scene()] * 40)})
    loader = fl.Loader(images.map([op, T.RandomInvert()]), 40)
    assert "fused: RandomPhotometricDistort() > RandomInvert()" in loader.explain()
    for seed in range(30):
        floats = op(scene() / np.float32(255), seed=seed)
        assert np.abs(floats * 255 - op(scene(), seed=seed)).mean() < 3  # uint8 is cut at each of four edits


def test_hsv_jitter_is_one_turn_and_two_gains_for_each_image():
    """The first pixel shows what was drawn, and colorsys what the others must become."""
    images = noise(40, 5, 23, 3)
    images[:, 0, 0] = 170, 140, 85
    dataset = fl.from_arrays({"image": images}).map(T.RandomHSV(0.5, 0.7, 0.4))
    drawn = []
    for image, jittered in zip(images, fl.Loader(dataset, 40, seed=0).peek()["image"], strict=True):
        hsv = np.array([colorsys.rgb_to_hsv(*pixel) for pixel in image.reshape(-1, 3) / 255])
        after = np.array(colorsys.rgb_to_hsv(*jittered[0, 0] / 255))
        drawn.append([(after[0] - hsv[0, 0] + 0.5) % 1 - 0.5, *after[1:] / hsv[0, 1:]])
        hsv = np.column_stack([(hsv[:, 0] + drawn[-1][0]) % 1, (hsv[:, 1:] * drawn[-1][1:]).clip(0, 1)])
        expected = 255 * np.array([colorsys.hsv_to_rgb(*pixel) for pixel in hsv])
        assert abs(jittered.reshape(-1, 3) - expected).max() < 5
    np.testing.assert_allclose(
        [np.min(drawn, 0), np.max(drawn, 0)], [(-0.5, 0.3, 0.6), (0.5, 1.7, 1.4)], atol=0.12
    )
    assert_same(T.RandomHSV(0, 0, 0)(images[0]), images[0])
