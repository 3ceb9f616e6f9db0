"""Seconds from a new process to the first batch and its exit, with no kernel compiled and with all of them kept.

    python benchmarks/startup.py DATA [RECIPE ...] [--rounds N] [--cache FOLDER] [--against CHECKOUT]

DATA is as for run.py. With --against, that checkout's first runs of CIFAR-10 and photos take turns with ours.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import inputs

# Each of ours, its input, the other checkout's recipe that it is held against, and the target.
RECIPES = {
    "cifar": ("cifar", "cifar", 0.6),
    "photos": ("photos", "photos", 1 / 3),
    "cifar_randaugment": ("cifar", "photos", 0.5),
    **dict.fromkeys(["modern", "deit", "simclr"], ("photos", "photos", 0.5)),
    "semantic": ("semantic", "photos", 0.5),
    **dict.fromkeys(["mosaic", "mosaic_masks", "detr", "lsj"], ("detection", "photos", 0.5)),
}


def seconds(code, *arguments, **settings):
    start, command = time.perf_counter(), [sys.executable, "-c", code, *arguments]
    subprocess.run(command, check=True, cwd=Path(__file__).parent, env=os.environ | settings)
    return time.perf_counter() - start


def first_batch(name, root, **settings):
    return seconds(f"import ours, sys; next(iter(ours.{name}(sys.argv[1]).loader))", root, **settings)


def measure(roots, rounds, other, kept):
    """By recipe, the seconds of each round: ours at first, ours with the folder `kept`, and the other's at first."""
    first, later, others = defaultdict(list), defaultdict(list), defaultdict(list)
    for name, root in [*roots.items()] * rounds:
        with tempfile.TemporaryDirectory() as empty, tempfile.TemporaryDirectory() as also_empty:
            first[name].append(first_batch(name, root, NUMBA_CACHE_DIR=empty))
            later[name].append(first_batch(name, root, NUMBA_CACHE_DIR=kept))
            if other and name == RECIPES[name][1]:
                source = str(other.resolve() / "src")
                others[name].append(first_batch(name, root, NUMBA_CACHE_DIR=also_empty, PYTHONPATH=source))
    return first, later, others


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("recipes", nargs="*", metavar="RECIPE", help=f"by default all: {', '.join(RECIPES)}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cache", type=Path, metavar="FOLDER", help="where to keep the inputs that are made")
    parser.add_argument("--against", type=Path, metavar="CHECKOUT", help="another feedline, to compare with")
    arguments = parser.parse_args()
    imports = [seconds("import feedline") for _ in range(arguments.rounds)]
    print(f"python -c 'import feedline': {statistics.median(imports):.2f} s")
    with tempfile.TemporaryDirectory() as scratch:
        cache, kept = (arguments.cache or Path(scratch)).resolve(), f"{scratch}/kernels"
        compiling = seconds("from feedline.tools.cli import main; main()", "compile", NUMBA_CACHE_DIR=kept)
        print(f"feedline compile: {compiling:.0f} s", flush=True)
        names = arguments.recipes or RECIPES
        roots = {name: inputs.made(RECIPES[name][0], arguments.data, cache) for name in names}
        first, later, others = measure(roots, arguments.rounds, arguments.against, kept)
    for name in names:
        _, baseline, target = RECIPES[name]
        line = f"{name:20}{statistics.median(first[name]):5.1f} s at first"
        line += f", {statistics.median(later[name]):.1f} s later"
        if theirs := others[baseline]:
            each = [a / b for a, b in zip(first[name], theirs, strict=True)]
            ratio = statistics.median(each)
            line += f"   {ratio:.2f} ({min(each):.2f} to {max(each):.2f}) of the other's"
            line += f" {statistics.median(theirs):.1f} s for {baseline}"
            line += f"   target {target:.2f}: {'met' if ratio <= target else 'MISSED'}"
        print(line)


if __name__ == "__main__":
    main()
