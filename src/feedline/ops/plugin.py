"""Operations from shared libraries: feedline_plugin.h as ctypes sees it, and the step that calls one."""

import ctypes
import functools
import os
from ctypes import c_char, c_char_p, c_int, c_int32, c_int64, c_uint32, c_void_p
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field

from feedline.batch.context import Draws
from feedline.core.errors import DataError
from feedline.core.spec import Array, Layout, Spec, known_shape
from feedline.ops.arguments import meaning
from feedline.ops.transform import Transform

MAGIC, VERSION = 0x4C444546, 1
MAX_AXES = MAX_ARRAYS = 8
_DTYPES = [np.dtype(code) for code in ("?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8")]
_LAYOUTS: list[Layout | None] = [None, "HWC", "CHW"]


class CArray(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("dtype", c_int32),
        ("layout", c_int32),
        ("rank", c_int64),
        ("shape", c_int64 * MAX_AXES),
    )

    @classmethod
    def of(cls, spec: Spec) -> "CArray":
        if spec.dtype not in _DTYPES or len(spec.shape) > MAX_AXES:
            raise DataError(
                f"a plugin takes bools, integers or floats with up to {MAX_AXES} axes, not {spec}"
            )
        shape = tuple(-1 if length is None else length for length in spec.shape)
        return cls(None, _DTYPES.index(spec.dtype), _LAYOUTS.index(spec.layout), len(shape), shape)

    def spec(self, *, exact: bool) -> Spec:
        """What a plugin described. Lengths may be left open only while some of the inputs' are."""
        if not (
            0 <= self.dtype < len(_DTYPES) and 0 <= self.layout < len(_LAYOUTS) and 0 <= self.rank <= MAX_AXES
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
        ("inputs", CArray * MAX_ARRAYS),
        ("outputs", CArray * MAX_ARRAYS),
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


def _c_string(text: str) -> str:
    if b"\0" in text.encode():
        raise ValueError("a C string ends at its first zero")
    return text


def _path_as_text(given: object) -> object:
    return os.fspath(given) if isinstance(given, os.PathLike) else given


_Text = Annotated[str, AfterValidator(_c_string), meaning("a str with no zero character")]
_Name = Annotated[str, Field(min_length=1), AfterValidator(_c_string)]


class Plugin(Transform):
    """Run the operation `func_name` of a shared library, a batch at a time and without the GIL.

    The library is built against `feedline_plugin.h`, which lies in this package, and is loaded at first use.
    `user_args` is handed to it as it is.
    """

    lib_path: Annotated[_Name, BeforeValidator(_path_as_text), meaning("the path of a shared library")]
    func_name: Annotated[_Name, meaning("the name of an operation in the library")]
    user_args: _Text | None = None

    several_inputs = True
    _runs_user_code = True

    @functools.cached_property
    def library(self) -> Path:
        """Fixed at first use, so that a later change of the working folder cannot move it."""
        return Path(self.lib_path).expanduser().absolute()

    @property
    def random(self) -> bool:
        return bool(self._operation.random)

    @property
    def _operation(self) -> COperation:
        return loaded(self.library, self.func_name)

    def spec(self, spec: Any) -> tuple[Spec, ...]:
        return self._described(spec)[1]

    def draw(self, draws: Draws, spec: Any) -> Array:
        return draws.streams

    def apply(self, batch: Any, drawn: Array | None, spec: Any) -> tuple[Array, ...]:
        call, specs = self._described(spec)
        call.count = count = len(batch[0])
        call.failed_sample = -1
        call.seeds = None if drawn is None else drawn.ctypes.data
        inputs = [np.require(each, requirements=("C", "A")) for each in batch]
        outputs = [np.zeros((count, *known_shape(each)), each.dtype) for each in specs]
        for slots, arrays in ((call.inputs, inputs), (call.outputs, outputs)):
            for slot, array in zip(slots, arrays, strict=False):
                slot.data = array.ctypes.data
        if code := self._operation.apply(call):
            raise DataError(self._failure(call, code), row=call.failed_sample)
        return tuple(outputs)

    def _described(self, inputs: tuple[Spec, ...]) -> tuple[CCall, tuple[Spec, ...]]:
        if len(inputs) > MAX_ARRAYS:
            raise DataError(f"a plugin takes up to {MAX_ARRAYS} inputs, not {len(inputs)}")
        arrays = tuple(map(CArray.of, inputs))
        call = CCall((self.user_args or "").encode(), None, 0, len(inputs), len(inputs), arrays, arrays)
        if self._operation.describe and (code := self._operation.describe(call)):
            raise DataError(f"{self._failure(call, code)} (given {' and '.join(map(str, inputs))})")
        if not 1 <= call.output_count <= MAX_ARRAYS:
            raise DataError(f"describe must give 1 to {MAX_ARRAYS} outputs, not {call.output_count}")
        exact = all(None not in each.shape for each in inputs)
        return call, tuple(each.spec(exact=exact) for each in call.outputs[: call.output_count])

    def _failure(self, call: CCall, code: int) -> str:
        reason = call.message.decode(errors="replace")
        return f"{self.func_name} failed with code {code}{': ' * bool(reason)}{reason}"
