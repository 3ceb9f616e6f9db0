"""Pickles of plain data and NumPy arrays, read without running anything.

`pickle.Unpickler` can limit the names that a file uses, but it trusts the file's lengths and memo indices,
hashes whatever is offered as a key, and copies every array. So the instructions are followed here: each
allowed name stands for a function of ours, and an array is a view of the file's own bytes.
"""

import codecs
import re
import struct
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from feedline.core.errors import DataError
from feedline.core.spec import Array
from feedline.io.mapping import Bytes, map_anonymous

# Time and memory go by instructions, so these are rationed by the size of the file.
# A CIFAR record earns 24 and takes 3, or up to 22 with NumPy scalars and bytes under protocol 2.
_FREE_INSTRUCTIONS = 10_000
_BYTES_PER_INSTRUCTION = 128
_MAX_COPIED_BYTES = 4096  # longer strings stay where they lie
_PLAIN_DTYPE = re.compile(r"[biuf][1248]|[SU]\d{1,3}")


def is_pickle(content: Bytes) -> bool:
    """Whether it starts as pickles of protocols 2 to 5 do."""
    return b"\x80\x02" <= content[:2] <= b"\x80\x05"


def loads(content: Bytes) -> Any:
    """Return the value in a pickle. Python 2's strings are `bytes`, and long byte strings are `memoryview`s."""
    if not is_pickle(content):
        raise DataError("it is not a pickle of protocol 2 to 5")
    if content[-1:] != b".":
        raise DataError("the pickle is truncated. Download or copy it again")
    try:
        return _Machine(content).run()
    except DataError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
        raise DataError("the pickle is damaged. Download or copy it again") from error


def as_text(value: object) -> str:
    """Return a string as `str`, whichever Python wrote it."""
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if not isinstance(value, str):
        raise DataError(f"the pickle has a value of type {type(value).__name__} where text should be")
    return value


@dataclass(frozen=True)
class _LongText:
    """Text left undecoded: it is how Python 3 writes an array's bytes under protocol 2."""

    utf8: memoryview


@dataclass
class _Unbuilt:
    """A dtype or array that waits for its state. The memo may hold it already, so it keeps the result."""

    build: Callable[..., Any]
    built: Any = None


def _make_dtype(_machine: "_Machine", code: object, *_: object) -> _Unbuilt:
    name = as_text(code)
    if not _PLAIN_DTYPE.fullmatch(name):
        kind = "Python objects" if name.startswith("O") else f"dtype {name[:20]!r}"
        raise DataError(f"the pickle holds an array of {kind}, which is not allowed. Save plain numbers")
    return _Unbuilt(lambda _version, byte_order, *_: np.dtype(name).newbyteorder(as_text(byte_order)))  # type: ignore[arg-type]


def _make_array(content: Any, dtype: object, shape: Any, order: object = "C", axes: Any = None) -> Array:
    if not isinstance(dtype, np.dtype):
        raise TypeError("an array has no dtype")
    # A view cannot be larger than its bytes, whatever the shape claims.
    array = np.frombuffer(content, dtype).reshape(shape, order="F" if order == "F" else "C")
    return array if axes is None else array.transpose(axes)


def _reconstruct(*_: object) -> _Unbuilt:
    return _Unbuilt(
        lambda _version, shape, dtype, fortran, content: _make_array(
            content, dtype, shape, "F" if fortran else "C"
        )
    )


def _make_scalar(machine: "_Machine", dtype: object, content: Any) -> Any:
    machine.spend_on_copy(len(content))
    return _make_array(content, dtype, ()).item()


def _encode(machine: "_Machine", text: str | _LongText, encoding: object) -> bytes | memoryview:
    """Stand in for `_codecs.encode`, by which protocol 2 turns text back into bytes."""
    if encoding != "latin1":
        raise DataError("the pickle calls _codecs.encode with an encoding other than latin1")
    if isinstance(text, str):
        machine.spend_on_copy(len(text))
        return text.encode("latin1")
    machine.encoding_budget -= len(text.utf8)
    if machine.encoding_budget < 0:
        raise DataError("the pickle encodes the same text again and again")
    out, step = map_anonymous(len(text.utf8)), 1 << 16
    pieces = (text.utf8[start : start + step].tobytes() for start in range(0, len(text.utf8), step))
    for piece in codecs.iterdecode(pieces, "utf-8"):
        out.write(piece.encode("latin1"))
    return memoryview(out)[: out.tell()]


