"""RandomErasing against torchvision, and Cutout against its paper's rule."""

import numpy as np
import pytest
from support import assert_same, noise, reference
from support.augmenting import UNLIKELY, assert_alike, many, theirs

import feedline as fl
from feedline import transforms as T

WHITE = np.full((21, 34, 3), 255, np.uint8)


def find_boxes(erased):
    """Return the top, left, height and width of each mask's true pixels, which must form one rectangle."""
    rows, columns = erased.any(axis=2), erased.any(axis=1)
    assert_same(erased, rows[:, :, None] & columns[:, None, :])
    return np.stack([rows.argmax(axis=1), columns.argmax(axis=1), rows.sum(axis=1), columns.sum(axis=1)], 1)


@pytest.mark.parametrize(
    "arguments",
    [{}, {"p": 1, "scale": (0.1, 0.2), "ratio": (2, 3)}, {"p": 0.9, "scale": (0.6, 1.0), "ratio": (0.2, 5)}],
    ids=["defaults", "tall", "often does not fit"],
)
def test_random_erasing_draws_as_torchvision_does(arguments):
    torch, erase = reference("torch"), theirs("RandomErasing", **arguments)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        expected = np.stack([erase(torch.ones(1, 21, 34))[0].numpy() for _ in range(3000)])
    assert_alike(
        find_boxes(many(T.RandomErasing(**arguments), WHITE, 3000)[..., 0] == 0), find_boxes(expected == 0)
    )


def test_the_box_has_the_color_and_the_rest_is_kept():
    image = noise(21, 34, 3) | 8
    results = many(T.RandomErasing(1, value=(1, 2, 3)), image, 20)
    erased = (results != image).any(axis=3)
    assert find_boxes(erased)[:, 2:].all()
    assert_same(results, np.where(erased[..., None], np.uint8([1, 2, 3]), image))


def test_random_values_are_standard_normal_and_independent():
    results = many([T.Rescale(1, 0), T.RandomErasing(1, value="random")], WHITE, 100)
    pixels = results[results[..., 0] != 255]
    assert reference("scipy.stats").kstest(pixels.ravel(), "norm").pvalue > UNLIKELY
    neighbours = np.hstack([pixels[1:], pixels[:-1]])
    assert np.abs(np.corrcoef(neighbours.T) - np.eye(6)).max() < 4 / np.sqrt(len(pixels))
    assert len(np.unique(pixels, axis=0)) == len(pixels)


def test_noise_needs_floats():
    with pytest.raises(fl.DataError, match=r"after T\.Normalize"):
        T.RandomErasing(value="random")(WHITE)


@pytest.mark.parametrize("size", [(4, 4), (5, 2), (1, 1), (7, 30)])
def test_cutout_is_centred_on_any_pixel_equally_often(size):
    expected = []
    for y, x in np.ndindex(6, 9):
        top, left = y - size[0] // 2, x - size[1] // 2
        mask = np.zeros((6, 9), bool)
        mask[max(top, 0) : top + size[0], max(left, 0) : left + size[1]] = True
        expected.append(mask.tobytes())
    masks = [mask.tobytes() for mask in many(T.Cutout(size, 7), WHITE[:6, :9], 2700)[..., 1] == 7]
    assert set(masks) == set(expected)
    counts = [(masks.count(mask), 50 * expected.count(mask)) for mask in set(expected)]
    assert reference("scipy.stats").chisquare(*zip(*counts, strict=True)).pvalue > UNLIKELY


def test_a_fill_is_in_the_scale_of_its_place_in_the_list():
    before = many([T.Cutout(99), T.ToTensor(), T.Normalize(0.5, 0.25)], WHITE, 2)
    after = many([T.ToTensor(), T.Normalize(0.5, 0.25), T.Cutout(99)], WHITE, 2)
    assert (np.unique(before).tolist(), np.unique(after).tolist()) == ([-2], [0])
