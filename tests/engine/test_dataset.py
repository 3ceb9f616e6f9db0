"""Dataset's methods, against the same done to plain arrays."""

import pickle
import random

import numpy as np
import pytest
from support import assert_same, joined, noise
from support.shards import picture

import feedline as fl
from feedline import transforms as T

IMAGES, LABELS, CLASSES = noise(11, 5, 7, 3), np.arange(11) % 3, ["a", "b", "c"]
NAMES = [f"row {row}" for row in range(11)]


@pytest.fixture
def dataset():
    return fl.from_arrays({"image": IMAGES, "label": LABELS, "name": NAMES}, classes=CLASSES)


def numbered(count, **more):
    return fl.from_arrays({"row": np.arange(count), **more})


def rows_of(dataset):
    return dataset.arrays()["row"].tolist()


def test_rows_and_arrays(dataset):
    assert (len(dataset), dataset.classes) == (11, CLASSES)
    assert dataset.columns == {
        "image": fl.Spec(np.uint8, (5, 7, 3), "HWC"),
        "label": fl.Spec(np.int64),
        "name": fl.Spec(str),
    }
    assert_same(dataset[np.int8(-2)], {"image": IMAGES[9], "label": LABELS[9], "name": "row 9"})
    assert_same(dataset.arrays(), {"image": IMAGES, "label": LABELS, "name": NAMES})
    assert [row["name"] for row in dataset] == NAMES


@pytest.mark.parametrize(
    ("index", "error"),
    [(11, IndexError), (-12, IndexError), (2**40, IndexError)]
    + [(index, TypeError) for index in ("image", slice(2), [1], True, 1.0)],
)
def test_a_bad_index(dataset, index, error):
    with pytest.raises(error):
        dataset[index]


def test_nothing_that_it_hands_out_can_change_it(dataset):
    before = dataset.arrays()
    dataset.arrays()["image"][...] = dataset[0]["image"][...] = 0
    dataset.columns.clear()
    dataset.classes.clear()
    dataset.map(T.Cutout(9)).select([1]).with_columns(label=[9]).keep("label")
    assert_same(dataset.arrays(), before)
    assert dataset.classes == CLASSES


def test_map_replaces_its_input_unless_told_otherwise(dataset):
    flip = T.RandomHorizontalFlip(1)
    assert_same(dataset.map(flip).arrays(), {"image": IMAGES[:, :, ::-1], "label": LABELS, "name": NAMES})
    both = dataset.map(flip, output_columns="mirror").arrays()
    assert_same(both, dataset.arrays() | {"mirror": IMAGES[:, :, ::-1]})


def test_map_over_several_columns(dataset):
    swapped = dataset.map(lambda label, name: (name, label), ["label", "name"])
    assert_same(swapped.arrays(), {"image": IMAGES, "label": NAMES, "name": LABELS})
    summed = dataset.map(lambda image, label: image[0, 0, 0] + label, ["image", "label"], "sum")
    assert_same(summed.arrays()["sum"], IMAGES[:, 0, 0, 0] + LABELS)


def test_the_default_input_is_image_or_the_only_column(dataset):
    assert_same(dataset.keep("label").map(T.OneHot(3)).arrays()["label"], np.eye(3, dtype=np.int64)[LABELS])
    with pytest.raises(ValueError, match="'label', 'name'"):
        dataset.keep(["label", "name"]).map(T.OneHot(3))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((T.ToTensor(), "imgae"), ValueError, "no column 'imgae'.*'image'"),
        ((T.ToTensor(), "label"), fl.DataError, "ToTensor.* on 'label'.*not int64"),
        ((T.ToTensor(), None, ["a", "b"]), fl.DataError, "1 column.*2 name"),
        ((T.Duplicate(), None, ["a", "a"]), ValueError, "output_columns"),
        ((T.ToTensor,), ValueError, r"Write ToTensor\(\.\.\.\)"),
        (([],), ValueError, "empty"),
        (("ToTensor",), TypeError, "a transform or a function"),
    ],
)
def test_mistakes_are_raised_at_map(dataset, arguments, error, message):
    with pytest.raises(error, match=message):
        dataset.map(*arguments)


def test_draws_are_fresh_outside_a_loader():
    crops = fl.from_arrays({"image": noise(1, 99, 99, 3)}).map(T.RandomCrop(2))
    assert len({crops[0]["image"].tobytes() for _ in range(5)}) > 1
    assert len({crops.arrays()["image"].tobytes() for _ in range(5)}) > 1


def test_a_steps_draws_do_not_depend_on_other_kinds_of_step_or_on_how_maps_are_cut(dataset):
    def images(mapped):
        return joined(fl.Loader(mapped, 4, seed=0, workers=0))["image"]

    first, second = T.RandomCrop((4, 6)), T.RandomCrop(2)
    expected = images(dataset.map([first, second]))
    assert_same(images(dataset.map(first).map(second)), expected)
    assert_same(images(dataset.map([T.RandomVerticalFlip(0), first, T.RandomErasing(0), second])), expected)


