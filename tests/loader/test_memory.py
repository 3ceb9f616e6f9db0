"""How much a Loader holds, whatever its number of workers."""

import threading
import time
import tracemalloc

import numpy as np
import pytest

import feedline as fl
from feedline import transforms as T
from feedline.loader.runner import Timing

ROW_BYTES = 3 * 512 * 512 * 4
LARGE = fl.from_arrays({"image": np.zeros((256, 8, 8, 3), np.uint8)}).map([T.PadTo(512), T.ToTensor()])


def test_the_jobs_in_flight_fit_in_a_number_of_bytes(monkeypatch):
    def count_started(limit):
        monkeypatch.setenv("FEEDLINE_PREFETCH_BYTES", str(limit))
        started = []
        counted = LARGE.with_columns(row=np.arange(256)).map(lambda row: started.append(row) or row, "row")
        started.clear()
        batches = iter(fl.Loader(counted, 1, workers=32))
        for _ in range(20):
            next(batches)
        while any(thread.name == "feedline" for thread in threading.enumerate()):
            time.sleep(0.05)
        return len(started) - 19

    assert count_started(8 * ROW_BYTES) in (7, 8)
    assert count_started(1) == 4
    assert count_started(2**40) == 34


@pytest.mark.parametrize("breaks", [True, False])
def test_buffers_are_given_back_after_a_break_and_kept_between_epochs(breaks):
    loader = fl.Loader(LARGE.select(slice(24)), 2, workers=0)
    loader.peek()
    tracemalloc.start()
    try:
        held = [*zip(range(6 if breaks else 99), loader, strict=False)]
        del held
        size, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (size < ROW_BYTES) == breaks


def test_jobs_grow_with_the_time_spent_and_further_when_they_stall(monkeypatch):
    def settle(jobs, stalled, limit=2**40):
        monkeypatch.setenv("FEEDLINE_PREFETCH_BYTES", str(limit))
        sizer = fl.Loader(LARGE, 1, workers=2)._runner.sizer
        for _ in range(jobs):
            sizer.record(Timing(making=1e-3, stalled=stalled, using=1e-6, blocked=1))
        return sizer.batches_per_job * ROW_BYTES >> 20

    assert settle(15, 0) == 24
    assert settle(999, 0) == 78
    assert settle(15, 1e-3) == 159
    assert settle(999, 1e-3, limit=160 << 20) == 24


def test_jobs_shrink_once_rows_of_any_size_prove_large():
    images = [np.zeros((9 + row % 2, 9, 3), np.uint8) for row in range(8)] + [
        np.zeros((4096, 4096, 3), np.uint8)
    ]
    loader = fl.Loader(fl.from_arrays({"image": images}).map(T.ToTensor()), 1, workers=1)
    loader._runner.sizer.batches_per_job = 4
    assert sum(1 for _ in loader) == 9
    assert loader._runner.sizer.batches_per_job == 1


def test_an_empty_batch_has_one_shape_however_jobs_are_cut():
    images = [np.zeros((9 + row, 9, 3), np.uint8) for row in range(5)]
    loader = fl.Loader(
        fl.from_arrays({"image": images}).map(T.ToTensor()), 1, rank=1, world_size=2, workers=1
    )
    loader._runner.sizer.batches_per_job = 4
    with pytest.warns(UserWarning, match="no rows"):
        assert [batch["image"].shape for batch in loader][-1] == (0, 3, 0, 9)
