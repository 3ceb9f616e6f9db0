"""Reading the JSON that `ops/serialize.py` writes, with errors that say where in the document a problem is.

A `location` is the way from the top of the document to a node, such as ".steps[0].operations".
"""

import json
import re
import reprlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

from feedline.core.errors import suggest_name
from feedline.core.spec import Array
from feedline.ops.serialize import DTYPE_PATTERN, TOO_DEEP, VERSION, JsonError, check_depth, check_size

T = TypeVar("T")

_TYPE_NAMES = {
    dict: "an object",
    list: "a list",
    str: "a string",
    int: "a whole number",
    bool: "true or false",
}
_TAGS = ("$array", "$bytes", "$dict", "$float", "$slice")
_ITEM_TYPES: dict[str, set[type]] = {
    "b": {bool},
    "i": {int},
    "u": {int},
    "f": {int, float, str},
    "U": {str},
    "S": {str},
}
"""What the items of an array may be, by the kind of its dtype."""
_MAX_TEXT_BYTES = 1 << 30  # NumPy pads every string to the longest


def parse_document(text: str | bytes) -> Any:
    """Parse JSON, within the limits of size and depth. A key that appears twice is an error."""
    if not isinstance(text, str | bytes):
        raise TypeError(f"from_json takes text, not {text!r:.80}. For a file, pass Path(name).read_bytes()")
    check_size(len(text))
    try:
        without_bom = text.removeprefix("\ufeff") if isinstance(text, str) else text
        tree = json.loads(without_bom, object_pairs_hook=_make_object)
    except RecursionError:
        raise JsonError(TOO_DEEP) from None
    except ValueError as error:
        is_file_name = isinstance(text, str) and text.endswith(".json")
        hint = ". Pass the file's text, not its name" if is_file_name else ""
        raise JsonError(f"The text is not valid JSON: {error}{hint}") from None
    check_depth(tree)
    return tree


def _make_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    node = dict(pairs)
    if len(node) < len(pairs):
        repeated = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise ValueError(f"the key {repeated!r:.80} appears twice in {reprlib.repr(node)}")
    return node


def strip_header(node: object, location: str) -> dict[str, Any]:
    """Check an object's format version, and return its other keys. With none, as when pasted alone, it is version 1."""
    body = dict(expect(dict, node, location))
    body.pop("$schema", None)
    version = body.pop("feedline", 1)
    if type(version) is not int or version != VERSION:
        advice = "Upgrade feedline" if type(version) is int and version > VERSION else "Correct it"
        raise error_at(location, f'"feedline" gives format version {version!r:.20}, not {VERSION}. {advice}')
    return body


def error_at(location: str, problem: object) -> JsonError:
    return JsonError(f"At {location.removeprefix('.') or 'the top'} of the JSON: {problem}")


@contextmanager
def locate_errors(location: str) -> Iterator[None]:
    """Add the location to whatever error a constructor, source or method raises about its arguments."""
    try:
        yield
    except JsonError:
        raise
    except (TypeError, ValueError, IndexError, OverflowError) as error:
        raise error_at(location, error) from error


def expect(expected_type: type[T], value: object, location: str) -> T:
    """Return the value, which must be of exactly this type."""
    if type(value) is not expected_type:
        raise error_at(location, f"expected {_TYPE_NAMES[expected_type]}, not {reprlib.repr(value)}")
    return value


def require_key(expected_type: type[T], node: object, key: str, location: str) -> T:
    """Return `node[key]`, which must be there and be of exactly this type."""
    node = expect(dict, node, location)
    if key not in node:
        raise error_at(location, f"the key {key!r} is missing, among {reprlib.repr(list(node))}")
    return expect(expected_type, node[key], f"{location}.{key}")


def refuse_unknown_keys(keys: Collection[str], known: Collection[str], owner: str, location: str) -> None:
    for key in keys:
        if key not in known:
            raise error_at(location, f"{owner} has no key {key!r:.80}. {suggest_name(key[:80], known)}")


def decode_arguments(
    node: dict[str, Any], location: str, read_step: Callable[[Any, str], Any] | None = None
) -> dict[str, Any]:
    """Undo `encode_arguments`. An object with no tag is passed to `read_step`, and is an error without that."""
    return {key: _decode_value(value, f"{location}.{key}", read_step) for key, value in node.items()}


def _decode_value(node: Any, location: str, read_step: Callable[[Any, str], Any] | None) -> Any:
    if isinstance(node, list):
        if {dict, list}.isdisjoint(map(type, node)):
            return node
        return [_decode_value(item, f"{location}[{index}]", read_step) for index, item in enumerate(node)]
    if not isinstance(node, dict):
        return node
    tag = next((key for key in node if key.startswith("$") and key != "$schema"), None)
    if tag is None:
        if read_step is None:
            raise error_at(location, 'expected a plain value here. A mapping is written {"$dict": {...}}')
        return read_step(node, location)
    refuse_unknown_keys([tag], _TAGS, "a special value", location)
    refuse_unknown_keys(node, [tag, "dtype", "shape"] if tag == "$array" else [tag], tag, location)
    with locate_errors(location):
        match tag:
            case "$array":
                return decode_array(node[tag], require_key(str, node, "dtype", location), node.get("shape"))
            case "$bytes":
                return bytes.fromhex(require_key(str, node, tag, location))
            case "$float":
                return float(require_key(str, node, tag, location))
            case "$slice":
                return slice(*require_key(list, node, tag, location))
            case _:
                return decode_arguments(expect(dict, node[tag], location), location, read_step)


def decode_array(data: Any, dtype_name: str, shape: Any) -> Array:
    """Convert nested lists to an array. Raise where a value would be rounded to an integer, wrapped or cut short."""
    if not re.fullmatch(DTYPE_PATTERN, dtype_name):
        raise ValueError(f'{dtype_name!r:.40} is not a dtype such as "int32", "float32", "str" or "bytes"')
    dtype, cells = np.dtype(dtype_name), np.array(data, object)
    items = cells.ravel().tolist()
    if not _ITEM_TYPES[dtype.kind].issuperset(map(type, items)):
        raise ValueError(f"the array must have rows of equal length, holding only {dtype_name} values")
    if dtype.kind in "SU":
        items = [*map(bytes.fromhex, items)] if dtype.kind == "S" else items
        longest = max(map(len, items), default=0) * np.dtype((dtype.kind, 1)).itemsize
        if 0 < dtype.itemsize < longest or len(items) * max(longest, dtype.itemsize) > _MAX_TEXT_BYTES:
            raise ValueError(f"the strings do not fit {dtype_name}, or would take over 1 GiB as an array")
    with np.errstate(over="ignore"):
        return np.array(items, dtype).reshape(cells.shape if shape is None else shape)


def omit_keys(node: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in node.items() if key not in keys}