@pytest.mark.parametrize(
    "indices",
    [[3, 3, -1, 0], range(2, 5), np.array([10, 1], np.uint8), slice(None, None, -3), LABELS == 1, []],
    ids=["list", "range", "uint8", "slice", "mask", "none"],
)
def test_select(dataset, indices):
    chosen = dataset.select(indices)
    expected = {"image": IMAGES[indices], "label": LABELS[indices], "name": np.array(NAMES)[indices].tolist()}
    assert_same(chosen.arrays(), expected)
    assert chosen.classes == CLASSES


def test_select_keeps_its_own_indices():
    indices = np.array([4, 2])
    chosen = numbered(300).select(indices)
    indices[0] = 0
    assert rows_of(chosen) == [4, 2]
    assert rows_of(numbered(300).select(np.int8([-1, 127]))) == [299, 127]


@pytest.mark.parametrize(
    ("indices", "error"),
    [([11], IndexError), ([-12], IndexError), ([True], ValueError), ([1.0], TypeError), (3, TypeError)],
)
def test_bad_selections(dataset, indices, error):
    with pytest.raises(error):
        dataset.select(indices)


@pytest.mark.parametrize(
    ("fractions", "sizes"),
    [([0.8, 0.2], [81, 20]), ([1 / 3] * 3, [34, 33, 34]), ([90, 0, 11], [90, 0, 11]), ([1], [101])],
)
def test_split_deals_every_row_once_in_order(fractions, sizes):
    parts = list(map(rows_of, numbered(101).split(fractions)))
    assert list(map(len, parts)) == sizes
    assert all(part == sorted(part) for part in parts)
    assert sorted(row for part in parts for row in part) == list(range(101))


def test_split_follows_its_seed_and_favours_no_row():
    rows = numbered(10)
    held_out = [rows_of(rows.split([0.7, 0.3], seed=seed)[1]) for seed in range(500)]
    assert held_out[0] == rows_of(rows.split([0.7, 0.3])[1])
    assert np.abs(np.bincount(np.ravel(held_out)) - 150).max() < 4 * np.sqrt(500 * 0.3 * 0.7)


@pytest.mark.parametrize("as_text", [False, True])
def test_a_stratified_split_keeps_the_proportions(as_text):
    counts, shares = np.array([2000, 31, 10, 3, 57]), [0.7, 0.2, 0.1]
    labels = np.random.default_rng(0).permutation(np.repeat(np.arange(5), counts))
    rows = numbered(len(labels), label=labels.astype(str) if as_text else labels)
    for part, share in zip(rows.split(shares, stratify="label"), shares, strict=True):
        assert np.abs(np.bincount(labels[rows_of(part)], minlength=5) - counts * share).max() < 1.5


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"fractions": [0.5, 0.4]}, ValueError, "add up to 1"),
        ({"fractions": [80, 20]}, ValueError, "add up to 11"),
        ({"fractions": [1.5, -0.5]}, ValueError, "fractions"),
        ({"fractions": [np.nan, 1]}, ValueError, "fractions"),
        ({"fractions": 0.8}, TypeError, r"such as \[0.9, 0.1\]"),
        ({"seed": None}, TypeError, "seed"),
        ({"stratify": LABELS}, TypeError, "with_columns"),
        ({"stratify": "lable"}, ValueError, "'label'"),
        ({"stratify": "image"}, ValueError, "a label or a vector of labels"),
    ],
)
def test_bad_splits(dataset, arguments, error, message):
    with pytest.raises(error, match=message):
        dataset.split(**{"fractions": [0.5, 0.5]} | arguments)


def test_concat_keeps_each_sides_steps(dataset):
    other = dataset.select([2, 0]).map(T.RandomVerticalFlip(1)).keep(["name", "label", "image"])
    both = dataset.concat(other)
    assert_same(both.arrays()["image"], np.concatenate([IMAGES, IMAGES[[2, 0], ::-1]]))
    assert (both.arrays()["name"], both.classes) == ([*NAMES, "row 2", "row 0"], CLASSES)


def test_concat_lets_lengths_vary(dataset):
    both = dataset.concat(dataset.map(T.Pad((1, 0))))
    assert both.columns["image"].shape == (5, None, 3)
    assert_same(both.map(T.CenterCrop((5, 7))).arrays()["image"], np.concatenate([IMAGES, IMAGES]))


def test_concat_refuses_what_would_change_meaning(dataset):
    with pytest.raises(fl.DataError, match="classes differ"):
        dataset.concat(fl.from_arrays(dataset.arrays(), classes=CLASSES[::-1]))
    for other in (dataset.keep("image"), dataset.with_columns(fold=LABELS), dataset.map(T.PILToTensor())):
        with pytest.raises(fl.DataError, match="columns differ"):
            dataset.concat(other)
    with pytest.raises(TypeError, match="takes a Dataset"):
        dataset.concat([dataset])


def test_with_columns_adds_and_replaces_with_copies(dataset):
    folds = np.arange(11) % 2
    changed = dataset.map(T.OneHot(3), "label", "hot").with_columns(label=LABELS[::-1], fold=folds)
    folds[...] = 9
    more = {"label": LABELS[::-1], "hot": np.eye(3, dtype=np.int64)[LABELS], "fold": np.arange(11) % 2}
    assert_same(changed.arrays(), dataset.arrays() | more)
    with pytest.raises(ValueError, match=r"10 values.*11 rows"):
        dataset.with_columns(fold=folds[1:])


