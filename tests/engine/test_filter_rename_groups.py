import pickle

import numpy as np
import pytest
from support import assert_same, joined, noise, write_scenes
from support.annotated import write_coco
from support.painted import scenes

import feedline as fl
from feedline import transforms as T

LABELS = np.arange(2053) * 7 % 11


@pytest.fixture
def broken():
    """No image of it can be decoded."""
    columns = {
        "image": [b"not an image"] * len(LABELS),
        "label": LABELS,
        "name": [f"n{each}" for each in LABELS],
    }
    return fl.from_arrays(columns, classes=[*"abcdefghijk"]).map(T.Decode())


@pytest.fixture
def masked(tmp_path):
    write_scenes(tmp_path)
    return fl.open(tmp_path).with_targets(mask=fl.targets.Mask(fill=255))


def epoch(dataset, **options):
    return [*fl.Loader(dataset, 3, seed=0, workers=0, **options)]


@pytest.mark.parametrize(
    "arguments",
    [
        (lambda label: label in (3, 4), "label"),
        (lambda row: row["label"] in (3, 4),),
        (lambda row: row["label"] == 3 or row["name"] == "n4",),
        (lambda name, label: np.bool_(name == "n3" or label == 4), ["name", "label"]),
    ],
)
def test_filter_reads_only_what_is_looked_at(broken, arguments):
    kept = broken.filter(*arguments)
    assert kept == broken.select(np.isin(LABELS, (3, 4)))
    assert kept.classes == broken.classes


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((lambda label: label == 3,), TypeError, "looked at no column"),
        ((lambda label: label < 3,), TypeError, "given the whole row"),
        ((lambda row: row["lable"],), KeyError, "Did you mean 'label'"),
        ((lambda label: None, "label"), TypeError, "one bool"),
        ((lambda label: [label], "label"), TypeError, "one bool"),
        ((LABELS < 3,), TypeError, "use select"),
        ((lambda row: row["image"].any(),), fl.DataError, "sample 0"),
    ],
)
def test_mistaken_filters(broken, arguments, error, message):
    with pytest.raises(error, match=message):
        broken.filter(*arguments)


def test_a_filter_that_keeps_nothing_warns(broken):
    with pytest.warns(UserWarning, match="none of the 2,053 rows. Labels are numbers"):
        broken.filter(lambda row: row["label"] == "a")


def test_filter_sees_mapped_values_but_no_random_ones():
    rows = fl.from_arrays({"image": noise(7, 5, 5, 3), "label": np.arange(7)}).map(T.RandomCrop(3))
    assert len(rows.map(lambda label: label - 2, "label").filter(lambda label: label < 0, "label")) == 2
    with pytest.raises(ValueError, match="RandomCrop.*random"):
        rows.filter(lambda row: row["image"].any())
    with pytest.raises(ValueError, match="partners"):
        scenes().map(T.Mosaic(32)).filter(lambda row: True)


def test_filter_on_objects():
    dataset = scenes()
    objects = [sample["objects"] for sample in dataset]
    middle = np.median([each["masks"].sum() for each in objects])
    for test in (lambda each: len(each["boxes"]), lambda each: each["masks"].sum() > middle):
        wanted = [bool(test(each)) for each in objects]
        assert 0 < sum(wanted) < len(wanted)
        assert dataset.filter(test, "objects") == dataset.select(wanted)
    for test in len, bool:
        with pytest.raises(TypeError, match="To count objects"):
            dataset.filter(test, "objects")


def test_filter_opens_no_image_whose_size_is_stated(tmp_path):
    write_coco(tmp_path)
    dataset = fl.open(tmp_path)
    wanted = [len(sample["objects"]["boxes"]) > 1 for sample in dataset]
    for file in tmp_path.glob("*/*.jpg"):
        file.write_bytes(b"")
    assert 0 < sum(wanted) < len(wanted)
    assert dataset.filter(lambda row: len(row["objects"]["boxes"]) > 1) == dataset.select(wanted)


def test_rename_changes_no_value_and_keeps_fusion(masked):
    steps = [T.RandomResizedCrop(9), T.ToTensor()]
    plain = masked.keep("image")
    back = plain.rename(image="img").rename({"img": "image"})
    assert_same(epoch(back.map(steps)), epoch(plain.map(steps)))
    plans = [fl.Loader(each.map(steps), 3, workers=0).explain() for each in (back, plain)]
    assert plans[0] == plans[1]


def test_targets_follow_and_are_padded_under_new_names(masked):
    crop, names = T.RandomCrop(31), {"image": "pixel_values", "mask": "labels"}

    def renamed(batches):
        return [{names.get(name, name): values for name, values in batch.items()} for batch in batches]

    expected = renamed(epoch(masked.map(crop)))
    assert_same(epoch(masked.rename(mask="labels").map(crop).rename(image="pixel_values")), expected)
    late = pickle.loads(pickle.dumps(masked.rename(names))).cache()
    assert_same(epoch(late.rename(pixel_values="image").map(crop).rename(image="pixel_values")), expected)
    assert_same(
        epoch(late, collate={"pixel_values": "pad"}), renamed(epoch(masked, collate={"image": "pad"}))
    )
    for change in (
        lambda: late.map(crop, "pixel_values"),
        lambda: late.with_columns(labels=np.zeros((8, 3, 3), np.uint8)),
        lambda: late.with_targets(matrix=fl.targets.Matrix()),
    ):
        with pytest.raises(ValueError, match="Call rename after"):
            change()


