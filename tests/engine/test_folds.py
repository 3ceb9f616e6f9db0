"""`Dataset.folds`, and stratifying by several labels a row."""

import numpy as np
import pytest
from PIL import Image

import feedline as fl


def read(dataset, name="row"):
    return dataset.keep(name).arrays()[name]


@pytest.mark.parametrize(
    "options", [{}, {"stratify": "label"}, {"groups": "patient", "stratify": "label"}], ids=str
)
def test_each_row_is_validated_once(options):
    rows = np.arange(103)
    dataset = fl.from_arrays({"row": rows, "label": rows % 7 == 0, "patient": rows // 3})
    folds = dataset.folds(5, **options)
    assert sorted(np.concatenate([read(val) for _, val in folds])) == [*rows]
    for train, val in folds:
        assert sorted([*read(train), *read(val)]) == [*rows]
        assert abs(len(val) - 20.6) < (3 if "groups" in options else 1)
        assert not options or abs(read(val, "label").sum() - 3) <= 1
        assert "groups" not in options or not {*read(train, "patient")} & {*read(val, "patient")}
    assert dataset.folds(5, **options) == folds
    assert read(dataset.folds(5, seed=1, **options)[0][1]).tolist() != read(folds[0][1]).tolist()


@pytest.mark.parametrize("form", ["vectors", "lists", "objects"])
def test_several_labels_a_row_are_spread_evenly(form):
    flags = np.random.default_rng(0).random((600, 12)) < np.geomspace(0.5, 0.01, 12)
    lists = [*map(np.flatnonzero, flags)]
    dataset = fl.from_arrays({"row": np.arange(600), "image": np.zeros((600, 8, 8, 3), np.uint8)})
    if form == "objects":
        objects = [{"boxes": np.tile([1.0, 1, 5, 5], (len(labels), 1)), "labels": labels} for labels in lists]
        dataset = dataset.with_columns(tags=objects).with_targets(tags=fl.targets.Objects("xyxy"))
    else:
        dataset = dataset.with_columns(tags=flags.astype(np.float32) if form == "vectors" else lists)

    def measure_error(parts):
        return np.abs([flags[read(part)].sum(axis=0) / flags.sum(axis=0) - 1 / 4 for part in parts]).mean()

    held_out = [val for _, val in dataset.folds(4, stratify="tags")]
    assert {*map(len, held_out)} == {150}
    assert all(flags[read(part)].any(axis=0).all() for part in held_out)
    assert measure_error(held_out) < measure_error([val for _, val in dataset.folds(4)]) / 3
    assert measure_error(dataset.split([0.25] * 4, stratify="tags")) == measure_error(held_out)


def test_folds_are_saved_and_resumed(tmp_path):
    for number in range(7):
        Image.new("RGB", (4, 4)).save(tmp_path / f"{number}.png")
    folds = fl.image_folder(tmp_path).folds(3, seed=2)
    for part in folds[1]:
        assert read(fl.from_json(part.to_json()), "path") == read(part, "path")
    with pytest.raises(ValueError, match="other rows"):
        fl.Loader(folds[1][0], 2, seed=0).load_state_dict(fl.Loader(folds[2][0], 2, seed=0).state_dict())


def test_bad_arguments_are_named():
    dataset = fl.from_arrays({"image": np.zeros((3, 4, 4, 3), np.uint8)})
    with pytest.raises(ValueError, match="only 3 rows"):
        dataset.folds(4)
    with pytest.raises(ValueError, match="k must be at least 2"):
        dataset.folds(1)
    with pytest.raises(ValueError, match="stratify needs a label"):
        dataset.folds(2, stratify="image")
