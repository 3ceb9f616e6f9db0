"""Operations from shared libraries: the structs of feedline_plugin.h in ctypes, and the transform that calls one."""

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
from feedline.ops.arguments import must_be
from feedline.ops.transform import Transform

# These must agree with feedline_plugin.h, in which dtypes and layouts are indices into the two lists.
_MAGIC = 0x4C444546
_VERSION = 1
_MAX_AXES = 8
_MAX_ARRAYS = 8
_DTYPES = [np.dtype(code) for code in ("?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8")]
_LAYOUTS: list[Layout | None] = [None, "HWC", "CHW"]


class _CArray(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("dtype", c_int32),
        ("layout", c_int32),
        ("rank", c_int64),
        ("shape", c_int64 * _MAX_AXES),
    )

    @classmethod
    def from_spec(cls, spec: Spec) -> "_CArray":
        if spec.dtype not in _DTYPES or len(spec.shape) > _MAX_AXES:
            raise DataError(
                f"a plugin takes bools, integers or floats with up to {_MAX_AXES} axes, not {spec}"
            )
        shape = tuple(-1 if length is None else length for length in spec.shape)
        return cls(None, _DTYPES.index(spec.dtype), _LAYOUTS.index(spec.layout), len(shape), shape)

    def to_spec(self, *, exact: bool) -> Spec:
        """Check and convert what a plugin has described. If `exact`, it must have given every length."""
        if not (
            0 <= self.dtype < len(_DTYPES)
            and 0 <= self.layout < len(_LAYOUTS)
            and 0 <= self.rank <= _MAX_AXES
        ):
            raise DataError(f"describe gave dtype {self.dtype}, layout {self.layout} and rank {self.rank}")
        shape = [length if length >= 0 else None for length in self.shape[: self.rank]]
        if exact and None in shape:
            raise DataError(f"describe gave the shape {self.shape[: self.rank]}, with a negative length")
        return Spec(_DTYPES[self.dtype], shape, _LAYOUTS[self.layout] if self.rank == 3 else None)


class _CCall(ctypes.Structure):
    _fields_ = (
        ("user_args", c_char_p),
        ("seeds", c_void_p),
        ("count", c_int64),
        ("input_count", c_int32),
        ("output_count", c_int32),
        ("inputs", _CArray * _MAX_ARRAYS),
        ("outputs", _CArray * _MAX_ARRAYS),
        ("failed_sample", c_int64),
        ("message", c_char * 256),
    )


_CFunction = ctypes.CFUNCTYPE(c_int, ctypes.POINTER(_CCall))  # ctypes releases the GIL to call one


class _COperation(ctypes.Structure):
    _fields_ = (
        ("magic", c_uint32),
        ("version", c_uint32),
        ("describe", _CFunction),
        ("apply", _CFunction),
        ("random", c_int32),
    )


def _check_c_string(text: str) -> str:
    if b"\0" in text.encode():
        raise ValueError("a C string ends at its first zero")
    return text


