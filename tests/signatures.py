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
from numba.extending import is_jitted

from feedline import kernels
from feedline.kernels.compiling import catalogue
from feedline.kernels.compiling.numba_internals import get_cache


@functools.cache
def list_globals():
    """Return what the kernel modules hold, by name."""
    modules = [module.name for module in pkgutil.walk_packages(kernels.__path__, "feedline.kernels.")]
    return {
        f"{shorten(module)}.{name}": value
        for module in modules
        if ".compiling" not in module
        for name, value in vars(importlib.import_module(module)).items()
    }


def list_kernels():
    cached = [value for value in list_globals().values() if is_jitted(value) and get_cache(value)]
    return {f"{shorten(kernel.py_func.__module__)}.{kernel.__name__}": kernel for kernel in cached}


def shorten(module):
    return module.removeprefix("feedline.kernels.")


def format_type(kind):
    """Spell a Numba type as the catalogue does, or raise LookupError if it has no spelling."""
    match kind:
        case types.Array() if kind.aligned or isinstance(kind.dtype, types.Record):
            array = f"{format_type(kind.dtype)}[{kind.ndim}, {kind.layout}]"
            return array if kind.mutable else f"readonly({array})"
        case types.Record():
            names = {
                numba.from_dtype(value): name for name, value in list_globals().items() if is_record(value)
            }
            return names[kind]
        case types.BaseNamedTuple(instance_class=cls):
            return f"{shorten(cls.__module__)}.{cls.__name__}({', '.join(map(format_type, kind))})"
        case types.BaseTuple():
            return f"({', '.join(map(format_type, kind))}{',' if len(kind) == 1 else ''})"
        case types.Number() | types.Boolean() if not isinstance(kind, types.Literal):
            return str(kind)
    raise LookupError(kind)


def is_record(value):
    return isinstance(value, np.dtype) and value.names


def read_signatures(folder):
    """Yield a line of the catalogue for each entry in a cache folder that was compiled from today's source."""
    by_name = list_kernels()
    for path in Path(folder).rglob("*.kernel"):
        (release, function, signature, *_), _ = pickle.loads(path.read_bytes()[32:])
        name = f"{release.partition('-')[0]}.{function}"
        if name in by_name and get_cache(by_name[name])._release == release:
            try:
                yield f"{name}({', '.join(map(format_type, signature))})"
            except LookupError as error:
                print(f"{name} is left out for {error}")


if __name__ == "__main__":
    catalogue.FILE.write_text("".join(f"{line}\n" for line in sorted({*read_signatures(sys.argv[1])})))
