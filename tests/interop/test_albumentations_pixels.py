"""Translated steps against Albumentations: its pixels for fixed parameters, and its distributions for drawn ones."""

import functools
import random
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage, stats
from support import noise, reference, shared
from support.painted import samples

import feedline as fl
from feedline import transforms as T
from feedline.batch.context import BatchContext
from feedline.ops.step import KeyAllocator

A, cv2 = reference("albumentations"), reference("cv2")
BORDERS = cv2.BORDER_CONSTANT, cv2.BORDER_REPLICATE, cv2.BORDER_REFLECT, cv2.BORDER_REFLECT_101
FILTERS = cv2.INTER_NEAREST, cv2.INTER_LINEAR, cv2.INTER_CUBIC, cv2.INTER_AREA, cv2.INTER_LANCZOS4
SIZES = (37, 53), (64, 48), (131, 90)


def make(name, *arguments, **keywords):
    with warnings.catch_warnings(action="ignore"):
        return getattr(A, name)(*arguments, **{"p": 1.0, **keywords})


def twice(value):
    return value, value


def picture(height, width, channels=3):
    """Smooth colours with sharp edges, grey, black and white."""
    image = np.kron(noise(height // 5 + 1, width // 5 + 1, channels), np.ones((5, 5, 1)))[:height, :width]
    image[: height // 2] = ndimage.uniform_filter(image, (7, 7, 1))[: height // 2]
    image[:, :6] = image[:, :6, :1]
    return (image * 1.4 - 50 + noise(height, width, channels) % 9).clip(0, 255).astype(np.uint8)


def translate(step):
    translated = T.from_albumentations(step)
    assert "A." not in repr(translated), "it stays in Python"
    return translated


def run_ours(step, image, mask):
    dataset = fl.from_arrays({"image": [image], "mask": [mask]}, layout="HWC").with_targets(
        mask=fl.targets.Mask()
    )
    (fused,), (unfused,) = (samples(dataset.map(translate(step)), fuse=fuse) for fuse in (True, False))
    np.testing.assert_allclose(fused["image"], unfused["image"], atol=1e-5)
    np.testing.assert_array_equal(fused["mask"], unfused["mask"])
    return fused["image"], fused["mask"]


def measure_levels(actual, expected):
    assert (np.atleast_3d(actual).shape, actual.dtype) == (np.atleast_3d(expected).shape, expected.dtype)
    return abs(np.atleast_3d(actual).astype(float) - np.atleast_3d(expected)) * (
        1 if actual.dtype == np.uint8 else 255
    )


def affine(**keywords):
    return make(
        "Affine",
        {"x": twice(0.81), "y": twice(1.13)},
        twice(0.07),
        None,
        twice(23.0),
        {"x": 7.0, "y": -4.0},
        **keywords,
    )


GEOMETRY = [
    *(make(name) for name in ("HorizontalFlip", "VerticalFlip", "Transpose")),
    *(
        make("Resize", *size, filter)
        for size in ((17, 24), (150, 101), (20, 120), (32, 24))
        for filter in FILTERS
    ),
    make("LongestMaxSize", 45),
    make("LongestMaxSize", max_size_hw=(50, 31)),
    make("SmallestMaxSize", 71),
    make("SmallestMaxSize", max_size_hw=(None, 31)),
    make("RandomScale", twice(-0.37)),
    make("Pad", (1, 2, 3, 4), 9, 8),
    *(make("PadIfNeeded", 100, 61, border_mode=border, fill=(1, 0, 1), fill_mask=4) for border in BORDERS),
    *(make("PadIfNeeded", None, None, 32, 7, side) for side in ("center", "top_right", "bottom_left")),
    make("CenterCrop", 30, 31),
    make("CenterCrop", 50, 61, pad_if_needed=True, fill_mask=3),
    make("Crop", 3, 5, 40, 33),
    make("Crop", 3, 5, 60, 70, pad_if_needed=True, pad_position="top_left"),
    *(affine(border_mode=border, fill=1, fill_mask=9) for border in BORDERS),
    affine(interpolation=cv2.INTER_AREA),
    *(make("Affine", twice(0.25), translate_px=twice(-3), border_mode=border) for border in BORDERS),
    make("ShiftScaleRotate", twice(0.1), twice(-0.2), twice(-70), border_mode=cv2.BORDER_REFLECT_101),
    make("Rotate", twice(180)),
    make("Rotate", twice(-31), fill=(1, 0, 1)),
    *(make("OpticalDistortion", twice(k), mode=mode) for k in (-0.3, 0.05) for mode in ("camera", "fisheye")),
    make("OpticalDistortion", twice(0.9), border_mode=cv2.BORDER_REFLECT),
    make("GridDistortion", 4, twice(0.21), normalized=False, border_mode=cv2.BORDER_REPLICATE),
]
ANY_CHANNELS = [
    make("RandomBrightnessContrast", twice(0.13), twice(-0.17)),
    make("RandomBrightnessContrast", twice(-0.2), twice(0.6)),
    *(make("RandomGamma", twice(gamma)) for gamma in (45, 130)),
    *(make(name, twice(side)) for name in ("Blur", "MedianBlur") for side in (3, 5, 7, 9)),
    *(make("GaussianBlur", twice(side), twice(1.7)) for side in (0, 3, 6)),
    *(
        make("MotionBlur", twice(9), False, twice(angle), twice(bias))
        for angle, bias in ((0, 0), (37, 0.4), (200, -1))
    ),
    make("Sharpen", twice(0.4), twice(0.7)),
    make("GaussNoise", twice(0), twice(-0.11)),
]
GREY_OR_RGB = [
    make("RandomBrightnessContrast", twice(0.3), twice(0.1), brightness_by_max=False),
    make("RGBShift", twice(-17), twice(8.5), twice(0.1)),
    make("HueSaturationValue", twice(0), twice(0), twice(-20)),
    *(
        make("ColorJitter", *map(twice, amounts))
        for amounts in ((1.3, 1, 1, 0), (1, 0.6, 1, 0), (1, 1, 1.7, 0), (1, 1, 1, -0.21))
    ),
]
RGB_ONLY = [
    *(make("HueSaturationValue", *map(twice, shifts)) for shifts in ((13.4, -25.5, 9), (-7, 40, -31.2))),
    make("ToGray"),
    make("ToGray", 1),
]
FIXED = [
    *((step, channels) for step in GEOMETRY + ANY_CHANNELS for channels in (1, 3, 4)),
    *((step, channels) for step in GREY_OR_RGB for channels in (1, 3)),
    *((step, 3) for step in RGB_ONLY),
    *((make("CLAHE", twice(limit), grid), 1) for limit, grid in ((1, (8, 8)), (3.3, (3, 5)), (40, (1, 1)))),
]


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
@pytest.mark.parametrize(("step", "channels"), FIXED, ids=lambda value: type(value).__name__)
def test_fixed_steps_are_within_a_level_with_equal_masks(step, channels, dtype):
    if channels != 3 and np.ndim(getattr(step, "fill", 0)):
        step = make(type(step).__name__, **step.get_transform_init_args() | {"fill": 1})
    if channels == 4 and isinstance(step, A.MedianBlur) and step.blur_limit[0] > 5:
        channels = 3  # OpenCV refuses more
    for size in SIZES:
        image, mask = picture(*size, channels), noise(*size, seed=1) % 7
        image = image if dtype == np.uint8 else image.astype(dtype) / 255
        expected = step(image=image, mask=mask)
        actual, actual_mask = run_ours(step, image, mask)
        assert measure_levels(actual, expected["image"]).max() <= 1.001
        assert actual_mask.shape == expected["mask"].shape
        # OpenCV's warps find their sources in float32, and so may take the other pixel at a tie.
        is_warp = hasattr(step, "rotate_method")
        assert (actual_mask != expected["mask"]).mean() <= (5e-4 if is_warp else 0)


@pytest.mark.parametrize(
    ("step", "worst", "share_over_one"),
    [
        (make("CLAHE", twice(3)), 6, 2e-4),
        (make("ImageCompression", "jpeg", twice(55)), 0, 0),
        (make("HueSaturationValue", twice(-11), twice(20), twice(9)), 1, 0),
        (make("Resize", 224, 224), 1, 0),
        (affine(), 1, 0),
    ],
)
def test_bounds_on_photos(step, worst, share_over_one):
    paths = sorted(shared("data/photos").rglob("*.jpg"))[::21]
    assert paths
    for path in paths:
        image = np.asarray(Image.open(path).convert("RGB"))
        levels = measure_levels(translate(step)(image), step(image=image)["image"])
        assert levels.max() <= worst
        assert (levels > 1).mean() <= share_over_one


def draws_of(op, seed):
    """The draws that a direct call gives the only step of a pipeline."""
    (step,) = op._bind(KeyAllocator())
    return BatchContext.for_direct_call(seed).draws(step.id.key)


@pytest.mark.parametrize("keep_size", [True, False])
def test_perspective_with_the_same_corners(keep_size):
    step, image = make("Perspective", twice(0.1), keep_size), picture(61, 83)
    for seed in range(5):
        draws = draws_of(op := translate(step), seed)
        normals = (draws.uniform(), np.array([draws.normal()[0] for _ in range(8)]).reshape(2, 4).T)[1]
        step.set_random_state(
            SimpleNamespace(normal=lambda _, scale, __, n=normals: n * scale), random.Random()
        )
        assert measure_levels(op(image, seed=seed), step(image=image)["image"]).max() <= 1


@pytest.mark.parametrize("normalized", [True, False])
def test_grid_with_the_same_steps(normalized):
    step = make("GridDistortion", normalized=normalized)
    for seed, size in enumerate([(61, 83), (60, 85), (64, 64)]):
        image, draws = picture(*size), draws_of(op := translate(step), seed)
        stretches = iter(np.array([draws.uniform(-0.3, 0.3)[0] for _ in range(12)]).reshape(6, 2).T.ravel())
        step.set_random_state(None, SimpleNamespace(uniform=lambda *_, drawn=stretches: next(drawn)))
        assert measure_levels(op(image, seed=seed), step(image=image, force_apply=True)["image"]).max() <= 1


def test_colour_jitter_in_any_order():
    step, image = make("ColorJitter", twice(1.15), twice(0.85), twice(1.2), twice(0.1)), picture(61, 83)
    for seed in range(6):
        draws = draws_of(op := translate(step), seed)
        order = np.argsort(np.argsort([draws.uniform()[0] for _ in range(4)]))
        assert measure_levels(op(image, seed=seed), step.apply(image, 1.15, 0.85, 1.2, 0.1, order)).max() <= 2


@functools.cache
def coordinates():
    """A float image that holds each pixel's x and y, so that a result shows where its pixels came from."""
    y, x = np.mgrid[:60, :90].astype(np.float32)
    return np.dstack([x / 90, y / 60, np.ones_like(x)])


def describe(image):
    """Numbers that tell one distribution of results from another."""
    image, (height, width) = image.astype(float), image.shape[:2]
    spots = [(0, width - 1), (height // 2, width // 2), (height - 1, width // 3), (height // 4, width - 1)]
    roughness = (abs(np.diff(image, axis=axis)).mean() for axis in (0, 1))
    return [
        height,
        width,
        image.mean(),
        image.std(),
        *roughness,
        *(value for spot in spots for value in image[spot]),
    ]


EDGE = {"border_mode": cv2.BORDER_REPLICATE}
MOVING = [
    make("RandomRotate90", p=0.6),
    make("D4", p=0.8),
    make("LongestMaxSize", [30, 40, 77]),
    make("RandomScale", 0.4),
    make("PadIfNeeded", 70, 99, position="random"),
    make("RandomCrop", 70, 40, pad_if_needed=True),
    make("RandomResizedCrop", (20, 30)),
    make("RandomSizedCrop", (20, 80), (20, 30), 1.4),
    make("Affine", (0.5, 1.2), (-0.1, 0.3), None, (-10, 40), (-20, 5), **EDGE),
    make("Affine", (0.5, 3), None, (-3, 8), keep_ratio=True, balanced_scale=True, p=0.7, **EDGE),
    make("ShiftScaleRotate", **EDGE),
    make("Perspective", (0.05, 0.3)),
    make("ElasticTransform", 60, 12, **EDGE),
    make("ElasticTransform", 120, 50, **EDGE),
    make("ElasticTransform", 20, 2, same_dxdy=True, noise_distribution="uniform", **EDGE),
    make("ElasticTransform", 60, 50, approximate=True, **EDGE),
    make("GridDistortion", **EDGE),
    make("OpticalDistortion", 0.4, **EDGE),
    make("CoarseDropout", (1, 9)),
    make("CoarseDropout", (2, 3), (5, 70), (9, 30)),
    A.OneOf([make("HorizontalFlip", p=0.1), make("VerticalFlip", p=0.4), make("NoOp", p=0.2)], p=0.7),
    A.OneOrOther(make("HorizontalFlip", p=0), make("Transpose", p=0.1), p=0.3),
    A.SomeOf([make("HorizontalFlip", p=0.6), make("Transpose"), make("Pad", 3), make("NoOp")], 2, p=0.8),
    A.SomeOf([make("Pad", (3, 0)), make("Pad", (0, 2), p=0.5)], 3, replace=True),
    A.Compose([A.Sequential([make("Pad", 1), make("VerticalFlip", p=0.5)], p=0.4)], p=0.8),
]
COLOURING = [
    *(make(name) for name in ("RandomBrightnessContrast", "RandomGamma", "HueSaturationValue", "RGBShift")),
    *(make(name) for name in ("ColorJitter", "Blur", "MotionBlur", "MedianBlur", "Sharpen", "GaussNoise")),
    make("GaussianBlur"),
    make("GaussianBlur", (3, 7)),
    make("GaussNoise", (0, 0.1), (-0.2, 0.1), per_channel=False),
    make("ImageCompression", "jpeg", (5, 9)),
    make("ToGray", p=0.3),
]


@pytest.mark.parametrize("step", MOVING + COLOURING, ids=lambda step: type(step).__name__)
def test_random_steps_have_its_distributions(step):
    image, count = picture(40, 50) if any(step is each for each in COLOURING) else coordinates(), 600
    step.set_random_state(np.random.default_rng(0), random.Random(0))
    theirs = np.array([describe(step(image=image)["image"]) for _ in range(count)])
    dataset = fl.from_arrays({"image": [image]}).select([0] * count).map(translate(step))
    ours = np.array([describe(sample["image"]) for sample in samples(dataset, 100)])
    assert theirs.std(axis=0).max() > 0
    # Rounding may move an outcome that many samples share, so each side is blurred by a little more than that.
    blur = 0.3 if image.dtype == np.uint8 else 1e-4
    ours, theirs = (side + np.random.default_rng(1).normal(0, blur, side.shape) for side in (ours, theirs))
    assert stats.ks_2samp(ours, theirs, method="asymp").pvalue.min() > 1e-4
