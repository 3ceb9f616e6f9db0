"""Order, epochs and the same bytes for the same seed."""

import pickle
import random

import numpy as np
import pytest
from support import assert_same, joined, reference
from support.loading import RECIPE, augmented, labels, numbers, pictures

import feedline as fl
from feedline import transforms as T


def epoch(dataset, batch_size, **arguments):
    return joined(fl.Loader(dataset, batch_size, **{"shuffle": True, "seed": 5, **arguments}))


@pytest.mark.parametrize("workers", [1, 2, 3, 8, None])
@pytest.mark.parametrize("batch_size", [1, 7, 64, 500])
def test_neither_workers_nor_batch_size_change_a_byte(workers, batch_size):
    dataset = augmented(203)
    assert_same(epoch(dataset, batch_size, workers=workers), epoch(dataset, 10, workers=0))


def test_fusion_changes_no_value():
    dataset = augmented(50).map(T.RandomErasing(0.8))
    fused, plain = epoch(dataset, 8), epoch(dataset, 8, fuse=False)
    assert_same(fused["label"], plain["label"])
    np.testing.assert_allclose(fused["image"], plain["image"], rtol=1e-5, atol=1e-5)


def test_images_stay_with_their_labels():
    dataset = pictures(101)
    shuffled = epoch(dataset, 8, workers=3)
    assert_same(shuffled["image"], dataset.arrays()["image"][shuffled["label"]])


def test_the_order_is_pinned():
    loader = fl.Loader(numbers(12), 12, shuffle=True, seed=0)
    assert labels(loader) + labels(loader) == [
        [5, 6, 4, 11, 0, 2, 3, 7, 1, 8, 9, 10],
        [1, 11, 10, 0, 8, 2, 9, 5, 3, 7, 4, 6],
    ]
    assert labels([fl.Loader(numbers(50_000), 5, shuffle=True, seed=2**40).peek()]) == [
        [44704, 4028, 24209, 34999, 16729]
    ]


def test_the_draws_are_pinned():
    grids = fl.from_arrays(
        {"image": np.tile(np.arange(1, 37, dtype=np.uint8).reshape(6, 6, 1), (6, 1, 1, 1))}
    )
    loader = fl.Loader(grids.map([T.RandomCrop(2), T.RandomHorizontalFlip()]), 6, seed=0)
    assert [next(iter(loader))["image"][:, 0, 0, 0].tolist() for _ in range(2)] == [
        [12, 9, 19, 18, 19, 20],
        [5, 5, 4, 15, 2, 5],
    ]
    erased = fl.Loader(grids.map(T.RandomErasing(0.9)), 6, seed=0).peek()["image"]
    assert erased.sum(axis=(1, 2, 3)).tolist() == [558, 604, 567, 636, 578, 618]


def test_each_seed_and_epoch_has_an_order_of_its_own():
    loaders = [fl.Loader(numbers(100), 100, shuffle=True, seed=seed, workers=0) for seed in range(5)]
    orders = {tuple(labels(loader)[0]) for loader in loaders for _ in range(5)}
    assert len(orders) == 25
    assert all(sorted(order) == list(range(100)) for order in orders)


def test_draws_change_with_the_epoch_even_in_order():
    loader = fl.Loader(augmented(20), 20, seed=0)
    first, second = joined(loader), joined(loader)
    assert first["label"].tolist() == second["label"].tolist() == list(range(20))
    assert not np.array_equal(first["image"], second["image"])


def test_another_kind_of_step_changes_no_other_draw():
    more = pictures(30).map([T.RandomVerticalFlip(0), *RECIPE])
    assert_same(epoch(more, 8), epoch(augmented(30), 8))


def test_global_random_state_is_neither_read_nor_changed():
    def under(seed):
        random.seed(seed)
        np.random.seed(seed)
        before = pickle.dumps((random.getstate(), np.random.get_state()))
        found = epoch(augmented(20), 8), fl.Loader(numbers(3), 1).seed
        assert pickle.dumps((random.getstate(), np.random.get_state())) == before
        return found

    (first, fresh), (again, fresh_again), (other, _) = under(1), under(1), under(2)
    assert_same([again, other], [first, first])
    assert fresh != fresh_again


