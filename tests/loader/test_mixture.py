import itertools
import json
import pickle

import numpy as np
import pytest
from support import assert_same, joined
from support.loading import in_step, labels, ranks_of, sharded

from feedline import transforms as T
from feedline.samplers import Blocks, Lanes, Mixture, Repeated

SIZES = [203, 5, 61]
INNER = {"shuffled": None, "blocks": Blocks(window=2), "lanes": Lanes(6, 2)}
each_inner = pytest.mark.parametrize("inner", INNER.values(), ids=INNER)


def parts():
    """A label's thousands tell its part."""
    return sharded([7] * 29).concat(sharded([2, 3], 1000)).concat(sharded([4] * 15 + [1], 2000))


def mixed(inner, weights=(2, 1, 4), world_size=1, num_samples=100, dataset=None):
    sampler = Mixture(weights, inner, num_samples)
    return ranks_of(dataset or parts(), 20 // world_size, world_size, sampler=sampler, seed=7)


def epochs(loaders, count):
    return [batch for _ in range(count) for batch in in_step(loaders)]


GOLDEN = {
    "shuffled": (
        [2060, 1001, 2058, 169, 2011, 2000, 195, 2057, 1003, 2059, 166, 2035],
        "100 mixed (0.2857142854 from row 0 on, 203 shuffled; 0.1428571437 from row 203 on, 5 shuffled; "
        "0.5714285709 from row 208 on, 61 shuffled)",
    ),
    "blocks": (
        [2005, 1004, 2004, 87, 2059, 2057, 84, 2056, 1002, 2031, 72, 2030],
        "100 mixed (0.2857142854 from row 0 on, 203 shuffled in windows of 2 of the 29 blocks "
        "9fcc9718bdd4edfd; 0.1428571437 from row 203 on, 5 shuffled in windows of 2 of the 2 blocks "
        "309fea7e331a41e5; 0.5714285709 from row 208 on, 61 shuffled in windows of 2 of the 16 blocks "
        "c5d9fdf180da12b8)",
    ),
    "lanes": (
        [80, 2042, 1002, 2026, 17, 2039, 2016, 155, 2023, 1003, 2056, 179],
        "100 mixed (0.2857142854 from row 0 on, the 29 blocks 9fcc9718bdd4edfd; 0.1428571437 from row "
        "203 on, the 2 blocks 309fea7e331a41e5; 0.5714285709 from row 208 on, the 16 blocks "
        "c5d9fdf180da12b8) in 6 lanes with windows of 2, 20 a step",
    ),
}


@pytest.mark.parametrize("name", INNER)
def test_orders_and_their_names_are_pinned(name):
    (loader,) = mixed(INNER[name])
    loader.set_epoch(9)
    described = loader.state_dict()["fingerprint"]["order"]
    assert (loader.peek()["label"][:12].tolist(), described) == GOLDEN[name]


@each_inner
@pytest.mark.parametrize("weights", [(2, 1, 4), (0.9, 0.013, 0.3), (1, 0, 1)])
def test_parts_have_their_shares_and_are_gone_through_whole(inner, weights):
    batches = epochs(mixed(inner, weights), 16)
    made, shares = joined(batches)["label"], np.divide(weights, sum(weights))
    for some in made, *(batch["label"] for batch in batches):
        assert np.abs(np.bincount(some // 1000, minlength=3) - shares * len(some)).max() < max(
            2, len(some) / 50
        )
    for part in np.flatnonzero(weights):
        rows, size = made[made // 1000 == part] % 1000, SIZES[part]
        passes = rows[: len(rows) // size * size].reshape(-1, size)
        assert (np.sort(passes) == np.arange(size)).all()
        assert len(passes) == 1 or (passes[0] != passes[1]).any()


@each_inner
def test_any_ranks_resume_it_in_any_epoch(inner):
    whole, (loader,) = joined(epochs(mixed(inner), 3)), mixed(inner)
    list(loader), list(itertools.islice(loader, 2))
    resumed = pickle.loads(pickle.dumps(mixed(inner, world_size=2)))
    for rank in resumed:
        rank.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    assert_same(joined(epochs(resumed, 2)), {name: values[140:] for name, values in whole.items()})
    with pytest.raises(ValueError, match="saved with the order"):
        mixed(inner, (2, 1, 5))[0].load_state_dict(loader.state_dict())


def test_lanes_keep_each_rank_to_its_own_files_and_round_the_epoch_up():
    dataset = sharded([10] * 40).concat(sharded([10] * 20, 1000))
    ranks = mixed(Lanes(4, 2), (2, 1), 4, 561, dataset)
    assert len(ranks[0]) == 29
    files = [set(joined(rank)["file"].tolist()) for rank in ranks]
    assert sum(map(len, files)) <= 60 + 2 * 3


def test_blocks_keep_to_a_window_of_each_part():
    files = joined(mixed(Blocks(window=2), (1, 0, 0))[0])["file"]
    assert max(len(set(files[at : at + 7].tolist())) for at in range(len(files))) <= 4


def test_partners_under_lanes_are_of_the_same_part():
    dataset = sharded([9] * 9).concat(sharded([5] * 7, 200))
    dataset = dataset.map(lambda file: np.full((2, 2, 3), file, np.uint8), "file", "image").map(T.Blend())
    made = joined(mixed(Lanes(4), (1, 1), dataset=dataset)[0])
    moved = np.abs(made["image"][:, 0, 0, 0] - made["file"])
    assert 0 < moved.max() < 9


def test_parts_may_have_steps_of_their_own():
    first = sharded([4]).concat(sharded([3], 1000)).map(lambda label: label + 10, "label")
    dataset = first.concat(sharded([9], 2000).select([1, 2]))
    assert set(labels(mixed(None, (0, 1, 1), dataset=dataset)[0])[0]) == {1010, 1011, 1012, 2001, 2002}


def test_mistakes_are_named():
    with pytest.raises(ValueError, match=r"2 weights.*3 part\(s\).*203.*5.*61"):
        mixed(None, (1, 1))
    with pytest.raises(ValueError, match=r"1 part\(s\).*split them before"):
        mixed(None, dataset=parts().select([1, 2, 3]))
    with pytest.raises(ValueError, match="part 1 has no rows"):
        mixed(None, (1, 1), dataset=sharded([3]).concat(sharded([0])))
    with pytest.raises(ValueError, match="Mixture: weights must be finite and at least 0"):
        Mixture([1, -1])
    with pytest.raises(TypeError, match="a Blocks, a Lanes or None"):
        Mixture([1, 1], Repeated())
    with pytest.raises(ValueError, match="4 ranks cannot share 6 lanes"):
        len(mixed(Lanes(6), world_size=4)[0])
