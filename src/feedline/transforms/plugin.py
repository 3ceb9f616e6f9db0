"""Operations from shared libraries."""

import functools
import os
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field

from feedline.batch.draws import Draws
from feedline.core.errors import DataError
from feedline.core.spec import Array, Spec, known_shape
from feedline.transforms.arguments import meaning
from feedline.transforms.base import Transform
from feedline.transforms.names import built_in
from feedline.transforms.plugin_abi import MOST_ARRAYS, CArray, CCall, COperation, loaded


def _c_string(text: str) -> str:
    if b"\0" in text.encode():
        raise ValueError("a C string ends at its first zero")
    return text


def _path_as_text(given: object) -> object:
    return os.fspath(given) if isinstance(given, os.PathLike) else given


_Text = Annotated[str, AfterValidator(_c_string), meaning("a str with no zero character")]
_Name = Annotated[str, Field(min_length=1), AfterValidator(_c_string)]


@built_in
class Plugin(Transform):
    """Run the operation `func_name` of a shared library, a batch at a time and without the GIL.

    The library is built against `feedline_plugin.h`, which lies in this package, and is loaded at first use.
    `user_args` is handed to it as it is.
    """

    lib_path: Annotated[_Name, BeforeValidator(_path_as_text), meaning("the path of a shared library")]
    func_name: Annotated[_Name, meaning("the name of an operation in the library")]
    user_args: _Text | None = None

    _several_inputs = True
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
        if len(inputs) > MOST_ARRAYS:
            raise DataError(f"a plugin takes up to {MOST_ARRAYS} inputs, not {len(inputs)}")
        arrays = tuple(map(CArray.of, inputs))
        call = CCall((self.user_args or "").encode(), None, 0, len(inputs), len(inputs), arrays, arrays)
        if self._operation.describe and (code := self._operation.describe(call)):
            raise DataError(f"{self._failure(call, code)} (given {' and '.join(map(str, inputs))})")
        if not 1 <= call.output_count <= MOST_ARRAYS:
            raise DataError(f"describe must give 1 to {MOST_ARRAYS} outputs, not {call.output_count}")
        exact = all(None not in each.shape for each in inputs)
        return call, tuple(each.spec(exact=exact) for each in call.outputs[: call.output_count])

    def _failure(self, call: CCall, code: int) -> str:
        reason = call.message.decode(errors="replace")
        return f"{self.func_name} failed with code {code}{': ' * bool(reason)}{reason}"
