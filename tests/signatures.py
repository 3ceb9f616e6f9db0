"""Write the catalogue of kernels from a cache folder, with every signature that the tests have compiled into it.

NUMBA_CACHE_DIR=FOLDER make test
python tests/signatures.py FOLDER
"""

import functools
import importlib
import pickle
import pkgutil
import sys
from pathlib import Path

import numba
import numpy as np
from numba import types

from feedline import kernels
from feedline.kernels.compiling import catalogue
from feedline.kernels.compiling.disk_cache import DiskCache


@functools.cache
def contents():
    """What the kernel modules hold, by name."""
    names = [each.name for each in pkgutil.walk_packages(kernels.__path__, "feedline.kernels.")]
    return {
        f"{short(module)}.{name}": value
        for module in names
        if ".compiling" not in module
        for name, value in vars(importlib.import_module(module)).items()
    }


def every_kernel():
    found = [each for each in contents().values() if isinstance(vars_of(each).get("_cache"), DiskCache)]
    return {f"{short(each.py_func.__module__)}.{each.__name__}": each for each in found}


def vars_of(value):
    return getattr(value, "__dict__", {})


def short(module):
    return module.removeprefix("feedline.kernels.")


def written(kind):
    """A type as the catalogue has it. LookupError if it cannot be said there."""
    match kind:
        case types.Array() if kind.aligned or isinstance(kind.dtype, types.Record):
            array = f"{written(kind.dtype)}[{kind.ndim}, {kind.layout}]"
            return array if kind.mutable else f"readonly({array})"
        case types.Record():
            records = {numba.from_dtype(each): name for name, each in contents().items() if is_record(each)}
            return records[kind]
        case types.BaseNamedTuple(instance_class=named):
            return f"{short(named.__module__)}.{named.__name__}({', '.join(map(written, kind))})"
        case types.BaseTuple():
            return f"({', '.join(map(written, kind))}{',' * (len(kind) == 1)})"
        case types.Number() | types.Boolean() if not isinstance(kind, types.Literal):
            return str(kind)
    raise LookupError(kind)


def is_record(value):
    return isinstance(value, np.dtype) and value.names


def compiled_into(folder):
    for path in Path(folder).rglob("*.kernel"):
        (release, function, signature, *_), _ = pickle.loads(path.read_bytes()[32:])
        name = f"{release.partition('-')[0]}.{function}"
        if name in every_kernel() and every_kernel()[name]._cache._release == release:
            try:
                yield f"{name}({', '.join(map(written, signature))})"
            except LookupError as error:
                print(f"{name} is left out for {error}")


if __name__ == "__main__":
    catalogue.FILE.write_text("".join(f"{line}\n" for line in sorted({*compiled_into(sys.argv[1])})))
