"""What a worker in another process does with a function, and how its outcome comes back."""

import hashlib
import random
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from feedline.loader.parcels import Parcel
from feedline.plan.source import Table

ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1")
"""The workers already fill the cores, so torch and BLAS must start no pools of their own."""


def packed(function: Callable[[Any], Any], executor: str) -> Parcel:
    """Opens as the function, and the tables that it reads."""
    tables: list[Table] = []  # filled while the function is pickled, and pickled after it
    try:
        return Parcel.of((function, tables), tables)
    except Exception as error:
        raise TypeError(
            f'executor="{executor}" sends the dataset and its steps to other processes, but they hold '
            f"something that cannot be pickled ({error}). Open files, locks and connections at first use "
            'in the worker, or pass executor="threads"'
        ) from error


def run(load: Callable[[], Callable[[Any], Any]], request: Parcel) -> Parcel:
    """The outcome of one call, for `result_of`."""
    try:
        function = load()
        _seed_globals(request.pickled)
        return Parcel.of((function(request.opened()), None))
    except BaseException as error:  # a step that calls sys.exit is reported like any other
        return Parcel.of((None, error))
    finally:
        for stream in filter(None, (sys.stdout, sys.stderr)):
            stream.flush()


def result_of(outcome: Parcel) -> Any:
    result, error = outcome.opened()
    if error is not None:
        raise error
    return result


def _seed_globals(request: bytes) -> None:
    """A loader's request holds its seed, epoch and positions, so no two batches share a global stream."""
    words = np.frombuffer(hashlib.blake2b(request, digest_size=48).digest(), "<u4").reshape(3, 4)
    random.seed(words[0].tobytes())
    np.random.seed(words[1])
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(int(words[2, 0]))
