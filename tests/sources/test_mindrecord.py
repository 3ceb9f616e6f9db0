import functools
import http.server
import json
import pickle
import shutil
import sqlite3
import threading
from contextlib import closing

import numpy as np
import pytest
from support import ROOT, assert_same, joined, reference, shared
from support.mindrecords import FIXTURES, assert_same_rows, edit_header, every_kind, header_of, ids, numbered

import feedline as fl
from feedline import transforms as T

EXPECTED = json.loads((FIXTURES / "expected.json").read_text(encoding="utf-8"))["datasets"]


def expected_value(value, kind):
    if kind == "bytes":
        return bytes.fromhex(value["hex"]) * value.get("repeat", 1)
    if isinstance(value, dict):
        return np.array(value["data"], kind).reshape(value["shape"])
    return value if kind == "string" else np.dtype(kind).type(value)


def expected_rows(name):
    schema = EXPECTED[name]["schema"]
    rows = EXPECTED[name]["rows"]
    return [{key: expected_value(row[key], schema[key]["type"]) for key in sorted(schema)} for row in rows]


def copied(name, folder):
    folder.mkdir(exist_ok=True)
    return [shutil.copyfile(FIXTURES / file, folder / file) for file in EXPECTED[name]["files"]]


@pytest.mark.parametrize("name", EXPECTED)
def test_reads_what_mindspore_wrote(name):
    dataset = fl.mindrecord(FIXTURES / EXPECTED[name]["files"][-1])
    assert_same(list(dataset), expected_rows(name))
    assert_same(list(pickle.loads(pickle.dumps(dataset))), expected_rows(name))
    assert fl.from_json(dataset.to_json()) == dataset


def test_a_shuffled_epoch_gives_each_row_once():
    dataset = fl.mindrecord(FIXTURES / "multi_page.mindrecord").with_columns(row=np.arange(38))
    epoch = joined(fl.Loader(dataset, 7, shuffle=True, seed=1, workers=2))
    rows = expected_rows("multi_page")
    assert sorted(epoch["row"]) == list(range(38)) != epoch["row"].tolist()
    for name in ("data", "label", "text"):
        assert list(epoch[name]) == [rows[row][name] for row in epoch["row"]]


def test_reads_a_stored_file_of_ours():
    assert_same_rows(fl.mindrecord(ROOT / "tests/stored/columns-1.mindrecord"), every_kind())


def test_version_2_stores_integers_plainly(tmp_path):
    values = np.array([[1, -2, 70000], [4, 5, 6]], np.int32)
    (path,) = fl.write_mindrecord(fl.from_arrays({"v": [row.tobytes() for row in values]}), tmp_path / "old")

    def as_version_2(header):
        del header["feedline"]
        header["version"], header["schema"][0]["schema"]["v"] = "2.0", {"type": "int32", "shape": [-1]}

    edit_header(path, as_version_2)
    assert_same(fl.mindrecord(path).arrays()["v"], values)


def test_columns():
    path = FIXTURES / "all_types.mindrecord"
    assert list(fl.mindrecord(path, columns=["s", "i32"])[0]) == ["s", "i32"]
    with pytest.raises(ValueError, match="no column 'I32'. Did you mean 'i32'"):
        fl.mindrecord(path, columns="I32")


def test_a_list_gives_exactly_its_files():
    files, counts = EXPECTED["multi_shard"]["files"], EXPECTED["multi_shard"]["rows_per_file"]
    all_ids = ids(fl.mindrecord(FIXTURES / files[0]))
    assert ids(fl.mindrecord([FIXTURES / files[2], FIXTURES / files[0]])) == (
        all_ids[-counts[2] :] + all_ids[: counts[0]]
    )


def test_renamed_shards_are_found_even_beside_a_copy(tmp_path):
    for path in fl.write_mindrecord(numbered(9), tmp_path / "a", shards=3):
        path.rename(tmp_path / f"new [{2 - int(path.name[-1])}].bin")
    assert ids(fl.mindrecord(tmp_path)) == list(range(9))
    fl.write_mindrecord(numbered(9, start=50), tmp_path / "a", shards=3, overwrite=True)
    assert ids(fl.mindrecord(tmp_path / "new [1].bin")) == list(range(9))


def test_reading_writes_nothing(tmp_path):
    (path,) = fl.write_mindrecord(numbered(4, size=20_000), tmp_path / "a")
    before = {file: file.stat().st_mtime_ns for file in [tmp_path, *tmp_path.iterdir()]}
    assert_same_rows(fl.mindrecord(path), numbered(4, size=20_000))
    assert {file: file.stat().st_mtime_ns for file in [tmp_path, *tmp_path.iterdir()]} == before


