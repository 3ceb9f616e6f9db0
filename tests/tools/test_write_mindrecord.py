import itertools
import os
import sqlite3
import tracemalloc
from contextlib import closing

import numpy as np
import pytest
from support import assert_same, noise, run_python
from support.mindrecords import assert_same_rows, every_kind, header_of, ids, numbered

import feedline as fl
from feedline import transforms as T


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(("rows", "shards"), [(7, 1), (7, 3), (4, 11)])
def test_rows_come_back_as_they_went_in(tmp_path, rows, shards):
    paths = fl.write_mindrecord(every_kind(rows), tmp_path / "new/a.mindrecord", shards=shards)
    assert paths[-1].name == {1: "a.mindrecord", 3: "a.mindrecord2", 11: "a.mindrecord10"}[shards]
    assert sorted(os.listdir(tmp_path / "new")) == [path.name + end for path in paths for end in ("", ".db")]
    for path in (paths[0], paths, tmp_path, tmp_path / "new/a.mindrecord"):
        assert_same_rows(fl.mindrecord(path), every_kind(rows))


@pytest.mark.parametrize("name", every_kind().columns)
def test_each_kind_of_column_alone(tmp_path, name):
    dataset = every_kind().keep(name)
    assert_same_rows(fl.mindrecord(fl.write_mindrecord(dataset, tmp_path / "a")), dataset)


def test_no_rows(tmp_path):
    empty = every_kind().select([])
    back = fl.mindrecord(fl.write_mindrecord(empty, tmp_path / "a", shards=2)[0])
    assert_same_rows(back, empty)


def test_steps_are_applied_and_layouts_kept(tmp_path):
    images = fl.from_arrays({"image": noise(5, 3, 4, 3)})
    for name, dataset in {
        "chw": images.map(T.ToTensor()),
        "own": images.map(lambda x: x[: 1 + x[0, 0, 0] % 3]),
    }.items():
        assert_same_rows(fl.mindrecord(fl.write_mindrecord(dataset, tmp_path / name)), dataset)


def test_many_pages_of_both_kinds(tmp_path):
    lengths = np.random.default_rng(0).integers(0, 900, (2, 3000)).tolist()
    dataset = fl.from_arrays(
        {"text": ["t" * n for n in lengths[0]], "data": [b"d" * 3 * n for n in lengths[1]]}
    )
    (path,) = fl.write_mindrecord(dataset, tmp_path / "a")
    kinds = [page["page_type"] for page in header_of(path)["page"]]
    assert min(kinds.count("RAW_DATA"), kinds.count("BLOB_DATA")) > 2
    assert_same(fl.mindrecord(path).arrays(), dataset.arrays())


@pytest.mark.parametrize("later", [[bytes(2**20)], [bytes(20_000)] * 600], ids=["page", "header"])
def test_later_rows_may_be_far_larger_than_the_first(tmp_path, later):
    dataset = fl.from_arrays({"data": [b"x"] * 20 + later})
    paths = fl.write_mindrecord(dataset, tmp_path / "a", shards=2)
    assert len({(header_of(path)["page_size"], header_of(path)["header_size"]) for path in paths}) == 1
    assert fl.mindrecord(paths).arrays() == dataset.arrays()


