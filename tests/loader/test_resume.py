"""state_dict and load_state_dict."""

import copy
import json
import random
import shutil
import warnings

import numpy as np
import pytest
from support import ROOT, assert_same, joined, noise, reference
from support.loading import RECIPE, augmented, in_step, labels, numbers, pictures, ranks_of

import feedline as fl
from feedline import transforms as T


def shuffled(dataset, batch_size=4, **arguments):
    return fl.Loader(dataset, batch_size, **{"shuffle": True, "seed": 7, **arguments})


def state_after(loader, steps):
    for _ in zip(range(steps), loader, strict=False):
        pass
    return json.loads(json.dumps(loader.state_dict()))


@pytest.mark.parametrize("workers", [0, 3])
@pytest.mark.parametrize("last", ["keep", "drop", "pad"])
@pytest.mark.parametrize("length", [12, 13])
def test_resume_from_every_step(length, last, workers):
    loader = shuffled(augmented(length), last=last, workers=workers)
    states, batches = [loader.state_dict()], []
    for _ in range(3):
        for batch in loader:
            batches.append(batch)
            states.append(json.loads(json.dumps(loader.state_dict())))
    for step, state in enumerate(states[:-1]):
        resumed = shuffled(augmented(length), last=last, seed=None, workers=2)
        resumed.load_state_dict(state)
        assert (resumed.state_dict(), resumed.seed, len(resumed)) == (state, 7, len(loader))
        assert resumed.epoch == step // len(loader)
        assert_same(resumed.peek(), batches[step])
        assert_same([batch for _ in range(resumed.epoch, 3) for batch in resumed], batches[step:])


@pytest.mark.filterwarnings("ignore:Rank . gets a batch of no rows")
@pytest.mark.parametrize(("world_size", "batch_size"), [(1, 5), (2, 4), (3, 4), (5, 1), (2, 64)])
def test_resume_from_every_step_at_another_size(world_size, batch_size):
    dataset = augmented(41)
    whole = joined(shuffled(dataset))
    before = ranks_of(dataset, 4, 2, shuffle=True, seed=7)
    seen = []
    for _, *step in zip(range(len(before[0]) - 1), *before, strict=False):
        seen += step
        assert before[0].state_dict() == before[1].state_dict()
        after = ranks_of(dataset, batch_size, world_size, shuffle=True)
        for loader in after:
            loader.load_state_dict(before[0].state_dict())
        assert_same(joined(seen + in_step(after)), whole)


def test_ranks_resume_into_the_same_uneven_steps():
    whole = labels(in_step(ranks_of(numbers(25), 4, 2)))
    for steps in range(1, 4):
        state, after = state_after(ranks_of(numbers(25), 4, 2)[0], steps), ranks_of(numbers(25), 4, 2)
        for loader in after:
            loader.load_state_dict(state)
        assert labels(in_step(after)) == whole[2 * steps :]


def test_nothing_is_replayed():
    seen = []
    dataset = numbers(40).map(lambda label: seen.append(int(label)) or label)
    state, resumed = state_after(shuffled(dataset, workers=0), 8), shuffled(dataset, workers=0)
    resumed.load_state_dict(state)
    seen.clear()
    assert joined(resumed)["label"].tolist() == seen
    assert len(seen) == 8


def test_set_epoch_keeps_the_position_only_in_the_restored_epoch():
    state, loader = state_after(shuffled(numbers(20)), 2), shuffled(numbers(20))
    for epoch, steps in [(0, 3), (1, 5)]:
        loader.load_state_dict(state)
        loader.set_epoch(epoch)
        assert len(list(loader)) == steps
        loader.set_epoch(0)
        assert len(list(loader)) == 5


def test_a_state_can_be_loaded_while_an_iterator_is_alive():
    loader = shuffled(numbers(20))
    stale = iter(loader)
    next(stale)
    state, rest = loader.state_dict(), labels([next(stale)])
    loader.load_state_dict(state)
    rest += labels(stale)
    assert loader.state_dict() == state
    assert labels(loader) == rest


@pytest.mark.parametrize(
    ("length", "arguments", "cause"),
    [(21, {}, "length 20"), (20, {"shuffle": False}, "order 'shuffled'"), (20, {"seed": 8}, "seed 7")],
)
def test_a_state_that_would_mean_other_samples_is_refused(length, arguments, cause):
    loader = shuffled(numbers(length), **arguments)
    before = loader.state_dict()
    with pytest.raises(ValueError, match=cause):
        loader.load_state_dict(state_after(shuffled(numbers(20)), 2))
    assert loader.state_dict() == before


@pytest.mark.parametrize("steps", [RECIPE[:-1], [T.RandomCrop((8, 6), padding=3), *RECIPE[1:]]])
def test_changed_steps_give_a_warning(steps):
    loader = shuffled(pictures(20).map(steps))
    with pytest.warns(UserWarning, match="steps have changed") as caught:
        loader.load_state_dict(state_after(shuffled(augmented(20)), 2))
    assert caught[0].filename == __file__
    assert labels(loader) == labels(shuffled(numbers(20)))[2:]


