import itertools
import json
import tracemalloc

import numpy as np
import pytest
from support import assert_same, joined
from support.loading import augmented, in_step, labels, numbers, ranks_of, sharded

import feedline as fl
from feedline import transforms as T
from feedline.samplers import Lanes

FILES = [9, 14, 0, 11, 7] * 12  # 492 rows
each_last = pytest.mark.parametrize("last", ["keep", "drop", "pad"])


def machines(dataset, world_size, sampler=Lanes(4, 2), global_batch=20, **more):  # noqa: B008
    return ranks_of(dataset, global_batch // world_size, world_size, sampler=sampler, seed=7, **more)


def files_of(batches):
    return {file for batch in batches for file in batch["file"].tolist()}


def test_the_order_and_its_name_are_pinned():
    (loader,) = machines(sharded([[3, 4], 9, [2, 2, 5], 6, 8, 4]), 1, Lanes(2, 2), 6)
    loader.set_epoch(2)
    made = labels(loader)
    assert made[:2] + made[-2:] == [
        [16, 20, 17, 13, 10, 7],
        [23, 22, 24, 8, 9, 12],
        [31, 34, 1],
        [35, 36, 2, 38],
    ]
    assert (
        loader.state_dict()["fingerprint"]["order"] == "shuffled in 2 lanes with windows of 2, 6 a step, "
        "from the 9 blocks 75ffd106e4821a39, with two short steps"
    )


@each_last
@pytest.mark.parametrize("rows", [1, 7, 24, 25, 31, 50, 59, 71])
def test_every_world_size_gives_the_same_bytes_and_each_row_once(rows, last):
    dataset, sampler = augmented(rows), Lanes(18)  # whose lanes have one seat or two
    (alone,) = machines(dataset, 1, sampler, 24, last=last)
    whole = list(alone)
    assert len(whole) == len(alone) == (rows // 24 if last == "drop" else -(-rows // 24))
    if not whole:
        return
    made = joined(whole)
    seen = made["label"][made["valid"]] if last == "pad" else made["label"]
    assert len(set(seen.tolist())) == len(seen) == (rows - rows % 24 if last == "drop" else rows)
    assert last == "keep" or len(made["label"]) == 24 * len(whole)
    assert alone.stats()["samples"] == len(made["label"])
    for world_size in (2, 6) if rows > 6 else ():
        batches = in_step(machines(dataset, world_size, sampler, 24, last=last))
        assert_same(joined(batches), made)
        assert rows < 24 or min(map(len, labels(batches))) >= 2


def test_a_rank_without_rows_is_warned():
    with pytest.warns(UserWarning, match="no rows"):
        assert sorted(labels(in_step(machines(sharded([1]), 2)))) == [[], [0]]


@each_last
@pytest.mark.parametrize("extra", [8, 9, 13, 27])  # whole steps, and then thin and full remainders
def test_ranks_share_only_the_files_at_their_borders(last, extra):
    files = [files_of(rank) for rank in machines(sharded([*FILES, extra]), 4, last=last)]
    assert sum(map(len, files)) <= len(set().union(*files)) + 3


@pytest.mark.parametrize("blocks", [FILES, [[4, 3, 5]] * 41])
def test_a_lane_keeps_to_a_window_of_files_and_mixes_them(blocks):
    for rank in machines(sharded(blocks), 4, Lanes(4, 3)):
        files = joined(rank)["file"]
        spans = [np.flatnonzero(files == file)[[0, -1]] for file in set(files.tolist())]
        assert max(sum(first <= at <= end for first, end in spans) for at in range(len(files))) == 3


def test_a_resume_on_other_machines_needs_no_finished_file():
    dataset = sharded([*FILES, 9])
    (alone,) = machines(dataset, 1)
    whole, loader = list(alone), machines(dataset, 4)[1]
    for step, _ in enumerate(itertools.islice(loader, len(loader) - 1), 1):
        resumed = machines(dataset, 2)
        for rank in resumed:
            rank.load_state_dict(json.loads(json.dumps(loader.state_dict())))
        assert_same(joined(in_step(resumed)), joined(whole[step:]))
        assert len(files_of(whole[:step]) & files_of(whole[step:])) <= 4 * 2 + 2


def test_what_would_change_the_order_is_refused():
    dataset = sharded([*FILES, 9])
    with pytest.raises(ValueError, match="5 ranks cannot share 4 lanes"):
        len(machines(dataset, 5)[0])
    with pytest.raises(ValueError, match="global batches of 40.*load batches of 20"):
        len(machines(dataset, 2, Lanes(4, global_batch=40))[0])
    with pytest.raises(ValueError, match="lanes"):
        Lanes(0)
    state = machines(dataset, 1)[0].state_dict()
    for other in {"global_batch": 24}, {"sampler": Lanes(2, 2)}, {"sampler": Lanes(4)}, {"last": "pad"}:
        with pytest.raises(ValueError, match="saved with the order"):
            machines(dataset, 1, **other)[0].load_state_dict(state)


def test_rows_follow_their_files_through_select_and_concat():
    dataset = sharded(FILES).concat(sharded(FILES, 1000)).split([0.7, 0.3], seed=0)[0]
    ranks = [list(rank) for rank in machines(dataset, 4)]
    assert sorted(joined(itertools.chain(*ranks))["label"]) == sorted(dataset.arrays()["label"])
    assert sum(len(files_of(rank)) for rank in ranks) <= len(files_of(itertools.chain(*ranks))) + 3


def test_no_rows_give_no_steps():
    assert list(machines(numbers(5).select([]), 2)[0]) == []


def test_a_billion_rows_take_little_memory():
    dataset = sharded([100_000] * 5000).concat(sharded([100_000] * 5000))
    machines(sharded(FILES), 1)[0].peek()
    tracemalloc.start()
    try:
        batch = fl.Loader(dataset, 32, sampler=Lanes(256), seed=0, rank=255, world_size=256).peek()
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()
    assert len(batch["label"]) == 32


@pytest.mark.parametrize("arranged", ["plain", "selected", "concatenated"])
def test_partners_come_from_the_lanes_window(arranged):
    read = []

    def noted(file):
        read.append(int(file))
        return np.full((4, 4, 3), file % 251, np.uint8)

    def with_partners(rows):
        return rows.map(noted, "file", "image").map([T.Blend(), T.Blend()])

    dataset = {
        "plain": lambda: with_partners(sharded(FILES)),
        "selected": lambda: with_partners(sharded(FILES).select(np.arange(491, 0, -2))),
        "concatenated": lambda: with_partners(sharded(FILES)).concat(with_partners(sharded(FILES, 100))),
    }[arranged]()
    ranks = []
    for rank in machines(dataset, 4):
        read.clear()
        ranks.append([])
        for batch in itertools.islice(rank, 10):
            assert len(read) == 4 * 5
            assert len(set(read)) <= 2 * 2 + 1
            ranks[-1].append(batch)
            read.clear()
    made = joined(itertools.chain(*zip(*ranks, strict=True)))
    assert (made["image"][:, 0, 0, 0] != made["file"]).any()
    assert_same(made, joined(itertools.islice(machines(dataset, 1)[0], 10)))