def _path_to_str(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


_Text = Annotated[str, AfterValidator(_check_c_string), must_be("a str with no zero character")]
_Name = Annotated[str, Field(min_length=1), AfterValidator(_check_c_string)]


class Plugin(Transform):
    """Run an operation from a shared library, a batch at a time and without the GIL.

    It takes up to 8 columns of bools, integers or floats, each with up to 8 axes.

    Args:
        lib_path: The path of the library, which is loaded at first use. Build it against `feedline_plugin.h`, which
            lies in feedline's package folder.
        func_name: The name that `FEEDLINE_OPERATION` gave the operation.
        user_args: Text that is handed to the operation as it is. None is passed as an empty string.

    Notes:
        `feedline_plugin.h`, in the package's folder, describes the interface. Several threads may be in a plugin at
        once, and a crash in it ends the process.
    """

    lib_path: Annotated[_Name, BeforeValidator(_path_to_str), must_be("the path of a shared library")]
    func_name: Annotated[_Name, must_be("the name of an operation in the library")]
    user_args: _Text | None = None

    several_inputs = True
    _runs_user_code = True

    @functools.cached_property
    def library(self) -> Path:
        """The library's absolute path, fixed at first use so that a change of the working folder cannot move it."""
        return Path(self.lib_path).expanduser().absolute()

    @property
    def random(self) -> bool:
        return bool(self._operation.random)

    @property
    def _operation(self) -> _COperation:
        return _load_operation(self.library, self.func_name)

    def spec(self, spec: Any) -> tuple[Spec, ...]:
        return self._prepare_call(spec)[1]

    def draw(self, draws: Draws, spec: Any) -> Array:
        return draws.streams

    def apply(self, batch: Any, drawn: Array | None, spec: Any) -> tuple[Array, ...]:
        call, output_specs = self._prepare_call(spec)
        call.count = count = len(batch[0])
        call.failed_sample = -1
        call.seeds = None if drawn is None else drawn.ctypes.data
        inputs = [np.require(array, requirements=("C", "A")) for array in batch]
        outputs = [np.zeros((count, *known_shape(output)), output.dtype) for output in output_specs]
        for structs, arrays in ((call.inputs, inputs), (call.outputs, outputs)):
            for struct, array in zip(structs, arrays, strict=False):
                struct.data = array.ctypes.data
        if code := self._operation.apply(call):
            raise DataError(self._format_failure(call, code), row=call.failed_sample)
        return tuple(outputs)

    def _prepare_call(self, inputs: tuple[Spec, ...]) -> tuple[_CCall, tuple[Spec, ...]]:
        """Return a call on these inputs, with no data yet, and the specs that the plugin gives for its outputs."""
        if len(inputs) > _MAX_ARRAYS:
            raise DataError(f"a plugin takes up to {_MAX_ARRAYS} inputs, not {len(inputs)}")
        arrays = tuple(map(_CArray.from_spec, inputs))
        call = _CCall((self.user_args or "").encode(), None, 0, len(inputs), len(inputs), arrays, arrays)
        if self._operation.describe and (code := self._operation.describe(call)):
            raise DataError(f"{self._format_failure(call, code)} (given {' and '.join(map(str, inputs))})")
        if not 1 <= call.output_count <= _MAX_ARRAYS:
            raise DataError(f"describe must give 1 to {_MAX_ARRAYS} outputs, not {call.output_count}")
        exact = all(None not in spec.shape for spec in inputs)
        return call, tuple(output.to_spec(exact=exact) for output in call.outputs[: call.output_count])

    def _format_failure(self, call: _CCall, code: int) -> str:
        failure = f"{self.func_name} failed with code {code}"
        return f"{failure}: {call.message.decode(errors='replace')}" if call.message else failure


@functools.cache
def _load_operation(path: Path, name: str) -> _COperation:
    """Load an operation from a library. Its symbol is a struct, which is checked before any of it is called."""
    if not path.is_file():
        raise FileNotFoundError(f"Looked for the plugin's library at {path}, which is not a file")
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise DataError(f"{path} cannot be loaded as a shared library: {error}") from None
    advice = f"Define it with FEEDLINE_OPERATION({name}, ...) from feedline_plugin.h"
    try:
        operation = _COperation.in_dll(library, name)
    except ValueError:
        raise DataError(f"{path} has no symbol {name!r}. {advice}") from None
    if operation.magic != _MAGIC:
        raise DataError(f"The symbol {name!r} of {path} is not a feedline operation. {advice}")
    if operation.version != _VERSION:
        raise DataError(
            f"{name!r} of {path} was built for version {operation.version} of the plugin interface, but this "
            f"is version {_VERSION}. Build it again, against this feedline's feedline_plugin.h"
        )
    if not operation.apply:
        raise DataError(f"{name!r} of {path} has no apply function. {advice}")
    return operation
