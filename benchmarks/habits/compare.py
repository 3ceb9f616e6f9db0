"""Runs each habit under torch's DataLoader and under feedline's, with the same arguments.

A habit is one way in which training scripts load images. Its WEIGHT is how many of 30 popular repositories have it.

    python benchmarks/habits/compare.py DATA [NAME or FOLDER ...] [--json] [--cache FOLDER] [--check-only]

With train=False the batches must have the same structure, types, dtypes and shapes, and values within one level.
With train=True it gives feedline's rate over torch's, on two persistent workers: for the first epoch, with kernels
loaded but nothing known of the files, and for the epochs after it. CPU seconds include the workers'. Each habit runs in
a process of its own, torch first. Workers' start weighs on so short a first epoch. The exit status is 1 if any habit
differs or fails.
"""

import argparse
import gc
import importlib
import importlib.util
import itertools
import json
import math
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Mapping
from pathlib import Path

os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")

import numpy as np
import psutil
import torch
import torchvision  # noqa: F401  once, for all the processes
from PIL import Image

HERE = Path(__file__).resolve().parent
WORKERS = {"num_workers": 2, "persistent_workers": True}
LEVEL = 1 / 255 / 0.22  # of a normalised image
LEAST_CPU_SECONDS, MOST_SECONDS = 2, 600


class Unlike(Exception):
    pass


def difference(theirs, ours, where="batch"):
    """The largest between two values, which must be built alike."""
    if type(theirs) is not type(ours):
        raise Unlike(f"{where} is a {type(ours).__name__}, not a {type(theirs).__name__}")
    if isinstance(theirs, Image.Image):
        return difference((theirs.mode, np.asarray(theirs)), (ours.mode, np.asarray(ours)), where)
    if isinstance(theirs, torch.Tensor | np.ndarray):
        if (theirs.dtype, theirs.shape) != (ours.dtype, ours.shape):
            raise Unlike(
                f"{where} is {ours.dtype} {tuple(ours.shape)}, not {theirs.dtype} {tuple(theirs.shape)}"
            )
        theirs, ours = np.asarray(theirs), np.asarray(ours)
        gap = float(np.abs(np.subtract(theirs, ours, dtype=np.float64)).max(initial=0))
        if not gap <= (LEVEL if theirs.dtype.kind == "f" else 1 if theirs.dtype == np.uint8 else 0):
            raise Unlike(f"{where} differs by {gap:.3g}")
        return gap
    if isinstance(theirs, Mapping):
        difference([*theirs], [*ours], f"{where}.keys()")
        return max((difference(theirs[key], ours[key], f"{where}[{key!r}]") for key in theirs), default=0)
    if isinstance(theirs, list | tuple):
        if len(theirs) != len(ours):
            raise Unlike(f"{where} has {len(ours)} items, not {len(theirs)}")
        return max(
            (difference(*pair, f"{where}[{n}]") for n, pair in enumerate(zip(theirs, ours, strict=False))),
            default=0,
        )
    if theirs != ours:
        raise Unlike(f"{where} is {ours!r}, not {theirs!r}")
    return 0


