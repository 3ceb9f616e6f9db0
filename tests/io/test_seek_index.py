import os
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from support import ROOT, assert_same, joined, noise, run_python
from support.jpegs import by_feedline, by_pillow, encoded, scene

import feedline as fl
from feedline import transforms as T
from feedline.io import seek_index as index_module
from feedline.io.append_log import IN_MEMORY, AppendOnlyFile
from feedline.io.seek_index import SeekIndex

FILES = [encoded(scene(100, 140, seed), quality=92) for seed in range(12)]
PICTURES = [by_pillow(content) for content in FILES]
STORED = ROOT / "tests/stored/jpeg-seek-v1"

DECODE_ELSEWHERE = f"""
import pickle, sys
sys.path.insert(0, {str(ROOT / "tests")!r})
from support.jpegs import by_feedline
index, contents = pickle.loads(open(sys.argv[1], "rb").read())
print(sum(by_feedline([content], index)[1]["sought"] for content in contents))
"""


def routes(index, rows=slice(None)):
    pictures, counts = by_feedline(FILES[rows], index)
    assert_same(pictures, PICTURES[rows])
    return counts


@pytest.fixture(params=["memory", "folder"])
def index(request, tmp_path):
    return SeekIndex(tmp_path / "new" / "index" if request.param == "folder" else None)


def test_it_is_built_once(index):
    assert routes(index, slice(5)) == {"indexed": 5}
    assert routes(index) == {"sought": 5, "indexed": 7}
    size = index.store().size()
    assert routes(index) == {"sought": 12}
    assert index.store().size() == size < 0.08 * sum(map(len, FILES))
    assert "12 files" in index.describe()


def test_a_changed_file_is_not_read_through_its_old_entry(index):
    first, second = (encoded(scene(100, 140, seed), quality=92).ljust(20_000, b"\0") for seed in (0, 2))
    assert (len(first), first[:600]) == (len(second), second[:600])
    by_feedline([first], index)
    pictures, counts = by_feedline([second, first], index)
    assert_same(pictures, [PICTURES[2], PICTURES[0]])
    assert counts == {"indexed": 1, "sought": 1}


def test_threads_share_it(index):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda row: routes(index, slice(row, row + 1)), range(12)))
    assert routes(index) == {"sought": 12}


def test_processes_share_it(index, tmp_path):
    routes(index, slice(2))
    jobs = []
    for number, contents in enumerate([FILES[:7], FILES[:1] + FILES[7:]]):
        (job := tmp_path / f"job {number}").write_bytes(pickle.dumps((index, contents)))
        jobs.append(subprocess.Popen([sys.executable, "-c", DECODE_ELSEWHERE, job], stdout=subprocess.PIPE))
    assert [int(job.communicate()[0]) for job in jobs] == [2, 1]
    assert routes(index) == {"sought": 12}


def test_a_pickle_outlives_its_owner():
    orphan = pickle.loads(pickle.dumps(SeekIndex()))
    assert [routes(orphan), routes(orphan)] == [{"indexed": 12}, {"sought": 12}]


@pytest.mark.skipif(os.name != "posix", reason="counts descriptors")
def test_an_unused_index_holds_nothing():
    before = psutil.Process().num_fds()
    indexes = [SeekIndex() for _ in range(50)]
    assert psutil.Process().num_fds() <= before
    for index in indexes:
        index.store()
    assert psutil.Process().num_fds() > before
    del index, indexes
    assert psutil.Process().num_fds() <= before


def test_it_stops_growing_when_memory_is_short(monkeypatch):
    monkeypatch.setattr(index_module, "_BYTES_BETWEEN_CHECKS", 0)
    monkeypatch.setattr(index_module, "free_memory", lambda: 0)
    routes(index := SeekIndex())
    assert routes(index) == {"in full": 12}


@pytest.mark.skipif(not IN_MEMORY, reason="ranks share memory through /proc")
def test_the_ranks_of_a_run_share_one_index(monkeypatch, tmp_path):
    monkeypatch.setenv("FEEDLINE_CACHE", str(tmp_path))
    monkeypatch.setenv("MASTER_PORT", "29500")
    routes(first := SeekIndex())
    count = "from feedline.io.seek_index import SeekIndex; print(SeekIndex().store().count())"
    second = SeekIndex()
    second.store()
    del first
    assert run_python(count).stdout == "12\n"
    assert routes(second) == {"sought": 12}
    monkeypatch.setenv("MASTER_PORT", "29501")
    assert run_python(count).stdout == "0\n"
    del second
    assert [path.name for path in tmp_path.glob("*/*")] in ([], ["lock"])


