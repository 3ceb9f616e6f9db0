"""The share of its time for which a loader with one worker holds the GIL. Its inverse bounds the useful workers.

    python benchmarks/gil_share.py DATA [RECIPE ...] [--cache FOLDER]

DATA is as for run.py. On another core, a probe waits without the GIL until a random moment and then asks for it.
The share is that of the probes which had to wait. It needs two idle cores, and Linux.
"""

import argparse
import ctypes
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import inputs
import numba
import numpy as np
import ours

# Each of ours, and its input.
RECIPES = {
    "cifar": "cifar",
    "photos": "photos",
    **dict.fromkeys(["mosaic", "mosaic_cached", "mosaic_masks", "detr", "lsj"], "detection"),
}
SECONDS = 5
_AT_ONCE = 8000  # nanoseconds: a free GIL is taken in fewer, and a thread that had to sleep wakes in more
_clock_gettime = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_void_p)(
    ("clock_gettime", ctypes.CDLL(None))
)


@numba.njit(nogil=True)
def _spin(deadline, clock, now):
    while not _clock_gettime(clock, now.ctypes.data) and now[0] * 10**9 + now[1] < deadline:
        pass
    return now[0] * 10**9 + now[1]


def _waited(now):
    asked = _spin(time.monotonic_ns() + random.randrange(500_000, 3_000_000), time.CLOCK_MONOTONIC, now)
    return time.monotonic_ns() - asked > _AT_ONCE


def share(work):
    """While `work` is done again and again."""

    def repeated(stop):
        while time.monotonic() < stop:
            work()

    now, probes = np.zeros(2, np.int64), []
    _waited(now)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(repeated, time.monotonic() + SECONDS)
        while not running.done():
            probes.append(_waited(now))
        running.result()
    return np.mean(probes)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("recipes", nargs="*", metavar="RECIPE", help=f"by default all: {', '.join(RECIPES)}")
    parser.add_argument("--cache", type=Path, metavar="FOLDER", help="where to keep the inputs that are made")
    arguments = parser.parse_args()
    print(f"{'asleep':16}{share(lambda: time.sleep(1)):7.1%}\n{'pure Python':16}{share(lambda: None):7.1%}")
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.recipes or RECIPES:
            root = inputs.made(RECIPES[name], arguments.data, arguments.cache or Path(scratch))
            epoch = getattr(ours, name)(root, workers=1)
            epoch()
            print(f"{name:16}{share(epoch):7.1%}", flush=True)


if __name__ == "__main__":
    main()
