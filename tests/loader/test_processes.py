import gc
import os
import random
import signal
import subprocess
import sys
import threading
import time
import traceback

import numpy as np
import psutil
import pytest
from support import MEAN, STD, assert_same, joined, noise, reference, run_python

import feedline as fl
from feedline import transforms as T

NUMBERS = fl.from_arrays({"x": np.arange(12)})


def on_processes(dataset, batch_size=2, workers=2, **more):
    return fl.Loader(dataset, batch_size, workers=workers, executor="processes", **more)


def have_ended(pids):
    def runs(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 30
    while any(map(runs, pids)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return not any(map(runs, pids))


def test_batches_are_those_of_threads_and_belong_to_the_caller():
    dataset = fl.from_arrays({"image": noise(23, 91, 83, 3), "name": [f"é{n}" for n in range(23)]})
    steps = [lambda x, rng: x ^ rng.integers(256, dtype="u1"), T.RandomCrop(77), T.ToTensor()]
    dataset = dataset.map([*steps, T.Normalize(MEAN, STD)])
    settings = {"shuffle": True, "seed": 3, "last": "pad"}
    ours, inline = on_processes(dataset, 5, **settings), fl.Loader(dataset, 5, workers=0, **settings)
    kept = [list(ours), list(ours)]
    assert_same(kept, [list(inline), list(inline)])
    for array in (batch[name] for batch in kept[0] for name in ("image", "valid")):
        assert (array.ctypes.data % 64, array.flags.writeable, array.flags.c_contiguous) == (0, True, True)
    assert "on 2 processes" in ours.explain()


def test_workers_persist_have_random_states_of_their_own_and_end_with_the_loader():
    random.seed(0)
    np.random.seed(0)
    loader = on_processes(NUMBERS.map(lambda x: np.array([os.getpid(), random.random(), np.random.rand()])))
    before = random.getstate()
    first = joined(loader)["x"]
    next(iter(loader))  # an abandoned epoch
    both = np.concatenate([first, joined(loader)["x"]])
    pids = {int(pid) for pid in both[:, 0]}
    assert len(pids - {os.getpid()}) == len(pids) == 2
    assert len(np.unique(both[:, 1:])) == 48
    assert random.getstate() == before
    del loader
    gc.collect()
    assert have_ended(pids)


def test_torch_has_one_thread_and_draws_by_the_seed():
    torch = reference("torch")
    loader = on_processes(NUMBERS.map(lambda x: [torch.get_num_threads(), torch.rand(1).item()]), workers=1)
    first, second = joined(loader)["x"], joined(loader)["x"]
    assert set(first[:, 0]) == {1}
    assert len({*first[:, 1], *second[:, 1]}) == 24
    loader.set_epoch(0)
    assert_same(joined(loader)["x"], first)


class Picky(Exception):
    def __init__(self, what, *, where):
        super().__init__(f"{what} at {where}")
        self.lock = threading.Lock()


def test_errors_keep_their_type_traceback_and_sample_and_rows_can_be_skipped():
    class Rows:
        def __len__(self):
            return 8

        def __getitem__(self, index):
            if index == 1:
                raise OSError("unreadable")
            return index

    def fussy(x):
        if x == 5:
            raise Picky("trouble", where=int(x))
        return x

    loader, seen = on_processes(fl.from_sequence(Rows(), "x").map(fussy), workers=1, on_error="skip"), []
    with pytest.warns(UserWarning, match="unreadable"), pytest.raises(Picky, match="trouble at 5") as caught:
        seen.extend(batch["x"].tolist() for batch in loader)
    assert seen == [[0], [2, 3]]
    assert "on sample 5" in caught.value.__notes__[0]
    assert 'raise Picky("trouble"' in "".join(traceback.format_exception(caught.value))


def test_a_killed_worker_is_an_error_and_the_next_epoch_has_a_new_one():
    def fatal(x, epoch):
        if (x, epoch) == (5, 0):
            os.kill(os.getpid(), signal.SIGTERM)
        return os.getpid()

    loader = on_processes(NUMBERS.map(fatal), 6, workers=1)
    with pytest.raises(RuntimeError, match=r"Worker process \d+ died: it (was killed by SIGTERM|exited)"):
        list(loader)
    (pid,) = set(joined(loader)["x"].tolist())
    psutil.Process(pid).kill()  # while it is idle
    with pytest.raises(RuntimeError, match=f"Worker process {pid} died"):
        list(loader)


def test_a_killed_parent_leaves_no_orphans(tmp_path):
    script = tmp_path / "unguarded.py"
    script.write_text(
        "import os, feedline as fl\n"
        "def endless(x):\n"
        "    if x:\n"
        "        os.write(1, b'%d\\n' % os.getpid())\n"
        "    while x: pass\n"
        "    return x\n"
        "list(fl.Loader(fl.from_sequence(range(4), 'x').map(endless), 2, workers=2, executor='processes'))\n"
    )
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE) as parent:
        pids = [int(parent.stdout.readline()) for _ in range(2)]
        parent.kill()
        assert have_ended(pids)


@pytest.mark.skipif(sys.platform != "linux", reason="it looks in /proc")
def test_a_notebook_function_sends_large_batches_with_nothing_in_dev_shm():
    done = run_python("""
        import os, numpy as np, psutil, feedline as fl
        SIDE = 3000
        def large(x):
            return np.full((SIDE, SIDE), x, np.float32)
        loader = fl.Loader(fl.from_sequence(range(4), "x").map(large), 2, workers=1, executor="processes")
        batches = [batch["x"] for batch in loader]
        assert batches[0].nbytes > 64 << 20
        print([int(row[-1, -1]) for batch in batches for row in batch])
        (worker,) = psutil.Process().children()
        for process in (psutil.Process(), worker):
            assert not [each for each in process.memory_maps() + process.open_files() if "/dev/shm" in each.path]
    """)
    assert (done.stdout, done.stderr) == ("[0, 1, 2, 3]\n", "")


def test_what_cannot_be_pickled_runs_on_threads_by_default_and_is_refused_on_processes():
    lock, calls = threading.Lock(), []

    def counting(x):
        with lock:
            calls.append(int(x))
        return x

    dataset = NUMBERS.map(counting)
    calls.clear()
    list(fl.Loader(dataset, 2, workers=2))
    assert sorted(calls) == list(range(12))
    with pytest.raises(TypeError, match='cannot be pickled.*lock.*executor="threads"'):
        on_processes(dataset)


def test_stats_name_the_remedy_only_where_it_would_help():
    def slow(x):
        return x + sum(range(200_000))

    def advice(dataset, **more):
        loader = fl.Loader(dataset, 4, workers=1, **more)
        list(loader)
        return loader.stats()["advice"]

    assert 'executor="processes"' in advice(NUMBERS.map(slow))
    assert advice(NUMBERS.map(slow), executor="processes") is None
    assert advice(NUMBERS) is None


@pytest.mark.parametrize(("executor", "error"), [("process", ValueError), (None, TypeError)])
def test_an_unknown_executor(executor, error):
    with pytest.raises(error, match="executor must be one of.*'processes'"):
        fl.Loader(NUMBERS, 2, executor=executor, workers=0)


def test_a_seed_keeps_the_numbers_of_the_global_generators():
    """These are what earlier releases drew."""
    draw = lambda _: np.random.randint(1000) + 1000 * random.randrange(10)  # noqa: E731
    dataset = fl.from_arrays({"label": np.arange(7)}).map(draw, "label")
    loader = fl.Loader(dataset, 3, shuffle=True, seed=5, workers=1, executor="processes")
    assert [batch["label"].tolist() for batch in loader] == [[6573, 2348, 7676], [8378, 7526, 661], [6031]]
