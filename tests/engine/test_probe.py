"""Reading a few rows of a dataset while it is being built."""

import numpy as np
import pytest

import feedline as fl
from feedline.core.errors import RowError, SampleError
from feedline.engine.probe import Probe, spread_rows


def make_probe():
    return Probe(fl.from_arrays({"number": np.arange(10)})._pipeline, ["number"])


def refusing(*bad):
    def inspect(columns, context):
        numbers = columns[0].load(context.buffers).values.tolist()
        for row, number in enumerate(numbers):
            if number in bad:
                raise RowError(row, "it is bad")
        return numbers

    return inspect


@pytest.mark.parametrize("batch_size", [1, 4, 100])
def test_a_scan_skips_only_the_bad_rows(batch_size):
    probe = make_probe()
    batches = probe.scan(range(10), refusing(2, 9), batch_size=batch_size)
    assert [number for batch in batches for number in batch] == [0, 1, 3, 4, 5, 6, 7, 8]
    assert [str(error) for error in probe.errors] == ["sample 2: it is bad", "sample 9: it is bad"]


def test_an_error_that_is_no_samples_is_skipped_only_on_request():
    def fail(columns, context):
        raise fl.DataError("the disk is gone")

    with pytest.raises(fl.DataError, match="disk"):
        list(make_probe().scan([0, 1], fail))
    assert not list(make_probe().scan([0, 1], fail, skips=fl.DataError))


def test_sampling_fails_only_if_every_row_is_bad():
    probe = make_probe()
    assert list(probe.sample(3, refusing(0, 4))) == [[9]]
    with pytest.raises(SampleError, match="sample 0"):
        list(probe.sample(3, refusing(0, 4, 9)))


def test_spread_rows_of_a_short_dataset():
    assert [spread_rows(length, 8).tolist() for length in (0, 1, 3)] == [[], [0], [0, 1, 2]]
