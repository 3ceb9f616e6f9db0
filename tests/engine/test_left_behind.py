"""Which undeclared columns bar a move, and which are right as they stand."""

import numpy as np
import pytest
from support import noise

import feedline as fl
from feedline import transforms as T

IMAGES, MASKS, SHARES = noise(4, 12, 16, 3), noise(4, 12, 16), np.full((4, 4), 0.5)


@pytest.mark.parametrize(
    ("columns", "step"),
    [
        ({"bbox": SHARES}, T.Resize(8)),
        ({"mask": MASKS}, T.Resize((12, 16))),
        ({"market_segment": np.eye(4), "x1": np.arange(4), "x2": np.arange(4)}, T.RandomHorizontalFlip()),
    ],
)
def test_columns_that_a_step_leaves_right_are_delivered(columns, step):
    sample = fl.from_arrays({"image": IMAGES, **columns}).map(step)[0]
    for name, values in columns.items():
        np.testing.assert_array_equal(sample[name], values[0])


@pytest.mark.parametrize(
    ("image", "columns", "step"),
    [
        ("image", {"bbox": SHARES}, T.CenterCrop(8)),
        ("image", {"bbox": SHARES * 10}, T.Resize(8)),
        ("image", {"nose_x": np.arange(4), "nose_y": np.arange(4)}, T.Resize(8)),
        ("img", {"mask": MASKS}, T.RandomHorizontalFlip()),
    ],
)
def test_others_are_refused(image, columns, step):
    with pytest.raises(fl.DataError, match="stay behind"):
        fl.from_arrays({image: IMAGES, **columns}).map(step, image)[0]


def test_a_fixed_step_of_its_own_does_not_match_a_random_one():
    resized = fl.from_arrays({"image": IMAGES, "mask": MASKS}).map(T.Resize(6), "mask").map(T.Resize(6))
    assert resized[0]["mask"].shape == (6, 8)
    with pytest.raises(fl.DataError, match="stay behind"):
        resized.map(T.RandomHorizontalFlip())[0]
