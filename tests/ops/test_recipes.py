"""The steps together: views, fusion, layouts, and the draws that later releases must keep."""

import hashlib

import numpy as np
import pytest
from PIL import Image
from support import MEAN, STD, assert_same, joined, noise
from support.augmenting import scene

import feedline as fl
from feedline import transforms as T

SCENES = fl.from_arrays({"image": np.stack([scene(seed=seed) for seed in range(24)])})
EVERY_KIND = [
    T.ColorJitter(0.4, 0.4, 0.4, 0.1),
    T.RandomPerspective(),
    T.TimmRandAugment(),
    T.AugMix(mixture_width=1),
    T.GaussianBlur(5),
    T.RandomAffine(10, (0.2, 0.2)),
    T.RandAugment(),
]


def load_epoch(dataset, batch_size=24, **options):
    return joined(fl.Loader(dataset, batch_size, seed=3, **options))


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    for number in range(6):
        Image.fromarray(scene(40 + 9 * number, 90 - 7 * number, number)).save(folder / f"{number}.jpg")
    return fl.image_folder(folder).keep("image")


def test_neighbours_are_one_stage_with_the_same_pixels():
    dataset = SCENES.map([T.RandomHorizontalFlip(), *EVERY_KIND, T.HWC2CHW()])
    assert f"fused: {' > '.join(map(repr, EVERY_KIND))}\n" in fl.Loader(dataset, 8).explain()
    assert_same(load_epoch(dataset, 7), load_epoch(dataset, fuse=False))


def test_images_of_many_sizes_share_a_call(photos):
    dataset = photos.map([*EVERY_KIND, T.CenterCrop(32)])
    assert_same(load_epoch(dataset), load_epoch(dataset, 1, fuse=False))


def test_the_image_that_is_too_small_is_named(photos):
    with pytest.raises(fl.DataError, match="GaussianBlur.*0.jpg.*too small"):
        load_epoch(photos.map([T.RandomInvert(), T.GaussianBlur(85), T.CenterCrop(8)]))


def test_layout_and_strides_change_no_pixel():
    op, image = T.Compose(EVERY_KIND), noise(40, 66, 4)[::-1, ::2, 2::-1]
    expected = op(image.copy(), seed=1)
    assert_same(op(image, seed=1), expected)
    assert_same(op(image.transpose(2, 0, 1).copy(), seed=1), expected.transpose(2, 0, 1))
    assert_same(op(image[..., 0], seed=1), op(image[..., :1].copy(), seed=1)[..., 0])


def test_views_share_one_decode_and_draw_for_themselves(photos):
    steps = [
        T.RandomResizedCrop(24),
        T.RandomApply([T.ColorJitter(0.8)], 0.8),
        T.ToTensor(),
        T.Normalize(MEAN, STD),
    ]
    dataset = photos.map(T.Views([steps, steps]), output_columns=["one", "two"]).keep(["one", "two"])
    loader = fl.Loader(dataset, 6, seed=3)
    (batch,) = loader
    assert sum(loader.stats()["counts"].values()) == 6
    assert (loader.explain().count("Decode"), loader.explain().count("fused: ToTensor() > Normalize")) == (
        1,
        2,
    )
    assert (batch["one"] != batch["two"]).any(axis=(1, 2, 3)).all()
    np.testing.assert_allclose(batch["one"], load_epoch(photos.map(steps))["image"], atol=1e-5)
    np.testing.assert_allclose(batch["two"], load_epoch(dataset, 4, fuse=False)["two"], atol=1e-5)


def test_a_view_cannot_spoil_another():
    def blank(image):
        image[...] = 0
        return image

    views = T.Views([blank, [T.RandomApply([T.RandomInvert()], 0)], [T.RandomApply([T.RandomInvert()], 0)]])
    for before in (T.RandomInvert(0), T.Lambda(lambda image: image)):
        batch = fl.Loader(SCENES.map([before, views], output_columns=["a", "b", "c"]), 24).peek()
        assert not batch["a"].any()
        assert not np.shares_memory(batch["b"], batch["c"])
        assert_same(batch["b"], SCENES.arrays()["image"])


def test_views_called_directly_give_a_tuple():
    small, grey = T.Views([[T.CenterCrop(4)], T.Grayscale()])(scene())
    assert (small.shape, grey.shape) == ((4, 4, 3), (37, 53, 1))


def test_mistakes_with_views_are_named():
    with pytest.raises(fl.DataError, match="output_columns"):
        SCENES.map(T.Views([[T.RandomInvert()], [T.RandomInvert()]]))
    with pytest.raises(ValueError, match="Views: the list of steps is empty"):
        T.Views([[T.RandomInvert()], []])


GOLDEN = [
    (T.ColorJitter(0.4, 0.4, 0.4, 0.1), "bd28b1333f32"),
    (T.RandomGrayscale(0.5), "8d9a97d30af7"),
    (T.GaussianBlur(5), "99a2063cb3fd"),
    (T.RandomRotation(30), "03e80c5e5604"),
    (T.RandomAffine(20, (0.1, 0.2), (0.8, 1.2), (-5, 5, 0, 10)), "a0b17b2cafe7"),
    (T.RandomPerspective(), "193445070623"),
    (T.RandAugment(), "f56851f7f987"),
    (T.TrivialAugmentWide(), "2b9cedcf7619"),
    (T.AutoAugment(), "ca9019092bff"),
    (T.AugMix(), "39b2517d7319"),
    (T.TimmRandAugment(), "454b9a19d798"),
    (T.MixUp(0.2, 8), "8fcd7ad3d966"),
    (T.CutMix(1.0, 8), "b07c21af9e87"),
]


@pytest.mark.parametrize(("op", "digest"), GOLDEN, ids=[type(op).__name__ for op, _ in GOLDEN])
def test_a_seed_keeps_its_pixels(op, digest):
    images = (np.arange(32 * 19 * 23 * 3) ** 2 // 97 % 231).astype(np.uint8).reshape(32, 19, 23, 3)
    dataset = fl.from_arrays({"image": images, "label": np.arange(32) % 8})
    batch = (
        load_epoch(dataset, 8, batch_ops=op)
        if isinstance(op, T.MixUp | T.CutMix)
        else load_epoch(dataset.map(op))
    )
    assert hashlib.sha256(batch["image"]).hexdigest()[:12] == digest
