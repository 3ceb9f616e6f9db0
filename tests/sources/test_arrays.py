import numpy as np
import pytest

import feedline as fl


def test_arrays_that_look_planar_are_not_silently_taken_as_interleaved():
    columns = {"image": np.zeros((2, 3, 9, 7), np.uint8)}
    with pytest.warns(UserWarning, match="'image' is taken as uint8 3x9x7 HWC.*pass layout=\"CHW\""):
        fl.from_arrays(columns)
    assert fl.from_arrays(columns, layout="CHW").columns["image"].layout == "CHW"