@pytest.mark.parametrize(
    "change",
    [
        "UPDATE INDEXES SET PAGE_OFFSET_BLOB = PAGE_OFFSET_BLOB + 9 WHERE ROW_ID = 2",
        "UPDATE INDEXES SET PAGE_OFFSET_BLOB = 1 << 62 WHERE ROW_ID = 5",
        "UPDATE INDEXES SET ROW_ID = 100 - ROW_ID",
        "UPDATE INDEXES SET PAGE_OFFSET_BLOB = 'x'",
        "DELETE FROM INDEXES WHERE ROW_ID = 1",
        "DROP TABLE INDEXES",
    ],
)
def test_a_wrong_index_changes_nothing(tmp_path, change):
    (path,) = fl.write_mindrecord(numbered(6, size=20_000), tmp_path / "a")
    with closing(sqlite3.connect(f"{path}.db")) as connection, connection:
        connection.execute(change)
    assert_same_rows(fl.mindrecord(path), numbered(6, size=20_000))


def test_the_index_spares_a_walk_through_large_records(tmp_path):
    (path,) = fl.write_mindrecord(numbered(6, size=20_000), tmp_path / "a")
    with path.open("r+b") as file:
        file.seek(header_of(path)["header_size"])
        file.write(b"\xff" * 8)
    assert fl.mindrecord(path)[3]["data"] == b"\3" * 20_003
    with pytest.raises(fl.DataError, match="sample 0 .*damaged"):
        fl.mindrecord(path)[0]


@pytest.mark.parametrize("named", ["multi_shard.mindrecord0", "", "multi*", "multi_shard.mindrecord"])
def test_a_missing_shard(tmp_path, named):
    copied("multi_shard", tmp_path)[1].unlink()
    with pytest.raises(fl.DataError, match="multi_shard.mindrecord1: it is missing"):
        fl.mindrecord(tmp_path / named)


def test_shards_of_two_writes_are_refused(tmp_path):
    ours = fl.write_mindrecord(numbered(6), tmp_path / "a", shards=2)
    fl.write_mindrecord(numbered(8), tmp_path / "other/a", shards=2)[1].replace(ours[1])
    with pytest.raises(fl.DataError, match="not written together"):
        fl.mindrecord(ours[0])


def test_independent_siblings(tmp_path):
    for number in range(11):
        fl.write_mindrecord(numbered(2, start=2 * number), tmp_path / f"a.mindrecord{number}")
    (tmp_path / "README.md").write_text("notes")
    (tmp_path / "model.safetensors").write_bytes(b'\x09\0\0\0\0\0\0\0{"w": {}}')
    with pytest.warns(UserWarning, match="one of 11 independent shards") as caught:
        assert ids(fl.mindrecord(tmp_path / "a.mindrecord1")) == [2, 3]
    assert caught[0].filename == __file__
    assert ids(fl.mindrecord([tmp_path / "a.mindrecord1"])) == [2, 3]
    for whole in (fl.mindrecord(tmp_path), fl.mindrecord(tmp_path / "a.mind*"), fl.open(tmp_path)):
        assert ids(whole) == list(range(22))
    (tmp_path / "a.mindrecord4").unlink()
    with pytest.raises(fl.DataError, match="a.mindrecord4: the shard is missing"):
        fl.mindrecord(tmp_path)


def test_files_that_disagree(tmp_path):
    with pytest.raises(fl.DataError, match="different columns"):
        fl.mindrecord(FIXTURES)
    for name in "ab":
        fl.write_mindrecord(fl.from_arrays({"label": [0]}, classes=[name]), tmp_path / name)
    with pytest.raises(fl.DataError, match="different classes"):
        fl.mindrecord(tmp_path)


def test_nothing_there(tmp_path):
    (tmp_path / "notes.txt").write_text("notes")
    for path in (tmp_path, tmp_path / "a.mindrecord"):
        with pytest.raises(FileNotFoundError, match="MindRecord.*notes.txt"):
            fl.mindrecord(path)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda content: b"", "empty"),
        (lambda content: content[:100], "cut short"),
        (lambda content: content[:-1], "cut short"),
        (lambda content: b"<html>404", "HTML"),
        (lambda content: b"SQLite format 3\0", "Pass the data file"),
        (lambda content: b"\0\0\1\0" + content[:256][::-1] + b"\0\0\0\0AES-GCMENCRYPT", "encrypted"),
        (lambda content: content.replace(b'"3.0"', b'"4.0"'), "version '4.0'"),
        (lambda content: content.replace(b'"int32"', b'"uint8"'), "header is damaged"),
        (lambda content: content.replace(b'"end_row_id":38', b'"end_row_id":37'), "damaged"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, spoil, cause):
    (path,) = copied("multi_page", tmp_path)
    path.write_bytes(spoil(path.read_bytes()))
    for named in (path, tmp_path):
        with pytest.raises(fl.DataError, match=f"multi_page.mindrecord.*{cause}"):
            fl.mindrecord(named).arrays()


