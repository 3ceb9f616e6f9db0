import contextlib
import os
import pickle
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor

import filelock
import numpy as np
import pytest
from support import assert_same, joined, reference, run_python
from support.shards import picture, tar_samples, write_images, write_tar
from support.stores import serving, serving_s3

import feedline as fl
from feedline.io import remote
from feedline.loader.runner import Timing


def write_mindrecord(path, rows):
    columns = {"image": [*map(picture, rows)], "label": np.array(rows) % 3}
    fl.write_mindrecord(fl.from_arrays(columns), path, overwrite=True)


FORMATS = {
    "parquet": (fl.parquet, write_images),
    "tar": (fl.webdataset, lambda path, rows: write_tar(path, tar_samples(rows))),
    "mindrecord": (fl.mindrecord, write_mindrecord),
}
each_format = pytest.mark.parametrize("form", FORMATS)


def write(folder, form, shards=3, first=0):
    for number in range(shards):
        FORMATS[form][1](
            folder / f"part {number}.{form}", [*range(first + 4 * number, first + 4 * number + 4)]
        )
    return FORMATS[form][0]


def held(cache):
    sizes = []
    with filelock.FileLock(cache / "shards-v1/locks/folder"):  # fetching ahead evicts meanwhile
        for path in cache.glob("shards-v1/*-*"):
            with contextlib.suppress(FileNotFoundError):  # a fetch that was called off
                sizes.append(path.stat().st_size)
    return sizes


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    reference("fsspec"), reference("aiohttp")
    monkeypatch.setenv("FEEDLINE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(remote, "RETRY_DELAYS", (0, 0, 0, 0))
    return tmp_path / "cache"


@pytest.fixture
def http(tmp_path):
    with serving(tmp_path / "served") as server:
        yield server


@pytest.fixture(scope="module")
def s3():
    with serving_s3() as store:
        yield store


def assert_opens_every_way(opens, url, folder, form):
    expected = opens(folder).arrays()
    names = [f"{url}/part {number}.{form}" for number in range(3)]
    for given in (url, f"{url}/", f"{url}/*.{form}", f"{url}/part {{0..2}}.{form}", names):
        assert_same(opens(given).arrays(), expected)
    assert_same(pickle.loads(pickle.dumps(opens(url))).arrays(), expected)
    assert_same(fl.open(url).arrays(), fl.open(folder).arrays())
    with pytest.raises(FileNotFoundError, match="absent"):
        opens(f"{url}/absent.{form}")


@each_format
def test_http(http, form):
    (folder := http.folder / "set").mkdir()
    assert_opens_every_way(write(folder, form), f"{http.url}/set", folder, form)


@each_format
def test_s3(s3, tmp_path, form):
    (folder := tmp_path / "set").mkdir()
    opens = write(folder, form)
    s3.upload(folder, form)
    assert_opens_every_way(opens, f"s3://data/{form}", folder, form)
    write(folder, form, first=50)
    s3.upload(folder, form)
    assert_same(opens(f"s3://data/{form}").arrays(), opens(folder).arrays())


def test_s3_fetches_go_on_after_drops_and_429s(s3, tmp_path):
    (folder := tmp_path / "set").mkdir()
    write(folder, "parquet")
    dataset = fl.open(s3.upload(folder, "drops"))
    s3.reset()
    s3.cuts, s3.failures = 4, [None, 429]
    assert_same(joined(fl.Loader(dataset, 2, workers=2)), joined(fl.Loader(fl.open(folder), 2, workers=0)))
    assert s3.sent == sum(path.stat().st_size for path in folder.iterdir())
    assert [method for method, _ in s3.requests] == ["GET"] * (3 + 4 + 1)


def test_a_presigned_url(s3, tmp_path):
    path = write_images(tmp_path / "a.parquet", range(200))
    s3.client.put_object(Bucket="data", Key="signed/a.parquet", Body=path.read_bytes())
    url = s3.client.generate_presigned_url("get_object", {"Bucket": "data", "Key": "signed/a.parquet"})
    assert_same(fl.open(url)[199], fl.open(path)[199])


@pytest.mark.parametrize("form", ["parquet", "mindrecord"])
def test_only_shards_that_are_read_are_fetched_and_once(http, form):
    opens = write(http.folder, form)
    dataset = opens(f"{http.url}/part {{0..2}}.{form}")
    assert (len(dataset), http.downloads) == (12, [])
    with ThreadPoolExecutor(4) as pool:
        assert [row["image"] for row in pool.map(dataset.__getitem__, range(4, 8))] == [
            *map(picture, range(4, 8))
        ]
    opens(f"{http.url}/part {{0..2}}.{form}")[5]
    assert http.downloads == [f"part 1.{form}"]


def test_processes_that_start_together_fetch_once(http):
    write(http.folder, "tar")
    code = "import sys, feedline as fl; print(b''.join(fl.webdataset(sys.argv[1]).arrays()['cls']).decode())"
    with ThreadPoolExecutor(3) as pool:
        runs = [*pool.map(run_python, [code] * 3, [f"{http.url}/part {{0..2}}.tar"] * 3)]
    assert [run.stdout.strip() for run in runs] == ["012" * 4] * 3
    assert len(http.downloads) == 3


@each_format
def test_worker_processes_give_the_same_batches(http, form):
    opens = write(http.folder, form)
    options = {"sampler": fl.samplers.Blocks(window=2), "seed": 0}
    batches = joined(fl.Loader(opens(http.url), 5, workers=1, executor="processes", **options))
    assert_same(batches, joined(fl.Loader(opens(http.folder), 5, workers=0, **options)))


@pytest.mark.parametrize("setting", [{}, {"plain": True}, {"versions": False}, {"lengths": False}], ids=str)
def test_a_changed_file_is_not_served_stale(http, setting):
    vars(http).update(setting)
    for label in (b"1", b"2"):  # of one size, and within a second or so
        write_tar(http.folder / "a.tar", [("a.cls", label)])
        assert fl.webdataset(f"{http.url}/a.tar")[0]["cls"] == label


def test_a_server_without_ranges(http):
    http.plain = True
    os.utime(write_images(http.folder / "a.parquet", range(200)), (1e9, 1e9))
    assert (http.folder / "a.parquet").stat().st_size > 2**16
    assert fl.parquet(f"{http.url}/a.parquet")[199]["image"] == picture(199)


def test_a_file_that_changes_before_it_is_fetched_is_an_error(http, cache):
    write(http.folder, "parquet", 1)
    dataset = fl.parquet(http.url)
    write(http.folder, "parquet", 1, first=9)
    with pytest.raises(fl.DataError, match="changed or gone since the dataset was opened"):
        dataset[0]
    assert held(cache) == []


def test_failures_are_retried(http):
    write(http.folder, "tar", 1)
    http.failures, http.cuts = [503, 500, 429, 502, None, 503], 2
    assert fl.webdataset(f"{http.url}/part 0.tar")[3]["png"] == picture(3)
    assert (http.failures, len(http.downloads)) == ([], 1)


@pytest.mark.parametrize(
    ("status", "error", "message", "requests"),
    [
        (503, ConnectionError, "5 attempts", 10),
        (403, PermissionError, "refused", 2),
        (404, FileNotFoundError, "not exist", 2),
    ],
)
def test_lasting_failures_name_the_file_but_no_secret(http, status, error, message, requests):
    http.failures, secret = [status] * 20, "s3cr" + "et"
    with pytest.raises(error, match=f"{http.url}/a.tar.*{message}") as caught:
        fl.webdataset(f"{http.url.replace('//', f'//me:{secret}@')}/a.tar?X-Amz-Signature={secret}")
    assert secret not in "".join(traceback.format_exception(caught.value))
    assert len(http.failures) == 20 - requests


def test_a_signature_is_in_no_message_or_file_and_may_change(http, cache):
    write_tar(http.folder / "a.tar", [("a.png", b"not an image")])
    for signature in ("secret1", "secret2"):
        dataset = fl.open(f"{http.url}/a.tar?X-Amz-Signature={signature}")
        with pytest.raises(fl.DataError, match="a.tar: a") as caught:
            dataset[0]
        assert (
            "secret"
            not in f"{caught.value} {dataset!r} {fl.Loader(dataset, 1).explain()} {[*cache.rglob('*')]}"
        )
    assert http.downloads == ["a.tar"]


@pytest.mark.parametrize("form", ["tar", "parquet"])
def test_the_cache_is_bounded_and_blocks_fetch_each_shard_once(http, cache, monkeypatch, form):
    opens = write(http.folder, form, 12)
    limit = 4 * max(path.stat().st_size for path in http.folder.iterdir())
    monkeypatch.setenv("FEEDLINE_REMOTE_CACHE_BYTES", str(limit))
    monkeypatch.setenv("FEEDLINE_PARQUET_CACHE_BYTES", "5KB")
    remote, local = opens(http.url), opens(http.folder)
    http.downloads.clear()
    options = {"sampler": fl.samplers.Blocks(window=2), "seed": 0, "workers": 0}
    for batch, expected in zip(fl.Loader(remote, 4, **options), fl.Loader(local, 4, **options), strict=True):
        assert_same(batch, expected)
        assert 0 < sum(held(cache)) <= limit
    assert 8 <= len(http.downloads) == len(set(http.downloads))
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert_same(
            *(joined(fl.Loader(each, 24, shuffle=True, seed=0, workers=0)) for each in (remote, local))
        )
    assert any("remote shards" in str(each.message) and "Blocks()" in str(each.message) for each in caught)
    assert sum(held(cache)) <= limit


def test_a_cache_smaller_than_a_shard_holds_one_and_clears_up_after_a_kill(http, cache, monkeypatch):
    monkeypatch.setenv("FEEDLINE_REMOTE_CACHE_BYTES", "1KB")
    (cache / "shards-v1").mkdir(parents=True)
    (cache / f"shards-v1/{'0' * 32}-5000.part").write_bytes(b"half")
    write(http.folder, "tar")
    assert fl.webdataset(http.url).arrays()["png"] == [*map(picture, range(12))]
    assert held(cache) == [10240]


def test_a_cached_file_that_was_cut_short_is_fetched_again(http, cache):
    write(http.folder, "tar", 1)
    fl.webdataset(http.url)
    next(cache.glob("shards-v1/*-*")).write_bytes(b"x")
    assert fl.webdataset(http.url)[2]["png"] == picture(2)


def test_a_wrong_size_setting(http, monkeypatch):
    monkeypatch.setenv("FEEDLINE_REMOTE_CACHE_BYTES", "lots")
    with pytest.raises(ValueError, match="FEEDLINE_REMOTE_CACHE_BYTES must be a size"):
        fl.webdataset(http.url)


def test_quick_jobs_do_not_grow_past_a_remote_shard(http):
    opens = write(http.folder, "tar", 12)

    def rows_in_a_job(place):
        pace = fl.Loader(opens(place).keep("cls"), 1, seed=0, workers=2)._runner.sizer
        for _ in range(30):
            pace.record(Timing(making=1e-6, stalled=1, using=1e-6, blocked=1))
        return pace.batches_per_job

    assert rows_in_a_job(http.url) == len(opens(http.folder)) // 12 < rows_in_a_job(http.folder)
