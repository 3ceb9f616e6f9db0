"""Mosaic, Blend and CopyPaste, and what every step that needs objects promises."""

import numpy as np
import pytest
from engine.test_objects import core
from ops.catalogue import ON_OBJECTS
from PIL import Image
from scipy.stats import beta, ks_2samp, kstest
from support import assert_same, noise
from support.painted import colour_of, samples, scenes

import feedline as fl
from feedline import transforms as T


def flat_colours(count=40, size=(30, 40)):
    """Each image is its row number + 1."""
    numbers = np.arange(1, count + 1, dtype=np.uint8)
    return fl.from_arrays({"image": np.tile(numbers[:, None, None, None], (1, *size, 1)), "label": numbers})


@pytest.mark.parametrize("op", ON_OBJECTS, ids=repr)
def test_the_seed_alone_decides(op):
    dataset = scenes(size=(83, 91)).map([T.RandomHorizontalFlip(), T.from_json(op.to_json())])
    first = samples(dataset, 10)
    assert T.from_json(op.to_json()) == op
    assert_same(samples(dataset, 3, workers=2), first)
    assert_same(samples(dataset, 1, fuse=False), first)
    assert_same(samples(dataset, 2, rank=1, world_size=2)[:2], first[2:4])
    assert_same([each["image"] for each in samples(dataset.keep("image"))], [each["image"] for each in first])
    assert [each["row"] for each in first] == [*range(10)]
    for name, spec in dataset.columns["objects"].fields.items():
        assert {(each["objects"][name].dtype, each["objects"][name].ndim - 1) for each in first} == {
            (spec.dtype, len(spec.shape))
        }
    with pytest.raises(ValueError, match="(?i)map"):
        op(noise(9, 9, 3))


