"""MixUp and CutMix: how they pair samples, and that labels are mixed as images are."""

import numpy as np
import pytest
from support import assert_same, noise, reference
from support.augmenting import UNLIKELY, assert_alike

import feedline as fl
from feedline import transforms as T

COUNT = 6
IMAGES = noise(COUNT, 9, 13, 3)
DATASET = fl.from_arrays({"image": IMAGES, "label": np.arange(COUNT)})


def load_batches(batch_ops, epochs=1, dataset=DATASET, **options):
    loader = fl.Loader(
        dataset, COUNT, seed=0, workers=0, batch_ops=batch_ops, as_tuple=("image", "label"), **options
    )
    return [batch for _ in range(epochs) for batch in loader]


def find_partners(labels):
    return (labels * (1 - np.eye(COUNT))).argmax(axis=1)


@pytest.mark.parametrize(
    ("steps", "tolerance"),
    [([], 0.501), ([T.ToTensor()], 1e-6), ([T.TypeCast("float64")], 1e-4), ([T.TypeCast("float16")], 0.07)],
    ids=str,
)
def test_mix_up_blends_images_as_it_does_labels(steps, tolerance):
    dataset = DATASET.map(steps) if steps else DATASET
    plain = dataset.arrays()["image"]
    for images, labels in load_batches(T.MixUp(num_classes=COUNT), 5, dataset):
        assert (images.dtype, labels.dtype) == (plain.dtype, np.float32)
        assert (np.count_nonzero(labels, axis=1) == 2).all()
        np.testing.assert_allclose(labels.sum(axis=1), 1, atol=1e-6)
        np.testing.assert_allclose(images, np.tensordot(labels.astype(float), plain, 1), atol=tolerance)


@pytest.mark.parametrize("planar", [False, True])
def test_cut_mix_pastes_one_box_whose_area_is_the_partners_share(planar):
    numbered = np.broadcast_to(np.arange(COUNT, dtype=np.uint8)[:, None, None, None], IMAGES.shape)
    dataset = DATASET.with_columns(image=numbered)
    dataset = dataset.map([T.HWC2CHW(), T.TypeCast("float32")]) if planar else dataset
    pasted = 0
    for images, labels in load_batches(T.CutMix(num_classes=COUNT), 20, dataset):
        for own, (image, label) in enumerate(
            zip(images.transpose(0, 2, 3, 1) if planar else images, labels, strict=True)
        ):
            shares = np.bincount(image.astype(int).ravel(), minlength=COUNT) / image.size
            np.testing.assert_allclose(label, shares, atol=1e-6)
            box = (image != own).all(axis=2)
            assert_same(box, np.outer(box.any(axis=1), box.any(axis=0)))
            pasted += box.any()
    assert pasted > 10 * COUNT


@pytest.mark.parametrize(("name", "alpha"), [("MixUp", 0.2), ("MixUp", 3.0), ("CutMix", 1.0)])
def test_shares_are_distributed_as_torchvisions(name, alpha):
    torch, theirs = reference("torch"), getattr(reference("torchvision.transforms.v2"), name)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        mix = theirs(alpha=alpha, num_classes=2)
        expected = [float(mix(torch.zeros(2, 3, 9, 13), torch.arange(2))[1][0, 0]) for _ in range(800)]
    ours = [labels[0, 0] for _, labels in load_batches(getattr(T, name)(alpha, COUNT), 800)]
    assert_alike(*(np.round(np.array(weights, float), 4) for weights in (ours, expected)))


def test_partners_are_a_random_permutation_that_leaves_nobody_alone():
    chosen = np.array([find_partners(labels) for _, labels in load_batches(T.MixUp(5.0, COUNT), 300)])
    assert (np.sort(chosen, axis=1) == np.arange(COUNT)).all()
    assert (chosen != np.arange(COUNT)).all()
    assert reference("scipy.stats").chisquare(np.bincount(chosen[:, 0])[1:]).pvalue > UNLIKELY


def test_prob_is_for_the_batch_and_smoothing_is_for_every_batch():
    smooth = np.eye(COUNT) * 0.9 + 0.1 / COUNT
    results = load_batches(T.MixUp(5.0, COUNT, label_smoothing=0.1, p=0.25), 200)
    alone = [labels for images, labels in results if np.array_equal(images, IMAGES)]
    assert 130 < len(alone) < 170
    np.testing.assert_allclose(alone, [smooth] * len(alone), atol=1e-6)
    np.testing.assert_allclose([labels.min() for _, labels in results], 0.1 / COUNT, atol=1e-6)


def test_random_choice_gives_a_whole_batch_one_of_them():
    either = T.RandomChoice([T.MixUp(5.0, COUNT), T.CutMix(5.0, COUNT)])
    kept = np.array(
        [
            (images[:, None] == IMAGES).any(axis=1).all(axis=(1, 2, 3))
            for images, _ in load_batches(either, 60)
        ]
    )
    assert (kept == kept[:, :1]).all()
    assert 15 < kept[:, 0].sum() < 45


def test_rows_of_weights_are_mixed_like_class_numbers():
    assert_same(
        load_batches(T.MixUp(), 2, DATASET.map(T.OneHot(COUNT), "label")),
        load_batches(T.MixUp(num_classes=COUNT), 2),
    )


@pytest.mark.parametrize("op", [T.MixUp(num_classes=COUNT), T.CutMix(num_classes=COUNT)])
def test_a_batch_of_one_is_not_mixed(op):
    assert_same(
        load_batches(op, 1, DATASET.select([2]))[0], (IMAGES[2:3], np.eye(COUNT, dtype=np.float32)[2:3])
    )


def test_mixing_leaves_the_dataset_and_other_columns_alone():
    cached = DATASET.map(T.ToTensor()).cache().map(T.Lambda(lambda image: image), "image", "copy")
    plain = cached.arrays()
    for batch in [next(iter(fl.Loader(cached, COUNT, batch_ops=T.MixUp(9.0, COUNT)))) for _ in range(2)]:
        assert_same(batch["copy"], plain["copy"])
    assert_same(cached.arrays(), plain)


def test_mistakes_are_named():
    with pytest.raises(fl.DataError, match="needs num_classes"):
        load_batches(T.MixUp())
    with pytest.raises(fl.DataError, match="sample 4.*the label 4 is not one of 4 classes"):
        load_batches(T.CutMix(num_classes=4))
    with pytest.raises(fl.DataError, match="num_classes is 3, but each label is a row of 6"):
        load_batches(T.MixUp(num_classes=3), 1, DATASET.map(T.OneHot(COUNT), "label"))
    with pytest.raises(fl.DataError, match="class number or a row"):
        load_batches(T.MixUp(num_classes=6), 1, DATASET.map(T.TypeCast("float32"), "label"))
    with pytest.raises(ValueError, match="batch_ops"):
        DATASET.map(T.MixUp(num_classes=6), ["image", "label"])
    with pytest.raises(ValueError, match="alpha must be"):
        T.MixUp(0)
