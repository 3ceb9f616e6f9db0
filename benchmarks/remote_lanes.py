"""What `Lanes` fetches on 8 machines, and how well it mixes data that is stored sorted by class.

    python benchmarks/remote_lanes.py [--all]

Both are counts, not timings. The machines run in turn, each with a cache folder of its
own, against a server on loopback that counts the bytes it sends.
"""

import argparse
import itertools
import json
import os
import random
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import webdataset

import feedline as fl
from feedline.samplers import Blocks, Lanes

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.shards import write_tar
from support.stores import serving

MACHINES = 8
SHARDS, SHARD_ROWS, BATCH_SIZE, CACHE_SHARE = 800, 40, 32, 0.05
ROWS, CLASSES, GLOBAL_BATCH, WORKERS = 1_281_167, 1000, 1024, 8  # as ImageNet
BLOCK = 1024  # the rows of an array that samplers take for a shard


def write_shards(folder):
    """Gives the number of rows. Shards differ in length, so that lanes and steps do not come out even."""
    sizes = {f"{shard:04}.tar": SHARD_ROWS - shard % 7 for shard in range(SHARDS)}
    rows = itertools.count()
    for name, size in sizes.items():
        write_tar(folder / name, [(f"{row}.cls", b"%d" % row) for row in itertools.islice(rows, size)])
    (folder / "sizes.json").write_text(json.dumps(sizes))
    return next(rows)


def machine(store, folder, rank, world_size, sampler):
    os.environ["FEEDLINE_CACHE"] = tempfile.mkdtemp(dir=folder)
    dataset = fl.open(f"{store.url}/{{0000..{SHARDS - 1:04}}}.tar").keep("label")
    batch_size = BATCH_SIZE * MACHINES // world_size
    return fl.Loader(
        dataset, batch_size, sampler=sampler, seed=0, rank=rank, world_size=world_size, workers=2
    )


def fetching(folder, everything):
    rows, sampler, seen = write_shards(folder / "data"), Lanes(16), []
    size = sum(path.stat().st_size for path in (folder / "data").glob("*.tar"))
    os.environ["FEEDLINE_REMOTE_CACHE_BYTES"] = str(int(CACHE_SHARE * size))
    with serving(folder / "data") as store:

        def report(name):
            print(f"{name}: {store.sent / size:.3f}x the data, {len(store.downloads):,} shards of {SHARDS}")
            store.reset()

        for rank in range(MACHINES):
            loader = machine(store, folder, rank, MACHINES, sampler)
            for step, batch in enumerate(loader, 1):
                seen += batch["label"].tolist()
                if step == len(loader) // 2:
                    halfway = loader.state_dict()
        assert sorted(seen) == list(range(rows))
        report(f"{sampler}, {MACHINES} machines together")
        if not everything:
            return
        for rank in range(MACHINES // 2):
            loader = machine(store, folder, rank, MACHINES // 2, sampler)
            loader.load_state_dict(halfway)
            list(loader)
        report(f"Its second half, resumed on {MACHINES // 2} fresh machines")
        list(machine(store, folder, 0, MACHINES, Blocks()))
        report(f"Blocks(), one machine of {MACHINES}")


def our_steps(labels, **order):
    loader = fl.Loader(fl.from_arrays({"label": labels}), GLOBAL_BATCH, seed=0, last="drop", **order)
    return np.stack([batch["label"] for batch in loader])


def webdataset_steps(labels, buffer, rebatch):
    """Its own shuffle, on shuffled shards that are split by rank and by worker. Workers take turns."""
    shards = [labels[start : start + BLOCK].tolist() for start in range(0, len(labels), BLOCK)]
    random.Random(0).shuffle(shards)
    size, ranks = GLOBAL_BATCH // MACHINES, []

    def batches(samples, buffer, seed):
        mixed = [*webdataset.shuffle(buffer, initial=buffer, rng=random.Random(seed))(samples)]
        return np.reshape(mixed[: len(mixed) // size * size], (-1, size))

    for rank in range(MACHINES):
        streams = [itertools.chain(*shards[rank::MACHINES][each::WORKERS]) for each in range(WORKERS)]
        workers = [batches(stream, buffer, rank * WORKERS + each) for each, stream in enumerate(streams)]
        own = np.concatenate([*zip(*workers, strict=False)])
        ranks.append(batches(iter(own.ravel().tolist()), buffer, rank) if rebatch else own)
    return np.hstack([own[: min(map(len, ranks))] for own in ranks])


def classes_in(steps, count):
    groups = np.sort(steps.ravel()[: steps.size // count * count].reshape(-1, count))
    return 1 + np.count_nonzero(np.diff(groups), axis=1).mean()


def mixing():
    labels = np.arange(ROWS) * CLASSES // ROWS
    orders = {"shuffle=True": our_steps(labels, shuffle=True)}
    for sampler in Lanes(256), Lanes(64), Lanes(16), Blocks(window=32), Blocks():
        orders[repr(sampler)] = our_steps(labels, sampler=sampler)
    for buffer, rebatch in itertools.product([1000, 4 * BLOCK], [False, True]):
        name = f"WebDataset, buffer of {buffer:,}" + ", shuffled again across workers" * rebatch
        orders[name] = webdataset_steps(labels, buffer, rebatch)
    print("Mean classes in a rank's batch, in a step and in ten steps")
    for name, steps in orders.items():
        counts = GLOBAL_BATCH // MACHINES, GLOBAL_BATCH, 10 * GLOBAL_BATCH
        print(f"| {name} | {' | '.join(f'{classes_in(steps, count):.0f}' for count in counts)} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--all", action="store_true", help="also a resume and Blocks, which take a minute more"
    )
    everything = parser.parse_args().all
    warnings.simplefilter("error", UserWarning)  # such as that of a cache that thrashes
    mixing()
    with tempfile.TemporaryDirectory() as temporary:
        fetching(Path(temporary), everything)
