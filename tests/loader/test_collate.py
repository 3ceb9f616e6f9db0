"""Batches of images that differ in size."""

import numpy as np
import pytest
from PIL import Image

import feedline as fl
from feedline import transforms as T

SIZES = [(13, 17), (21, 9), (8, 30), (15, 15), (19, 11)]
PAD, LIST = {"image": "pad"}, {"image": "list"}


def scenes(fill=255):
    """No image has a 0, and `large` is twice its image's size."""
    rng = np.random.default_rng(0)
    images = [rng.integers(200, 256, (*size, 3), np.uint8) for size in SIZES]
    rows = [
        {"image": image, "mask": image[..., 0] % 5, "large": image.repeat(2, 0).repeat(2, 1), "label": row}
        for row, image in enumerate(images)
    ]
    targets = {"mask": fl.targets.Mask(fill=fill), "large": fl.targets.Aligned(fill=(1, 2, 3))}
    return fl.from_sequence(rows, columns=list(rows[0])).with_targets(**targets), rows


def loader(dataset, collate, **more):
    return fl.Loader(dataset, 3, seed=0, collate=collate, **{"workers": 0, **more})


def padded(array, size, fill):
    canvas = np.full((*size, *array.shape[2:]), fill, array.dtype)
    canvas[: len(array), : array.shape[1]] = array
    return canvas


@pytest.fixture
def files(tmp_path):
    paths = [tmp_path / f"{row}.png" for row in range(len(SIZES))]
    for path, size in zip(paths, SIZES, strict=True):
        Image.new("RGB", size[::-1], "white").save(path)
    return paths


@pytest.mark.parametrize(
    ("how", "sizes"),
    [
        ("pad", [(21, 30), (19, 15)]),
        (fl.collate.Pad(multiple=8), [(24, 32), (24, 16)]),
        (fl.collate.Pad((22, 33)), [(22, 33)] * 2),
    ],
)
def test_padding_is_right_and_below_with_each_target_s_fill(how, sizes):
    dataset, rows = scenes()
    for batch, size in zip(loader(dataset, {"image": how}), sizes, strict=True):
        assert batch["valid_pixels"].dtype == bool
        for place, row in enumerate(rows[label] for label in batch["label"]):
            assert np.array_equal(batch["image"][place], padded(row["image"], size, 0))
            assert np.array_equal(batch["mask"][place], padded(row["mask"], size, 255))
            assert np.array_equal(
                batch["large"][place], padded(row["large"], np.multiply(size, 2), (1, 2, 3))
            )
            assert np.array_equal(batch["valid_pixels"][place], batch["mask"][place] != 255)


@pytest.mark.parametrize("executor", ["threads", "processes"])
def test_lists_are_the_user_s_own(executor):
    dataset, rows = scenes()
    batches = loader(dataset, LIST, workers=1, executor=executor)
    for _ in range(2):
        for batch in batches:
            assert "valid_pixels" not in batch
            for name in "image", "mask", "large":
                for value, label in zip(batch[name], batch["label"], strict=True):
                    assert np.array_equal(value, scenes()[1][label][name])
                    value[...] = 0
    assert rows[0]["image"].all()


def mirrored(image):
    return image[:, ::-1]


BOX = T.Letterbox((24, 20), fill=0)
TURN = T.RandomRotation(40, fill=255)


@pytest.mark.parametrize(
    "build",
    [
        lambda ds: ds.map(BOX),
        lambda ds: ds.map(
            [T.RandomResize(9, 25), T.PadTo(multiple=8), T.RandomRotate90(), T.Resize(19, "nearest")]
        ),
        lambda ds: ds.map([T.RandomApply([BOX]), T.RandomHorizontalFlip(), T.Pad(3, fill=255), TURN]),
        lambda ds: ds.map(
            [mirrored, T.Pad(2, fill=255), T.PadTo(26), fl.keeps_geometry(np.copy), T.RandomCrop(20)]
        ),
        lambda ds: ds.map(mirrored).map(T.PadTo(26)).map(T.Pad(7, padding_mode="reflect")),
        lambda ds: ds.map(BOX).cache().select([4, 1, 2, 0]).map(T.RandomCrop(17)),
        lambda ds: ds.concat(ds.map(T.PadTo(25))).map(T.RandomVerticalFlip()),
    ],
)
def test_valid_pixels_are_false_on_the_padding_of_steps(files, build):
    """The images are white, and only Letterbox, PadTo and collate add black."""
    dataset = build(fl.image_files(files))
    batches = [*loader(dataset, PAD, shuffle=True)]
    for batch, plain in zip(batches, loader(dataset, LIST, shuffle=True), strict=True):
        assert np.array_equal(batch["valid_pixels"], batch["image"][..., 0] == 255)
        for image, own in zip(batch["image"], plain["image"], strict=True):
            assert np.array_equal(image, padded(own, image.shape[:2], 0))
    assert not all(batch["valid_pixels"].all() for batch in batches)


