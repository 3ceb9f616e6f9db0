"""The text of saved pipelines: its version, limits and layout, and the values that JSON lacks."""

import enum
import json
import math
import os
import re
import reprlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

from feedline.core.errors import DataError, suggest_name
from feedline.core.spec import Array

VERSION = 1
MAX_CHARACTERS = 256 << 20
MAX_LEVELS = 150

_WIDTH = 100
_KINDS = {dict: "an object", list: "a list", str: "a string", int: "a whole number", bool: "true or false"}

Kind = TypeVar("Kind")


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
_MAX_TEXT_BYTES = 1 << 30  # NumPy pads every string to the longest


class JsonError(DataError):
    """A fault in a document. The message already says where."""


def fault(place: str, problem: object) -> JsonError:
    return JsonError(f"At {place.removeprefix('.') or 'the top'} of the JSON: {problem}")


@contextmanager
def at(place: str) -> Iterator[None]:
    """Add the place to whatever a constructor, source or method says about its arguments."""
    try:
        yield
    except JsonError:
        raise
    except (TypeError, ValueError, IndexError, OverflowError) as error:
        raise fault(place, error) from error


def expect(kind: type[Kind], value: object, place: str) -> Kind:
    if type(value) is not kind:
        raise fault(place, f"expected {_KINDS[kind]}, not {reprlib.repr(value)}")
    return value


def member(kind: type[Kind], node: object, key: str, place: str) -> Kind:
    """The value under a key that must be there."""
    node = expect(dict, node, place)
    if key not in node:
        raise fault(place, f"the key {key!r} is missing, among {reprlib.repr(list(node))}")
    return expect(kind, node[key], f"{place}.{key}")


def refuse_unknown(keys: Collection[str], known: Collection[str], owner: str, place: str) -> None:
    for key in keys:
        if key not in known:
            raise fault(place, f"{owner} has no key {key!r:.80}. {suggest_name(key[:80], known)}")


def unversioned(node: object, place: str) -> dict[str, Any]:
    """The object without its heading. One with no version, such as a step pasted alone, is of version 1."""
    rest = dict(expect(dict, node, place))
    rest.pop("$schema", None)
    version = rest.pop("feedline", 1)
    if type(version) is not int or version != VERSION:
        remedy = "Upgrade feedline" if type(version) is int and version > VERSION else "Correct it"
        raise fault(place, f'"feedline" gives format version {version!r:.20}, not {VERSION}. {remedy}')
    return rest


def parsed(text: str | bytes) -> Any:
    if not isinstance(text, str | bytes):
        raise TypeError(f"from_json takes text, not {text!r:.80}. For a file, pass Path(name).read_bytes()")
    check_size(len(text))
    try:
        tree = json.loads(
            text.removeprefix("\ufeff") if isinstance(text, str) else text, object_pairs_hook=_object
        )
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        hint = ". Pass the file's text, not its name" * (isinstance(text, str) and text.endswith(".json"))
        raise JsonError(f"The text is not valid JSON: {error}{hint}") from None
    _check_depth(tree)
    return tree


def written(tree: dict[str, Any]) -> str:
    """The document, with whatever fits on one line kept on one."""
    _check_depth(tree)
    text = laid_out({"feedline": VERSION, **tree})
    check_size(len(text))
    return text


def laid_out(node: Any, indent: str = "") -> str:
    line = json.dumps(node, allow_nan=False)
    inner = indent + "  "
    if len(indent + line) > _WIDTH and isinstance(node, dict):
        rows = [f"{inner}{json.dumps(key)}: {laid_out(value, inner)}" for key, value in node.items()]
    elif len(indent + line) > _WIDTH and isinstance(node, list) and "{" in line:
        rows = [inner + laid_out(item, inner) for item in node]
    else:
        return line
    return "\n".join([line[0], ",\n".join(rows), indent + line[-1]]) if rows else line


def check_size(characters: int) -> None:
    if characters > MAX_CHARACTERS:
        raise JsonError(
            f"The JSON is over the limit of {MAX_CHARACTERS >> 20} MiB. Keep large columns in a data file"
        )


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    node = dict(pairs)
    if len(node) < len(pairs):
        twice = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise ValueError(f"the key {twice!r:.80} appears twice in {reprlib.repr(node)}")
    return node


def _check_depth(tree: object) -> None:
    level = [tree]
    for _ in range(MAX_LEVELS + 1):
        holders = (node.values() if isinstance(node, dict) else node for node in level)
        level = [
            item
            for items in holders
            if isinstance(items, Collection)
            for item in items
            if type(item) in (dict, list)
        ]
    if level:
        raise _too_deep()


def _too_deep() -> JsonError:
    return JsonError(f"The JSON nests over the limit of {MAX_LEVELS} levels. Use flatter lists")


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
        if 0 < dtype.itemsize < longest or len(items) * max(longest, dtype.itemsize) > _MAX_TEXT_BYTES:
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
