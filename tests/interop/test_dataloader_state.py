"""Saving a `feedline.torch.DataLoader`'s state, and going on from it."""

import itertools
import json
import random

import numpy as np
import pytest
from support import ROOT
from support.dataloading import (
    TRAINING,
    DataLoader,
    assert_same,
    data,
    datasets,
    ignore_workers_warnings,
    torch,
    write_photos,
)

import feedline as fl

pytestmark = ignore_workers_warnings


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("photos"))


def resumable(root, kind):
    dataset = datasets.ImageFolder(root, TRAINING)
    options = {
        "shuffled": {"shuffle": True},
        "generator": {"shuffle": True, "generator": torch.Generator().manual_seed(1), "fuse": True},
        "distributed": {"sampler": data.DistributedSampler(dataset, 2, 1)},
        "workers": {"shuffle": True, "num_workers": 1, "collate_fn": lambda rows: data.default_collate(rows)},
    }
    return DataLoader(dataset, 2, **options[kind])


@pytest.mark.parametrize("kind", ["shuffled", "generator", "distributed", "workers"])
@pytest.mark.parametrize("whole_epoch", [False, True])
def test_resuming(root, kind, whole_epoch):
    loader = resumable(root, kind)
    loader.set_epoch(4)
    batches = iter(loader)
    list(itertools.islice(batches, len(loader) if whole_epoch else 2))
    state, torchs = json.dumps(loader.state_dict()), torch.get_rng_state()
    rest = [*batches, *loader]
    (resumed := resumable(root, kind)).load_state_dict(json.loads(state))
    torch.set_rng_state(torchs)
    assert_same([*resumed] + ([] if whole_epoch else [*resumed]), rest, 0)


def test_a_state_does_not_hold_a_script_back(root):
    next(iter(loader := resumable(root, "distributed")))
    (resumed := resumable(root, "distributed")).load_state_dict(loader.state_dict())
    resumed.sampler.set_epoch(1)
    assert len([*resumed]) == len(resumed)
    list(loader := DataLoader(range(12), 2))
    (larger := DataLoader(range(12), 4)).load_state_dict(loader.state_dict())
    assert len([*larger]) == 3


class Unseeded:
    def __iter__(self):
        return iter(random.Random().sample(range(1000), 1000))


def test_a_resume_that_would_be_wrong_is_refused():
    loader = DataLoader(range(1000), 10, sampler=Unseeded())
    next(iter(loader))
    loader.load_state_dict(state := loader.state_dict())
    with pytest.raises(ValueError, match="does not repeat the order"):
        next(iter(loader))
    (other := DataLoader(range(1000), 5)).load_state_dict(state)
    with pytest.raises(ValueError, match="Build it as before"):
        iter(other)
    with pytest.raises(ValueError, match="not the state of"):
        loader.load_state_dict(fl.Loader(fl.from_arrays({"a": [1]}), 1).state_dict())


def read_stored(version):
    return json.loads((ROOT / f"tests/stored/dataloader-state-{version}.json").read_text())


def test_stored_states_open():
    (loader := DataLoader(range(10), 2, shuffle=True)).load_state_dict(read_stored(1))
    assert torch.cat([*loader]).tolist() == [2, 0, 9, 8, 3, 5]
    (loader := DataLoader(Drawing(), 2, shuffle=True, num_workers=1)).load_state_dict(read_stored(2))
    assert torch.cat([*loader]).tolist() == [1004, 5063, 2539, 6195, 3727]


class Drawing:
    """Draws from every global generator."""

    def __len__(self):
        return 7

    def __getitem__(self, index):
        return (
            1000 * index
            + 100 * random.randrange(10)
            + 10 * np.random.randint(10)
            + int(torch.randint(10, ()))
        )


class DrawingSampler:
    def __iter__(self):
        offset = random.randrange(3)
        return ([offset, np.random.randint(7)] for _ in range(6))


def build(root, kind):
    dataset = Drawing() if kind.startswith("own") else datasets.ImageFolder(root, TRAINING)
    options = {"batch_size": 3, "shuffle": True}
    if "sampler" in kind:
        options = {"batch_sampler": DrawingSampler()}
    if "distributed" in kind:
        options = {"batch_size": 3, "sampler": data.DistributedSampler(dataset, 1, 0)}
    if "generator" in kind:
        options |= {"generator": torch.Generator().manual_seed(5), "fuse": True}
    workers = 0 if "inline" in kind else 2
    return DataLoader(dataset, num_workers=workers, persistent_workers="persistent" in kind, **options)


def train(loader, checkpoint=None):
    """Run two epochs, and return the batches, and a checkpoint for each step and for each epoch's end."""
    batches, checkpoints, first = [], [], 0

    def save(epoch):
        generators = torch.get_rng_state(), random.getstate(), np.random.get_state()
        checkpoints.append((len(batches), epoch, json.dumps(loader.state_dict()), generators))

    if checkpoint:
        _, first, state, (of_torch, of_python, of_numpy) = checkpoint
        loader.load_state_dict(json.loads(state))
        torch.set_rng_state(of_torch), random.setstate(of_python), np.random.set_state(of_numpy)
    for epoch in range(first, 2):
        (loader.sampler if hasattr(loader.sampler, "set_epoch") else loader).set_epoch(epoch)
        iterator = iter(loader)
        save(epoch)
        for batch in iterator:
            batches.append(batch)
            save(epoch)
        save(epoch + 1)
    return batches, checkpoints


@pytest.mark.parametrize(
    "kind",
    [
        *(
            "own",
            "own inline",
            "own persistent",
            "own persistent generator",
            "own sampler",
        ),
        *("own persistent distributed", "own persistent sampler", "fused", "fused inline generator"),
        *("fused persistent", "fused generator", "fused sampler", "fused distributed"),
    ],
)
def test_a_state_saved_at_any_step_resumes_exactly(root, kind):
    batches, checkpoints = train(build(root, kind))
    for checkpoint in checkpoints:
        assert_same(train(build(root, kind), checkpoint)[0], batches[checkpoint[0] :], 0)


def test_persistent_workers_resume_after_an_epoch_that_was_broken_off(root):
    next(iter(loader := build(root, "own persistent")))
    next(batches := iter(loader))
    (resumed := build(root, "own persistent")).load_state_dict(loader.state_dict())
    assert_same([*resumed], [*batches], 0)


def test_a_loader_that_cannot_resume_says_so():
    loader = DataLoader(range(4), num_workers=1, in_order=False)
    with pytest.warns(UserWarning, match="begins its epoch again"):
        loader.load_state_dict(loader.state_dict())