def test_a_hash_trailer_is_ignored(tmp_path):
    (path,) = copied("scalars_only", tmp_path)
    path.write_bytes(path.read_bytes() + b"ab" * 32 + b"\0\0\0\x40HASH")
    assert_same(list(fl.mindrecord(path)), expected_rows("scalars_only"))


def test_an_int32_out_of_range_is_not_wrapped(tmp_path):
    (path,) = fl.write_mindrecord(fl.from_arrays({"n": [1, 2**31]}), tmp_path / "a")
    edit_header(path, lambda h: (h.pop("feedline"), h["schema"][0]["schema"]["n"].update(type="int32")))
    with pytest.raises(fl.DataError, match="sample 1 .*'n' is 2147483648"):
        fl.mindrecord(path).arrays()


def test_columns_described_by_a_later_release(tmp_path):
    (path,) = fl.write_mindrecord(numbered(1), tmp_path / "a")
    edit_header(path, lambda header: header.update(feedline={"version": 3, "new": []}))
    with pytest.raises(fl.DataError, match="Upgrade feedline"):
        fl.mindrecord(path)


def test_photos_decode_as_from_their_folder_and_are_sought(tmp_path):
    folder = shared("data/photos/roses")
    files = sorted(folder.iterdir())[:6]
    stored = fl.from_arrays({"jpeg": [file.read_bytes() for file in files], "key": [b"text"] * 6})
    fl.write_mindrecord(stored, tmp_path / "a", shards=2)
    opened = fl.open(tmp_path / "a0")
    assert list(opened.columns) == ["image", "key"]
    assert fl.from_json(opened.to_json()) == opened
    datasets = opened, fl.image_files(files)
    ours, plain = (fl.Loader(each.keep("image").map(T.RandomResizedCrop(32)), 4, seed=1) for each in datasets)
    for _ in range(2):
        assert_same(joined(ours), joined(plain))
    assert "sought" in str(ours.stats())


@pytest.mark.parametrize("name", ["test.mindrecord", "cifar10"])
def test_open_finds_the_splits_of_a_converter(tmp_path, name):
    train = fl.write_mindrecord(numbered(4), tmp_path / name, shards=2)
    fl.write_mindrecord(numbered(2, start=4), tmp_path / f"{name}_test")
    for path in (tmp_path, train[1], tmp_path / name):
        found = [ids(fl.open(path, split)) for split in (None, "train", "test", "all")]
        assert found == [[0, 1, 2, 3], [0, 1, 2, 3], [4, 5], [0, 1, 2, 3, 4, 5]]
        with pytest.raises(fl.DataError, match="the val split"):
            fl.open(path, "val")


@pytest.fixture
def served(tmp_path, monkeypatch):
    """The URL of `tmp_path / "served"`."""
    reference("aiohttp")
    monkeypatch.setenv("FEEDLINE_CACHE", str(tmp_path / "cache"))

    class Quiet(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *arguments):
            pass

    handler = functools.partial(Quiet, directory=tmp_path / "served")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_urls(tmp_path, served, monkeypatch):
    paths = fl.write_mindrecord(every_kind(9), tmp_path / "served/a.mindrecord", shards=3)
    monkeypatch.setenv("FEEDLINE_REMOTE_CACHE_BYTES", str(paths[0].stat().st_size * 5 // 2))
    for name in ("a.mindrecord1", "a.mindrecord", "a.mindrecord{0..2}"):
        assert_same_rows(fl.mindrecord(f"{served}/{name}"), every_kind(9))
    order, names = [5, 0, 4, 1], ["image", "label", "1/caption", "content"]
    remote = fl.open(f"{served}/a.mindrecord0")
    assert_same(remote.keep(names).select(order).arrays(), every_kind(9).keep(names).select(order).arrays())
    assert len([*(tmp_path / "cache").glob("*/*-*")]) == 2
    paths[2].unlink()
    with pytest.raises(fl.DataError, match="a.mindrecord2: it is missing"):
        fl.mindrecord(f"{served}/a.mindrecord0")