def touch(batch):
    """Read every page, as a copy to a device would."""
    if isinstance(batch, torch.Tensor) and batch.is_contiguous():
        batch.numpy().reshape(-1)[:: 4096 // batch.element_size()].sum()
    elif isinstance(batch, Mapping | list | tuple):
        for each in batch.values() if isinstance(batch, Mapping) else batch:
            touch(each)


def clocks():
    """CPU seconds of this process and its children, alive or not, and wall seconds."""
    me = psutil.Process()
    alive = sum(sum(child.cpu_times()[:2]) for child in me.children(recursive=True))
    return np.array([time.process_time() + sum(me.cpu_times()[2:4]) + alive, time.perf_counter()])


def seconds(kind, habit, data):
    """CPU and wall seconds for the first epoch, and for a later one."""
    next(iter(kind(**habit.make(data, True), num_workers=0)))  # imports and kernels are not counted
    arguments = habit.make(data, True)
    gc.collect()
    gc.freeze()
    start = clocks()
    loader = kind(**arguments, **WORKERS)
    for epochs in itertools.count():
        for batch in loader:
            touch(batch)
        if not epochs:
            first, start = clocks() - start, clocks()
        elif epochs & (epochs - 1) == 0 and (spent := clocks() - start)[0] >= LEAST_CPU_SECONDS:
            return first, spent / epochs, len(arguments["dataset"])
    return None


def examined(habit, data, options):
    """All of torch's work is done before feedline is imported. Values are compared last, as that tunes malloc."""
    found, theirs = {"weight": getattr(habit, "WEIGHT", 1)}, torch.utils.data.DataLoader
    if not options.check_only:
        first, later, count = seconds(theirs, habit, data)
    expected = [*theirs(**habit.make(data, False), num_workers=2)]
    ours = importlib.import_module(options.loader).DataLoader
    if not options.check_only:
        our_first, our_later, _ = seconds(ours, habit, data)
        found |= dict(
            zip(
                ("cpu", "wall", "first_cpu", "first_wall"),
                [*later / our_later, *first / our_first],
                strict=False,
            )
        )
        found |= {"torch_cpu_ms": 1000 * later[0] / count, "our_cpu_ms": 1000 * our_later[0] / count}
    found["route"] = ours(**habit.make(data, True), **WORKERS).explain().splitlines()[0]
    try:
        pairs = itertools.zip_longest(expected, ours(**habit.make(data, False), num_workers=2))
        return found | {"equal": True, "max_difference": max(difference(*pair) for pair in pairs)}
    except Unlike as unlike:
        return found | {"equal": False, "problem": str(unlike)}


def apart(path, data, options):
    def work():
        try:
            sender.send(examined(imported(path), data, options))
        except Exception as error:
            traceback.print_exc()
            sender.send({"equal": False, "problem": f"{type(error).__name__}: {error}"[:200]})

    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    (process := context.Process(target=work)).start()
    sender.close()
    try:
        return receiver.recv() if receiver.poll(MOST_SECONDS) else {"equal": False, "problem": "it hangs"}
    except EOFError:
        return {"equal": False, "problem": "its process died"}
    finally:
        process.join(10)
        process.kill()


def imported(path):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    sys.modules[path.stem] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def line(name, found):
    ratios = "".join(
        f"{found.get(key, math.nan):8.2f}"
        for key in ("torch_cpu_ms", "cpu", "wall", "first_cpu", "first_wall")
    )
    gap = f"{found['max_difference']:.1e}" if found["equal"] else "DIFFERS"
    return f"{name:26}{gap:>9}{ratios}  {found.get('problem') or found['route']}"


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "data", type=Path, help="has photos/, dense/coco-tiny/, dense/voc/ and cifar-10-batches-py/"
    )
    parser.add_argument("chosen", nargs="*", help="names of habits, or folders of them")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--cache", type=Path, default=Path(tempfile.gettempdir()) / "feedline-habits")
    parser.add_argument("--loader", default="feedline.torch", help="a module that has a DataLoader")
    parser.add_argument("--check-only", action="store_true")
    options = parser.parse_args()
    folders = [Path(each) for each in options.chosen if Path(each).is_dir()] or [HERE]
    names = {each.removesuffix(".py") for each in options.chosen if not Path(each).is_dir()}
    paths = [path for folder in folders for path in sorted(folder.glob("[!_]*.py")) if path.stem != "compare"]
    if unknown := names - {path.stem for path in paths}:
        parser.error(f"no such habits: {', '.join(sorted(unknown))}")
    data, results = imported(HERE / "_data.py").prepare(options.data, options.cache.resolve()), {}
    torch.set_num_threads(1)
    if not options.json:
        print(f"{'':26}{'max diff':>9}{'torch ms':>9}{'CPU':>7}{'wall':>8}{'1st CPU':>8}{'1st wall':>9}")
    for path in (path for path in paths if not names or path.stem in names):
        results[path.stem] = apart(path, data, options)
        print(
            line(path.stem, results[path.stem]), file=sys.stderr if options.json else sys.stdout, flush=True
        )
    if options.json:
        print(json.dumps(results, indent=1))
    elif timed := [each for each in results.values() if "cpu" in each and each["weight"]]:
        weights = [each["weight"] for each in timed]
        later, first = (
            np.exp(np.average(np.log([each[key] for each in timed]), weights=weights))
            for key in ("cpu", "first_cpu")
        )
        print(f"By CPU, the weighted geometric mean is {later:.2f}x, and {first:.2f}x in the first epoch")
    return int(not all(each["equal"] for each in results.values()))


if __name__ == "__main__":
    sys.exit(main())
