"""Nothing hangs or leaks, however a loop ends."""

import contextlib
import gc
import sys
import threading
import tracemalloc
import weakref

import numpy as np
import pytest
from support import reference, run_python
from support.loading import augmented, numbers, pictures

import feedline as fl
from feedline import transforms as T


@pytest.fixture
def new_threads():
    """The threads that the test has started and that do not end by themselves."""
    before = set(threading.enumerate())

    def still_running():
        for thread in set(threading.enumerate()) - before:
            thread.join(20)
        return set(threading.enumerate()) - before

    return still_running


def test_a_thousand_abandoned_iterators_leave_no_thread(new_threads):
    loader, most = fl.Loader(numbers(400), 4, workers=2), 0
    for _ in range(1000):
        for _ in loader:
            break
        most = max(most, threading.active_count())
    assert most < threading.active_count() + 20
    assert not new_threads()
    assert loader.epoch == 1000


def test_iterators_that_are_kept_give_up_their_threads_and_can_go_on(new_threads):
    loader = fl.Loader(numbers(400), 4, workers=2)
    kept = [iter(loader) for _ in range(20)]
    for batches in kept:
        next(batches)
    assert not new_threads()
    assert len(list(kept[7])) == 99


def test_a_dropped_loader_is_freed_without_the_collector(new_threads):
    gc.disable()
    try:
        loader = fl.Loader(augmented(400), 4, workers=2)
        next(batches := iter(loader))
        alive = weakref.ref(loader)
        del loader, batches
        assert alive() is None
    finally:
        gc.enable()
    assert not new_threads()


def test_workers_run_only_a_little_ahead(new_threads):
    seen = []
    dataset = numbers(4000).map(lambda label: seen.append(label) or label)
    next(batches := iter(fl.Loader(dataset, 4, workers=2, executor="threads")))
    assert not new_threads()
    assert 4 < len(seen) < 100
    batches.close()


def test_no_workers_means_no_threads():
    threads = set()
    dataset = numbers(20).map(lambda label: threads.add(threading.current_thread()) or label)
    list(fl.Loader(dataset, 4, workers=0))
    assert threads == {threading.current_thread()}


def test_memory_is_flat_over_epochs():
    loader = fl.Loader(pictures(256, 32, 32).map(T.ToTensor()), 32, shuffle=True, workers=2)
    an_epoch = 256 * 32 * 32 * 3 * 4

    def held_after(epochs):
        for _ in range(epochs):
            for _ in loader:
                pass
        return tracemalloc.get_traced_memory()[0]

    loader.peek()
    tracemalloc.start()
    try:
        early, late = held_after(10), held_after(60)
    finally:
        tracemalloc.stop()
    assert late - early < 3 * an_epoch  # spare buffers come and go


def test_the_interpreter_exits_while_workers_are_busy():
    script = """
        import sys, numpy as np, feedline as fl
        from feedline import transforms as T
        dataset = fl.from_arrays({"image": np.zeros((2000, 64, 64, 3), np.uint8)}).map(T.ToTensor())
        kept = [iter(fl.Loader(dataset, 100, workers=3)) for _ in range(3)]
        print([len(next(batches)["image"]) for batches in kept], {"torch", "jax"} & set(sys.modules))
    """
    done = run_python(script)
    assert (done.stdout, done.stderr) == ("[100, 100, 100] set()\n", "")


