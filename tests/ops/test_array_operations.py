"""MindSpore's array operations, against Python and NumPy."""

import operator

import numpy as np
import pytest
from support import assert_same, joined, noise

import feedline as fl
from feedline import transforms as T


def load_in_batches(op, rows):
    return joined(fl.Loader(fl.from_arrays({"x": rows}).map(op), 4, workers=0))["x"]


@pytest.mark.parametrize(
    ("build", "error"),
    [
        (lambda: T.Fill(None), TypeError),
        (lambda: T.Fill(1j), TypeError),
        (lambda: T.OneHot(True), TypeError),
        (lambda: T.OneHotOp(3.0), TypeError),
        (lambda: T.OneHotOp(3, -0.1), ValueError),
        (lambda: T.Slice(), ValueError),
        (lambda: T.Slice([]), ValueError),
        (lambda: T.Slice(False), ValueError),
        (lambda: T.Slice(slice(0, 3, 0)), ValueError),
        (lambda: T.Slice(slice(0.5, 3)), TypeError),
        (lambda: T.Slice([True, False]), TypeError),
        (lambda: T.Slice("1"), TypeError),
        (lambda: T.Mask("EQ", 1), TypeError),
        (lambda: T.Mask(T.Relational.EQ, [1]), TypeError),
        (lambda: T.Mask(T.Relational.EQ, 1, "nonsense"), TypeError),
        (lambda: T.Mask(T.Relational.EQ, 1, str), ValueError),
        (lambda: T.PadEnd(3), TypeError),
        (lambda: T.PadEnd([0]), ValueError),
        (lambda: T.PadEnd([2.0]), TypeError),
        (lambda: T.PadEnd([10**6, 10**6]), ValueError),
        (lambda: T.PadEnd([2], [0]), TypeError),
        (lambda: T.Concatenate(False), TypeError),
        (lambda: T.Concatenate(0, np.zeros((1, 1))), ValueError),
        (lambda: T.Concatenate(0, np.array([None])), TypeError),
        (lambda: T.Duplicate(2), TypeError),
    ],
)
def test_bad_arguments_are_refused_when_built(build, error):
    with pytest.raises(error) as caught:
        build()
    assert type(caught.value) is error


def test_tuples_and_numpy_values_are_as_good_as_lists():
    assert T.Slice((0, 2), np.int64(1), ..., slice(np.int8(1), None)) == T.Slice(
        [0, 2], 1, None, slice(1, None)
    )
    assert T.Slice(np.array([0, 2])) == T.Slice([0, 2])
    assert T.PadEnd((3, None), np.float32(0.5)) == T.PadEnd([3, None], 0.5)
    assert T.Fill(np.str_("a")) == T.Fill("a")


@pytest.mark.parametrize("step", [None, 1, 2, -1, -3])
def test_every_slice_is_pythons(step):
    bounds, row = [None, -9, -5, -1, 0, 2, 5, 9], np.arange(5)
    for part in (slice(start, stop, step) for start in bounds for stop in bounds):
        assert_same(T.Slice(part)(row), row[part])
        assert T.Slice(part).spec(fl.Spec(int, [5])).shape == row[part].shape


def test_slice_keeps_the_layout_and_combines_lists_as_an_outer_product():
    images = noise(5, 3, 7, 9)
    dataset = fl.from_arrays({"image": images}, layout="CHW").map(T.Slice([2, 0], True, [1, -1, 1]))
    assert dataset.columns["image"] == fl.Spec(np.uint8, (2, 7, 3), "CHW")
    assert_same(dataset.arrays()["image"], images[np.ix_(range(5), [2, 0], range(7), [1, -1, 1])])


def test_an_index_that_one_row_lacks_names_that_row():
    with pytest.raises(fl.DataError, match="Slice.*sample 2.*index 2 is out of range"):
        load_in_batches(T.Slice(2), [np.arange(length) for length in (3, 4, 2, 5)])


@pytest.mark.parametrize("relation", list(T.Relational))
@pytest.mark.parametrize("rows", [[-1, 0, 3, 9], ["", "b", "b\0", "ä"], [b"", b"b\0", b"b", b"\xff"]])
def test_mask_compares_as_python_does(relation, rows):
    expected = [getattr(operator, relation.name.lower())(row, rows[1]) for row in rows]
    assert_same(load_in_batches(T.Mask(relation, rows[1]), rows), np.array(expected))


def test_constants_are_cast_as_c_does():
    assert not T.Mask(T.Relational.GT, -1)(np.arange(256, dtype=np.uint8)).any()
    assert_same(T.Fill(2**64 - 1)(np.zeros(1, np.uint64)), np.array([2**64 - 1], np.uint64))
    assert_same(T.Fill(0.5)(np.zeros(1, bool)), np.array([True]))
    assert_same(T.Fill(1e30)(np.zeros(1, np.float16)), np.array([np.inf], np.float16))
    assert_same(T.PadEnd([2], 0.1)(np.ones(1)), np.array([1, 0.1]))
    assert_same(T.PadEnd([2], 257)(np.zeros(1, np.uint8)), np.array([0, 1], np.uint8))


