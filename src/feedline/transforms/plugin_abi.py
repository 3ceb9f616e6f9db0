"""feedline_plugin.h, as ctypes sees it."""

import ctypes
import functools
from ctypes import c_char, c_char_p, c_int, c_int32, c_int64, c_uint32, c_void_p
from pathlib import Path

import numpy as np

from feedline.core.errors import DataError
from feedline.core.spec import Layout, Spec

MAGIC, VERSION = 0x4C444546, 1
MOST_AXES = MOST_ARRAYS = 8
_DTYPES = [np.dtype(code) for code in ("?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8")]
_LAYOUTS: list[Layout | None] = [None, "HWC", "CHW"]


class CArray(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("dtype", c_int32),
        ("layout", c_int32),
        ("rank", c_int64),
        ("shape", c_int64 * MOST_AXES),
    )

    @classmethod
    def of(cls, spec: Spec) -> "CArray":
        if spec.dtype not in _DTYPES or len(spec.shape) > MOST_AXES:
            raise DataError(
                f"a plugin takes bools, integers or floats with up to {MOST_AXES} axes, not {spec}"
            )
        shape = tuple(-1 if length is None else length for length in spec.shape)
        return cls(None, _DTYPES.index(spec.dtype), _LAYOUTS.index(spec.layout), len(shape), shape)

    def spec(self, *, exact: bool) -> Spec:
        """What a plugin described. Lengths may be left open only while some of the inputs' are."""
        if not (
            0 <= self.dtype < len(_DTYPES)
            and 0 <= self.layout < len(_LAYOUTS)
            and 0 <= self.rank <= MOST_AXES
        ):
            raise DataError(f"describe gave dtype {self.dtype}, layout {self.layout} and rank {self.rank}")
        shape = [length if length >= 0 else None for length in self.shape[: self.rank]]
        if exact and None in shape:
            raise DataError(f"describe gave the shape {self.shape[: self.rank]}, with a negative length")
        return Spec(_DTYPES[self.dtype], shape, _LAYOUTS[self.layout] if self.rank == 3 else None)


class CCall(ctypes.Structure):
    _fields_ = (
        ("user_args", c_char_p),
        ("seeds", c_void_p),
        ("count", c_int64),
        ("input_count", c_int32),
        ("output_count", c_int32),
        ("inputs", CArray * MOST_ARRAYS),
        ("outputs", CArray * MOST_ARRAYS),
        ("failed_sample", c_int64),
        ("message", c_char * 256),
    )


_Function = ctypes.CFUNCTYPE(c_int, ctypes.POINTER(CCall))  # ctypes lets go of the GIL to call one


class COperation(ctypes.Structure):
    _fields_ = (
        ("magic", c_uint32),
        ("version", c_uint32),
        ("describe", _Function),
        ("apply", _Function),
        ("random", c_int32),
    )


@functools.cache
def loaded(path: Path, name: str) -> COperation:
    """The symbol is data, so it can be checked before any of it is called."""
    if not path.is_file():
        raise FileNotFoundError(f"Looked for the plugin's library at {path}, which is not a file")
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise DataError(f"{path} cannot be loaded as a shared library: {error}") from None
    remedy = f"Define it with FEEDLINE_OPERATION({name}, ...) from feedline_plugin.h"
    try:
        operation = COperation.in_dll(library, name)
    except ValueError:
        raise DataError(f"{path} has no symbol {name!r}. {remedy}") from None
    if operation.magic != MAGIC:
        raise DataError(f"The symbol {name!r} of {path} is not a feedline operation. {remedy}")
    if operation.version != VERSION:
        raise DataError(
            f"{name!r} of {path} was built for version {operation.version} of the plugin interface, but this "
            f"is version {VERSION}. Build it again, against this feedline's feedline_plugin.h"
        )
    if not operation.apply:
        raise DataError(f"{name!r} of {path} has no apply function. {remedy}")
    return operation