def test_an_iterator_that_outlives_the_modules_closes_quietly():
    reference("torch")  # which keeps modules alive until the interpreter empties them
    script = """
        import functools, feedline as fl, torch

        @functools.cache
        def batches():
            return iter(fl.Loader(fl.from_arrays({"x": range(1000)}), 2, workers=1, output="torch"))

        next(batches())
    """
    assert run_python(script).stderr == ""


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot send Ctrl-C to one process")
def test_ctrl_c_stops_a_loop_that_waits_for_a_stuck_worker():
    script = """
        import os, signal, threading, numpy as np, feedline as fl
        signal.signal(signal.SIGINT, signal.default_int_handler)
        reached, released = threading.Event(), threading.Event()

        def stuck(label):
            if label == 8 and not released.is_set():
                reached.wait()
                os.kill(os.getpid(), signal.SIGINT)
                released.wait()
            return label

        dataset = fl.from_arrays({"label": np.arange(40)}).map(stuck)
        loader = fl.Loader(dataset, 4, workers=2, executor="threads")
        try:
            for step, _ in enumerate(loader):
                if step == 1:
                    reached.set()
        except KeyboardInterrupt:
            released.set()
            print(loader.state_dict()["position"], len(list(loader)))
    """
    done = run_python(script)
    assert (done.stdout, done.stderr) == ("8 10\n", "")


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
def test_a_fork_beside_busy_workers_can_read_and_go_on_with_the_iterator():
    script = """
        import faulthandler, os, threading, time, numpy as np, feedline as fl
        lock, inside = threading.Lock(), threading.Event()

        def slow(label):
            with lock:
                inside.set()
                time.sleep(0.01)
            return label

        dataset = fl.from_arrays({"label": np.arange(24)}).map(slow)
        batches = iter(fl.Loader(dataset, 2, workers=2))
        next(batches)
        inside.clear()
        next(batches)
        inside.wait(1)
        if not (child := os.fork()):
            faulthandler.dump_traceback_later(60, exit=True)
        else:
            os.waitpid(child, 0)
        print(dataset[5]["label"], np.concatenate([batch["label"] for batch in batches]).tolist(), flush=True)
    """
    assert run_python(script).stdout == f"5 {list(range(4, 24))}\n" * 2


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
def test_a_fork_can_read_the_row_group_that_another_thread_was_reading():
    reference("pyarrow")
    script = """
        import faulthandler, os, threading, numpy as np
        from feedline.sources.shards.parquet import RowGroups
        groups, inside = RowGroups(), threading.Event()
        stuck = lambda: inside.set() or threading.Event().wait()
        threading.Thread(target=groups.get, args=(("x", 0), stuck, None), daemon=True).start()
        inside.wait()
        if not os.fork():
            faulthandler.dump_traceback_later(60, exit=True)
            print(groups.get(("x", 0), lambda: np.arange(3), None), flush=True)
            os._exit(0)
        os.wait()
    """
    assert run_python(script).stdout == "[0 1 2]\n"


@pytest.mark.parametrize("kind", ["rows", "shards"])
def test_ctrl_c_at_each_call_leaves_a_cache_usable(kind, tmp_path):
    script = """
        import faulthandler, itertools, pathlib, signal, sys, threading, numpy as np, feedline as fl
        from feedline.io.disk_cache import ShardCache
        signal.signal(signal.SIGINT, signal.default_int_handler)
        faulthandler.dump_traceback_later(100, exit=True)
        folder, fresh, tracebacks = pathlib.Path(sys.argv[2]), itertools.count(), []
        dataset, shards = fl.from_arrays({"x": np.arange(10**5)}).cache(folder), ShardCache(folder, 4)
        (folder / "locks").mkdir()

        def read():
            row = next(fresh)
            if sys.argv[1] == "rows":
                assert dataset[row]["x"] == row
            else:
                assert shards.get(str(row), 1, lambda path: path.write_bytes(b"a")).tobytes() == b"a"

        def interrupt(*_):
            if next(events) == moment:
                signal.raise_signal(signal.SIGINT)

        read(), read()
        for moment in itertools.count(0, 7):
            events = itertools.count()
            try:
                sys.setprofile(lambda frame, event, _: event in ("call", "c_return") and interrupt())
                read()
                sys.setprofile(None)
                if next(events) <= moment:
                    break
            except KeyboardInterrupt as error:
                sys.setprofile(None)
                tracebacks.append(error)  # as a notebook keeps the last
            (other := threading.Thread(target=read)).start()
            other.join()
        print(len(tracebacks) > 10, signal.getsignal(signal.SIGINT) is signal.default_int_handler)
    """
    done = run_python(script, kind, tmp_path)
    assert done.stdout == "True True\n"
    assert "Exception in thread" not in done.stderr


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", ["epoch", "forever", "torch"])
def test_an_iterator_goes_on_after_ctrl_c_with_no_batch_lost(kind, workers):
    interrupts = {0, 4, 5, 9, 13}

    def interrupt(label):
        if is_armed and int(label) in interrupts:
            interrupts.remove(int(label))
            raise KeyboardInterrupt
        return label

    is_armed = False
    dataset = fl.from_arrays({"label": np.arange(14)}).map(interrupt)
    if kind == "torch":
        reference("torch")
        batches = iter(reference("feedline.torch").DataLoader(dataset, 3))
    else:
        loader = fl.Loader(dataset, 3, workers=workers)
        batches = iter(loader) if kind == "epoch" else loader.forever()
    is_armed, seen = True, []
    for _ in range(30):
        with contextlib.suppress(KeyboardInterrupt, StopIteration):
            seen += next(batches)["label"].tolist()
    assert not interrupts
    assert seen[:28] == list(range(14)) * (2 if kind == "forever" else 1)
