"""Opening tar shards by their counts, and the requests that opening takes."""

import io
import json
import pickle
import re
import shutil
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import assert_same, reference
from support.hub import serving_hub
from support.shards import picture, tar_samples, write_images, write_tar
from support.stores import eventually, serving, serving_s3
from typer.testing import CliRunner

import feedline as fl
from feedline.core import progress
from feedline.sources.shards import tar_indexes
from feedline.tools.cli import app

MANIFEST = "feedline.manifest"
SIZES = [3, 1, 5, 2, 4, 3, 1, 2, 5, 3, 2]


def write(folder, sizes=SIZES):
    counts = {f"{number:05}.tar": rows for number, rows in enumerate(sizes)}
    for number, (name, rows) in enumerate(counts.items()):
        write_tar(folder / name, tar_samples(range(10 * number, 10 * number + rows)))
    return counts


def index(*arguments):
    return CliRunner().invoke(app, ["index", *map(str, arguments)], catch_exceptions=False).output


def notes(kind, counts):
    """Each library's files, by their names."""
    wids = [{"url": f"gs://elsewhere/{name}", "nsamples": rows} for name, rows in counts.items()]
    timm = {"name": "train", "filenames": [*counts], "shard_lengths": [*counts.values()]}
    stats = {
        f"{name[:5]}_stats.json": {"count": rows + 2, "successes": rows} for name, rows in counts.items()
    }
    return {
        "wids": {"shardindex.json": {"wids_version": 1, "shardlist": wids}},
        "timm": {"_info.json": {"splits": {"train": timm}}},
        "open_clip": {"sizes.json": {name: str(rows) for name, rows in counts.items()}},
        "img2dataset": stats,
    }[kind]


def note(folder, kind, counts):
    for name, content in notes(kind, counts).items():
        (folder / name).write_text(json.dumps(content))


