"""Seconds from a new process to the first batch, with no kernel compiled and with all of them cached.

    python benchmarks/startup.py DATA [--rounds N]

DATA is as for run.py.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

_FIRST_BATCH = """
import sys
import feedline as fl
from feedline import transforms as T
from recipes import *
next(iter(fl.Loader(fl.open(sys.argv[1]).map({steps}), {batch_size}, shuffle=True, workers=WORKERS)))
"""
CASES = {
    "CIFAR": ("cifar-10-batches-bin", "cifar_steps(T)", 512),
    "CIFAR with RandAugment": ("cifar-10-batches-bin", "cifar_steps(T, [T.RandAugment()])", 512),
    "photos": ("photos", "photo_crop(T) + normalising(T)", 64),
}


def seconds(code, *arguments, kernels=""):
    start, environment = time.perf_counter(), os.environ | {"NUMBA_CACHE_DIR": kernels}
    command = [sys.executable, "-c", code, *arguments]
    subprocess.run(command, check=True, cwd=Path(__file__).parent, env=environment)
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    imports = [seconds("import feedline") for _ in range(arguments.rounds)]
    print(f"python -c 'import feedline': {statistics.median(imports):.2f} s")
    for name, (folder, steps, batch_size) in CASES.items():
        code, root = (
            _FIRST_BATCH.format(steps=steps, batch_size=batch_size),
            arguments.data.resolve() / folder,
        )
        rounds = []
        for _ in range(arguments.rounds):
            with tempfile.TemporaryDirectory() as kernels:
                rounds.append([seconds(code, root, kernels=kernels) for _ in range(2)])
        first, later = map(statistics.median, zip(*rounds, strict=True))
        print(f"{name}: {first:.1f} s the first time ever, {later:.1f} s after that")


if __name__ == "__main__":
    main()
