"""The share of its time for which a worker may hold the GIL. Its inverse bounds the useful workers.

    python benchmarks/gil_share.py DATA [RECIPE ...] [--cache FOLDER]

DATA is as for run.py. The share is the processor's time outside the kernels that release the GIL, in a loader
with one worker that has been warmed up. It counts the consumer, and NumPy's loops, so it errs on the high side.
"""

import argparse
import contextlib
import os
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import inputs
import ours

_LEAST_SECONDS = 2.0

# Each of ours, and its input.
RECIPES = {
    "cifar": "cifar",
    "photos": "photos",
    **dict.fromkeys(["mosaic", "mosaic_cached", "mosaic_masks", "detr", "lsj"], "detection"),
}


def _timed(kernel, spent):
    def call(*arguments):
        began = time.thread_time()
        try:
            return kernel(*arguments)
        finally:
            spent.append(time.thread_time() - began)

    return call


def _run(epoch):
    end = time.perf_counter() + _LEAST_SECONDS
    while time.perf_counter() < end:
        epoch()


def share(epoch):
    """The kernels are compiled by now, so none needs to look another up."""
    spent = []
    with contextlib.ExitStack() as stack:
        for module in [each for name, each in sys.modules.items() if name.startswith("feedline.kernels.")]:
            for name, value in [*vars(module).items()]:
                if hasattr(value, "py_func") and value.targetoptions.get("nogil"):
                    stack.enter_context(mock.patch.object(module, name, _timed(value, spent)))
        began = time.process_time()
        _run(epoch)
        return 1 - sum(spent) / (time.process_time() - began)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("recipes", nargs="*", metavar="RECIPE", help=f"by default all: {', '.join(RECIPES)}")
    parser.add_argument("--cache", type=Path, metavar="FOLDER", help="where to keep the inputs that are made")
    arguments = parser.parse_args()
    os.environ["FEEDLINE_BACKGROUND_COMPILE"] = "0"  # so that the warm-up leaves nothing to compile
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.recipes or RECIPES:
            root = inputs.made(RECIPES[name], arguments.data, arguments.cache or Path(scratch))
            epoch = getattr(ours, name)(root, workers=1)
            epoch()
            _run(epoch)
            print(f"{name:16}{share(epoch):7.1%}", flush=True)


if __name__ == "__main__":
    main()