_ALLOWED: dict[str, Callable[..., Any] | None] = {
    "numpy.ndarray": None,  # only ever an argument
    "numpy.dtype": _make_dtype,
    "numpy.core.multiarray._reconstruct": _reconstruct,
    "numpy._core.multiarray._reconstruct": _reconstruct,
    "numpy.core.multiarray.scalar": _make_scalar,
    "numpy._core.multiarray.scalar": _make_scalar,
    "numpy.core.numeric._frombuffer": lambda _, *arguments: _make_array(*arguments),
    "numpy._core.numeric._frombuffer": lambda _, *arguments: _make_array(*arguments),
    "_codecs.encode": _encode,
    "__builtin__.bytes": lambda _: b"",  # protocol 2's empty bytes; it takes no size
    "builtins.bytes": lambda _: b"",
}


class _Machine:
    """Pickle's stack machine. `pickletools` documents the instructions."""

    def __init__(self, content: Bytes) -> None:
        self.content = content
        self.view = memoryview(content)
        self.position = 0
        self.budget = _FREE_INSTRUCTIONS + len(content) // _BYTES_PER_INSTRUCTION
        self.encoding_budget = len(content)
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: dict[int, Any] = {}

    def run(self) -> Any:
        while (code := self.read(1).tobytes()) != b".":
            self.spend(1)
            if code in _VALUES:
                self.stack.append(_VALUES[code](self))
            elif code in _ACTIONS:
                _ACTIONS[code](self)
            else:
                raise DataError(
                    f"the pickle is damaged, or holds more than dicts, lists, text, numbers and arrays "
                    f"(instruction {code!r} at byte {self.position - 1:,})"
                )
        return self.stack.pop()

    def spend(self, instructions: int) -> None:
        self.budget -= instructions
        if self.budget < 0:
            raise DataError("the pickle holds too many objects for its size. Save bulk data as arrays")

    def spend_on_copy(self, size: int) -> None:
        self.spend(size // 32)

    def read(self, size: int) -> memoryview:
        start, self.position = self.position, self.position + size
        if self.position > len(self.view):
            raise DataError("the pickle is truncated. Download or copy it again")
        return self.view[start : self.position]

    def read_uint(self, width: int) -> int:
        return int.from_bytes(self.read(width), "little")

    def read_int(self, width: int) -> int:
        return int.from_bytes(self.read(width), "little", signed=True)

    def read_line(self) -> str:
        end = self.content.find(b"\n", self.position, self.position + 200)
        if end < 0:
            raise ValueError("a name has no end")
        return str(self.read(end + 1 - self.position)[:-1], "utf-8")

    def read_bytes(self, width: int) -> bytes | memoryview:
        view = self.read(self.read_uint(width))
        return view if len(view) > _MAX_COPIED_BYTES else view.tobytes()

    def read_text(self, width: int) -> str | _LongText:
        view = self.read(self.read_uint(width))
        if len(view) > _MAX_COPIED_BYTES:
            return _LongText(view)
        self.spend_on_copy(len(view))
        return str(view, "utf-8", "surrogatepass")

    def pop(self, count: int | None = None) -> list[Any]:
        """Remove and return the top `count` values, or those above the last mark."""
        start = self.marks.pop() if count is None else len(self.stack) - count
        if start < 0:
            raise IndexError("the stack is too short")
        values, self.stack[start:] = self.stack[start:], []
        return values

    def put(self, key: int) -> None:
        self.memo[key] = self.stack[-1]

    def get(self, key: int) -> Any:
        value = self.memo[key]
        return value.built if isinstance(value, _Unbuilt) else value

    def find_global(self, module: object, name: object) -> Callable[..., Any] | None:
        full_name = f"{as_text(module)}.{as_text(name)}"
        if full_name not in _ALLOWED:
            raise DataError(
                f"the pickle uses {full_name[:100]!r}, which is not allowed, since it could run code. "
                f"Only dicts, lists, text, numbers and plain arrays are read"
            )
        return _ALLOWED[full_name]

    def call(self) -> Any:
        function, arguments = self.pop(2)
        return function(self, *_require_short_tuple(arguments))

    def build(self) -> Any:
        target, state = self.pop(2)
        target.built = target.build(*_require_short_tuple(state))
        return target.built

    def extend(self, count: int | None) -> None:
        values = self.pop(count)
        list.extend(self.stack[-1], values)

    def update(self, count: int | None) -> None:
        values = self.pop(count)
        for key, value in zip(values[::2], values[1::2], strict=True):
            # Hashing a tuple or a long integer can be made to take for ever.
            if not (isinstance(key, str | bytes) or (isinstance(key, int) and abs(key) < 2**32)):
                raise DataError("the pickle has a dict key that is neither short text nor a small integer")
            dict.__setitem__(self.stack[-1], key, value)


def _require_short_tuple(arguments: object) -> tuple[Any, ...]:
    if not isinstance(arguments, tuple) or len(arguments) > 9:
        raise TypeError("expected a short tuple")
    return arguments


# Instructions that push a value.
_VALUES: dict[bytes, Callable[[_Machine], Any]] = {
    b"N": lambda m: None,
    b"\x88": lambda m: True,
    b"\x89": lambda m: False,
    b"K": lambda m: m.read_uint(1),  # BININT1
    b"M": lambda m: m.read_uint(2),  # BININT2
    b"J": lambda m: m.read_int(4),  # BININT
    b"\x8a": lambda m: m.read_int(m.read_uint(1)),  # LONG1
    b"G": lambda m: struct.unpack(">d", m.read(8))[0],  # BINFLOAT
    b"U": lambda m: m.read_bytes(1),  # SHORT_BINSTRING
    b"T": lambda m: m.read_bytes(4),  # BINSTRING
    b"C": lambda m: m.read_bytes(1),  # SHORT_BINBYTES
    b"B": lambda m: m.read_bytes(4),  # BINBYTES
    b"\x8e": lambda m: m.read_bytes(8),  # BINBYTES8
    b"\x96": lambda m: m.read_bytes(8),  # BYTEARRAY8
    b"\x8c": lambda m: m.read_text(1),  # SHORT_BINUNICODE
    b"X": lambda m: m.read_text(4),  # BINUNICODE
    b"\x8d": lambda m: m.read_text(8),  # BINUNICODE8
    b"}": lambda m: {},
    b"]": lambda m: [],
    b")": lambda m: (),
    b"\x85": lambda m: tuple(m.pop(1)),
    b"\x86": lambda m: tuple(m.pop(2)),
    b"\x87": lambda m: tuple(m.pop(3)),
    b"t": lambda m: tuple(m.pop()),
    b"h": lambda m: m.get(m.read_uint(1)),  # BINGET
    b"j": lambda m: m.get(m.read_uint(4)),  # LONG_BINGET
    b"c": lambda m: m.find_global(m.read_line(), m.read_line()),  # GLOBAL
    b"\x93": lambda m: m.find_global(*m.pop(2)),  # STACK_GLOBAL
    b"R": _Machine.call,  # REDUCE
    b"b": _Machine.build,  # BUILD
}
_ACTIONS: dict[bytes, Callable[[_Machine], object]] = {
    b"\x80": lambda m: m.read(1),  # PROTO
    b"\x95": lambda m: m.read(8),  # FRAME
    b"(": lambda m: m.marks.append(len(m.stack)),  # MARK
    b"q": lambda m: m.put(m.read_uint(1)),  # BINPUT
    b"r": lambda m: m.put(m.read_uint(4)),  # LONG_BINPUT
    b"\x94": lambda m: m.put(len(m.memo)),  # MEMOIZE
    b"a": partial(_Machine.extend, count=1),  # APPEND
    b"e": partial(_Machine.extend, count=None),  # APPENDS
    b"s": partial(_Machine.update, count=2),  # SETITEM
    b"u": partial(_Machine.update, count=None),  # SETITEMS
}
