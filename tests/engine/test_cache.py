import copy
import functools
import itertools
import pickle
import random
import shutil
import subprocess
import sys
import textwrap

import numpy as np
import psutil
import pytest
from PIL import Image
from support import MEAN, ROOT, STD, assert_same, joined, noise, run_python

import feedline as fl
from feedline import transforms as T
from feedline.batch.buffers import Buffers
from feedline.io.append_log import get_cache_paths
from feedline.io.cache import CellStore

IMAGES = fl.from_arrays({"image": noise(20, 9, 7, 3), "label": np.arange(20)})
VARIED = {
    "image": [noise(5 + n % 3, 9 - n % 2, 3, seed=n) for n in range(7)],
    "boxes": [np.full((n % 3, 4), n / 3, np.float32) for n in range(7)],
    "label": np.arange(7, dtype=np.int16),
    "flag": np.arange(7) % 2 == 0,
    "name": ["", "é\0", "\udc80", "d", "e", "f", "g"],
    "blob": [b"", b"\0\0", b"c", b"d", b"e", b"f", b"g"],
    "words": [np.array(["ab", "c" * n][: n % 3], "U9" if n % 3 else str) for n in range(7)],
}


@pytest.fixture(params=["memory", "folder"])
def folder(request, tmp_path):
    return tmp_path / "new/cache" if request.param == "folder" else None


def epoch(dataset, batch_size=6, **more):
    """The rows, and how many of them were computed."""
    loader = fl.Loader(dataset, batch_size, **{"workers": 2, "seed": 0, **more})
    return joined(loader), loader.stats()["counts"].get("rows not in the cache", 0)


