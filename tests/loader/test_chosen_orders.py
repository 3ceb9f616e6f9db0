"""`MPerClass` and `FromFunction`."""

from collections import Counter

import numpy as np
import pytest

import feedline as fl

LABELS = np.repeat(np.arange(11), [1, 3, 4, 5, 7, 8, 9, 13, 20, 30, 33])
DATASET = fl.from_arrays({"row": np.arange(len(LABELS)), "label": LABELS})


def load_rows(sampler, batch_size=12, **options):
    return [
        batch["row"].tolist() for batch in fl.Loader(DATASET, batch_size, sampler=sampler, seed=3, **options)
    ]


def test_a_batch_has_m_rows_of_each_of_its_classes():
    batches = load_rows(fl.samplers.MPerClass(4, num_samples=2400))
    assert len(batches) == 200
    for batch in batches:
        groups = np.reshape(batch, (3, 4))
        assert len({*LABELS[batch]}) == 3
        for group in groups:
            (label,) = {*LABELS[group]}
            assert len({*group}) == min(4, (label == LABELS).sum())
    by_class = Counter(LABELS[np.ravel(batches)])
    assert max(by_class.values()) < 1.4 * min(by_class.values())
    assert {*np.ravel(batches)} == {*range(len(LABELS))}


def easy_first(epoch, rng):
    return rng.integers(0, 10 * (epoch + 1), 48)


def test_the_function_is_given_the_epoch_and_a_seeded_generator():
    loader = fl.Loader(DATASET, 12, sampler=fl.samplers.FromFunction(easy_first, 48), seed=3)
    for epoch in range(3):
        rows = np.concatenate([batch["row"] for batch in loader])
        np.testing.assert_array_equal(rows, easy_first(epoch, np.random.default_rng([3, epoch])))


@pytest.mark.parametrize(
    "sampler",
    [fl.samplers.MPerClass(2), fl.samplers.FromFunction(easy_first, 48)],
    ids=lambda sampler: type(sampler).__name__,
)
def test_ranks_processes_and_resuming_give_one_order(sampler):
    expected = load_rows(sampler)
    assert load_rows(sampler, executor="processes", workers=1) == expected
    loader = fl.Loader(DATASET, 12, sampler=sampler, seed=3)
    next(iter(loader))
    halves = [fl.Loader(DATASET, 6, sampler=sampler, seed=3, rank=rank, world_size=2) for rank in range(2)]
    for half in halves:
        half.load_state_dict(loader.state_dict())
    assert [[*first["row"], *second["row"]] for first, second in zip(*halves, strict=True)] == expected[1:]


@pytest.mark.parametrize(
    ("sampler", "options", "message"),
    [
        (fl.samplers.MPerClass(5), {}, "no multiple of m=5"),
        (fl.samplers.MPerClass(1), {}, "takes 12 classes, but 'label' has 11"),
        (fl.samplers.MPerClass(4), {"batch_size": 6, "rank": 0, "world_size": 2}, "multiple of m"),
        (fl.samplers.FromFunction(lambda epoch, rng: [1, 2], 3), {}, "must give 3 ints"),
        (fl.samplers.FromFunction(lambda epoch, rng: [1, 999], 2), {}, "row 999"),
    ],
)
def test_what_cannot_be_drawn_is_named(sampler, options, message):
    with pytest.raises(ValueError, match=message):
        load_rows(sampler, **options)
