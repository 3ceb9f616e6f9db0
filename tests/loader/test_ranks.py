"""Sharing an epoch between ranks."""

import itertools
import pickle
import sys
import types

import pytest
from support import assert_same, joined
from support.loading import augmented, in_step, labels, numbers, ranks_of

import feedline as fl


@pytest.mark.parametrize("world_size", [2, 3, 8])
@pytest.mark.parametrize("last", ["keep", "drop", "pad"])
def test_the_ranks_batches_join_into_the_one_process_sequence(world_size, last):
    arguments = {"shuffle": True, "seed": 3, "last": last}
    ranks = ranks_of(augmented(101), 4, world_size, **arguments)
    alone = fl.Loader(augmented(101), 4 * world_size, **arguments)
    for _ in range(2):
        assert_same(joined(in_step(ranks)), joined(alone))


@pytest.mark.filterwarnings("ignore:Rank . gets a batch of no rows")
@pytest.mark.parametrize(("world_size", "batch_size"), list(itertools.product([1, 2, 3, 5], [1, 2, 4])))
def test_every_sample_comes_once_in_equal_steps(world_size, batch_size):
    for length in range(1, 3 * world_size * batch_size + 2):
        ranks = ranks_of(numbers(length), batch_size, world_size)
        batches, step = labels(in_step(ranks)), world_size * batch_size
        assert list(itertools.chain(*batches)) == list(range(length))
        assert {len(rank) for rank in ranks} == {len(batches) // world_size} == {-(-length // step)}
        sizes = [len(batch) for batch in batches]
        shared = 2 if world_size > 1 and length % step < 2 * world_size else 1
        assert set(sizes[: -shared * world_size]) <= {batch_size}
        assert max(sizes) <= batch_size
        assert max(sizes[-shared * world_size :]) - min(sizes[-shared * world_size :]) <= 1


def test_a_thin_last_step_borrows_from_the_one_before():
    assert [len(batch) for batch in labels(in_step(ranks_of(numbers(17), 4, 2)))] == [4, 4, 3, 2, 2, 2]


def test_a_rank_with_no_samples_gets_no_rows_and_a_warning():
    first, _, third = ranks_of(augmented(2).with_columns(name=["a", "b"]), 4, 3)
    with pytest.warns(UserWarning, match="Rank 2 gets a batch of no rows") as caught:
        (empty,) = third
    assert caught[0].filename == __file__
    assert_same(empty, {name: values[:0] for name, values in first.peek().items()})


def test_ranks_that_shuffle_need_a_seed():
    loader = fl.Loader(numbers(8), 2, shuffle=True, rank=0, world_size=2)
    with pytest.raises(ValueError, match="same seed"):
        next(iter(loader))
    assert loader.epoch == 0
    loader.load_state_dict(fl.Loader(numbers(8), 2, shuffle=True).state_dict())
    assert len(list(loader)) == 2


def join_group(monkeypatch, rank, world_size):
    group = types.SimpleNamespace(
        is_available=lambda: True,
        is_initialized=lambda: True,
        get_rank=lambda: rank,
        get_world_size=lambda: world_size,
    )
    monkeypatch.setitem(sys.modules, "torch.distributed", group)


def test_arguments_come_before_the_process_group_and_that_before_the_environment(monkeypatch):
    def first(**arguments):
        return labels(fl.Loader(numbers(60), 1, workers=0, **arguments))[:2]

    monkeypatch.setenv("RANK", "1")
    assert first() == [[0], [1]]
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert first() == [[1], [3]]
    join_group(monkeypatch, 2, 3)
    assert first() == [[2], [5]]
    assert first(rank=3, world_size=4) == [[3], [7]]
    assert first(world_size=1) == [[0], [1]]


def test_ranks_are_resolved_when_first_used(monkeypatch):
    loader = fl.Loader(numbers(12), 2)
    join_group(monkeypatch, 1, 2)
    assert len(loader) == 3
    join_group(monkeypatch, 2, 3)
    assert labels(loader) == [[2, 3], [6, 7], [10, 11]]
    assert labels(pickle.loads(pickle.dumps(loader))) == [[4, 5], [10, 11]]  # as in a process that is spawned


def test_asking_the_length_before_there_is_a_group_does_not_turn_sharding_off(monkeypatch):
    loader = fl.Loader(numbers(12), 2)
    assert len(loader) == 6
    join_group(monkeypatch, 1, 2)
    assert labels(loader) == [[2, 3], [6, 7], [10, 11]]


def test_a_group_that_forms_late_outranks_the_environment(monkeypatch):
    monkeypatch.setenv("RANK", "0")  # as a scheduler sets them for each node
    monkeypatch.setenv("WORLD_SIZE", "2")
    loader = fl.Loader(numbers(32), 1)
    assert len(loader) == 16
    join_group(monkeypatch, 5, 16)
    assert labels(loader) == [[5], [21]]
    monkeypatch.delitem(sys.modules, "torch.distributed")
    assert len(loader) == 2


def rows_seen(ranks):
    return sorted(itertools.chain(*labels(in_step(ranks))))


@pytest.mark.parametrize(("batch_size", "taken"), [(4, 1), (4, 3), (20, 1)])
def test_with_no_group_a_rank_that_may_be_an_epoch_ahead_is_refused(batch_size, taken):
    ranks = ranks_of(numbers(40), batch_size, 2, shuffle=True, seed=0)
    ranks[0].set_epoch(0)
    list(itertools.islice(ranks[0], taken))
    with pytest.raises(ValueError, match=r"Rank 0 left an epoch unfinished.*peek\(\).*set_epoch"):
        rows_seen(ranks)
    ranks[0].set_epoch(0)
    assert rows_seen(ranks) == list(range(40))


def test_ranks_that_are_in_step_go_on():
    ranks = first, second = ranks_of(numbers(40), 4, 2, shuffle=True, seed=0)
    first.peek()
    iter(first)
    assert rows_seen(ranks) == rows_seen(ranks) == list(range(40))
    for rank in ranks:
        list(itertools.islice(rank, len(rank)))  # every batch, without asking for one more
    assert rows_seen(ranks) == list(range(40))
    for epoch in (0, 2):  # back to the epoch that was begun, and on to the one that is next anyway
        next(iter(first))
        for rank in ranks:
            rank.sampler.set_epoch(epoch)
        assert rows_seen(ranks) == list(range(40))
    next(iter(first))
    first.load_state_dict(second.state_dict())
    assert rows_seen(ranks) == list(range(40))


@pytest.mark.parametrize("arguments", [{"shuffle": True}, {"rank": 0, "world_size": 2}])
def test_a_look_is_harmless_in_one_process_or_in_a_fixed_order(arguments):
    loader = fl.Loader(numbers(40), 4, **arguments)
    next(iter(loader))
    assert len(list(loader)) == len(loader)


def test_impossible_ranks_are_refused(monkeypatch):
    with pytest.raises(ValueError, match="rank must be from 0"):
        fl.Loader(numbers(4), 2, rank=2, world_size=2)
    for half in ({"rank": 1}, {"world_size": 2}):
        with pytest.raises(ValueError, match="both rank and world_size"):
            len(fl.Loader(numbers(4), 2, **half))
    monkeypatch.setenv("RANK", "first")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match="RANK and WORLD_SIZE must be whole numbers"):
        len(fl.Loader(numbers(4), 2))
