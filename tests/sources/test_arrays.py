import pickle

import numpy as np
import pytest
from support import assert_same, noise

import feedline as fl
from feedline import transforms as T


@pytest.mark.parametrize(
    ("shape", "layout"),
    [
        ((3, 9, 7), "CHW"),
        ((1, 9, 7), "CHW"),
        ((13, 31, 31), "CHW"),
        ((9, 7, 3), "HWC"),
        ((31, 27, 13), "HWC"),
    ],
)
def test_the_layout_of_images_is_told_from_their_shape(shape, layout):
    images = noise(2, *shape)
    expected = np.flip(images[0], layout.index("W"))
    plain = fl.from_arrays({"label": [0, 1]})
    for dataset in fl.from_arrays({"image": images}), plain.with_columns(image=images):
        assert_same(dataset.map(T.RandomHorizontalFlip(1.0))[0]["image"], expected)
    assert fl.from_arrays({"image": images}, layout="HWC").columns["image"].layout == "HWC"


class OnDisk:
    """The part of h5py.Dataset's interface that matters here."""

    def __init__(self, array):
        self._array, self.shape, self.dtype, self.rows_read = array, array.shape, array.dtype, 0

    def __len__(self):
        return len(self._array)

    def __getitem__(self, row):
        self.rows_read += 1
        return self._array[row]

    def __array__(self, dtype=None, copy=None):
        self.rows_read += len(self)
        return self._array


def test_an_array_on_disk_is_read_row_by_row():
    stored = OnDisk(images := noise(50, 9, 7, 3))
    dataset = fl.from_arrays({"image": stored}).map(T.CenterCrop(5))
    assert_same(fl.Loader(dataset, 4, workers=0).peek()["image"], images[:4, 2:7, 1:6])
    assert stored.rows_read == 4


def test_an_array_on_disk_can_be_cached_and_sent_to_a_process(tmp_path):
    stored = OnDisk(images := noise(5, 9, 7, 3))
    stored.handle = (line for line in ())  # which neither pickles nor can be hashed, as a file's cannot
    dataset = fl.from_arrays({"image": stored})
    for copy in pickle.loads(pickle.dumps(dataset)), dataset.cache(tmp_path):
        assert_same(copy.arrays()["image"], images)


def test_bands_that_could_be_first_or_last_must_be_named():
    with pytest.raises(fl.DataError, match="layout="):
        fl.from_arrays({"image": noise(2, 9, 32, 103)})