def tars(store):
    return [name for name in store.downloads if name.endswith(".tar")]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    reference("fsspec"), reference("aiohttp")
    monkeypatch.setenv("FEEDLINE_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def http(tmp_path):
    with serving(tmp_path / "served") as store:
        yield store


@pytest.mark.parametrize("pattern", ["", "{00000..00010}.tar"])
@pytest.mark.parametrize("kind", ["wids", "timm", "open_clip", "img2dataset"])
def test_others_counts_leave_one_shard_to_fetch(http, kind, pattern):
    counts = write(http.folder)
    expected = fl.open(http.folder).arrays()
    note(http.folder, kind, counts)
    dataset = fl.open(f"{http.url}/{pattern}")
    assert (len(dataset), tars(http)) == (sum(SIZES), ["00000.tar"])
    assert {path for _, path in http.requests if path.endswith(".tar")} == {"/00000.tar"}
    assert_same(pickle.loads(pickle.dumps(dataset)).arrays(), expected)
    assert sorted(tars(http)) == [*counts]


@pytest.mark.parametrize("stated", [4, 6])
def test_a_wrong_count_is_an_error_that_is_not_skipped(http, stated):
    note(http.folder, "open_clip", write(http.folder) | {"00002.tar": stated})
    with pytest.raises(fl.DataError, match=f"00002.tar holds 5 samples, but .*sizes.json says {stated}"):
        list(fl.Loader(fl.open(http.url), 2, workers=0, on_error="skip"))


def test_counts_can_be_ignored_as_the_error_says(http, monkeypatch):
    counts = write(http.folder)
    write_tar(http.folder / "00001.tar", [*tar_samples([10]), ("0010.txt", b"b")])
    note(http.folder, "open_clip", counts | {"00000.tar": 9})
    with pytest.raises(fl.DataError, match="FEEDLINE_IGNORE_COUNTS=1"):
        fl.open(http.url)
    monkeypatch.setenv("FEEDLINE_IGNORE_COUNTS", "1")
    dataset = fl.open(http.url)
    assert (len(dataset), dataset.keep("txt")[3]) == (sum(SIZES), {"txt": "b"})


def test_braces_ask_about_one_shard_once_and_try_all_counts_together(http):
    note(http.folder, "open_clip", write(http.folder))
    (http.folder / MANIFEST).write_text("not one")
    http.stalled[MANIFEST] = answer = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        opening = pool.submit(fl.open, f"{http.url}/{{00000..00010}}.tar")
        try:
            eventually(lambda: {MANIFEST, "sizes.json"} <= {*http.downloads})
        finally:
            answer.set()
    assert len(opening.result()) == sum(SIZES)
    assert [method for method, path in http.requests if path.endswith(".tar")] == ["HEAD", "GET", "GET"]


def test_a_shard_that_was_asked_about_is_still_compared_with_the_manifest(http):
    write(http.folder)
    index(http.folder)
    write(http.folder, [9])
    with pytest.warns(UserWarning, match="out of date for '00000.tar'"):
        assert len(fl.open(f"{http.url}/{{00000..00010}}.tar")) == sum(SIZES) + 6


def test_shards_with_no_believable_count_are_read(http):
    counts = write(http.folder) | {"00002.tar": 0}
    del counts["00005.tar"]
    note(http.folder, "timm", counts)
    (http.folder / "info.json").write_text("[1, 2")
    (http.folder / "sizes.json").write_text("[1, 2]")
    assert len(fl.webdataset(http.url)) == sum(SIZES)
    assert sorted(tars(http)) == ["00000.tar", "00002.tar", "00005.tar"]


def test_a_later_shard_may_have_other_extensions(http):
    write_tar(http.folder / "0.tar", [("a.png", picture(0))])
    write_tar(http.folder / "1.tar", [("b.jpg", picture(1, "JPEG")), ("b.txt", b"b")])
    note(http.folder, "open_clip", {"0.tar": 1, "1.tar": 1})
    with pytest.warns(UserWarning, match="'txt', which make no column"):
        assert_same(fl.open(http.url)[1]["image"], fl.open(http.folder)[1]["image"])


def test_a_manifest_gives_every_column_with_no_shard_fetched(http):
    write(http.folder / "train")
    write_tar(http.folder / "val/é 1.tar", [("a.png", picture(0)), ("a.jpg", picture(1, "JPEG"))])
    write_tar(http.folder / "val/empty.tar", [])
    expected = {split: fl.open(http.folder, split).arrays() for split in ("train", "val")}
    assert "32 samples in 13 shard(s)" in index(http.folder)
    places = http.folder, http.folder / MANIFEST, http.url, f"{http.url}/{MANIFEST}"
    opened = [(fl.open(place, split), rows) for place in places for split, rows in expected.items()]
    assert tars(http) == []
    for dataset, rows in opened:
        assert_same(fl.from_json(dataset.to_json()).arrays(), rows)


def test_a_manifest_that_is_out_of_date(http):
    write(http.folder, [1, 2, 3])
    index(http.folder)
    write(http.folder, [1, 9, 3, 4])
    with pytest.warns(UserWarning, match="out of date for '00001.tar'"):
        assert len(fl.open(http.folder)) == 17
    for place in (http.folder / MANIFEST, f"{http.url}/{MANIFEST}", http.url):
        with pytest.raises(fl.DataError, match="00001.tar has .* bytes, but its manifest says 10,240"):
            fl.open(place)[1]


def test_shards_that_only_a_query_tells_apart_get_no_manifest(http, tmp_path):
    write(http.folder, [1])
    with pytest.raises(ValueError, match="some of these share"):
        index(f"{http.url}/00000.tar?part={{1..3}}", "--output", tmp_path / MANIFEST)


def test_the_stored_manifest_opens(tmp_path, monkeypatch):
    write(tmp_path, [2, 1])
    shutil.copy(Path(__file__).parents[1] / "stored/shards-1.manifest", tmp_path / MANIFEST)
    with monkeypatch.context() as patch:
        patch.delattr(tar_indexes, "build_index")
        dataset = fl.open(tmp_path)
    assert dataset.keep("label").arrays()["label"].tolist() == [0, 1, 1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (('"version":1', '"version":2'), "Upgrade"),
        (('"rows":', '"rows":-'), "damaged"),
        (('"00', '"../'), "below"),
    ],
)
def test_bad_manifests(tmp_path, change, message):
    write(tmp_path, [2, 1])
    index(tmp_path)
    (tmp_path / MANIFEST).write_text((tmp_path / MANIFEST).read_text().replace(*change))
    with pytest.raises(fl.DataError, match=message):
        fl.open(tmp_path)


