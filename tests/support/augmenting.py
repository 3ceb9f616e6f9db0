"""What the tests of colour operations, warps and policies share."""

import functools

import numpy as np
from PIL import Image
from support import joined, noise, reference

import feedline as fl

UNLIKELY = 1e-3
"""The seeds are fixed, so a statistical test that passes once always does."""


def scene(height=37, width=53, seed=0):
    """Smooth colour with some grain, which does not fill the range."""
    coarse = Image.fromarray(noise(4, 5, 3, seed=seed)).resize((width, height), Image.Resampling.BICUBIC)
    return (np.asarray(coarse) * 0.7 + noise(height, width, 3, seed=seed) * 0.1 + 20).astype(np.uint8)


IMAGES = {
    "scene": scene(),
    "noise": noise(70, 33, 3),
    "grey": scene(41, 67)[..., 1],
    "flat": np.full((24, 24, 3), (200, 3, 77), np.uint8),
}


@functools.cache
def torchvision():
    reference("torch").set_num_threads(1)  # on tiny images, more only wait for each other
    return reference("torchvision.transforms")


def theirs(name, *arguments, **keywords):
    if "interpolation" in keywords:
        keywords["interpolation"] = torchvision().InterpolationMode(keywords["interpolation"])
    return getattr(torchvision(), name)(*arguments, **keywords)


def on_pil(transform, image):
    return np.asarray(transform(Image.fromarray(image)))


def on_tensor(transform, image):
    return transform(reference("torch").tensor(image)).numpy()


def gap(ours, expected):
    assert (ours.shape, ours.dtype) == (expected.shape, expected.dtype)
    return np.abs(ours.astype(np.float64) - expected)


def many(op, image, count):
    """The results for copies of one image in one batch."""
    copies = fl.from_arrays({"image": np.broadcast_to(image, (count, *image.shape))})
    return joined(fl.Loader(copies.map(op), count, seed=0, workers=0))["image"]


def many_of_theirs(transform, image, count):
    with reference("torch").random.fork_rng(devices=[]):
        reference("torch").manual_seed(0)
        return np.stack([on_pil(transform, image) for _ in range(count)])


def assert_alike(ours, expected):
    """Each column of measurements has one distribution in both, by Kolmogorov and Smirnov's test."""
    chances = reference("scipy.stats").ks_2samp(ours, expected, method="asymp").pvalue
    assert chances.min() > UNLIKELY / chances.size, chances