def test_class_names_go_with_their_column():
    rows = fl.from_arrays({"label": [0, 1, 2], "coarse": [0, 0, 1]}, classes=[*"abc"])
    moved = rows.rename(label="y")
    assert moved.classes == rows.rename(label="labels").classes == moved.rename(y="label").classes == [*"abc"]
    assert moved.map(lambda coarse: coarse + 1, "coarse").classes == [*"abc"]
    assert moved.map(lambda y: y + 1, "y").classes is None
    assert rows.rename(label="coarse", coarse="label").classes is None
    assert moved.rename(coarse="label").classes is None
    assert rows.keep("coarse").rename(coarse="label").classes is None
    assert fl.from_arrays({"y": [0, 1]}, classes=[*"ab"]).rename(y="label").classes == [*"ab"]


@pytest.mark.parametrize(
    ("names", "error", "message"),
    [
        ({}, TypeError, "as in rename"),
        ({"columns": {"image": "x"}}, TypeError, "as in rename"),
        ({"pixel_values": "image"}, ValueError, "old name comes first"),
        ({"image": "path"}, ValueError, "two columns would be named 'path'"),
        ({"image": "x", "mask": "image"}, ValueError, "target cannot be named"),
    ],
)
def test_mistaken_names(masked, names, error, message):
    with pytest.raises(error, match=message):
        masked.rename(**names)


def test_with_classes_refuses_names_that_change_places(broken):
    assert broken.with_classes([*"abc"]).classes == [*"abc"]
    with pytest.raises(ValueError, match="'b' would keep the label 1, which would stand for 'c'"):
        broken.with_classes([*"bc"])


def patients(seed, mixed):
    rng = np.random.default_rng(seed)
    group = rng.permutation(np.arange(301).repeat(rng.integers(1, 12, 301)))
    label = rng.choice(3, len(group) if mixed else 301, p=[0.85, 0.1, 0.05])
    columns = {"row": np.arange(len(group)), "group": group, "label": label if mixed else label[group]}
    return fl.from_arrays(columns)


@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize("stratify", [None, "label"])
def test_no_group_is_in_two_parts(stratify, mixed):
    fractions = [0.7, 0.2, 0.1]
    for seed in range(5):
        dataset = patients(seed, mixed)
        parts = [
            part.arrays() for part in dataset.split(fractions, seed=seed, stratify=stratify, groups="group")
        ]
        assert sorted(joined(parts)["row"]) == [*range(len(dataset))]
        assert sum(len(set(part["group"])) for part in parts) == 301
        totals = np.bincount(dataset.arrays()["label"])
        for part, fraction in zip(parts, fractions, strict=True):
            assert abs(len(part["row"]) - fraction * len(dataset)) <= 11
            if stratify:
                assert np.abs(np.bincount(part["label"], minlength=3) - fraction * totals).max() <= 11


def test_a_small_part_gets_groups_of_every_size_and_the_seed_chooses_them():
    dataset = fl.from_arrays({"group": np.arange(200).repeat([2, 20] * 100)})
    held = [
        set(dataset.split([0.9, 0.1], seed=seed, groups="group")[1].arrays()["group"]) for seed in range(20)
    ]
    assert len({*map(frozenset, held)}) == 20
    assert 0.4 < np.mean([group % 2 for each in held for group in each]) < 0.6


def test_uneven_groups():
    dataset = fl.from_arrays({"group": ["large"] * 70 + [f"g{each}" for each in range(30)]})
    for seed in range(10):
        assert [*map(len, dataset.split([0.8, 0.2, 0], seed=seed, groups="group"))] == [80, 20, 0]
    with pytest.raises(ValueError, match="part 1 would be empty"):
        dataset.select(slice(70)).split([0.5, 0.5], groups="group")


def test_all_survive_json_a_cache_concat_and_a_resume(masked, tmp_path_factory):
    def made(seed=0):
        rows = masked.with_columns(scene=np.arange(8) // 2).filter(lambda row: row["scene"] != 1)
        first, second = rows.map(T.CenterCrop(21)).split([4, 2], seed=seed, groups="scene")
        parts = [each.rename(image="pixel_values", mask="labels") for each in (second, first)]
        return parts[0].concat(parts[1]).with_classes([*"abc"])

    dataset = made()
    loaded = fl.from_json(dataset.to_json())
    assert loaded == dataset != made(1)
    assert_same(epoch(loaded.cache(tmp_path_factory.mktemp("cache"))), expected := epoch(dataset))
    loader, resumed = (fl.Loader(each, 3, seed=0, workers=0) for each in (dataset, loaded))
    next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    assert_same([*resumed], expected[1:])