def test_memory_is_limited(monkeypatch):
    monkeypatch.setattr(index_module, "total_memory", lambda: 2**35)
    assert "8,192 MiB" in SeekIndex().describe()
    monkeypatch.setattr(index_module, "total_memory", lambda: 8000)
    index = SeekIndex()
    for row in range(12):
        routes(index, slice(row, row + 1))
    counts = routes(index)
    assert set(counts) == {"sought", "in full"}
    assert 1000 < index.store().size() <= 2000
    assert "cannot grow" in index.describe()


DAMAGES = {
    "emptied": lambda content: b"",
    "cut": lambda content: content[: len(content) // 2 + 3],
    "zeroed": lambda content: bytes(len(content)),
    "noise": lambda content: noise(len(content) + 5).tobytes(),
    "one bit": lambda content: content[:89] + bytes([content[89] ^ 1]) + content[90:],
    "shifted": lambda content: b"\0" + content,
}


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("part", ["keys", "entries"])
def test_a_damaged_index_is_rebuilt(tmp_path, part, damage):
    routes(SeekIndex(tmp_path))
    path = tmp_path / f"jpeg-seek-v1.{part}"
    path.write_bytes(DAMAGES[damage](path.read_bytes()))
    assert routes(SeekIndex(tmp_path))["indexed"]
    assert routes(SeekIndex(tmp_path)) == {"sought": 12}


@pytest.mark.skipif(os.name != "posix", reason="Windows cuts no file that is mapped")
def test_entries_that_another_machine_overwrites_are_not_used(tmp_path):
    """NFS cannot append, so each machine writes where it believes the file to end."""
    ours, theirs = (SeekIndex(tmp_path / name) for name in ("ours", "theirs"))
    routes(ours, slice(6))
    routes(theirs, slice(6, 12))
    (path,) = theirs.folder.glob("*.entries")
    with (ours.folder / path.name).open("r+b") as file:
        file.write(path.read_bytes())
    assert routes(ours) == {"indexed": 12}
    assert routes(ours) == {"sought": 12}


def test_an_index_may_be_emptied_between_batches(tmp_path):
    index = SeekIndex(tmp_path)
    assert [routes(index), routes(index)] == [{"indexed": 12}, {"sought": 12}]
    for path in tmp_path.iterdir():
        path.write_bytes(b"")
    assert [routes(index), routes(index)] == [{"indexed": 12}, {"sought": 12}]


def test_a_full_disk_warns_and_changes_no_pixel(tmp_path, monkeypatch):
    index = SeekIndex(tmp_path)
    routes(index, slice(3))

    def fail(file, content):
        raise OSError("No space left on device")

    monkeypatch.setattr(AppendOnlyFile, "append", fail)
    with pytest.warns(UserWarning, match="cannot grow"):
        routes(index)
    assert routes(index) == {"sought": 3, "in full": 9}


def test_a_file_is_no_folder(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="seek index cannot be kept in .*file"):
        SeekIndex(tmp_path / "file")


def test_version_1_is_still_read_and_written(tmp_path):
    contents = [path.read_bytes() for path in sorted(STORED.glob("*.jpg"))]
    pictures, counts = by_feedline(contents, SeekIndex(shutil.copytree(STORED, tmp_path / "old")))
    assert_same(pictures, [by_pillow(content) for content in contents])
    assert counts == {"sought": 2}
    by_feedline(contents, SeekIndex(tmp_path / "new"))
    for path in (tmp_path / "new").iterdir():
        assert path.read_bytes() == (STORED / path.name).read_bytes()


@pytest.mark.parametrize("crop", [T.RandomResizedCrop(24), T.RandomCrop((70, 50), padding=30)], ids=repr)
def test_a_loader_gives_the_same_batches_and_shows_its_use(tmp_path, crop):
    dataset = fl.from_arrays({"image": FILES}).map([T.Decode(), T.RandomHorizontalFlip(), crop])

    def two_epochs(**options):
        loader = fl.Loader(dataset, 5, shuffle=True, seed=0, **options)
        epochs = [joined(loader), joined(loader)]
        return epochs, loader.stats()["counts"], "seek index" in loader.explain()

    expected = two_epochs(fuse=False)[0]
    for seek_index, counts in [
        (False, {"in full": 24}),
        (True, {"indexed": 12, "sought": 12}),
        (tmp_path, {"indexed": 12, "sought": 12}),
        (tmp_path, {"sought": 24}),
    ]:
        assert_same(two_epochs(seek_index=seek_index, workers=0), (expected, counts, bool(seek_index)))
