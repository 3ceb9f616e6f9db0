"""A cache sees every file and value that its rows come from, or is refused."""

import functools
import os
import stat
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import joined, noise, reference

import feedline as fl
from feedline import transforms as T
from feedline.core import progress
from feedline.io import cache

NUMBERS = fl.from_arrays({"x": np.zeros(4, int)})


@pytest.fixture(params=[None, "cache"], ids=["memory", "folder"])
def folder(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return request.param


def epoch(dataset, name="x", **more):
    """The largest value, and how many rows were computed."""
    loader = fl.Loader(dataset, 2, **{"workers": 0, **more})
    return joined(loader)[name].max(), loader.stats()["counts"].get("rows not in the cache", 0)


def save(value):
    Image.new("L", (5, 7), value).save("mask.png")
    Path("note.txt").write_text(str(value))
    np.save("note.npy", value)


class AddsNote(T.Transform):
    def apply(self, batch, drawn, spec):
        return batch + np.load("note.npy")


class Notes:
    def __len__(self):
        return 4

    def __getitem__(self, row):
        return int(Path("note.txt").read_text())


def masked():
    images = fl.from_arrays({"image": noise(4, 7, 5, 3), "x": ["mask.png"] * 4})
    return images.with_targets(x=fl.targets.Mask())


READERS = {
    "masks by path": masked,
    "images": lambda: fl.image_files(["mask.png"] * 4).keep("image").rename(image="x"),
    "a function": lambda: NUMBERS.map(fl.not_random(lambda x: x + int(Path("note.txt").read_text()))),
    "a transform": lambda: NUMBERS.map(AddsNote()),
    "a sequence": lambda: fl.from_sequence(fl.not_random(Notes()), "x"),
    "an earlier cache": lambda: masked().cache("inner").map(T.CenterCrop(3)),
}


@pytest.mark.parametrize("make", READERS.values(), ids=READERS)
def test_a_file_that_is_corrected_gives_new_rows(folder, make):
    save(1)
    make().arrays()
    cached = make().cache(folder)
    for value in 1, 2:
        assert [epoch(cached)[0], epoch(cached)] == [value, (value, 0)]
        save(2)


def test_a_later_run_sees_that_a_file_was_corrected(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def build():
        load = functools.cache(lambda: int(Path("note.txt").read_text()))
        return NUMBERS.map(fl.not_random(lambda x: x + load())).cache("cache")

    for value in 1, 2:
        save(value)
        assert [epoch(build()), epoch(build())] == [(value, 4), (value, 0)]


def test_indexing_sees_a_corrected_file(folder):
    save(1)
    cached = masked().cache(folder)
    assert cached[0]["x"].max() == 1
    save(2)
    with pytest.warns(UserWarning, match=r"mask\.png, which was edited"):
        assert cached[0]["x"].max() == 2


def test_worker_processes_note_their_files(folder):
    save(1)
    cached = masked().cache(folder)
    assert epoch(cached, workers=1, executor="processes") == (1, 4)
    assert epoch(cached) == (1, 0)
    save(2)
    assert epoch(cached) == (2, 4)


def test_a_log_or_a_scratch_file_is_no_input(folder):
    def noted(x):
        with open("log.txt", "a") as log:
            log.write(".")
        Path("scratch").write_text("3")
        return x + int(Path("scratch").read_text())

    cached = NUMBERS.map(fl.not_random(noted)).cache(folder)
    assert [epoch(cached), epoch(cached)] == [(3, 4), (3, 0)]


def test_an_environment_variable_is_an_input(folder, monkeypatch):
    monkeypatch.setenv("SHIFT", "1")
    cached = NUMBERS.map(fl.not_random(lambda x: x + int(os.environ["SHIFT"]))).cache(folder)
    assert epoch(cached) == (1, 4)
    monkeypatch.setenv("SHIFT", "2")
    assert epoch(cached) == (2, 4)


@pytest.mark.skipif(not os.path.exists("/proc/thread-self/io"), reason="the system does not count reads")
def test_a_folder_is_refused_after_a_step_that_reads_in_native_code(tmp_path, monkeypatch):
    cv2 = reference("cv2")
    monkeypatch.chdir(tmp_path)
    save(1)
    with pytest.raises(ValueError, match="cv2.imread.*imdecode"):
        NUMBERS.map(fl.not_random(lambda x: cv2.imread("mask.png"))).cache("cache")
    advised = fl.not_random(lambda x: cv2.imdecode(np.fromfile("mask.png", np.uint8), cv2.IMREAD_COLOR))
    for value in 1, 2:
        save(value)
        assert epoch(NUMBERS.map(advised).cache("cache")) == (value, 4)


def test_rows_wait_for_a_check_where_values_are_too_large_to_hash_for_each_batch(tmp_path):
    table = [[1] for _ in range(5000)]

    def build():
        return fl.from_arrays({"x": np.arange(40)}).map(fl.not_random(lambda x: table[x][0])).cache(tmp_path)

    batches = iter(fl.Loader(build(), 2, workers=0))
    next(batches)
    table[9][0] = 7
    with pytest.warns(UserWarning, match="table, which was edited"):
        assert joined(batches)["x"].max() == 7
    table[9][0] = 1
    assert [epoch(build())[0], epoch(build())] == [1, (1, 0)]


def test_a_sequence_that_computes_its_rows_counts_as_random():
    class Augmenting(Notes):
        def __getitem__(self, row):
            return np.random.default_rng().random()

    with pytest.raises(ValueError, match=r"Augmenting\[index\], which may be random.*not_random"):
        fl.from_sequence(Augmenting(), "x").cache()


def test_a_long_check_says_what_it_is_doing(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    cache.append_stamps(tmp_path / "files", [(f"{tmp_path}/{number}", "") for number in range(9000)])
    assert cache.find_changed_file(tmp_path / "files") is None
    assert "Checking 9,000 files" in capsys.readouterr().err
    (tmp_path / "8999").touch()
    assert cache.find_changed_file(tmp_path / "files") == f"{tmp_path}/8999"


@pytest.mark.skipif(sys.platform == "win32", reason="it has no modes")
def test_new_folders_are_private_and_existing_ones_stay_as_they_are(tmp_path):
    tmp_path.chmod(0o755)
    NUMBERS.cache(tmp_path / "new/rows")
    modes = [stat.S_IMODE((tmp_path / name).stat().st_mode) for name in (".", "new", "new/rows")]
    assert modes == [0o755, 0o700, 0o700]


def test_a_file_that_a_step_is_given_counts_though_native_code_reads_it(tmp_path, monkeypatch):
    cv2 = reference("cv2")
    monkeypatch.chdir(tmp_path)
    save(1)
    cached = (
        fl.from_arrays({"x": ["mask.png"]}).map(fl.not_random(lambda path: cv2.imread(path)), "x").cache()
    )
    for value in 1, 2:
        save(value)
        assert next(iter(fl.Loader(cached, 1, workers=0)))["x"].max() == value
