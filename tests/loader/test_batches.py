"""What a batch holds, and who owns it."""

import numpy as np
import pytest
from support import assert_same, joined, noise
from support.loading import RECIPE, augmented, labels, numbers, pictures

import feedline as fl
from feedline import transforms as T


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("length", [1, 3, 4, 5, 8, 13])
def test_the_last_batch(length, workers):
    def loader(last):
        return fl.Loader(augmented(length), 4, shuffle=True, seed=0, last=last, workers=workers)

    kept, dropped, padded = (list(loader(last)) for last in ("keep", "drop", "pad"))
    assert [len(loader(last)) for last in ("keep", "drop", "pad")] == [len(kept), length // 4, len(kept)]
    assert sorted(joined(kept)["label"]) == list(range(length))
    assert_same(dropped, kept[: length // 4])
    assert {len(batch["image"]) for batch in padded} == {4}
    positions = np.arange(4 * len(padded))
    repeated = {name: values[positions % length] for name, values in joined(kept).items()}
    assert_same(joined(padded), {**repeated, "valid": positions < length})


def test_padding_must_be_told_from_the_real_samples():
    with pytest.raises(ValueError, match='must include "valid"'):
        fl.Loader(numbers(5), 4, last="pad", as_tuple=("label",))
    with pytest.raises(ValueError, match="the dataset has one"):
        fl.Loader(numbers(5).with_columns(valid=[1] * 5), 4, last="pad")
    only_valid = fl.Loader(numbers(5), 4, last="pad", as_tuple=("valid",))
    assert [valid.tolist() for (valid,) in only_valid] == [[True] * 4, [True, False, False, False]]


def test_as_tuple_nests():
    dataset = augmented(6).with_columns(name=list("abcdef"))
    whole = fl.Loader(dataset, 4, seed=0).peek()
    nested = fl.Loader(dataset, 4, seed=0, as_tuple=(["image", ("name",)], "label")).peek()
    assert_same(nested, ([whole["image"], (list("abcd"),)], whole["label"]))
    assert_same(fl.Loader(dataset, 4, as_tuple="label").peek(), (whole["label"],))


def test_a_column_that_is_dropped_is_never_computed():
    calls = []
    dataset = pictures(6).map(lambda image: calls.append(1) or image)
    calls.clear()
    assert len(list(fl.Loader(dataset, 4, as_tuple=("label",)))) == 2
    assert not calls


@pytest.mark.parametrize("workers", [0, 1, 3])
def test_batches_and_their_views_can_be_kept_for_epochs(workers):
    """These are large enough for their memory to be recycled."""
    dataset = pictures(600, 32, 32).map([T.RandomHorizontalFlip(), T.ToTensor()])
    loader = fl.Loader(dataset, 32, shuffle=True, seed=0, workers=workers)
    kept, copies = [], []
    for step, batch in enumerate(loader):
        kept.append([batch["image"], batch["image"][3:5, 0].T, memoryview(batch["image"])][step % 3])
        copies.append(np.array(kept[-1]))
    for _ in range(2):
        for batch in loader:
            batch["image"][...] = -1
    assert_same([np.asarray(view) for view in kept], copies)


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("steps", [[], [T.CenterCrop((9, 7))], [lambda image: image], RECIPE])
def test_editing_a_batch_changes_nothing_else(steps, fuse):
    images = noise(300, 9, 7, 3)
    dataset = fl.from_arrays({"image": images, "label": np.arange(300)})
    dataset = (dataset.map(steps) if steps else dataset).map(T.TypeCast("int64"), "label", "twin")
    loader = fl.Loader(dataset, 7, seed=0, workers=2, fuse=fuse, executor="threads")
    for batch, expected in zip(loader, list(fl.Loader(dataset, 7, seed=0, fuse=fuse)), strict=True):
        for name, values in batch.items():
            assert_same(values, expected[name])
            assert values.flags.c_contiguous
            assert values.ctypes.data % 64 == 0
            values[...] = 0
    assert_same(images, noise(300, 9, 7, 3))
    assert labels(loader)[-1] == list(range(294, 300))


def test_explain_says_what_is_fused_and_what_is_left_in_python():
    def brighten(image):
        return image + 1

    plan = fl.Loader(augmented(1500).map(brighten), 8, shuffle=True, workers=2, executor="threads").explain()
    assert plan.startswith("1,500 samples, shuffled: 188 batches of 8, on 2 threads")
    (fused,) = (line for line in plan.splitlines() if "fused:" in line)
    assert all(type(step).__name__ in fused for step in RECIPE)
    assert "python: brighten" in plan
    assert "fused" not in fl.Loader(augmented(5), 8, fuse=False).explain()


def test_stats_count_what_was_consumed():
    loader = fl.Loader(augmented(50), 8, workers=2)
    list(loader)
    next(iter(loader))
    stats = loader.stats()
    assert (stats["batches"], stats["samples"]) == (8, 58)
    assert stats["waited"] > 0
    assert any(stage.startswith("fused") and seconds > 0 for stage, seconds in stats["stages"].items())
