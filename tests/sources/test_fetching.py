"""Fetching ahead, and fetching from a store that misbehaves."""

import email.utils
import itertools
import json
import shutil
import subprocess
import sys
import threading
import time
import types
import warnings

import numpy as np
import pytest
from support import assert_same, joined, reference
from support.shards import picture, tar_samples, write_images, write_tar
from support.stores import eventually, serving

import feedline as fl
from feedline import transforms as T
from feedline.io import remote

SHARDS, ROWS = 16, 4
WRITERS = {
    "parquet": write_images,
    "tar": lambda path, rows: write_tar(path, tar_samples(rows)),
    "mindrecord": lambda path, rows: fl.write_mindrecord(
        fl.from_arrays({"image": [*map(picture, rows)], "label": np.array(rows) % 3}), path
    ),
}


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FEEDLINE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "shards-v1"


@pytest.fixture
def store(tmp_path, cache, monkeypatch):
    reference("fsspec"), reference("aiohttp")
    monkeypatch.setattr(remote, "RETRY_DELAYS", (0, 0, 0, 0))
    monkeypatch.setattr(remote, "_quiet_until", {})
    with serving(tmp_path / "served") as store:
        yield store


@pytest.fixture
def opened(store, cache, monkeypatch):
    """Gives a remote dataset of which nothing is in the cache, which holds so many shards."""

    def opened(form="tar", fit=SHARDS, shards=SHARDS):
        for number in range(shards):
            WRITERS[form](store.folder / f"{number:02}.{form}", [*range(ROWS * number, ROWS * (number + 1))])
        largest = max(path.stat().st_size for path in store.folder.glob(f"*.{form}"))
        monkeypatch.setenv("FEEDLINE_REMOTE_CACHE_BYTES", str(fit * largest))
        dataset = fl.open(f"{store.url}/{{00..{shards - 1:02}}}.{form}")
        for path in cache.glob("*-*"):
            path.unlink()
        store.reset()
        return dataset

    return opened


def fetched(store):
    return sorted(int(name[:2]) for name in store.downloads)


def is_fetching():
    return any(thread.name == "feedline-fetch" for thread in threading.enumerate())


def settled(store):
    eventually(lambda: not is_fetching())
    return fetched(store)


@pytest.mark.parametrize("form", WRITERS)
def test_shards_are_fetched_ahead_through_select_concat_and_map(opened, store, form):
    dataset = opened(form)
    parts = [dataset.select(range(ROWS * first, ROWS * (first + 2))) for first in (9, 3)]
    batches = iter(
        fl.Loader(parts[0].map(T.Resize((4, 4))).concat(parts[1].map(T.CenterCrop(4))), 2, workers=0)
    )
    next(batches)
    assert settled(store) == [9]
    next(batches)
    assert settled(store) == [3, 4, 9, 10]
    assert (len([*batches]), fetched(store)) == (6, [3, 4, 9, 10])


@pytest.mark.parametrize(("fit", "ranks", "expected"), [(16, 1, 9), (3, 1, 3), (1, 1, 1), (8, 2, 4)])
def test_no_more_is_fetched_than_there_is_room_for(opened, store, monkeypatch, fit, ranks, expected):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    batches = iter(fl.Loader(opened(fit=fit), 1, workers=0))
    next(batches), next(batches)
    assert settled(store) == [*range(expected)]


def test_several_are_fetched_at_once_and_a_break_leaves_nothing(opened, store, cache):
    batches = iter(fl.Loader(opened(), 1, workers=0))
    store.stalled = {f"{number:02}.tar": threading.Event() for number in range(1, SHARDS)}
    next(batches), next(batches)
    eventually(lambda: len(store.downloads) > 2)
    batches.close()
    eventually(lambda: not is_fetching())
    assert [path.suffix for path in cache.glob("*-*")] == [""]


@pytest.mark.parametrize(
    "sampler", [None, fl.samplers.Blocks(window=2), fl.samplers.Lanes(2, window=1)], ids=str
)
def test_each_shard_is_fetched_once_into_a_small_cache_despite_failures(opened, store, cache, sampler):
    remote, options = opened(fit=7), {"sampler": sampler, "seed": 3}
    store.cuts, store.failures, store.latency = 5, [None, 429, None, None, 429, None, 503], 0.005
    loader = fl.Loader(remote, 2, workers=2, **options)
    assert_same(joined(loader), joined(fl.Loader(fl.open(store.folder), 2, workers=0, **options)))
    assert fetched(store) == [*range(SHARDS)]
    assert store.sent == sum(path.stat().st_size for path in store.folder.iterdir())
    assert {method for method, _ in store.requests} == {"GET"}
    assert loader.stats()["counts"]["shards fetched"] == SHARDS
    assert len([*cache.glob("*-*")]) <= 7