def test_text_is_never_cut_to_the_width_of_the_input():
    words = np.array(["a", "b"])
    assert T.Fill("longer")(words).tolist() == ["longer"] * 2
    assert T.PadEnd([3], "<pad>")(words).tolist() == ["a", "b", "<pad>"]
    assert T.PadEnd([3])(words.astype(bytes)).tolist() == [b"a", b"b", b""]
    assert T.Concatenate(0, np.array([b"<s>"]))(words.astype(bytes)).tolist() == [b"<s>", b"a", b"b"]
    assert load_in_batches(T.Fill(b"x\0"), [b"", b"abc"]) == [b"x\0"] * 2


@pytest.mark.parametrize(("value", "row"), [("a", b"a"), (b"a", "a"), (1, "1"), (b"1", 1)])
def test_numbers_text_and_bytes_do_not_mix(value, row):
    for op in (T.Fill(value), T.Mask(T.Relational.EQ, value), T.PadEnd([2], value)):
        with pytest.raises(fl.DataError, match="do not mix"):
            op(np.array([row]))


def test_pad_end_makes_a_batch_of_rows_that_vary_or_are_empty():
    rows = [np.arange(length, dtype=np.int16) for length in (0, 5, 2, 3, 0, 1)]
    expected = [[*row, -1, -1, -1][:3] for row in rows]
    assert_same(load_in_batches(T.PadEnd([3], -1), rows), np.array(expected, np.int16))
    assert_same(T.PadEnd([3])(np.int8(4)), np.array(4, np.int8))


def test_concatenate_keeps_its_own_copy_and_takes_an_empty_end():
    start = np.array([1, 2])
    op = T.Concatenate(prepend=start, append=np.array([]))
    start[:] = 0
    assert_same(op(np.array([3]), np.array([], np.int64), np.array([4])), np.array([1, 2, 3, 4]))


def test_duplicates_share_no_memory():
    images = noise(4, 5, 5, 3)
    dataset = fl.from_arrays({"image": images}).map(T.Duplicate(), "image", ["image", "copy"])
    for first, second in (next(iter(fl.Loader(dataset, 4))).values(), T.Duplicate()(images)):
        first[:] = 0
        assert_same(second, noise(4, 5, 5, 3))
    assert images.any()


@pytest.mark.parametrize("dtype", [np.uint8, np.int64, np.float16])
def test_unique_agrees_with_a_dict(dtype):
    rows = (noise(9, 3, 7) % np.arange(1, 10)[:, None, None]).astype(dtype)
    names = ["values", "indices", "counts"]
    dataset = fl.from_arrays({"x": rows}).map(T.Unique(), "x", names)
    batch = dataset.map(T.PadEnd([9]), "values").map(T.PadEnd([9]), "counts").arrays()
    for n, row in enumerate(rows.reshape(9, -1).tolist()):
        distinct = list(dict.fromkeys(row))
        padding = [0] * (9 - len(distinct))
        assert_same(batch["values"][n], np.array(distinct + padding, dtype))
        assert_same(batch["indices"][n], np.array([*map(distinct.index, row)], np.int32))
        assert_same(batch["counts"][n], np.array([*map(row.count, distinct), *padding], np.int32))


def test_unique_of_nans_zeros_scalars_and_nothing():
    values, indices, counts = T.Unique()(np.array([np.nan, -0.0, np.nan, 0.0]))
    assert (str(values.tolist()), indices.tolist(), counts.tolist()) == (
        "[nan, -0.0, nan]",
        [0, 1, 2, 1],
        [1, 2, 1],
    )
    assert [output.tolist() for output in T.Unique()(7)] == [[7], [0], [1]]
    assert [output.shape for output in T.Unique()(np.zeros((0, 2)))] == [(0,)] * 3
    with pytest.raises(fl.DataError, match="bool"):
        T.Unique()(np.array([True]))


def test_one_hot_op_keeps_axes_and_counts_negative_labels_from_the_end():
    labels = np.array([[[0], [-1]], [[2], [-3]]], np.int8)
    assert_same(T.OneHotOp(3, 0.3)(labels), (1 - 0.3) * np.eye(3)[labels] + 0.3 / 3)
    assert_same(T.OneHotOp(1)(np.array([0])), np.ones((1, 1)))
    for wrong in (3, -4, 1.0, True):
        with pytest.raises(fl.DataError):
            T.OneHotOp(3)(wrong)


@pytest.mark.parametrize(
    ("shape", "classes", "expected"),
    [((1, 1), 3, (3,)), ((1, 2), 3, (2, 3)), ((2,), 1, (2,)), ((), 1, ()), ((0,), 3, (0, 3))],
)
def test_one_hot_drops_axes_of_length_1(shape, classes, expected):
    assert T.OneHot(classes)(np.zeros(shape, np.uint8)).shape == expected


def test_one_hot_takes_more_classes_than_the_labels_dtype_counts():
    assert T.OneHot(300)(np.uint8(255)).argmax() == T.OneHotOp(300)(np.uint64(255)).argmax() == 255


def test_one_hot_after_a_function_whose_lengths_are_not_known():
    assert_same(
        load_in_batches([lambda label: np.array([label]), T.OneHot(3)], [2, 0]), np.eye(3, dtype=int)[[2, 0]]
    )