def test_a_moved_folder_is_fine(tmp_path):
    records = noise(20, 3073)
    records[:, 0] %= 10
    (tmp_path / "here").mkdir()
    records.tofile(tmp_path / "here" / "test_batch.bin")
    shutil.copytree(tmp_path / "here", tmp_path / "there")
    here, there = (fl.cifar10(tmp_path / name, "test").map(RECIPE) for name in ("here", "there"))
    loader = shuffled(there)
    loader.load_state_dict(state_after(shuffled(here), 2))
    assert_same(list(loader), list(shuffled(here))[2:])


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_state_goes_on_with_the_same_samples(version):
    state = json.loads((ROOT / "tests" / "stored" / f"loader-state-{version}.json").read_text())
    loader = shuffled(augmented(20), seed=None)
    loader.load_state_dict(state)
    assert loader.state_dict() == json.loads((ROOT / "tests/stored/loader-state-2.json").read_text())
    assert labels(loader) == [[1, 5, 19, 2], [0, 8, 13, 3], [9, 17, 7, 12]]


def test_what_is_not_a_state_is_refused():
    loader = shuffled(numbers(20))
    state = loader.state_dict()
    with pytest.raises(TypeError, match="the dict that state_dict gave"):
        loader.load_state_dict(json.dumps(state))
    for bad, cause in [({"loader": state}, "not a Loader's state"), ({**state, "version": 3}, "Upgrade")]:
        with pytest.raises(ValueError, match=cause):
            loader.load_state_dict(bad)


def test_a_damaged_state_is_refused_clearly_or_goes_on_from_where_it_says():
    chance, dataset = random.Random(0), numbers(20)
    good = state_after(shuffled(dataset), 2)
    junk = [
        None,
        True,
        -1,
        0,
        3,
        20,
        21,
        2**70,
        1.5,
        float("nan"),
        "",
        "8",
        "\ud800",
        b"8",
        [],
        {},
        np.int64(4),
    ]
    outcomes = set()
    for _ in range(400):
        state = copy.deepcopy(good)
        for part in chance.choices([state, state["fingerprint"]], k=chance.randint(1, 2)):
            key = chance.choice([*part, "other", 5])
            part[key] = chance.choice(junk)
            if chance.random() < 0.2:
                del part[key]
        loader = shuffled(dataset, seed=None, workers=0)
        try:
            with warnings.catch_warnings(action="ignore"):
                loader.load_state_dict(state)
        except ValueError as error:
            outcomes.add((type(error), "state" in str(error)))
        else:
            outcomes.add(sum(map(len, labels(loader))) == 20 - state["position"])
    assert outcomes == {(ValueError, True), True}


def resumes(saved, other):
    shuffled(other).load_state_dict(shuffled(saved).state_dict())


def test_a_state_is_refused_on_other_rows(tmp_path):
    rows, files = numbers(40), [f"{tmp_path}/{number}.png" for number in range(40)]
    for saved, other in [
        (rows.split([0.8, 0.2], seed=0)[0], rows.split([0.8, 0.2], seed=1)[0]),
        (rows.select(range(30)), rows.select([*range(29), 31])),
        (rows.concat(rows.select([1])), rows.select([1]).concat(rows)),
        (fl.image_files(files[:30]), fl.image_files([*files[:20], files[35], *files[21:30]])),
        (fl.from_arrays({"image": noise(9, 3, 3, 3)}), fl.from_arrays({"image": noise(9, 3, 3, 3, seed=1)})),
    ]:
        with pytest.raises(ValueError, match="other rows"):
            resumes(saved, other)


def test_the_same_rows_resume_however_they_were_chosen():
    rows, names = numbers(40), [f"cats/{number}.png" for number in range(9)]
    resumes(rows.select(range(30)).cache().select([4, 2]), rows.select([4, 2]))
    resumes(rows.split([0.8, 0.2])[1], rows.select(rows.split([0.8, 0.2])[1].arrays()["label"]))
    resumes(
        fl.image_files([f"/here/{name}" for name in names]), fl.image_files([f"a/b/{name}" for name in names])
    )


@pytest.mark.parametrize("place", range(8))
def test_an_edit_anywhere_in_a_long_compose_is_noticed(place):
    def composed(prob):
        steps = [T.RandomInvert(prob) if each == place else T.RandomHorizontalFlip() for each in range(9)]
        return fl.from_arrays({"image": noise(4, 5, 5, 3)}).map(T.Compose(steps))

    resumes(composed(0.1), composed(0.1))
    with pytest.warns(UserWarning, match="steps have changed"):
        resumes(composed(0.1), composed(0.10000001))


def test_a_state_is_refused_on_another_of_torchs_subsets():
    subset = reference("torch.utils.data").Subset
    first, second = (
        fl.Loader(fl.from_sequence(subset(range(9), rows), "x"), 2) for rows in ([0, 1, 2], [0, 1, 5])
    )
    with pytest.raises(ValueError, match="other rows"):
        second.load_state_dict(first.state_dict())
