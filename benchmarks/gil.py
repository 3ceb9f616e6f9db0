"""How much a training loop of small torch operations and a loader slow each other through the GIL.

    python benchmarks/gil.py DATA [--rounds N]

DATA is as for run.py. The loop has one thread and the loader one worker, so that each has a core.

- Flat out: both run as fast as they can, in one process and then in two. Two processes share the memory and the
  processor's cache as one does, so what one process loses is lost to the GIL.
- Fed: the loop takes a batch from the loader at each step, against the same loop on batches made beforehand.
"""

import argparse
import itertools
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import cache
from pathlib import Path

import inputs
import torch
from recipes import CIFAR_BATCH, PHOTO_BATCH, cifar_steps, normalising, photo_crop
from torch import nn

import feedline as fl
from feedline import transforms as T

SECONDS = 1.0
RECIPES = {"cifar": (cifar_steps(T), CIFAR_BATCH), "photos": (photo_crop(T) + normalising(T), PHOTO_BATCH)}


@cache
def batches(name, root):
    steps, batch_size = RECIPES[name]
    options = {
        "shuffle": True,
        "last": "drop",
        "workers": 1,
        "output": "torch",
        "as_tuple": ("image", "label"),
    }
    loader = fl.Loader(fl.open(root).map(steps), batch_size, **options)
    for _ in loader:  # compiles the kernels and fills the seek index
        pass
    return lambda: itertools.chain.from_iterable(itertools.repeat(loader))


def rate(items, work=lambda item: None):
    start = time.perf_counter()
    count = 0
    for item in items:
        work(item)
        count += 1
        if time.perf_counter() - start > SECONDS:
            break
    return count / (time.perf_counter() - start)


def loader_rate(name, root):
    return rate(batches(name, root)())


def training_step(blocks=50):
    """Like a loop that launches GPU kernels, it runs hundreds of operations that each take microseconds."""
    layers = [layer for _ in range(blocks) for layer in (nn.Linear(32, 32), nn.LayerNorm(32), nn.ReLU())]
    model = nn.Sequential(*layers, nn.Linear(32, 10))
    optimizer = torch.optim.AdamW(model.parameters())

    def step(batch):
        images, labels = batch
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images[:32, 0, 16, :32]), labels[:32]).backward()
        optimizer.step()

    return step


def one_round(name, root, step, threads, processes):
    ready, rates = list(itertools.islice(batches(name, root)(), 4)), {}
    for place, pool in ("together", threads), ("apart", processes):
        loading = pool.submit(loader_rate, name, root)
        rates[f"loop {place}"] = rate(itertools.cycle(ready), step)
        rates[f"loader {place}"] = loading.result()
    rates["loop alone"] = rate(itertools.cycle(ready), step)
    rates["loop fed"] = rate(batches(name, root)(), step)
    return rates


def report(name, rounds):
    def kept(first, second):
        each = [rates[first] / rates[second] for rates in rounds]
        return f"{statistics.median(each):.2f} ({min(each):.2f} to {max(each):.2f})"

    loop, loader = (statistics.median(each[key] for each in rounds) for key in ("loop alone", "loader apart"))
    print(f"{name}: the loop takes {loop:.0f} steps a second, and the loader makes {loader:.0f} batches")
    print(f"  flat out, the loop keeps   {kept('loop together', 'loop apart')}")
    print(f"  flat out, the loader keeps {kept('loader together', 'loader apart')}")
    if loader > loop:  # or the loop would wait for batches, not for the GIL
        print(f"  fed, the loop keeps        {kept('loop fed', 'loop alone')}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    with (
        tempfile.TemporaryDirectory() as scratch,
        ThreadPoolExecutor(1) as threads,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as processes,
    ):
        for name in RECIPES:
            root, step = inputs.made(name, arguments.data, Path(scratch)), training_step()
            rounds = [one_round(name, root, step, threads, processes) for _ in range(arguments.rounds + 1)]
            report(name, rounds[1:])
    print("The target is 0.90 for each.")


if __name__ == "__main__":
    main()
