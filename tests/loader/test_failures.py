"""Errors in workers, and samples that are skipped."""

import errno
import os

import numpy as np
import pytest
from support import assert_same, joined, noise
from support.loading import RECIPE, in_step, labels, numbers, ranks_of
from support.shards import picture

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
    assert [warning.filename.endswith("support/__init__.py") for warning in caught] == [True] * 4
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


class Refusing(T.Transform):
    """Refuses the label 13."""

    names_row: bool

    def apply(self, batch, drawn, spec):
        for row in np.flatnonzero(batch == 13):
            raise fl.DataError("it is unlucky", row=row if self.names_row else None)
        return batch


def nested_call(label):
    T.ConvertImageDtype("uint8")(np.full((2, 2, 1), 2.0 if label == 13 else 0.0))
    return label


@pytest.mark.parametrize("batch_size", [1, 4, 7, 40])
@pytest.mark.parametrize(
    "step", [Refusing(True), Refusing(False), nested_call], ids=["row", "no row", "nested"]
)
def test_skipping_removes_just_the_sample_that_a_users_step_refuses(step, batch_size):
    loader = fl.Loader(numbers(40).map(step), batch_size, on_error="skip", workers=2)
    with pytest.warns(UserWarning, match="sample 13"):
        assert joined(loader)["label"].tolist() == [*range(13), *range(14, 40)]
    assert [row for row, _, _ in loader.skipped] == [13]


def test_a_users_transform_gets_one_batch_a_call_and_fails_in_its_turn():
    sizes = set()

    class Breaking(T.Transform):
        def apply(self, batch, drawn, spec):
            sizes.add(len(batch))
            return batch // (1 // (701 not in batch))

    seen = []
    with pytest.raises(ZeroDivisionError):
        seen.extend(fl.Loader(numbers(900).map(Breaking()), 4, workers=2))
    assert (len(seen), sizes) == (175, {4})


def test_a_batch_that_fails_with_no_bad_sample_is_not_skipped():
    class Crowded(T.Transform):
        def apply(self, batch, drawn, spec):
            if len(batch) > 1:
                raise fl.DataError("too many")
            return batch

    with pytest.raises(fl.DataError, match="none of its samples does alone"):
        list(fl.Loader(numbers(8).map(Crowded()), 4, on_error="skip"))


@pytest.mark.parametrize("code", [errno.EMFILE, errno.ENOMEM, errno.EIO])
def test_a_fault_of_the_machine_is_not_skipped(code):
    class Rows(list):
        def __getitem__(self, index):
            if index == 5:
                raise OSError(code, os.strerror(code))
            return index

    with pytest.raises(OSError, match=os.strerror(code)):
        list(fl.Loader(fl.from_sequence(Rows(range(8)), "label"), 4, on_error="skip"))


def test_a_file_that_is_gone_is_skipped_but_not_a_whole_mount(tmp_path):
    paths = [tmp_path / f"{row}.png" for row in range(3)]
    for path in paths:
        path.write_bytes(picture(0))
    loader = fl.Loader(fl.image_files(paths), 1, on_error="skip", workers=0)
    paths.pop().unlink()
    with pytest.warns(UserWarning, match="2.png"):
        assert [len(batch["image"]) for batch in loader] == [1, 1, 0]
    for path in paths:
        path.unlink()
    with pytest.raises(fl.DataError, match="still mounted"):
        list(loader)


@pytest.mark.parametrize(
    ("rows", "remedy"),
    [
        ([np.zeros(2), np.zeros(3)], "no sample exceeds"),
        ([noise(5, 5, 3), noise(5, 5, 1)], "same channels"),
        ([noise(5, 5, 3), noise(6, 5, 3)], "one size with T.Resize"),
    ],
)
def test_rows_that_cannot_be_batched_get_the_remedy_that_fits(rows, remedy):
    with pytest.raises(fl.DataError, match=remedy):
        fl.from_sequence(rows, "image").arrays()