def counted(calls):
    return fl.not_random(lambda image: calls.append(1) or image // 2)


def test_it_fills_as_rows_are_read_and_each_is_computed_once(folder):
    calls = []
    dataset = IMAGES.map(counted(calls)).cache(folder)
    expected = {"image": noise(20, 9, 7, 3) // 2, "label": np.arange(20)}
    calls.clear()
    assert_same(dataset[3]["image"], expected["image"][3])
    assert_same(dataset.select([4, 3, 9]).arrays()["image"], expected["image"][[4, 3, 9]])
    assert len(calls) == 3
    assert_same(epoch(dataset), (expected, 17))
    assert_same(epoch(dataset), (expected, 0))
    assert_same(dataset.arrays(), expected)
    assert len(calls) == 20
    assert "20 of 20 rows" in fl.Loader(dataset, 2).explain()


def test_it_holds_every_kind_of_row(folder):
    plain = fl.from_arrays(VARIED)
    dataset = plain.cache(folder)
    for _ in range(2):
        assert_same(list(dataset), list(plain))
        assert_same(
            dataset.keep(["name", "blob", "words"]).arrays(), plain.keep(["name", "blob", "words"]).arrays()
        )


@pytest.mark.parametrize("plain", [IMAGES, fl.from_arrays(VARIED).keep("image")], ids=["fixed", "varying"])
@pytest.mark.parametrize("fuse", [True, False])
def test_later_steps_give_the_same_bytes(plain, fuse):
    steps = [T.RandomCrop(5, padding=1), T.RandomHorizontalFlip(), T.ToTensor(), T.Normalize(MEAN, STD)]
    dataset, settings = plain.cache().map(steps), {"shuffle": True, "fuse": fuse}
    dataset[1]
    for _ in range(2):
        assert_same(epoch(dataset, **settings)[0], epoch(plain.map(steps), **settings)[0])


def test_a_dropped_column_is_not_computed(folder):
    calls = []
    dataset = IMAGES.map(counted(calls)).cache(folder)
    calls.clear()
    assert len(list(fl.Loader(dataset, 5, as_tuple="label"))) == 4
    assert not calls
    assert_same(dataset.arrays()["image"], noise(20, 9, 7, 3) // 2)


def test_editing_a_batch_or_a_steps_input_harms_nothing(folder):
    dataset = IMAGES.cache(folder)
    for _ in range(2):
        dataset.arrays()["image"][:] = 0
        dataset[0]["image"][:] = 0
        dataset.map(lambda image: np.add(image, 1, out=image)).arrays()
    assert_same(dataset.arrays(), IMAGES.arrays())


@pytest.mark.parametrize(("max_bytes", "computed"), [(0, 20), (5 * 9_400, 15), (10**9, 0)])
def test_past_max_bytes_rows_are_computed(folder, max_bytes, computed):
    plain = fl.from_arrays({"image": noise(20, 57, 53, 3), "label": np.arange(20)})
    dataset = plain.cache(folder, max_bytes=max_bytes)
    epoch(dataset, shuffle=True)
    assert_same(epoch(dataset), (plain.arrays(), computed))
    if folder:
        assert sum(path.stat().st_size for path in folder.iterdir()) <= max_bytes


def test_local_ranks_share_half_of_the_free_memory(monkeypatch):
    memory = psutil.virtual_memory()._replace(available=8 << 20)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert "at most 1.0 MiB" in fl.Loader(IMAGES.cache(), 2).explain()


def test_worker_processes_share_one_cache(folder):
    dataset = IMAGES.map(fl.not_random(lambda image: image // 2)).cache(folder)
    first, computed = epoch(dataset, executor="processes")
    assert computed == 20
    assert_same(epoch(dataset), (first, 0))
    assert_same(epoch(copy.deepcopy(dataset)), (first, 0))


def test_a_pickle_outlives_the_memory_of_its_owner():
    dataset = IMAGES.cache()
    dataset.arrays()
    pickled = pickle.dumps(dataset)
    del dataset
    assert_same(pickle.loads(pickled).arrays(), IMAGES.arrays())


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        (
            IMAGES.map([T.CenterCrop(5), T.RandomHorizontalFlip(), T.ToTensor()]),
            "step 2, RandomHorizontalFlip",
        ),
        (IMAGES.map(np.flipud), "flipud.*fl.not_random"),
        (IMAGES.concat(IMAGES.map(T.RandomVerticalFlip())).select([0]), "RandomVerticalFlip"),
        (IMAGES.map(T.RandomApply([T.CenterCrop(5)])).with_columns(n=range(20)), "RandomApply"),
    ],
)
def test_it_is_refused_after_a_random_or_undeclared_step(dataset, message):
    with pytest.raises(ValueError, match=message):
        dataset.cache()


def test_a_random_step_on_a_column_that_was_dropped_is_no_obstacle():
    assert len(IMAGES.map(T.RandomHorizontalFlip()).keep("label").cache().arrays()["label"]) == 20


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"max_bytes": -1}, ValueError, "max_bytes"),
        ({"max_bytes": "1GB"}, TypeError, "max_bytes"),
        ({"folder": b"cache"}, TypeError, "folder"),
        ({"folder": ""}, ValueError, "folder"),
        ({"folder": "s3://bucket/cache"}, ValueError, "on this machine"),
        ({"folder": __file__}, OSError, "cannot be kept in"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        IMAGES.cache(**arguments)


def test_a_folder_is_refused_where_change_cannot_be_seen(tmp_path):
    endless = (1 for _ in iter(int, 1))
    with pytest.raises(ValueError, match="generator"):
        IMAGES.map(fl.not_random(lambda image: image + next(endless))).cache(tmp_path)
    for rows in ([1, 2], [1, 3], range(2)):
        assert fl.from_sequence(rows, "x").cache(tmp_path).arrays()["x"].tolist() == [*rows]


def test_changed_files_and_arguments_give_no_stale_rows(tmp_path):
    (photos := tmp_path / "photos/cat").mkdir(parents=True)
    for seed, size, computed in [(0, 4, 1), (None, 4, 0), (None, 5, 1), (1, 5, 1)]:
        if seed is not None:
            Image.fromarray(noise(9, 7, 3, seed=seed)).save(photos / "a.bmp")
        plain = fl.image_folder(photos.parent).map(T.CenterCrop(size))
        assert_same(epoch(plain.cache(tmp_path / "cache")), (plain.arrays(), computed))


def test_changed_arrays_selections_and_columns_give_no_stale_rows(tmp_path):
    numbers = np.arange(4)
    for _ in range(2):
        plain = fl.from_arrays({"x": numbers})
        others = plain.select([3, 2, 1, 0]), plain.select([0, 1, 3, 2]), plain.with_columns(x=numbers * 2)
        for each in (plain, *others, plain.concat(others[0]), others[0].concat(plain)):
            assert_same(each.cache(tmp_path).arrays(), each.arrays())
        numbers[2] = 9


PROGRAMS = [
    "f = lambda x: x + {n}",
    "def f(x, k={n}): return x + k",
    "def f(x, *, k={n}): return x + k",
    "def make(k): return lambda x: x + k\nf = make({n})",
    "K = {n}\ndef f(x): return sum(x + K for _ in 'a')",
    "K = dict(a=[np.array({n})], b={{'c', 'd'}})\ndef f(x): return x + K['a'][0]",
    "def g(x, n=1): return g(x, 0) if n else x + {n}\ndef f(x): return g(x)",
    "f = functools.partial(np.add, {n})",
    "@functools.cache\ndef g(): return {n}\ndef f(x): return x + g()",
    "@functools.wraps(np.sum)\ndef f(x): return x + {n}",
    "class F:\n def __init__(s, k): s.k = k\n def __call__(s, x): return x + s.k\nf = F({n})",
    "class B:\n k = property(lambda s: {n})\nclass F(B):\n def go(s, x): return x + s.k\nf = F().go",
    "import enum\nclass E(enum.Enum): A = {n}\ndef f(x): return x + E.A.value",
    "import dataclasses as d\n@d.dataclass\nclass C: k: int = {n}\ndef f(x): return x + C().k",
    "import types\nm = types.ModuleType('m')\nm.g = lambda: {n}\ndef f(x): return x + m.g()",
    "import logging, threading\nl, g = threading.Lock(), logging.getLogger('a')\nf = lambda x: l and g and x + {n}",
    "class F(T.Transform):\n def apply(s, batch, drawn, spec): return batch + {n}\nf = F()",
]


@pytest.mark.parametrize("program", PROGRAMS)
def test_changed_code_gives_no_stale_rows_and_the_same_code_finds_its_own(program, tmp_path):
    for n, computed in [(1, 3), (2, 3), (1, 0)]:
        namespace = {"__name__": "__main__", "np": np, "functools": functools, "T": T}
        exec("\n" * computed + program.format(n=n), namespace)
        dataset = fl.from_arrays({"x": np.arange(3)}).map(fl.not_random(namespace["f"])).cache(tmp_path)
        assert_same(epoch(dataset), ({"x": np.arange(3) + n}, computed))


def test_a_name_bound_anew_does_not_spoil_the_rows_of_its_old_value(tmp_path):
    def build():
        return fl.from_arrays({"x": np.arange(3)}).map(fl.not_random(lambda x: x + shift)).cache(tmp_path)

    shift = 1
    early = build()
    shift = 2
    assert early.arrays()["x"].tolist() == [2, 3, 4]
    shift = 1
    assert build().arrays()["x"].tolist() == [1, 2, 3]


FILL = textwrap.dedent("""
    import os, sys, numpy as np, feedline as fl
    sys.dont_write_bytecode = True
    sys.path.append(os.path.dirname(sys.argv[1]))
    def make(x):
        import helper
        return np.full((x % 5 + 1, 500), helper.shifted(x) if "a" in {"a", "b", "c"} else 0)
    ds = fl.from_arrays({"x": np.arange(300)}).map(fl.not_random(make)).cache(sys.argv[1])
    def check(shift=1):
        loader = fl.Loader(ds.with_columns(n=np.arange(300)), 1, workers=2, shuffle=True)
        for batch in loader:
            n = batch["n"][0]
            assert np.array_equal(batch["x"][0], np.full((n % 5 + 1, 500), n + shift))
        print(loader.stats()["counts"].get("rows not in the cache", 0))
""")


@pytest.fixture
def place(tmp_path):
    (tmp_path / "helper.py").write_text("def shifted(x): return x + 1")
    return tmp_path / "cache"


def test_processes_fill_at_once_and_later_runs_reuse_it_until_a_module_changes(place):
    fillers = [subprocess.Popen([sys.executable, "-c", FILL + "check()", place]) for _ in range(2)]
    assert [filler.wait() for filler in fillers] == [0, 0]
    (cells,) = place.glob("*.cells")
    assert cells.stat().st_size == 300 * 3 * 500 * 8
    assert run_python(FILL + "check()", place).stdout == "0\n"
    (place.parent / "helper.py").write_text("def shifted(x): return x + 2")
    assert run_python(FILL + "check(2)", place).stdout == "300\n"


@pytest.mark.skipif(sys.platform == "win32", reason="it limits the size of files")
def test_a_kill_in_the_middle_of_a_write_and_then_a_full_disk(place):
    limit = "ds[0]; import resource, signal; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); "
    limit += "resource.setrlimit(resource.RLIMIT_FSIZE, ({0}, {0})); "
    fatal = "signal.signal(signal.SIGXFSZ, signal.SIG_DFL); check()"
    assert run_python(FILL + limit.format(1_000_001) + fatal, place, check=False).returncode < 0
    full = run_python(FILL + limit.format(2_000_001) + "check()", place)
    assert "The cache cannot grow" in full.stderr
    assert 100 < int(run_python(FILL + "check()", place).stdout) < int(full.stdout) < 300


def test_damaged_files_never_give_a_wrong_row(tmp_path):
    plain, chance = fl.from_arrays(VARIED), random.Random(0)
    expected = list(plain)
    list(plain.cache(tmp_path / "sound"))
    for trial in range(40):
        folder = shutil.copytree(tmp_path / "sound", tmp_path / str(trial))
        (path,) = folder.glob(chance.choice(["*.cells", "*.index"]))
        content = bytearray(path.read_bytes())
        for _ in range(chance.choice([1, 4, 60])):
            start = chance.randrange(len(content) + 1)
            stop, size = start + chance.choice([1, 1, 1, 8, 8, 10**6]), chance.choice([1, 1, 1, 8])
            content[start:stop] = chance.choice([chance.randbytes(size), bytes(size), b"\xff" * size])
        path.write_bytes(content)
        assert_same(list(plain.cache(folder)), expected)
        assert epoch(plain.cache(folder).keep(["label", "name"]))[1] == 0  # it has mended itself


def test_files_of_version_1_are_read(tmp_path):
    paths = get_cache_paths(shutil.copytree(ROOT / "tests/stored/cache-v1", tmp_path / "copy"), "sample")
    plain = fl.from_arrays(VARIED)
    store = CellStore(paths, plain.columns, len(plain), max_bytes=0, salt=1)
    for name in plain.columns:
        assert store.has_rows(name, np.arange(7)).all()
    assert_same(store.get("image", np.arange(7)).load(Buffers()).values, VARIED["image"])
    assert_same(store.get("name", np.arange(7)).values, VARIED["name"])


EDITS = [
    ("K = {'a': 1}\ndef f(x): return x + K['a']", "K['a'] = 2"),
    ("K = {'a': [np.ones(3, int)]}\ndef f(x): return x + K['a'][0][1]", "K['a'][0][1] = 2"),
    ("K = 1\ndef f(x): return x + K", "K = 2"),
    ("class C: k = 1\ndef f(x): return x + C.k", "C.k = 2"),
    ("class F:\n def __call__(s, x): return x + s.k\nf = F(); f.k = 1", "f.k = 2"),
    ("import types\nm = types.ModuleType('m')\nm.k = 1\ndef f(x): return x + m.k", "m.k = 2"),
    ("K, seen = [1], []\ndef f(x): return seen.append(1) or x + K[0]", "K[0] = 2"),
    ("K = np.ones(5000, int)\ndef f(x): return x + K[4001]", "K[4001] = 2"),
    ("K = dict.fromkeys(range(5000), 1)\ndef f(x): return x + K[4001]", "K[4001] = 2"),
    ("K = [[1] for _ in range(300)]\ndef f(x): return x + K[299][0]", "K[299][0] = 2"),
    ("K = dict(calls=0, k=1)\ndef f(x):\n K['calls'] += 1\n return x + K['k']", "K['k'] = 2"),
    ("K = {'k': 1}\ndef f(x): return K.setdefault(int(x), x) + K['k']", "K['k'] = 2"),
]


def shifted(program, folder):
    exec(program, namespace := {"__name__": "__main__", "np": np})
    return fl.from_arrays({"x": np.arange(6)}).map(fl.not_random(namespace["f"])).cache(folder), namespace


@pytest.mark.parametrize(("program", "edit"), EDITS)
def test_an_edit_before_a_loader_is_made_starts_other_files(program, edit, folder):
    dataset, namespace = shifted(program, folder)
    dataset.select([0, 1]).arrays()
    exec(edit, namespace)
    for computed in (6, 0):
        assert_same(epoch(dataset), ({"x": np.arange(6) + 2}, computed))
    assert_same(epoch(shifted(program, folder)[0]), ({"x": np.arange(6) + 1}, 4 if folder else 6))


@pytest.mark.parametrize(("program", "edit"), EDITS)
@pytest.mark.parametrize("before", [0, 1, 3])
def test_an_edit_during_a_run_spoils_no_row(program, edit, before, tmp_path):
    dataset, namespace = shifted(program, tmp_path)
    loader = fl.Loader(dataset, 2, workers=0)
    batches = itertools.chain(loader, loader)
    early = [next(batches) for _ in range(before)]
    exec(edit, namespace)
    with pytest.warns(UserWarning, match="was edited while it was in use"):
        rows = joined([*early, *batches])["x"]
    assert_same(rows, np.arange(12) % 6 + np.where(np.arange(12) < 2 * before, 1, 2))
    assert_same(epoch(shifted(program, tmp_path)[0]), ({"x": np.arange(6) + 1}, 6 - 2 * before))


def test_an_edit_to_the_source_after_cache_starts_other_files(tmp_path):
    numbers = np.arange(5000)
    dataset = fl.from_arrays({"x": numbers}).cache(tmp_path)
    numbers[1] = -1
    dataset.arrays()
    assert_same(fl.from_arrays({"x": np.arange(5000)}).cache(tmp_path).arrays()["x"], np.arange(5000))


@pytest.mark.parametrize(("networked", "kinds"), [(False, ["index", "cells"]), (True, ["cells"])])
def test_rows_that_another_machine_overwrites_are_not_served(networked, kinds, tmp_path, monkeypatch):
    """Each machine appends where it believes the files to end, as when a lock does not reach the other."""
    root = psutil.disk_partitions(all=True)[0]._replace(mountpoint=tmp_path.anchor, fstype="ext4", opts="rw")
    mount = root._replace(mountpoint=str(tmp_path.resolve()), fstype="nfs4" if networked else "xfs")
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: [root, mount])
    ours, theirs = (IMAGES.keep("image").cache(tmp_path / name) for name in ("ours", "theirs"))
    ours.select([0, 1, 2]).arrays()
    theirs.select([5, 6, 7]).arrays()
    for kind in kinds:
        (path,) = (tmp_path / "theirs").glob(f"*.{kind}")
        with (tmp_path / "ours" / path.name).open("r+b") as file:
            file.write(path.read_bytes())
    for computed in (20, 0):
        rows, count = epoch(ours)
        assert_same(rows, IMAGES.keep("image").arrays())
        assert count == computed


def test_scratch_files_of_dead_processes_are_removed(tmp_path):
    script = """
        import os, sys, tempfile
        from feedline.io import append_log as scratch
        scratch.IN_MEMORY, tempfile.tempdir = False, sys.argv[1]
        kept = [scratch.ScratchFiles(2) for _ in range(2)]
        print(all(each.is_reachable() for each in kept), len(os.listdir(sys.argv[1])), flush=True)
        os._exit(0)
    """
    (tmp_path / "feedline-other").mkdir()
    assert [run_python(script, tmp_path).stdout for _ in range(2)] == ["True 3\n"] * 2
