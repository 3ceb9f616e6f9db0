"""Rotations, affine maps and changes of perspective against Pillow and torchvision."""

import numpy as np
import pytest
from support import assert_same, noise
from support.augmenting import (
    IMAGES,
    assert_alike,
    gap,
    many,
    many_of_theirs,
    on_pil,
    scene,
    theirs,
    torchvision,
)

import feedline as fl
from feedline import transforms as T
from feedline.batch.context import Draws

FILTERS = ["nearest", "bilinear", "bicubic"]
FIXED = [
    *(("RandomRotation", {"degrees": (angle, angle), "fill": 77}) for angle in (0, 30, -45, 90, 180, 400.5)),
    *(("RandomRotation", {"degrees": (angle, angle), "expand": True}) for angle in (33, 90, 180, -90)),
    ("RandomRotation", {"degrees": (20, 20), "center": (3, 7), "expand": True}),
    ("RandomAffine", {"degrees": 0, "scale": (1.2, 1.2)}),
    ("RandomAffine", {"degrees": 0, "shear": (25, 25), "fill": 255}),
    (
        "RandomAffine",
        {"degrees": (20, 20), "scale": (0.7, 0.7), "shear": (10, 10, -5, -5), "center": (10, 20)},
    ),
]


@pytest.mark.parametrize("interpolation", FILTERS)
@pytest.mark.parametrize(("name", "keywords"), FIXED, ids=str)
def test_pixels_are_pillows(name, keywords, interpolation):
    # Pillow interpolates in float64 and we in float32. Both round down, so whole numbers fall either way.
    keywords = {**keywords, "interpolation": interpolation}
    for image in [*IMAGES.values(), noise(1, 1, 3), noise(3, 2, 3)]:
        wrong = gap(getattr(T, name)(**keywords)(image), on_pil(theirs(name, **keywords), image))
        assert wrong.max() <= (interpolation != "nearest")
        assert wrong.size < 100 or wrong.mean() < 0.1


@pytest.mark.parametrize("interpolation", FILTERS)
@pytest.mark.parametrize(("name", "keywords"), FIXED[1::3], ids=str)
def test_floats_are_as_pillows(name, keywords, interpolation):
    keywords, image = {**keywords, "interpolation": interpolation}, IMAGES["grey"].astype(np.float32)
    wrong = gap(getattr(T, name)(**keywords)(image), on_pil(theirs(name, **keywords), image))
    assert wrong.max() <= (0 if interpolation == "nearest" else 1e-3)


@pytest.mark.parametrize("interpolation", FILTERS)
def test_perspective_is_pillows(interpolation):
    images, fill = np.stack([scene(seed=seed) for seed in range(12)]), (1, 20, 250)
    op, spec = T.RandomPerspective(0.9, 1, interpolation, fill), fl.Spec(np.uint8, images.shape[1:], "HWC")
    drawn = op.draw(Draws(5, np.arange(12)), spec)
    corners = np.array([(0, 0), (52, 0), (52, 36), (0, 36)])
    mode = torchvision().InterpolationMode(interpolation)
    for image, result, matrix in zip(images, op.apply(images, drawn, spec), drawn[0].matrices, strict=True):
        moved = np.linalg.solve(np.append(matrix, 1).reshape(3, 3), np.vstack([corners.T, np.ones(4)]))
        ends = np.rint(moved[:2] / moved[2]).T.tolist()
        expected = on_pil(
            lambda pil, ends=ends: torchvision().functional.perspective(
                pil, corners.tolist(), ends, mode, fill
            ),
            image,
        )
        assert (gap(result, expected) > (interpolation != "nearest")).mean() < 0.002  # ties, again


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("RandomRotation", (60,)),
        ("RandomRotation", ((10, 50),)),
        ("RandomAffine", (0, (0.1, 0.3))),
        ("RandomAffine", (0, None, (0.5, 2))),
        ("RandomAffine", (0, None, None, 30)),
        ("RandomAffine", ((0, 20), (0.2, 0.1), (0.8, 1.1), (0, 10, -30, 5))),
        ("RandomPerspective", ()),
        ("RandomPerspective", (0.9, 1)),
    ],
    ids=str,
)
def test_draws_are_distributed_as_torchvisions(name, arguments):
    """Each pixel holds its own place, so the result shows where it was read."""
    y, x = np.mgrid[:21, :31]
    coords = np.dstack([8 * x + 8, 11 * y + 8, np.full_like(x, 255)]).astype(np.uint8)
    ours = many(getattr(T, name)(*arguments), coords, 4000)
    expected = many_of_theirs(theirs(name, *arguments), coords, 600)
    assert_alike(
        *((results[:, 3::7, 4::11].reshape(len(results), -1) + 2.0) // 4 for results in (ours, expected))
    )


def test_each_image_expands_to_its_own_size():
    turned = fl.from_arrays({"image": noise(6, 20, 30, 3)}).map(T.RandomRotation(45, expand=True))
    assert turned.columns["image"].shape == (None, None, 3)
    with pytest.raises(fl.DataError, match="cannot be batched"):
        fl.Loader(turned, 6, seed=0).peek()
    assert fl.Loader(turned.map(T.CenterCrop(16)), 6).peek()["image"].shape == (6, 16, 16, 3)


@pytest.mark.parametrize("shape", [(1, 1, 3), (1, 7, 3), (2, 2, 3), (5, 4, 1)])
def test_corners_that_meet_do_no_harm(shape):
    assert set(np.unique(many(T.RandomPerspective(1, 1, fill=9), np.full(shape, 200, np.uint8), 300))) <= {
        9,
        200,
    }


def test_no_distortion_changes_nothing():
    assert_same(T.RandomPerspective(0, 1)(IMAGES["noise"]), IMAGES["noise"])


def test_a_map_that_flies_apart_gives_the_fill():
    for op in (
        T.RandomAffine(0, scale=(1e-6, 1e-6), fill=9),
        T.RandomAffine(0, shear=(90, 90, 90, 90), fill=9),
    ):
        assert (op(noise(8, 8, 3)) == 9).mean() > 0.8


def test_bad_arguments_and_fills_are_refused():
    for build in (
        lambda: T.RandomRotation(-5),
        lambda: T.RandomRotation(5, "lanczos"),
        lambda: T.RandomAffine(0, translate=(0.1, 4)),
        lambda: T.RandomAffine(0, shear=(1, 2, 3)),
        lambda: T.RandomPerspective(1.5),
    ):
        with pytest.raises(ValueError, match="must be"):
            build()
    with pytest.raises(fl.DataError, match="fill has 3 values"):
        T.RandomRotation(5, fill=(1, 2, 3))(noise(8, 8))
    with pytest.raises(fl.DataError, match="cannot be stored in uint8"):
        T.RandomRotation(5, fill=300)(noise(8, 8))
