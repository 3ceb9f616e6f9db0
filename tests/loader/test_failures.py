"""Errors in workers, and samples that are skipped."""

import numpy as np
import pytest
from loading import RECIPE, in_step, labels, numbers, ranks_of
from support import assert_same, joined, noise

import feedline as fl
from feedline import transforms as T


def with_bad_rows(count, bad):
    """Floats outside 0 to 1 cannot become pixels."""
    images = noise(count, 9, 7, 3) / np.float32(255)
    images[bad] = 2
    dataset = fl.from_arrays({"image": images, "label": np.arange(count)})
    return dataset.map([T.ConvertImageDtype("uint8"), *RECIPE])


def failing(error):
    def explode(label):
        if label == 13:
            raise error
        return label

    return numbers(40).map(explode)


@pytest.mark.parametrize("workers", [0, 1, 4])
def test_bad_data_arrives_in_its_turn_and_names_the_sample(workers):
    loader, seen = fl.Loader(with_bad_rows(900, [701]), 4, workers=workers), []
    with pytest.raises(fl.DataError, match=r"step 1, ConvertImageDtype.*sample 701"):
        seen.extend(loader)
    assert len(seen) == 175
    assert loader.state_dict()["position"] == 700
    assert labels([next(iter(loader))]) == [[0, 1, 2, 3]]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_a_bug_in_a_users_step_reaches_the_caller_as_it_is(workers, on_error):
    with pytest.raises(KeyError, match="oops") as caught:
        list(fl.Loader(failing(KeyError("oops")), 4, workers=workers, on_error=on_error, executor="threads"))
    assert "sample 13" in caught.value.__notes__[0]
    assert "explode" in [entry.name for entry in caught.traceback]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(("raised", "caught"), [(StopIteration, RuntimeError), (SystemExit, SystemExit)])
def test_no_exception_passes_for_the_end_of_the_epoch(workers, raised, caught):
    with pytest.raises(caught):
        list(fl.Loader(failing(raised()), 4, workers=workers, executor="threads"))


@pytest.mark.parametrize("workers", [0, 3])
def test_skipping_changes_no_other_sample(workers):
    bad, arguments = [0, 17, 18, 299], {"shuffle": True, "seed": 0, "workers": workers}
    loader = fl.Loader(with_bad_rows(300, bad), 4, on_error="skip", **arguments)
    clean = fl.Loader(with_bad_rows(300, []), 4, **arguments)
    with pytest.warns(UserWarning, match="Skipped .*sample") as caught:
        epochs = [joined(loader), joined(loader)]
    for epoch in epochs:
        whole = joined(clean)
        assert_same(epoch, {name: values[~np.isin(whole["label"], bad)] for name, values in whole.items()})
    assert [warning.filename.endswith("support.py") for warning in caught] == [True] * 4
    assert sorted(sample.row for sample in loader.skipped) == bad
    assert all(f"sample {row}" in error and path is None for row, path, error in loader.skipped)


@pytest.mark.filterwarnings("ignore:Skipped")
def test_skipping_keeps_the_ranks_in_step_and_the_padding_marked():
    ranks = ranks_of(with_bad_rows(7, [0, 2, 3]), 2, 2, on_error="skip", last="pad")
    batches = in_step(ranks)
    assert labels(batches) == [[1], [], [4, 5], [6]]
    assert joined(batches)["valid"].all()
    assert batches[1]["image"].shape == (0, 3, 8, 6)


def test_peek_raises_or_skips_as_the_iterator_would():
    with pytest.raises(fl.DataError, match="sample 1"):
        fl.Loader(with_bad_rows(5, [1]), 4).peek()
    with pytest.warns(UserWarning, match="Skipped"):
        assert labels([fl.Loader(with_bad_rows(5, [1]), 4, on_error="skip").peek()]) == [[0, 2, 3]]
