"""The augmentation policies against torchvision and timm."""

import random
from collections import Counter

import numpy as np
import pytest
from PIL import Image
from support import assert_same, reference
from support.augmenting import (
    UNLIKELY,
    assert_alike,
    many,
    many_of_theirs,
    on_pil,
    scene,
    theirs,
    torchvision,
)

import feedline as fl
from feedline import transforms as T

pytestmark = pytest.mark.usefixtures("truncating_pillow")
IMAGE, FILL = scene(22, 29), (5, 130, 250)


def list_choices(space, name, bins):
    """torchvision's (operation, magnitude, probability) for one operation, over some bins and both signs."""
    magnitudes, signed = space[name]
    values = [float(magnitudes[index]) for index in bins] if magnitudes.ndim else [0.0]
    values += [-value for value in values if signed]
    return [(name, value, 1 / len(values)) for value in values]


def apply_one_more(outcomes, options, image):
    """The probability of each result, by its bytes, after one more of torchvision's operations."""
    results, fill = Counter(), FILL if image.ndim == 3 else 0
    nearest = torchvision().InterpolationMode.NEAREST
    for before, chance in outcomes.items():
        pil = Image.fromarray(np.frombuffer(before, np.uint8).reshape(image.shape))
        for name, magnitude, share in options:
            results[torchvision().autoaugment._apply_op(pil, name, magnitude, nearest, fill).tobytes()] += (
                chance * share
            )
    return results


def assert_drawn_from(results, outcomes):
    """Every result is exactly one that the reference can give, and about as often as it would."""
    seen, outcomes = Counter(result.tobytes() for result in results), +outcomes
    assert not set(seen) - set(outcomes)
    chances = np.array(list(outcomes.values()))
    test = reference("scipy.stats").chisquare(
        [seen[outcome] for outcome in outcomes], chances / chances.sum() * len(results)
    )
    assert test.pvalue > UNLIKELY


@pytest.mark.parametrize(
    ("image", "count", "magnitude", "bins"),
    [(IMAGE, 2, 9, 31), (IMAGE, 1, 30, 31), (IMAGE, 1, 3, 10), (IMAGE[..., 0].copy(), 2, 14, 31)],
    ids=["default", "strongest", "ten bins", "grey"],
)
def test_rand_augment_is_torchvisions(image, count, magnitude, bins):
    space = theirs("RandAugment")._augmentation_space(bins, image.shape[:2])
    options, outcomes = (
        [choice for name in space for choice in list_choices(space, name, [magnitude])],
        {image.tobytes(): 1},
    )
    for _ in range(count):
        outcomes = apply_one_more(outcomes, options, image)
    op = T.RandAugment(count, magnitude, bins, fill=FILL if image.ndim == 3 else None)
    assert_drawn_from(many(op, image, 10_000), outcomes)


def test_trivial_augment_is_torchvisions():
    image, space = scene(35, 38), theirs("TrivialAugmentWide")._augmentation_space(31)
    options = [choice for name in space for choice in list_choices(space, name, range(31))]
    outcomes = apply_one_more({image.tobytes(): 1}, options, image)
    assert_drawn_from(many(T.TrivialAugmentWide(fill=FILL), image, 10_000), outcomes)


@pytest.mark.parametrize("policy", ["imagenet", "cifar10", "svhn"])
def test_auto_augment_is_torchvisions(policy):
    expected, total = theirs("AutoAugment", torchvision().AutoAugmentPolicy(policy)), Counter()
    space = expected._augmentation_space(10, IMAGE.shape[:2])
    for sub_policy in expected.policies:
        outcomes = {IMAGE.tobytes(): 1}
        for name, prob, magnitude_bin in sub_policy:
            options = [
                (name, value, share * prob) for _, value, share in list_choices(space, name, [magnitude_bin])
            ]
            outcomes = apply_one_more(outcomes, [*options, ("Identity", 0, 1 - prob)], IMAGE)
        total.update(outcomes)
    assert T.AutoAugment(expected.policy) == T.AutoAugment(policy.upper())
    assert_drawn_from(many(T.AutoAugment(policy, fill=FILL), IMAGE, 10_000), total)


def measure_changes(results):
    """A few numbers that tell how far each result is from the image, and which way."""
    moved = results.astype(np.float32) - IMAGE
    return np.stack([abs(moved).mean((1, 2, 3)), moved.mean((1, 2, 3)), moved.std((1, 2, 3))], axis=1)