def test_keep_chooses_and_orders(dataset):
    assert_same(dataset.keep(["name", "label"]).arrays(), {"name": NAMES, "label": LABELS})
    with pytest.raises(ValueError, match="no column 'image'"):
        dataset.keep("label").keep("image")


def test_a_dropped_column_is_never_computed(dataset):
    calls = []
    mapped = dataset.map(lambda image: calls.append(1) or image)
    mapped = mapped.concat(mapped.map(T.Cutout(2))).select([0, 12, 3, 14])
    calls.clear()
    mapped.keep("label").arrays()
    mapped.with_columns(image=IMAGES[:4]).arrays()
    mapped.split([0.5, 0.5], stratify="label")
    list(fl.Loader(mapped, 2, as_tuple=("label",), workers=0))
    assert not calls
    mapped.arrays()
    assert len(calls) == 4


def test_a_folders_labels_need_no_file(tmp_path):
    paths = [tmp_path / name / "0.png" for name in CLASSES]
    for path in paths:
        path.parent.mkdir()
        path.write_bytes(picture(0))
    folder = fl.image_folder(tmp_path).map(T.Resize((4, 4)))
    for path in paths:
        path.unlink()
    assert folder.keep("label").arrays()["label"].tolist() == [0, 1, 2]
    with pytest.raises(fl.DataError, match=r"0\.png"):
        folder.arrays()


def test_a_function_can_be_mapped_over_a_bad_first_row():
    files = fl.from_arrays({"image": [b"", picture(0)]}).map([T.Decode(), np.mean])
    assert files.columns["image"] == fl.Spec(np.float64)
    with pytest.raises(fl.DataError, match=r"sample 0.*empty"):
        files.select([0]).map(np.sqrt).arrays()


def test_datasets_made_alike_are_equal(dataset):
    def made(seed):
        return dataset.map(T.Pad(1)).split([0.5, 0.5], seed=seed)[0].with_columns(fold=range(6))

    assert len({made(0), made(0), made(1)}) == 2
    assert_same(pickle.loads(pickle.dumps(made(0))).arrays(), made(0).arrays())


def changed_alike(rng, dataset, table):
    """One random call on a dataset, and what it should do to a dict of its arrays."""
    count, name, new = len(dataset), rng.choice(list(table)), rng.choice("abcd")
    match rng.randrange(7):
        case 0:
            rows = rng.choices(range(count), k=rng.randint(1, 9))
            return dataset.select(rows), {name: values[rows] for name, values in table.items()}
        case 1:
            names = rng.sample(list(table), rng.randint(1, len(table)))
            return dataset.keep(names), {name: table[name] for name in names}
        case 2:
            values = np.array(rng.choices(range(99), k=count))
            return dataset.with_columns(**{new: values}), table | {new: values}
        case 3:
            return dataset.map(lambda value: value * 3, name, new), table | {new: table[name] * 3}
        case 4:
            mapped = dataset.map(lambda value, index: value + index, name)
            return mapped, table | {name: table[name] + np.arange(count)}
        case 5:
            both = dataset.concat(dataset.select([0]))
            return both, {name: np.append(values, values[0]) for name, values in table.items()}
    both = dataset.concat(dataset.map(np.negative, name))
    return both, {
        each: np.append(values, -values if each == name else values) for each, values in table.items()
    }


def test_random_chains_of_calls():
    rng = random.Random(0)
    for _ in range(150):
        table = {"a": np.arange(5), "b": np.arange(5) * 10}
        dataset = fl.from_arrays(table)
        for _ in range(7):
            dataset, table = changed_alike(rng, dataset, table)
        assert_same(dataset.arrays(), table)


NAMED = fl.from_arrays({"label": [1, 2, 1, 2]}, classes=["a", "b", "c"])


@pytest.mark.parametrize(
    ("change", "names"),
    [
        (lambda dataset: dataset.map(lambda label: label - 1), None),
        (lambda dataset: dataset.map(lambda label: min(label, 1)), None),
        (lambda dataset: dataset.with_columns(label=[0, 1, 0, 1]), None),
        (lambda dataset: dataset.map(lambda label: label - 1).with_classes(["b", "c"]), ["b", "c"]),
        (lambda dataset: dataset.map(T.TypeCast("int32")), ["a", "b", "c"]),
        (lambda dataset: dataset.map(T.OneHotOp(3)), ["a", "b", "c"]),
        (lambda dataset: dataset.with_columns(label=[1, 2, 0, 2]), None),
        (lambda dataset: dataset.with_columns(label=np.int8([1, 2, 1, 2])), ["a", "b", "c"]),
        (lambda dataset: dataset.map(lambda label, index: label * (index != 3)), None),
        (lambda dataset: dataset.map(lambda label: label - 1, output_columns="less"), ["a", "b", "c"]),
    ],
)
def test_class_names_last_while_the_labels_keep_their_numbers(change, names):
    assert change(NAMED).classes == names
