import itertools
import json
import pickle

import numpy as np
import pytest
from scipy import stats
from support import joined, noise, reference

import feedline as fl
from feedline import transforms as T
from feedline.samplers import Blocks, ClassBalanced, Repeated, Weighted

ROWS = 53
WEIGHTS = np.arange(ROWS) % 5
SAMPLERS = {
    "weighted": Weighted(WEIGHTS),
    "longer": Weighted(WEIGHTS, 71),
    "once": Weighted(WEIGHTS, 30, replacement=False),
    "balanced": ClassBalanced(),
    "repeated": Repeated(),
    "blocks": Blocks(5, window=3),
}
each_sampler = pytest.mark.parametrize("sampler", SAMPLERS.values(), ids=SAMPLERS)


def numbered(count=ROWS, labels=None):
    rows = np.arange(count)
    return fl.from_arrays({"row": rows, "label": np.minimum(rows // 4, 2) if labels is None else labels})


def order(dataset, sampler, seed=0, epoch=0, batch_size=4096, workers=0):
    loader = fl.Loader(dataset, batch_size, sampler=sampler, seed=seed, workers=workers)
    loader.set_epoch(epoch)
    return joined(loader)["row"]


GOLDEN = {
    "weighted": ([18, 9, 49, 43, 52, 29, 46, 27, 37, 33, 2, 44], "53 drawn by the weights 9ab0fae1d57c3a8c"),
    "longer": ([18, 9, 49, 43, 52, 29, 46, 27, 37, 33, 2, 44], "71 drawn by the weights 9ab0fae1d57c3a8c"),
    "once": (
        [13, 3, 43, 48, 4, 47, 8, 28, 39, 6, 38, 21],
        "30 drawn without replacement by the weights 9ab0fae1d57c3a8c",
    ),
    "balanced": ([22, 43, 6, 7, 35, 2, 1, 13, 0, 4, 29, 7], "53 balanced over the classes fc645dea3781d33d"),
    "repeated": ([24, 11, 17, 25, 9, 3, 44, 47, 35, 10, 36, 51], "shuffled and repeated 3 times"),
    "blocks": (
        [29, 20, 23, 28, 51, 26, 21, 22, 50, 25, 52, 24],
        "shuffled in windows of 3 of the 11 blocks 649dca1a4e84cf63",
    ),
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_orders_and_their_names_are_pinned(name):
    described = fl.Loader(numbered(), 4, sampler=SAMPLERS[name]).state_dict()["fingerprint"]["order"]
    assert (order(numbered(), SAMPLERS[name], seed=7, epoch=2)[:12].tolist(), described) == GOLDEN[name]


@each_sampler
def test_the_order_follows_from_seed_and_epoch_alone(sampler):
    first = order(numbered(), sampler).tolist()
    assert order(numbered(), pickle.loads(pickle.dumps(sampler)), batch_size=3, workers=2).tolist() == first
    assert (
        first
        != order(numbered(), sampler, seed=1).tolist()
        != order(numbered(), sampler, epoch=1).tolist()
        != first
    )


@each_sampler
def test_ranks_share_the_one_process_order(sampler):
    ranks = [fl.Loader(numbered(), 4, sampler=sampler, seed=0, rank=rank, world_size=3) for rank in range(3)]
    dealt = joined(itertools.chain.from_iterable(zip(*ranks, strict=True)))["row"]
    assert dealt.tolist() == order(numbered(), sampler).tolist()


@each_sampler
def test_resumes_from_every_step(sampler):
    whole, loader = order(numbered(), sampler).tolist(), fl.Loader(numbered(), 7, sampler=sampler, seed=0)
    for step, _ in enumerate(itertools.islice(loader, len(loader) - 1), 1):
        resumed = fl.Loader(numbered(), 5, sampler=sampler)
        resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
        assert joined(resumed)["row"].tolist() == whole[7 * step :]


def test_a_state_of_another_order_is_refused():
    others = [
        Weighted(WEIGHTS[::-1]),
        ClassBalanced(num_samples=9),
        Repeated(2),
        Blocks(5),
        Blocks(6, 3),
        None,
    ]
    loaders = [fl.Loader(numbered(), 4, sampler=each, seed=0) for each in [*SAMPLERS.values(), *others]]
    loaders.append(fl.Loader(numbered(labels=WEIGHTS), 4, sampler=ClassBalanced(), seed=0))
    for saved, loaded in itertools.permutations(loaders, 2):
        with pytest.raises(ValueError, match="saved with the order"):
            loaded.load_state_dict(saved.state_dict())


def test_weighted_draws_in_proportion_and_independently():
    weights = np.array([0, 1, 2, 0, 0.5, 6.5, 0])
    drawn = order(numbered(7), Weighted(weights, 40_000))
    pairs, expected = (
        np.bincount(drawn[::2] * 7 + drawn[1::2], minlength=49),
        np.outer(weights, weights).ravel(),
    )
    assert not pairs[expected == 0].any()
    assert stats.chisquare(pairs[expected > 0], expected[expected > 0] * 200).pvalue > 0.01


def test_without_replacement_each_draw_is_from_the_rest():
    weights, loader = (
        [1, 2, 5],
        fl.Loader(numbered(4), 3, sampler=Weighted([1, 2, 5, 0], None, False), seed=0, workers=0),
    )
    epochs = [tuple(next(iter(loader))["row"].tolist()) for _ in range(1500)]
    orders = list(itertools.permutations(range(3)))
    expected = [1500 * weights[a] / 8 * weights[b] / (8 - weights[a]) for a, b, _ in orders]
    assert stats.chisquare([epochs.count(each) for each in orders], expected).pvalue > 0.01


@pytest.mark.parametrize("scale", [5e-324, 1e308])
def test_extreme_weights(scale):
    assert set(order(numbered(3), Weighted([scale, 0, scale], 50)).tolist()) == {0, 2}


def test_weights_are_copied_from_arrays_lists_and_tensors():
    weights = np.array([1.0, 2.0])
    sampler = Weighted(weights)
    weights[0] = 9
    assert sampler == Weighted([1, 2]) == Weighted(reference("torch").tensor([1.0, 2.0], requires_grad=True))


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: Weighted([1, -1]), ValueError, "weight 1 is -1"),
        (lambda: Weighted([np.nan]), ValueError, "finite"),
        (lambda: Weighted([0, 0]), ValueError, "above 0"),
        (lambda: Weighted([]), ValueError, "above 0"),
        (lambda: Weighted(["1"]), TypeError, "number for each row"),
        (lambda: Weighted([[1], [1, 2]]), TypeError, "number for each row"),
        (lambda: Weighted([1], 0), ValueError, "num_samples"),
        (lambda: Weighted([1, 0], 2, False), ValueError, "without replacement"),
        (lambda: order(numbered(), Weighted([1, 2, 3])), ValueError, "3 weights.*53 rows"),
        (lambda: order(numbered(), ClassBalanced("lable")), ValueError, "Did you mean 'label'"),
        (lambda: order(numbered(2, [0.5, np.nan]), ClassBalanced()), ValueError, "fractions or NaN"),
        (lambda: order(numbered(0), ClassBalanced()), ValueError, "no rows"),
        (lambda: Repeated(0), ValueError, "repeats"),
        (lambda: Repeated(True), TypeError, "repeats"),
        (lambda: Blocks(window="3"), TypeError, "window"),
    ],
)
def test_mistakes_are_named(build, error, message):
    with pytest.raises(error, match=message):
        build()


@pytest.mark.parametrize("names", [[0, 1, 2], [-1, 7, 10**12], ["b", "a", "c"]])
def test_classes_get_equal_shares_and_use_their_rows_evenly(names):
    classes = np.repeat([0, 1, 2], [1, 30, 270])
    drawn = order(numbered(301, [names[each] for each in classes]), ClassBalanced())
    assert sorted(np.bincount(classes[drawn])) == [100, 100, 101]
    for each in range(3):
        assert np.ptp(np.bincount(drawn, minlength=301)[classes == each]) <= 1


def test_balanced_epochs_reach_every_row_equally():
    loader = fl.Loader(numbered(), 64, sampler=ClassBalanced(), seed=0, workers=0)
    counts = np.bincount(np.concatenate([joined(loader)["row"] for _ in range(200)]))
    assert stats.chisquare(counts[8:]).pvalue > 0.01


@pytest.mark.parametrize(("count", "repeats"), [(60, 3), (61, 3), (53, 1), (2, 5)])
def test_repeated_keeps_the_length_and_spaces_copies(count, repeats):
    drawn, distinct = order(numbered(count), Repeated(repeats)).tolist(), -(-count // repeats)
    assert len(drawn) == count
    assert len(set(drawn)) == distinct
    assert max(map(drawn.count, drawn)) == min(repeats, count)
    assert all(len(set(drawn[at : at + distinct])) == distinct for at in range(count - distinct))


@pytest.mark.parametrize("sampler", [Repeated(), Weighted([1, 0, 0])])
def test_a_row_drawn_twice_is_augmented_differently(sampler):
    dataset = fl.from_arrays({"image": noise(3, 40, 40, 3), "row": np.arange(3)}).map(T.RandomCrop(8))
    batch = fl.Loader(dataset, 3, sampler=sampler, seed=0, fuse=False).peek()
    assert len(set(batch["row"].tolist())) == 1
    assert len({image.tobytes() for image in batch["image"]}) == 3


@pytest.mark.parametrize(
    ("count", "size", "window"), [(1, 4, 2), (103, 1, 1), (103, 10, 3), (103, 10**30, 10**30)]
)
def test_blocks_give_every_row_once(count, size, window):
    assert sorted(order(numbered(count), Blocks(size, window)).tolist()) == list(range(count))


def test_blocks_of_no_rows():
    assert list(fl.Loader(numbered(0), 4, sampler=Blocks())) == []


def test_a_window_mixes_a_few_blocks():
    windows = order(numbered(1200), Blocks(50, window=4)).reshape(6, 200)
    assert [len(set(rows // 50)) for rows in windows] == [4] * 6
    assert all(len(set(rows[:40] // 50)) == 4 for rows in windows)
    assert abs(stats.spearmanr(np.arange(1200) % 200, windows.ravel() % 50).statistic) < 0.1


def test_blocks_follow_the_storage_through_select_and_concat():
    other = numbered(200).with_columns(row=np.arange(200, 400))
    dataset = (
        numbered(200)
        .concat(other)
        .select(np.random.default_rng(0).permutation(400))
        .select(slice(None, None, -1))
    )
    drawn = order(dataset, Blocks(25, window=2))
    assert sorted(drawn.tolist()) == list(range(400))
    assert [len(set(rows // 25)) for rows in drawn.reshape(8, 50)] == [2] * 8


def test_millions_of_rows():
    count = 2_000_000
    dataset = fl.from_arrays({"row": np.arange(count), "label": (np.arange(count) % 1000).astype(np.int16)})
    for sampler in (Weighted(np.ones(count)), ClassBalanced(), Repeated(), Blocks()):
        loader = fl.Loader(dataset, 512, sampler=sampler, seed=0, workers=0)
        loader.load_state_dict(loader.state_dict() | {"position": count - 512})
        assert len(set(joined(loader)["row"].tolist())) > 500
        assert len(json.dumps(loader.state_dict())) < 300