def test_memory_does_not_follow_the_dataset(tmp_path, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4096")  # one thread, whatever the machine
    dataset = fl.from_arrays({"image": np.broadcast_to(noise(256, 256, 3), (600, 256, 256, 3))})
    tracemalloc.start()
    try:
        (path,) = fl.write_mindrecord(dataset, tmp_path / "a")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < path.stat().st_size / 3


def test_processes_write_the_same_bytes(tmp_path):
    source = fl.mindrecord(fl.write_mindrecord(numbered(50), tmp_path / "source"))
    for executor in ("threads", "processes"):
        fl.write_mindrecord(source, tmp_path / executor / "a", shards=3, executor=executor)
    assert contents(tmp_path / "processes") == contents(tmp_path / "threads")


@pytest.mark.parametrize(
    ("given", "indexed"),
    [(None, ["label", "photo_shape", "flag", "huge"]), ("double", ["double"]), ([], [])],
)
def test_index_fields(tmp_path, given, indexed):
    (path,) = fl.write_mindrecord(every_kind(), tmp_path / "a", index_fields=given)
    assert [each["index_field"] for each in header_of(path)["index_fields"] or ()] == indexed
    with closing(sqlite3.connect(f"{path}.db")) as connection:
        assert connection.execute("SELECT NAME FROM SHARD_NAME").fetchall() == [("a",)]
        for name in indexed[:1]:
            values = connection.execute(f"SELECT {name}_0 FROM INDEXES ORDER BY ROW_ID").fetchall()
            assert [value for (value,) in values] == [row[name] for row in every_kind()]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"shards": 0}, ValueError, "at least 1"),
        ({"shards": 1001}, ValueError, "at most 1000"),
        ({"shards": True}, TypeError, "shards"),
        ({"overwrite": "yes"}, TypeError, "overwrite"),
        ({"executor": "gpu"}, ValueError, "executor"),
        ({"index_fields": ["lable"]}, ValueError, "Did you mean 'label'"),
        ({"index_fields": ["image"]}, ValueError, "not a single number"),
        ({"index_fields": ["1/caption"]}, ValueError, "starts with a digit"),
        ({"index_fields": ["single"]}, fl.DataError, "sample 1: 'single' is NaN"),
        ({"path": "it's"}, ValueError, "MindSpore cannot open"),
        ({"path": "out.parquet"}, ValueError, "writes MindRecord.*Name it out.mindrecord"),
        ({"path": "v1.2.TAR.GZ"}, ValueError, "Name it v1.2.mindrecord"),
        ({"path": "."}, IsADirectoryError, "Name a file"),
        ({"path": "s3://bucket/a"}, ValueError, "not a URL"),
        ({"dataset": [{}]}, TypeError, "Dataset"),
        ({"dataset": fl.from_arrays({"name": ["a", "\udcff"]})}, fl.DataError, "sample 1: .*UTF-8"),
    ],
)
def test_refusals_leave_nothing(tmp_path, monkeypatch, arguments, error, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(error, match=message):
        fl.write_mindrecord(**{"dataset": every_kind(), "path": "a", **arguments})
    assert not os.listdir(tmp_path)


def test_a_row_of_another_dtype_is_refused(tmp_path):
    dataset = numbered(30).map(lambda n: np.asarray(n / 2 if n == 20 else n), "id")
    with pytest.raises(fl.DataError, match="sample 20.*float64"):
        fl.write_mindrecord(dataset, tmp_path / "a")


@pytest.mark.parametrize(("before", "after"), [(1, 1), (3, 2), (1, 2), (11, 1)])
def test_overwriting(tmp_path, before, after):
    fl.write_mindrecord(numbered(5), tmp_path / "a", shards=before)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        fl.write_mindrecord(numbered(3), tmp_path / "a", shards=after)
    backwards = fl.mindrecord(tmp_path).select([4, 3, 2])
    fl.write_mindrecord(backwards, tmp_path / "a", shards=after, overwrite=True)
    assert ids(fl.mindrecord(tmp_path)) == [4, 3, 2]
    assert len(os.listdir(tmp_path)) == 2 * after


def test_overwriting_spares_a_dataset_of_a_similar_name(tmp_path):
    other = fl.write_mindrecord(numbered(2), tmp_path / "a0")
    fl.write_mindrecord(numbered(3), tmp_path / "a", overwrite=True)
    assert ids(fl.mindrecord(other)) == [0, 1]


def test_a_failing_step_spares_the_old_dataset(tmp_path):
    fl.write_mindrecord(numbered(5), tmp_path / "a", shards=2)
    before, failing = contents(tmp_path), numbered(2000).map(lambda n: 1 // int(1500 - n), "id")
    with pytest.raises(Exception, match="sample 1500|by zero"):
        fl.write_mindrecord(failing, tmp_path / "a", shards=2, overwrite=True)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(("before", "after"), [(1, 1), (3, 2)])
def test_a_failure_at_any_rename_spares_the_old_dataset(tmp_path, monkeypatch, before, after):
    fl.write_mindrecord(numbered(5), tmp_path / "a", shards=before)
    old, replace = contents(tmp_path), os.replace
    for failing in itertools.count():
        calls = itertools.count()

        def unreliable(*paths, calls=calls, failing=failing):
            if next(calls) == failing:
                raise KeyboardInterrupt
            replace(*paths)

        monkeypatch.setattr(os, "replace", unreliable)
        try:
            fl.write_mindrecord(numbered(7), tmp_path / "a", shards=after, overwrite=True)
            break
        except KeyboardInterrupt:
            assert contents(tmp_path) == old
    assert failing >= 3
    assert len(fl.mindrecord(tmp_path)) == 7


@pytest.mark.parametrize("moment", ["writing", "renaming"])
def test_a_kill(tmp_path, moment):
    fl.write_mindrecord(numbered(5), tmp_path / "a", shards=2)
    before = contents(tmp_path)
    code = """
        import os, sys, feedline as fl

        replace = os.replace
        os.replace = lambda old, new: os._exit(9) if old.match("new/a1") else replace(old, new)
        rows = fl.from_arrays({"id": range(2000)})
        if sys.argv[2] == "writing":
            rows = rows.map(lambda n: os._exit(9) if n == 1500 else n)
        fl.write_mindrecord(rows, sys.argv[1], shards=2, overwrite=True)
    """
    assert run_python(code, tmp_path / "a", moment, check=False).returncode == 9
    if moment == "writing":
        assert ids(fl.mindrecord(tmp_path)) == list(range(5))
    else:
        with pytest.raises(fl.DataError, match="a1: it is missing"):
            fl.mindrecord(tmp_path)
    with pytest.raises(FileExistsError):
        fl.write_mindrecord(numbered(1), tmp_path / "a")
    assert contents(tmp_path) == before