def test_valid_pixels_follow_a_crop_that_looks_at_the_mask():
    steps = [T.PadTo(32), T.RandomCrop(12, max_class_share=0.3)]
    for image, valid in loader(scenes()[0].map(steps), PAD, as_tuple=("image", "valid_pixels")):
        assert np.array_equal(valid, image[..., 0] > 0)


def test_a_step_that_could_move_the_padding_unseen_is_refused(files):
    dataset = fl.image_files(files).map([BOX, mirrored])
    with pytest.raises(fl.DataError, match=r"mirrored.*keeps_geometry"):
        loader(dataset, PAD)
    assert loader(dataset, PAD, as_tuple="image").peek()[0].shape == (3, 24, 20, 3)


@pytest.mark.parametrize("how", ["list", "pad"])
@pytest.mark.parametrize(
    "where",
    [
        {"output": "torch"},
        {"output": "torch", "channels_last": True},
        {"output": "torch", "device": "cpu", "channels_last": True},
        {"output": "jax"},
    ],
)
def test_every_output_has_the_same_values(how, where):
    pytest.importorskip(where["output"])
    dataset = scenes()[0].map([T.PadTo(multiple=4), T.ToTensor(), T.Normalize(0.5, 0.25)])
    both = (loader(dataset, {"image": how}, last="pad", **more) for more in (where, {}))
    for batch, expected in zip(*both, strict=True):
        assert list(batch) == list(expected)
        assert isinstance(batch["mask"], list) == (how == "list")
        for name in expected:
            for value, same in zip(batch[name], expected[name], strict=True):
                assert not isinstance(value, np.ndarray)
                np.testing.assert_allclose(np.asarray(value), same, atol=1e-5)
        if "channels_last" in where:
            assert batch["image"][0].stride(0) == 1


def test_a_function_gets_the_samples():
    dataset, rows = scenes()
    samples = [sample for batch in loader(dataset, list, last="pad") for sample in batch]
    assert [bool(sample["valid"]) for sample in samples] == [True] * 5 + [False]
    assert all(np.array_equal(each["large"], rows[each["label"]]["large"]) for each in samples)
    masks, labels = loader(dataset, lambda pairs: zip(*pairs, strict=True), as_tuple=("mask", "label")).peek()
    assert ([mask.shape for mask in masks], labels) == (SIZES[:3], (0, 1, 2))


@pytest.mark.parametrize(("collate", "names"), [(PAD, ["image", "valid_pixels"]), (LIST, ["image"])])
def test_bad_samples_are_skipped(files, collate, names):
    for row in 1, 3, 4:
        files[row].write_bytes(b"no image")
    with pytest.warns(UserWarning, match="Skipped"):
        batches = [*loader(fl.image_files(files).map(T.PadTo(10)), collate, on_error="skip")]
    for name in names:
        assert [len(batch[name]) for batch in batches] == [2, 0]


@pytest.mark.parametrize(
    ("collate", "more", "message"),
    [
        ("flat", {}, "one of .list., .pad."),
        (3, {}, "a dict such as"),
        ({"imgae": "pad"}, {}, "Did you mean 'image'"),
        ({"image": "flat"}, {}, '"list", "pad" or'),
        ({"label": "pad"}, {}, "pads images"),
        ({"mask": "pad"}, {}, "only as its image is"),
        ({"image": fl.collate.Pad(20)}, {}, "sample 1.* is 21x9, so it cannot be padded to 20x20"),
        (PAD, {"resident": True}, "resident=True"),
        (None, {}, "cannot be batched.*collate={'image': 'list'} or 'pad'"),
    ],
)
def test_refusals(collate, more, message):
    with pytest.raises((ValueError, TypeError), match=message):
        loader(scenes()[0], collate, **more).peek()


def test_a_mask_with_no_fill_is_not_padded_and_batch_ops_are_refused():
    dataset, _ = scenes(fill=None)
    with pytest.raises(ValueError, match="'mask', which has no fill"):
        loader(dataset, PAD)
    assert loader(dataset, {"image": "pad", "mask": "list"}).peek()["mask"][1].shape == SIZES[1]
    with pytest.raises(ValueError, match="batch_ops mix"):
        loader(dataset.keep(["image", "label"]), PAD, batch_ops=T.MixUp(num_classes=5))
