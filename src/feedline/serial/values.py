"""Values that JSON lacks. Each is an object with a key that begins with `$`."""

import enum
import math
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from feedline.core.spec import Array
from feedline.serial.text import at, expect, fault, member, refuse_unknown

TAGS = ("$array", "$bytes", "$dict", "$float", "$slice")
NOT_FINITE = ("nan", "-nan", "inf", "-inf")
DTYPES = r"bool|u?int(8|16|32|64)|float(16|32|64)|str|bytes|[US][0-9]{1,9}"

_PLAIN = {bool, int, str, type(None)}
_ELEMENTS: dict[str, set[type]] = {
    "b": {bool},
    "i": {int},
    "u": {int},
    "f": {int, float, str},
    "U": {str},
    "S": {str},
}
_MOST_TEXT_BYTES = 1 << 30  # NumPy pads every string to the longest


def encoded(value: Any, other: Callable[[Any], Any]) -> Any:
    """The value as JSON holds it. `other` takes what is not a plain value, such as a step."""
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, np.generic):
        value = value.item()
    if type(value) in _PLAIN:
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else {"$float": _word(value)}
    if isinstance(value, list | tuple):
        return [encoded(item, other) for item in value]
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {"$dict": {key: encoded(item, other) for key, item in value.items()}}
    if isinstance(value, bytes):
        return {"$bytes": value.hex()}
    if isinstance(value, slice):
        return {"$slice": encoded([value.start, value.stop, value.step], other)}
    if isinstance(value, np.ndarray):
        return _encoded_array(value)
    return os.fspath(value) if isinstance(value, os.PathLike) else other(value)


def decoded(node: Any, place: str, other: Callable[[Any, str], Any]) -> Any:
    """The inverse of `encoded`. `other` takes each object that has no tag."""
    if isinstance(node, list):
        if {dict, list}.isdisjoint(map(type, node)):
            return node
        return [decoded(item, f"{place}[{index}]", other) for index, item in enumerate(node)]
    if not isinstance(node, dict):
        return node
    tag = next((key for key in node if key.startswith("$") and key != "$schema"), None)
    if tag is None:
        return other(node, place)
    refuse_unknown([tag], TAGS, "a special value", place)
    refuse_unknown(node, [tag, "dtype", "shape"] if tag == "$array" else [tag], tag, place)
    with at(place):
        match tag:
            case "$array":
                return array_of(node[tag], member(str, node, "dtype", place), node.get("shape"))
            case "$bytes":
                return bytes.fromhex(member(str, node, tag, place))
            case "$float":
                return float(member(str, node, tag, place))
            case "$slice":
                return slice(*member(list, node, tag, place))
            case _:
                items = expect(dict, node[tag], place).items()
                return {key: decoded(item, f"{place}.{key}", other) for key, item in items}


def refuse_object(node: object, place: str) -> Any:
    raise fault(place, 'expected a plain value here. A mapping is written {"$dict": {...}}')


def array_of(data: Any, dtype_name: str, shape: Any) -> Array:
    """Nested lists as an array. Nothing is rounded to an integer, wrapped or cut short."""
    if not re.fullmatch(DTYPES, dtype_name):
        raise ValueError(f'{dtype_name!r:.40} is not a dtype such as "int32", "float32", "str" or "bytes"')
    dtype, cells = np.dtype(dtype_name), np.array(data, object)
    items = cells.ravel().tolist()
    if not _ELEMENTS[dtype.kind].issuperset(map(type, items)):
        raise ValueError(f"the array must have rows of equal length, holding only {dtype_name} values")
    if dtype.kind in "SU":
        items = [*map(bytes.fromhex, items)] if dtype.kind == "S" else items
        longest = max(map(len, items), default=0) * np.dtype((dtype.kind, 1)).itemsize
        if 0 < dtype.itemsize < longest or len(items) * max(longest, dtype.itemsize) > _MOST_TEXT_BYTES:
            raise ValueError(f"the strings do not fit {dtype_name}, or would take over 1 GiB as an array")
    with np.errstate(over="ignore"):
        return np.array(items, dtype).reshape(cells.shape if shape is None else shape)


def _encoded_array(array: Array) -> dict[str, Any]:
    name = array.dtype.name
    items = array.ravel().tolist()
    if array.dtype.kind in "SU":
        tight = np.array(items, array.dtype.kind).dtype == array.dtype
        name = {"S": "bytes", "U": "str"}[array.dtype.kind] if tight else array.dtype.str[1:]
    if not re.fullmatch(DTYPES, name):
        raise ValueError(f"An array of {array.dtype} cannot be saved as JSON. Cast it to a plain dtype")
    if array.dtype.kind == "S":
        items = [item.hex() for item in items]
    elif array.dtype.kind == "f":
        items = [item if math.isfinite(item) else _word(item) for item in items]
    node = {"$array": np.array(items, object).reshape(array.shape).tolist(), "dtype": name}
    return node if array.size else node | {"shape": list(array.shape)}


def _word(value: float) -> str:
    return "-" * (math.copysign(1, value) < 0) + str(abs(value))