def test_forever_fetches_ahead_into_the_next_epoch(opened, store):
    batches = fl.Loader(opened(fit=3, shards=6), ROWS, workers=0).forever()
    for _ in range(6):
        next(batches)
        settled(store)
    assert store.downloads.count("00.tar") == 2
    assert_same(joined(itertools.islice(batches, 6)), joined(fl.Loader(fl.open(store.folder), ROWS)))


@pytest.mark.filterwarnings("ignore:Rank 4 gets a batch of no rows")
@pytest.mark.parametrize(("shards", "sizes"), [(1, [0, 0, 0, 0]), (2, [1, 0, 1, 0])])
def test_forever_goes_on_through_steps_with_no_rows(opened, shards, sizes):
    loader = fl.Loader(opened(shards=shards).keep("label"), 1, seed=0, rank=4, world_size=5, workers=0)
    assert [len(batch["label"]) for batch in itertools.islice(loader.forever(), 4)] == sizes


def test_a_resumed_rank_fetches_only_what_it_goes_on_to_read(opened, store):
    remote = opened()
    options = {"sampler": fl.samplers.Lanes(2, window=1), "seed": 0, "rank": 1, "world_size": 2}
    local = fl.Loader(fl.open(store.folder), 2, workers=0, **options)
    read = [int(key) // ROWS for key in joined(local)["__key__"]]
    loader = fl.Loader(remote, 2, workers=2, **options)
    loader.load_state_dict(loader.state_dict() | {"position": 32})
    list(loader)
    assert fetched(store) == sorted(set(read[16:]))
    assert len(store.downloads) < SHARDS / 2


def test_a_missing_shard_is_reported_in_its_turn(store):
    names = [f"{number:02}.tar" for number in range(SHARDS)]
    for name in names:
        WRITERS["tar"](store.folder / name, range(ROWS))
    (store.folder / "sizes.json").write_text(json.dumps(dict.fromkeys(names, ROWS)))
    batches = iter(fl.Loader(fl.webdataset([f"{store.url}/{name}" for name in names]), ROWS, workers=0))
    (store.folder / "03.tar").unlink()
    next(batches), next(batches)
    eventually(lambda: not is_fetching())
    assert "02.tar" in store.downloads
    next(batches)
    with pytest.raises((FileNotFoundError, fl.DataError), match="03.tar"):
        next(batches)


def test_counted_tars_are_asked_about_and_fetched_once_each(store):
    names = [f"{number:02}.tar" for number in range(SHARDS)]
    for name in names:
        WRITERS["tar"](store.folder / name, range(ROWS))
    (store.folder / "sizes.json").write_text(json.dumps(dict.fromkeys(names, ROWS)))
    loader = fl.Loader(fl.webdataset([f"{store.url}/{name}" for name in names]), 2 * ROWS, workers=2)
    store.reset()
    store.latency = 0.01
    list(loader)
    assert len(store.requests) == len(set(store.requests))
    assert loader.stats()["counts"]["shards fetched"] == len(store.downloads) == SHARDS - 1


def test_rows_that_are_cached_fetch_nothing(opened, store):
    loader = fl.Loader(opened(fit=2).cache(), 4, workers=0)
    list(loader)
    store.reset()
    assert (len([*loader]), store.requests) == (SHARDS, [])


@pytest.mark.parametrize("executor", ["threads", "processes"])
def test_thrashing_is_warned_of_even_where_each_batch_fits(opened, executor):
    loader = fl.Loader(opened(fit=4), 2, shuffle=True, seed=0, workers=1, executor=executor)
    with warnings.catch_warnings(record=True, action="always") as caught:
        list(loader)
    (warning,) = (each for each in caught if "fetched 3 times in an epoch" in str(each.message))
    assert warning.filename == __file__


def test_a_rank_that_exits_leaves_no_part_and_one_that_is_killed_blocks_nobody(opened, store, cache):
    dataset = opened(shards=3)
    script = (
        "import sys, feedline as fl\nbatches = iter(fl.Loader(fl.webdataset(sys.argv[1]), 1, workers=0))\n"
    )
    script += "next(batches), next(batches), sys.stdin.read()"
    store.stalled["02.tar"] = answer = threading.Event()
    for is_killed in (False, True):
        store.reset()
        command = [sys.executable, "-c", script, f"{store.url}/{{00..02}}.tar"]
        with subprocess.Popen(command, stdin=subprocess.PIPE) as rank:
            eventually(lambda: "02.tar" in store.downloads)
            if is_killed:
                rank.kill()
        assert (rank.returncode != 0, any(cache.glob("*.part"))) == (is_killed, is_killed)
    answer.set()
    assert_same(dataset.arrays(), fl.open(store.folder).arrays())
    assert not any(cache.glob("*.part"))


@pytest.mark.parametrize("setting", [{}, {"ranges": False}, {"lengths": False}, {"versions": False}], ids=str)
def test_a_broken_fetch_goes_on_where_that_is_safe(opened, store, setting):
    store.versions = setting.get("versions", True)
    dataset = opened(shards=2)
    vars(store).update(setting, cuts=3 if "ranges" in setting or "versions" in setting else 8)
    assert_same(dataset[3], fl.open(store.folder)[3])
    is_resumed = store.sent == (store.folder / "00.tar").stat().st_size
    assert is_resumed == (store.ranges and store.versions)


def test_halves_of_two_versions_are_not_joined(opened, store, cache):
    dataset = opened(shards=2)
    store.cuts, store.stalled["00.tar"] = 1, (answer := threading.Event())

    def overwrite():
        eventually(lambda: store.sent)
        shutil.copy(store.folder / "01.tar", store.folder / "00.tar")
        answer.set()

    threading.Thread(target=overwrite).start()
    with pytest.raises(fl.DataError, match="changed or gone"):
        dataset[0]
    assert not any(cache.glob("*-*"))


@pytest.mark.parametrize(("header", "seconds"), [("90", 90), ("date", 90), ("99999", 600), ("soon", 0)])
def test_retry_after_is_obeyed(opened, store, monkeypatch, header, seconds):
    dataset, pauses = opened(shards=2), []
    monkeypatch.setattr(remote, "pause", lambda seconds, stop: pauses.append(seconds))
    store.failures = [429]
    store.retry_after = email.utils.formatdate(time.time() + 90, usegmt=True) if header == "date" else header
    dataset[0]
    assert max(pauses) == pytest.approx(seconds, abs=30)


def test_http_proxy_is_obeyed(store, tmp_path, monkeypatch):
    WRITERS["tar"](store.folder / "a.tar", range(3))
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", store.url)
    with serving(tmp_path / "empty") as origin:
        assert fl.webdataset(f"{origin.url}/a.tar")[2]["png"] == picture(2)
    assert (origin.requests, store.requests[-1]) == ([], ("GET", f"{origin.url}/a.tar"))


def test_a_url_behind_a_cache_of_fsspecs(store):
    WRITERS["tar"](store.folder / "a.tar", range(3))
    assert fl.open(f"simplecache::{store.url}/*.tar")[2]["label"] == 2


def test_any_other_store(store):
    path = write_images(store.folder / "a.parquet", range(200))
    memory = reference("fsspec").filesystem("memory")
    memory.pipe_file("/set/a.parquet", path.read_bytes())
    assert_same(fl.open("memory://set/a.parquet")[199], fl.open(path)[199])
    memory.rm("/set", recursive=True)


def client_error(kind=Exception, **facts):
    return type("ClientError", (kind,), facts)("no")


@pytest.mark.parametrize(
    ("error", "meaning"),
    [
        (OSError("Forbidden: b/bucket/o"), PermissionError),  # gcsfs
        (client_error(code=401), PermissionError),
        (client_error(code=503), ConnectionError),
        (client_error(OSError, response=types.SimpleNamespace(status_code=403)), PermissionError),  # the Hub
        (client_error(ValueError, response=types.SimpleNamespace(status_code=429)), ConnectionError),
        (client_error(response={"ResponseMetadata": {"HTTPStatusCode": 403}}), PermissionError),  # botocore
    ],
)
def test_each_clients_refusal_is_reported_as_one(error, meaning):
    assert type(remote._translate_store_error(error, remote.Url("gs://a/b"))) is meaning


def test_the_hubs_rate_limit_is_waited_out():
    reply = types.SimpleNamespace(status_code=429, headers={"RateLimit": '"api";r=0;t=217'})
    assert remote._parse_retry_after(client_error(response=reply)) == 217