def yolo_mosaic(rng, size, shape):
    """Which of four images each pixel shows, by way of a canvas of twice the size and a warp."""
    canvas, (y, x) = np.zeros((2 * size, 2 * size), np.uint8), rng.integers(size // 2, 3 * size // 2, 2)
    tall, wide = (round(side * size / max(shape)) for side in shape)
    for number, (top, left) in enumerate([(y - tall, x - wide), (y - tall, x), (y, x - wide), (y, x)], 1):
        canvas[max(top, 0) : top + tall, max(left, 0) : left + wide] = number
    zoom, shift = rng.uniform(0.5, 1.5), rng.uniform(0.4, 0.6, 2) * size
    back = 1 / zoom, 0, size - shift[0] / zoom, 0, 1 / zoom, size - shift[1] / zoom
    return np.asarray(Image.fromarray(canvas).transform((size, size), Image.Transform.AFFINE, back))


def test_a_mosaic_has_yolos_distribution():
    rng, dataset = np.random.default_rng(0), flat_colours(250).map(T.Mosaic(96, fill=0))
    ours = [each for epoch in range(3) for each in samples(dataset, 125, epoch)]
    theirs = [yolo_mosaic(rng, 96, (30, 40)) for _ in ours]
    found = [((each["image"] == 0).mean(), (each["image"] == each["label"]).mean()) for each in ours]
    expected = [((each == 0).mean(), (each == 1).mean()) for each in theirs]
    assert ks_2samp(found, expected, method="asymp").pvalue.min() > 0.01
    partners = [number for each in ours for number in set(np.unique(each["image"])) - {0, each["label"]}]
    assert kstest(partners, "uniform", (0.5, 250)).pvalue > 0.01


def test_a_tile_is_pillows_resize_of_its_image():
    image = noise(37, 53, 3)
    dataset = fl.from_arrays({"image": image[None]}).map(
        T.Mosaic(100, (0.8, 0.8), translate=0, fill=7, prob=0)
    )
    expected = np.full((100, 100, 3), 7, np.uint8)
    expected[22:78, 10:90] = Image.fromarray(image).resize((80, 56), Image.Resampling.BILINEAR)
    assert_same(samples(dataset)[0]["image"], expected)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_a_larger_aligned_image_follows_a_mosaic(dtype):
    dataset = flat_colours(8)
    large = dataset.arrays()["image"].repeat(2, 1).repeat(2, 2).astype(dtype)
    dataset = dataset.with_columns(large=large).with_targets(large=fl.targets.Aligned(fill=114))
    for sample in samples(dataset.map(T.Mosaic(51))):
        np.testing.assert_allclose(sample["large"], sample["image"].repeat(2, 0).repeat(2, 1), rtol=1e-5)


def test_a_partner_has_draws_of_its_own():
    def noted(image, rng):
        return np.full_like(image, rng.integers(1, 256))

    dataset = flat_colours(1).map([noted, T.Mosaic(64, (0.5, 0.5), fill=0)])
    assert len(np.unique(samples(dataset)[0]["image"])) == 5


def test_closing_the_mosaic_by_epoch():
    dataset = scenes().map(T.ByEpoch({0: [T.Mosaic(64), T.Blend()], 2: T.Letterbox(64)}))
    plain = samples(scenes().map(T.Letterbox(64)))
    assert_same(samples(dataset, epoch=2), plain)
    counts = [
        sum(len(each["objects"]["boxes"]) for each in made) for made in (samples(dataset, epoch=1), plain)
    ]
    assert counts[0] > 2 * counts[1]
    loader = fl.Loader(dataset, 10, collate={"image": "pad"}, workers=0)
    assert loader.peek()["valid_pixels"].all()
    loader.set_epoch(2)
    assert_same(loader.peek()["valid_pixels"], (loader.peek()["image"] != 114).any(axis=3))


def test_blend_weighs_by_a_beta_and_joins_the_objects():
    pair = fl.from_arrays({"image": np.float32([0, 1]).reshape(2, 1, 1, 1)}).select([0, 1] * 400)
    weights = np.ravel([each["image"] for each in samples(pair.map(T.Blend(4)), 800)])
    assert kstest(weights[(weights > 1e-4) & (weights < 1 - 1e-4)], beta(4, 4).cdf).pvalue > 0.01
    dataset = scenes(size=(83, 91))
    rows = samples(dataset)
    for own, made in zip(rows, samples(dataset.map(T.Blend(1e5))), strict=True):
        assert any(
            made["objects"]["labels"].tolist() == [*own["objects"]["labels"], *other["objects"]["labels"]]
            and abs(made["image"] - own["image"] / 2 - other["image"] / 2).max() < 2
            for other in rows
        )
    with pytest.raises(fl.DataError, match="sample 2.*but its partner is"):
        samples(scenes().map(T.Blend()))


def test_pasted_objects_are_cut_from_the_masks_that_they_cover():
    dataset, grown, covered = scenes(20).map(T.RandomAffine(0, (0.1, 0.1))), 0, 0
    for before, after in zip(samples(dataset), samples(dataset.map(T.CopyPaste(1))), strict=True):
        objects = after["objects"]
        assert objects["masks"].sum(axis=0).max(initial=0) <= 1
        for box, label, mask in zip(objects["boxes"], objects["labels"], objects["masks"], strict=True):
            assert (after["image"][core(mask, 1)][:, :2] == colour_of(label)[:2]).all()
            y, x = np.nonzero(mask)
            assert ((box[0] - 1 <= x) & (x <= box[2]) & (box[1] - 1 <= y) & (y <= box[3])).all()
        untouched = ~objects["masks"].any(axis=0)
        assert_same(after["image"][untouched], before["image"][untouched])
        grown += len(objects["boxes"]) > len(before["objects"]["boxes"])
        covered += (objects["keypoints"][..., 2] == 1).sum()
    assert grown > 5
    assert covered


def test_rows_cannot_be_chosen_after_partners():
    dataset = scenes().map(T.RandomApply([T.Mosaic(64)]))
    for choose in lambda: dataset.select([0]), lambda: dataset.concat(dataset).split([0.5, 0.5]):
        with pytest.raises(ValueError, match="would leak"):
            choose()
    with pytest.raises(ValueError, match="random"):
        dataset.cache()
    with pytest.raises(ValueError, match="would miss"):
        scenes(size=(90, 90)).map(T.Blend()).with_targets(matrix=fl.targets.Matrix())
    with pytest.raises(fl.DataError, match="'matrix' cannot follow"):
        scenes().with_targets(matrix=fl.targets.Matrix()).map(T.Mosaic(64))


def test_partners_come_from_the_rows_that_were_chosen():
    first, second = (
        flat_colours().select(rows).map(T.Mosaic(32, fill=0)) for rows in (range(5), range(30, 40))
    )
    made = samples(first.concat(second), 15)
    assert max(each["image"].max() for each in made[:5]) == 5
    assert min(each["image"][each["image"] > 0].min() for each in made[5:]) == 31


def test_a_bad_partner_is_named_or_drawn_again():
    dataset = scenes(broken=[3, 8]).map(T.Mosaic(64))
    with pytest.raises(fl.DataError, match="sample 2: its partner is bad: .*sample [38]"):
        samples(dataset, 2)
    made = []
    for batch_size in 1, 10:
        with pytest.warns(UserWarning, match="Skipped"):
            made.append(samples(dataset, batch_size, on_error="skip"))
    assert [each["row"] for each in made[0]] == [0, 1, 2, 4, 5, 6, 7, 9]
    assert_same(*made)


def test_an_object_with_no_pixels_is_not_pasted():
    masks = np.zeros((2, 9, 11), np.uint8)
    masks[0, 1:4, 2:5] = 1
    objects = {"boxes": [[2, 1, 5, 4], [6, 5, 9, 8]], "labels": [0, 1], "masks": masks}
    dataset = fl.from_arrays({"image": noise(20, 9, 11, 3), "objects": [objects] * 20})
    pasted = dataset.with_targets(objects=fl.targets.Objects("xyxy")).map(T.CopyPaste(1))
    assert [each["objects"]["labels"].tolist() for each in samples(pasted)] == [[1, 0]] * 20


@pytest.mark.parametrize("step", [T.Blend(), T.RandomChoice([T.RandomInvert(), T.Blend()])], ids=repr)
def test_partners_are_part_of_a_columns_past(step):
    dataset = scenes(size=(90, 90)).map(step)
    last = [dataset._pipeline.lineage(name, 0).steps[-1].op for name in ("image", "objects")]
    assert (last, dataset._pipeline.lineage("row", 0).steps) == ([T.Blend()] * 2, ())
    with pytest.raises(ValueError, match="has moved with the old image"):
        dataset.with_columns(image=noise(10, 90, 90, 3))


@pytest.mark.parametrize(
    "bordering",
    [
        T.Mosaic(64, (0.3, 0.3)),
        T.Letterbox(64),
        T.BatchChoice([T.Letterbox(64)]),
        T.RandomApply([T.Letterbox(64)], 1),
    ],
)
@pytest.mark.parametrize("scaling", [[T.ToTensor()], [T.ToTensor(), T.Normalize((0.4, 0.5, 0.6), 0.2)]])
def test_a_grey_border_is_scaled_as_the_pixels_were(bordering, scaling):
    photos = fl.from_arrays({"image": np.full((3, 21, 63, 3), 255, np.uint8)})
    grey = T.Compose(scaling)(np.full((1, 1, 3), 114, np.uint8))[:, 0, 0]
    for dataset in photos.map([*scaling, bordering]), photos.map(scaling).cache().map(bordering):
        np.testing.assert_allclose(fl.Loader(dataset, 3, seed=0).peek()["image"][0, :, 0, 0], grey, atol=1e-5)


def test_a_grey_border_on_floats_of_unknown_range():
    floats = np.ones((1, 3, 9, 3), np.float32)
    with pytest.raises(fl.DataError, match=r"range of these floats.*fill=\[114\]"):
        fl.from_arrays({"image": floats}).map(T.Letterbox(9))
    with pytest.raises(fl.DataError, match="range of these floats"):
        T.Letterbox(9)(floats[0])
    assert T.Letterbox(9, fill=[114])(floats[0])[0, 0, 0] == 114
    for dtype, steps in (
        (np.uint16, [T.Rescale(1 / 65535, 0)]),
        (np.uint8, [T.TypeCast("float32"), lambda x: x / 255]),
    ):
        with pytest.raises(fl.DataError, match="range of these floats"):
            fl.from_arrays({"image": floats.astype(dtype)}).map([*steps, T.Letterbox(9)])
