import traceback
from collections import Counter

import numpy as np
import pytest
from PIL import Image
from support import MEAN, STD, assert_same, joined, noise, reference

import feedline as fl
from feedline import transforms as T

IMAGES = noise(11, 7, 9, 3)


class Rows:
    def __init__(self, failing=None):
        self.failing, self.reads = failing or {}, Counter()

    def __len__(self):
        return len(IMAGES)

    def __getitem__(self, index):
        assert type(index) is int
        self.reads[index] += 1
        if index in self.failing:
            raise self.failing[index]
        return Image.fromarray(IMAGES[index]), index


def test_a_row_is_fetched_once_for_all_its_columns():
    dataset = fl.from_sequence(rows := Rows())
    assert dataset.columns == {"image": fl.Spec(np.uint8, [None] * 3, "HWC"), "label": fl.Spec(np.int64)}
    rows.reads.clear()
    assert_same(joined(fl.Loader(dataset, 4)), {"image": IMAGES, "label": np.arange(11)})
    assert rows.reads == dict.fromkeys(range(11), 1)


def test_built_in_steps_give_what_they_give_on_arrays():
    steps = [T.RandomCrop(5, padding=2), T.RandomHorizontalFlip(), T.ToTensor(), T.Normalize(MEAN, STD)]
    ours, arrays = fl.from_sequence(Rows()), fl.from_arrays({"image": IMAGES, "label": np.arange(11)})
    assert_same(*(joined(fl.Loader(each.map(steps), 4, shuffle=True, seed=1)) for each in (ours, arrays)))


def test_a_torch_dataset_gives_what_its_data_loader_gives():
    torch = reference("torch")
    rows = torch.utils.data.TensorDataset(torch.rand(10, 3, 6, 7), torch.arange(10))
    dataset = fl.from_sequence(rows)
    assert dataset.columns["image"].layout == "CHW"
    ours = fl.Loader(dataset, 4, as_tuple=("image", "label"))
    assert_same(list(ours), [(x.numpy(), y.numpy()) for x, y in torch.utils.data.DataLoader(rows, 4)])


@pytest.mark.parametrize(
    ("rows", "columns", "expected"),
    [
        ([{"b": "x", "a": 1.5, "unused": object()}], ["a", "b"], {"a": np.array([1.5]), "b": ["x"]}),
        ([[b"\0", True]], ["a", "b"], {"a": [b"\0"], "b": np.array([True])}),
        ([[1, 2], [3, 4]], "a", {"a": np.array([[1, 2], [3, 4]])}),
        ([(1,), (2,)], "a", {"a": np.array([1, 2])}),
        (range(3), ("a",), {"a": np.arange(3)}),
        (IMAGES, "image", {"image": IMAGES}),
    ],
)
def test_forms_of_a_row(rows, columns, expected):
    assert_same(fl.from_sequence(rows, columns).arrays(), expected)


def test_rows_may_differ_in_size():
    dataset = fl.from_sequence([(noise(5 + n, 9 - n, 3), n) for n in range(4)])
    assert_same(dataset[3]["image"], noise(8, 6, 3))
    assert dataset.map(T.CenterCrop(4)).arrays()["image"].shape == (4, 4, 4, 3)
    with pytest.raises(fl.DataError, match="cannot be batched"):
        dataset.arrays()


def test_memory_is_not_shared_with_the_sequence():
    class Reusing(Rows):
        scratch = np.zeros(2)

        def __getitem__(self, index):
            self.scratch[:] = index
            return self.scratch

    assert fl.from_sequence(Reusing(), "x").arrays()["x"][:, 0].tolist() == list(range(11))
    rows = [np.zeros(n) for n in (1, 2)]
    list(fl.Loader(fl.from_sequence(rows, "x").map(lambda x: np.add(x, 1, out=x).sum()), 2))
    assert not any(row.any() for row in rows)


def test_unreadable_rows_are_errors_that_can_be_skipped():
    dataset = fl.from_sequence(Rows({0: FileNotFoundError("a.jpg"), 6: OSError("truncated")}))
    with pytest.raises(fl.DataError, match="sample 6.*truncated") as caught:
        dataset[6]
    assert type(caught.value.__cause__) is OSError
    loader = fl.Loader(dataset, 4, on_error="skip")
    with pytest.warns(UserWarning, match="Skipped"):
        assert joined(loader)["label"].tolist() == [1, 2, 3, 4, 5, 7, 8, 9, 10]
    assert [skipped.row for skipped in loader.skipped] == [0, 6]


def test_another_exception_keeps_its_traceback_and_is_not_skipped():
    dataset = fl.from_sequence(Rows({6: KeyError("mine")})).select([5, 6])
    with pytest.raises(KeyError, match="mine") as caught:
        list(fl.Loader(dataset, 4, on_error="skip"))
    text = "".join(traceback.format_exception(caught.value))
    assert "raise self.failing[index]" in text
    assert "In Rows[6], on sample 1" in text


@pytest.mark.parametrize(
    ("rows", "error", "message"),
    [
        (iter([1]), TypeError, "len and indexing"),
        ("photos", TypeError, "len and indexing"),
        ({"image": IMAGES}, TypeError, "from_arrays"),
        ([], fl.DataError, "no rows"),
        ([(1, 2, 3)], fl.DataError, "3 value.*names 2"),
        ([{"img": 1, "label": 2}], fl.DataError, "no 'image'.*'img'"),
        ([(None, 1)], fl.DataError, "'image' cannot be used"),
        ([(1, 1), (1, 1.5)], fl.DataError, "'label' of sample 1 is float64"),
        (Rows(dict.fromkeys(range(11), OSError("gone"))), fl.DataError, "gone"),
    ],
)
def test_mistakes(rows, error, message):
    with pytest.raises(error, match=message):
        fl.from_sequence(rows).arrays()