@pytest.mark.parametrize(
    "arguments", [{}, {"severity": 9, "mixture_width": 2, "chain_depth": 2, "alpha": 0.4}], ids=str
)
def test_aug_mix_is_distributed_as_torchvisions(arguments):
    # torchvision runs AugMix on tensors, whose bilinear warps round otherwise and fade into the fill.
    ours = many(T.AugMix(interpolation="nearest", **arguments), IMAGE, 4000)
    expected = many_of_theirs(theirs("AugMix", interpolation="nearest", **arguments), IMAGE, 500)
    assert_alike(measure_changes(ours), measure_changes(expected))


@pytest.mark.parametrize("all_ops", [False, True])
def test_aug_mix_of_one_operation_lies_between_the_image_and_torchvisions_result(all_ops):
    space = theirs("AugMix", all_ops=all_ops)._augmentation_space(10, IMAGE.shape[:2])
    options = [choice for name in space for choice in list_choices(space, name, range(8))]
    outcomes = apply_one_more({IMAGE.tobytes(): 1}, options, IMAGE)
    ends = np.stack([np.frombuffer(outcome, np.uint8) for outcome in outcomes]) - IMAGE.ravel().astype(
        np.float32
    )
    for result in many(T.AugMix(8, 1, 1, 50, all_ops, "nearest", FILL), IMAGE, 100):
        moved = result.ravel() + np.float32(0.5) - IMAGE.ravel()  # the sum is rounded down
        shares = (ends @ moved / np.maximum((ends**2).sum(axis=1), 1)).clip(0.25, 0.75)
        assert abs(moved - shares[:, None] * ends).max(axis=1).min() < 1


def many_of_timms(config, count, **hparams):
    transform = reference("timm.data.auto_augment").rand_augment_transform(config, hparams)
    states = random.getstate(), np.random.get_state()
    random.seed(0)
    np.random.seed(0)
    results = np.stack([on_pil(transform, IMAGE) for _ in range(count)])
    random.setstate(states[0])
    np.random.set_state(states[1])
    return results


@pytest.mark.parametrize(
    "config", ["rand-m9-n1-inc1", "rand-m6-n1-p1.0", "rand-m13-n1-mmax15-p0.8-inc1", "rand-m7-n1-inc0-p0.3"]
)
def test_timms_operations_are_the_same_and_as_frequent(config):
    expected = many_of_timms(config, 1500, interpolation=Image.Resampling.NEAREST, img_mean=FILL)
    ours = many(T.TimmRandAugment(config, "nearest", FILL), IMAGE, 3000)
    counts = [Counter(result.tobytes() for result in results) for results in (ours, expected)]
    assert set(counts[0]) == set(counts[1])
    table = [[count[outcome] for outcome in counts[0]] for count in counts]
    assert reference("scipy.stats").chi2_contingency(table).pvalue > UNLIKELY


@pytest.mark.parametrize(
    "config", ["rand-m9-mstd0.5-inc1", "rand-m9-mstd101-n3-p1", "rand-m5-mstd4-mmax20", "rand-m8-n4-tweights"]
)
def test_timms_configs_are_distributed_alike(config):
    ours = many(T.TimmRandAugment(config), IMAGE, 4000)
    assert_alike(measure_changes(ours).round(), measure_changes(many_of_timms(config, 1200)).round())


def test_timms_random_interpolation_is_bilinear_or_bicubic():
    def results(interpolation):
        return {
            image.tobytes() for image in many(T.TimmRandAugment("rand-n1-p1", interpolation), IMAGE, 1500)
        }

    assert results("random") == results("bilinear") | results("bicubic") > results("bicubic")


@pytest.mark.parametrize(
    "config", ["", "augmix-m3", "rand-m9.5", "rand-x1", "rand-p2", "rand-t3a", "rand-n999"]
)
def test_a_bad_config_is_refused(config):
    with pytest.raises(ValueError, match=f"config '{config}' is not valid"):
        T.TimmRandAugment(config)


def test_bad_arguments_and_input_are_refused():
    with pytest.raises(ValueError, match="magnitude must be under num_magnitude_bins"):
        T.RandAugment(magnitude=31)
    with pytest.raises(ValueError, match='policy must be "imagenet"'):
        T.AutoAugment("mnist")
    with pytest.raises(ValueError, match="severity"):
        T.AugMix(11)
    with pytest.raises(fl.DataError, match="Put it before T.ToTensor"):
        fl.from_arrays({"image": IMAGE[None]}).map([T.ToTensor(), T.RandAugment()])


def test_no_operations_change_nothing():
    assert_same(many(T.RandAugment(0), IMAGE, 2)[1], IMAGE)
