"""How much a training loop of small torch operations and a loader slow each other through the GIL.

    python benchmarks/gil.py DATA [--rounds N]

DATA is as for run.py. The loop has one thread and the loader one worker, so that each has a core. They run in one
process and then in two. Two processes share the memory and the processor's cache as one does, so what one process
loses beside that is lost to the GIL.

- Fed: the loop takes a batch at each step. Apart, the loader is asked for batches at the loop's own pace.
- Flat out: both run as fast as they can, and the batches are thrown away.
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

SECONDS = 1.5
# The steps, the batch size, and the depth of a network that one worker can keep fed.
RECIPES = {
    "cifar": (cifar_steps(T), CIFAR_BATCH, 50),
    "photos": (photo_crop(T) + normalising(T), PHOTO_BATCH, 200),
}


@cache
def batches(name, root, purpose):
    """Endless. Each purpose has a loader of its own, as a loader adapts to its consumer."""
    steps, batch_size, _ = RECIPES[name]
    dataset = fl.open(root).map(steps)
    longer = dataset.select([*range(len(dataset))] * 20)  # or epochs would end far more often than real ones
    loader = fl.Loader(
        longer, batch_size, shuffle=True, workers=1, output="torch", as_tuple=("image", "label")
    )
    return itertools.chain.from_iterable(itertools.repeat(loader))


def rate(items, work=lambda item: None):
    start = time.perf_counter()
    count = 0
    for item in items:
        work(item)
        count += 1
        if time.perf_counter() - start > SECONDS:
            break
    return count / (time.perf_counter() - start)


def flat_out(name, root):
    return rate(batches(name, root, "flat out"))


def paced(name, root, steps_a_second):
    return rate(batches(name, root, "fed"), lambda batch: time.sleep(1 / steps_a_second))


def training_step(blocks):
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
    ready = [next(batches(name, root, "flat out"))]

    def beside(loading):
        return rate(itertools.cycle(ready), step), loading.result()

    time.sleep(0.3)  # until the loader is idle
    rates = {"loop alone": rate(itertools.cycle(ready), step)}
    rates["fed apart"], _ = beside(processes.submit(paced, name, root, rates["loop alone"]))
    rates["fed together"] = rate(batches(name, root, "fed"), step)
    for place, pool in ("apart", processes), ("together", threads):
        time.sleep(0.3)
        rates[f"loop {place}"], rates[f"loader {place}"] = beside(pool.submit(flat_out, name, root))
    return rates


def report(name, rounds):
    def kept(first, second):
        each = [rates[first] / rates[second] for rates in rounds]
        return f"{statistics.median(each):.2f} ({min(each):.2f} to {max(each):.2f})"

    loop, loader = (statistics.median(each[key] for each in rounds) for key in ("loop alone", "loader apart"))
    print(f"{name}: the loop takes {loop:.0f} steps a second, and the loader makes {loader:.0f} batches")
    print(f"  fed, the loop keeps        {kept('fed together', 'fed apart')}")
    print(f"    of its speed with no loader at all, {kept('fed together', 'loop alone')}")
    print(f"  flat out, the loop keeps   {kept('loop together', 'loop apart')}")
    print(f"  flat out, the loader keeps {kept('loader together', 'loader apart')}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--rounds", type=int, default=11)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    with (
        tempfile.TemporaryDirectory() as scratch,
        ThreadPoolExecutor(1) as threads,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as processes,
    ):
        for name, (*_, blocks) in RECIPES.items():
            root, step = inputs.made(name, arguments.data, Path(scratch)), training_step(blocks)
            rounds = [one_round(name, root, step, threads, processes) for _ in range(arguments.rounds + 3)]
            report(name, rounds[3:])  # the first ones compile kernels and fill the seek index
    print("The target is 0.90 for each.")


if __name__ == "__main__":
    main()
