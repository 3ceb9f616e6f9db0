"""Ranks that read from S3, each with a cache folder of its own, as on separate machines."""

import itertools
import json
import pickle
import subprocess
import sys
import threading

import pytest
from support.shards import write_tar
from support.stores import eventually, serving_s3

import feedline as fl
from feedline.samplers import Blocks, Lanes, Mixture


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    """The store, and datasets of 32 and 8 shards. A shard's name is its labels' tens."""
    folder = tmp_path_factory.mktemp("machines")
    for shard in range(40):
        files = [(f"{row}.cls", b"%d" % row) for row in range(10 * shard, 10 * shard + 10)]
        write_tar(folder / f"data/{shard // 32}/{shard}.tar", files)
    for part in (folder / "data").iterdir():
        (part / "sizes.json").write_text(json.dumps({path.name: 10 for path in part.iterdir()}))
    with serving_s3() as store, pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEEDLINE_CACHE", str(folder / "opener"))
        url = store.upload(folder / "data", "set")
        yield store, *(fl.open(f"{url}/{part}/*.tar").keep("label") for part in range(2))


@pytest.fixture
def machine(opened, tmp_path, monkeypatch):
    numbers = itertools.count()
    opened[0].reset()

    def loader(dataset, sampler, rank, world_size):
        monkeypatch.setenv("FEEDLINE_CACHE", str(tmp_path / str(next(numbers))))
        dataset, ranks = pickle.loads(pickle.dumps(dataset)), {"rank": rank, "world_size": world_size}
        return fl.Loader(dataset, 12 // world_size, sampler=sampler, seed=0, workers=2, **ranks)

    return loader


def rows_in(batches):
    return [row for batch in batches for row in batch["label"].tolist()]


def test_machines_together_fetch_each_shard_about_once(opened, machine):
    store, dataset, _ = opened
    rows = rows_in(batch for rank in range(4) for batch in machine(dataset, Lanes(4, 2), rank, 4))
    assert sorted(rows) == list(range(320))
    assert 32 <= len(store.downloads) <= 32 + 3


def test_other_machines_go_on_from_a_lost_one_and_fetch_nothing_finished(opened, machine):
    store, dataset, _ = opened
    lost = machine(dataset, Lanes(4, 2), 3, 4)
    list(itertools.islice(lost, 18))
    store.reset()
    rows = []
    for rank in range(2):
        loader = machine(dataset, Lanes(4, 2), rank, 2)
        loader.load_state_dict(lost.state_dict())
        rows += rows_in(loader)
    assert len(set(rows)) == len(rows) == 320 - 18 * 12
    assert set(store.downloads) == {f"{row // 10}.tar" for row in rows}


def test_a_rank_that_is_killed_in_a_fetch_leaves_its_machine_able_to_go_on(opened, tmp_path, monkeypatch):
    store, _, dataset = opened
    store.reset()
    monkeypatch.setenv("FEEDLINE_CACHE", str(tmp_path))
    monkeypatch.setitem(store.stalled, "35.tar", answer := threading.Event())
    script = "import pickle, sys, feedline as fl; list(fl.Loader(pickle.load(sys.stdin.buffer), 10))"
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE) as rank:
        pickle.dump(dataset, rank.stdin)
        rank.stdin.flush()
        eventually(lambda: "35.tar" in store.downloads)
        rank.kill()
    answer.set()
    assert rows_in(fl.Loader(pickle.loads(pickle.dumps(dataset)), 10)) == list(range(320, 400))
    assert store.downloads.count("35.tar") == 2
    assert not any(tmp_path.rglob("*.part"))


@pytest.mark.parametrize(("inner", "world_size"), [(Lanes(2, 2), 2), (Blocks(window=2), 1)], ids=repr)
def test_a_mixture_fetches_each_shard_about_once_a_pass(opened, machine, inner, world_size):
    store, large, small = opened
    dataset, sampler = large.concat(small), Mixture([4, 1], inner, 396)
    rows = rows_in(
        batch for rank in range(world_size) for batch in machine(dataset, sampler, rank, world_size)
    )
    assert len(set(rows)) == len(rows) == 396
    assert 40 <= len(store.downloads) <= 40 + 2