def test_a_manifest_of_a_billion_rows_takes_no_memory_for_each(http):
    entry = {"size": 10**10, "rows": 10**6, "files": {"jpg": 10**6}}
    shards = [entry | {"name": f"{number}.tar"} for number in range(1000)]
    (http.folder / MANIFEST).write_text(json.dumps({"version": 1, "shards": shards}))
    fl.open(f"{http.url}/{MANIFEST}")  # for its imports
    tracemalloc.start()
    loader = fl.Loader(fl.open(f"{http.url}/{MANIFEST}"), 1000, sampler=fl.samplers.Blocks(), workers=0)
    peak, _ = tracemalloc.get_traced_memory()[1], tracemalloc.stop()
    assert (len(loader), {path for _, path in http.requests}) == (10**6, {f"/{MANIFEST}"})
    assert peak < 20 * 2**20


def test_without_counts_the_user_is_pointed_to_the_command(http, tmp_path, monkeypatch, capsys):
    write(http.folder, [2, 1])
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    assert len(fl.open(http.url)) == 3
    assert "feedline index" in capsys.readouterr().err
    with pytest.raises(ValueError, match="Pass --output"):
        index(http.url)
    index(http.url, "--output", http.folder / MANIFEST)
    fl.open(http.url)
    assert not capsys.readouterr().err


def test_without_counts_a_terminal_shows_a_bar(http, monkeypatch):
    write(http.folder, [2, 1, 1, 3])
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda _: True})()
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    http.stalled["00003.tar"] = answer = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        opening = pool.submit(fl.open, http.url)
        try:
            eventually(lambda: re.search(r"Indexing.* (25|50|75)%", terminal.getvalue()))
        finally:
            answer.set()
    assert (len(opening.result()), sys.stderr) == (7, terminal)


def test_indexes_that_left_memory_are_made_again(tmp_path, monkeypatch):
    write(tmp_path)
    expected = fl.open(tmp_path).arrays()
    monkeypatch.setattr(tar_indexes, "MAX_MAPPED", 2)
    assert_same(fl.open(tmp_path).arrays(), expected)


def test_the_manifest_is_written_into_a_store(tmp_path):
    store, folder = reference("fsspec").filesystem("memory"), f"memory://{tmp_path.name}"
    for name in write(tmp_path, [2, 1]):
        store.pipe_file(f"{folder}/{name}", (tmp_path / name).read_bytes())
    index(folder)
    assert_same(fl.open(f"{folder}/{MANIFEST}").arrays(), fl.open(tmp_path).arrays())


def test_s3_is_listed_once(tmp_path):
    write(tmp_path / "set")
    index(tmp_path / "set")
    with serving_s3() as store:
        url = store.upload(tmp_path / "set", "listed")  # moto keeps what other tests uploaded
        for place in (url, f"{url}/*.tar", f"{url}/{{00000..00010}}.tar"):
            store.reset()
            dataset = fl.open(place)
            assert len(store.requests) <= 6
            assert tars(store) == []
        assert_same(dataset.arrays(), fl.open(tmp_path / "set").arrays())


@pytest.mark.parametrize("form", ["tar", "parquet"])
def test_the_hub_s_api_is_asked_only_for_listings(tmp_path, form):
    with serving_hub(tmp_path / "hub") as hub:
        hub.token, folder = "hf_dummy", hub.folder / "data"
        if form == "tar":
            note(folder, "timm", write(folder))
        for number in range(11 * (form == "parquet")):
            write_images(folder / f"{number}.parquet", range(number, 2 * number + 1))
        assert_same(fl.open("hf://datasets/me/set").arrays(), fl.open(folder).arrays())
        assert hub.api_calls <= 6
        assert len(fl.open(f"hf://datasets/me/set@main/data/*.{form}")) == len(fl.open(folder))
        with pytest.raises(FileNotFoundError, match="absent"):
            fl.open("hf://datasets/me/set/absent")
        hub.token = "another"
        with pytest.raises(PermissionError):
            fl.open("hf://datasets/me/set")