def test_the_seed_that_was_picked_repeats_the_run():
    loader = fl.Loader(augmented(20), 8, shuffle=True)
    assert_same(joined(loader), epoch(augmented(20), 8, seed=loader.seed))


def test_an_iterator_claims_its_epoch_at_the_first_batch():
    loader, expected = (fl.Loader(numbers(30), 8, shuffle=True, seed=1) for _ in range(2))
    first, second = labels(expected), labels(expected)
    iter(loader)
    early, late = iter(loader), iter(loader)
    assert loader.epoch == 0
    assert labels([next(late)]) == first[:1]
    assert loader.epoch == 1
    assert (labels(early), labels(late), loader.epoch) == (second, first[1:], 2)


def test_a_loop_that_breaks_has_used_its_epoch():
    loader, expected = (fl.Loader(numbers(30), 8, shuffle=True, seed=1) for _ in range(2))
    for _ in loader:
        break
    expected.set_epoch(1)
    assert labels(loader) == labels(expected)


def test_set_epoch_repeats_or_skips_epochs():
    loader = fl.Loader(augmented(20), 8, shuffle=True, seed=1)
    epochs = [joined(loader) for _ in range(3)]
    loader.set_epoch(1)
    assert_same([joined(loader), joined(loader)], epochs[1:])
    loader.sampler.set_epoch(np.int64(0))
    assert (loader.epoch, type(loader.epoch)) == (0, int)
    assert_same(joined(loader), epochs[0])


def test_peek_shows_the_next_batch_and_moves_nothing():
    loader = fl.Loader(augmented(20), 8, shuffle=True, seed=1)
    for _ in range(2):
        batches = iter(loader)
        for _ in range(len(loader)):
            before = loader.state_dict(), loader.epoch
            peeked = loader.peek()
            assert (loader.state_dict(), loader.epoch) == before
            assert_same(peeked, next(batches))


def test_no_rows_give_no_batches():
    for last in ("keep", "drop", "pad"):
        loader = fl.Loader(numbers(0), 4, shuffle=True, last=last)
        assert (len(loader), list(loader), loader.epoch) == (0, [], 1)
    with pytest.raises(ValueError, match="no batch to peek at"):
        loader.peek()


def test_a_pickled_loader_goes_on_as_the_original_would():
    loader = fl.Loader(augmented(20), 8, shuffle=True)
    list(loader)
    assert_same(joined(pickle.loads(pickle.dumps(loader))), joined(loader))


def test_torchs_habits():
    dataset = numbers(10)
    loader = fl.Loader(dataset, np.int64(4))
    assert (loader.dataset, loader.batch_size, len(loader)) == (dataset, 4, 3)
    data = reference("torch.utils.data")
    for sampler, remedy in [
        (data.RandomSampler(range(10)), "shuffle=True"),
        (data.DistributedSampler(range(10), 2, 0), "shards by itself"),
        (data.WeightedRandomSampler([1.0] * 10, 10), "fl.samplers.Weighted"),
        ([3, 1, 2], "FromFunction"),
    ]:
        with pytest.raises(TypeError, match=remedy):
            fl.Loader(dataset, 4, sampler=sampler)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("dataset", [1, 2], TypeError),
        ("batch_size", 0, ValueError),
        ("batch_size", 4.0, TypeError),
        ("batch_size", True, TypeError),
        ("shuffle", "yes", TypeError),
        ("seed", -1, ValueError),
        ("seed", "0", TypeError),
        ("last", "Keep", ValueError),
        ("last", True, TypeError),
        ("workers", -1, ValueError),
        ("executor", "thread", ValueError),
        ("world_size", 0, ValueError),
        ("as_tuple", ("lable",), ValueError),
        ("as_tuple", (), TypeError),
        ("as_tuple", True, TypeError),
        ("on_error", "ignore", ValueError),
        ("fuse", 0, TypeError),
        ("seek_index", 3, TypeError),
    ],
)
def test_a_bad_argument_is_named(name, value, error):
    with pytest.raises(error, match=name):
        fl.Loader(**{"dataset": numbers(5), "batch_size": 2, name: value})
