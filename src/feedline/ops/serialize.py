"""Writing pipelines as JSON: the format's version, limits and layout, and the values that JSON lacks.

`interop/json.py` reads them back.
"""

import enum
import json
import math
import os
import re
import reprlib
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from feedline.core.errors import DataError
from feedline.core.spec import Array
from feedline.ops.value import find_registered_name, is_built_in

VERSION = 1
MAX_CHARACTERS = 256 << 20
MAX_LEVELS = 150
RESERVED_KEYS = ("feedline", "op", "registered", "not_random", "gives_layout")
"""The keys of a saved transform that are not its arguments."""
DTYPE_PATTERN = r"bool|u?int(8|16|32|64)|float(16|32|64)|str|bytes|[US][0-9]{1,9}"
TOO_DEEP = f"The JSON nests over the limit of {MAX_LEVELS} levels. Use flatter lists"

_LINE_WIDTH = 100
_JSON_SCALARS = {bool, int, str, type(None)}


class JsonError(DataError):
    """A problem in a JSON document. The message already says where."""


def dump_document(tree: dict[str, Any]) -> str:
    """Return the text of a document, headed by the format's version."""
    check_depth(tree)
    text = format_json({"feedline": VERSION, **tree})
    check_size(len(text))
    return text


def format_json(node: Any, indent: str = "") -> str:
    """Return indented JSON, in which whatever fits on one line stays on one."""
    line = json.dumps(node, allow_nan=False)
    inner = indent + "  "
    if len(indent + line) > _LINE_WIDTH and isinstance(node, dict):
        rows = [f"{inner}{json.dumps(key)}: {format_json(value, inner)}" for key, value in node.items()]
    elif len(indent + line) > _LINE_WIDTH and isinstance(node, list) and "{" in line:
        rows = [inner + format_json(item, inner) for item in node]
    else:
        return line
    return "\n".join([line[0], ",\n".join(rows), indent + line[-1]]) if rows else line


def check_size(characters: int) -> None:
    if characters > MAX_CHARACTERS:
        raise JsonError(
            f"The JSON is over the limit of {MAX_CHARACTERS >> 20} MiB. Keep large columns in a data file"
        )


def check_depth(tree: object) -> None:
    level = [tree]
    for _ in range(MAX_LEVELS + 1):
        contents = (node.values() if isinstance(node, dict) else node for node in level)
        level = [
            item
            for items in contents
            if isinstance(items, Collection)
            for item in items
            if type(item) in (dict, list)
        ]
    if level:
        raise JsonError(TOO_DEEP)


def encode_step(step: object, factory: object, arguments: Mapping[str, Any], **flags: Any) -> dict[str, Any]:
    """Return `{"op": name, **flags, **arguments}` for a step that the class or function `factory` stands for."""
    name = find_registered_name(factory)
    if name is None:
        raise ValueError(
            f"{step!r} cannot be saved, because it has no registered name. Put @T.register above its "
            'function, Transform class or dataclass. Any other callable takes T.register("name")(step)'
        )
    if clashes := [key for key in arguments if key in RESERVED_KEYS]:
        raise ValueError(f"{name} cannot be saved, because the format uses the key {clashes[0]!r}. Rename it")
    registered = {} if is_built_in(factory) else {"registered": True}
    return {"op": name, **registered, **flags, **encode_arguments(arguments)}


def encode_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {name: encode_value(value) for name, value in arguments.items()}


def encode_value(value: Any) -> Any:
    """Return a value as JSON holds it. The types that JSON lacks become objects with a tag, such as `$array`."""
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, np.generic):
        value = value.item()
    if type(value) in _JSON_SCALARS:
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else {"$float": _spell_non_finite(value)}
    if isinstance(value, list | tuple):
        return [encode_value(item) for item in value]
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {"$dict": encode_arguments(value)}
    if isinstance(value, bytes):
        return {"$bytes": value.hex()}
    if isinstance(value, slice):
        return {"$slice": encode_value([value.start, value.stop, value.step])}
    if isinstance(value, np.ndarray):
        return _encode_array(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(type(value), "_to_json_tree"):  # a transform
        return value._to_json_tree()
    raise ValueError(f"{reprlib.repr(value)} cannot be saved as JSON. Use numbers, text, lists or arrays")


def _encode_array(array: Array) -> dict[str, Any]:
    name = array.dtype.name
    items = array.ravel().tolist()
    if array.dtype.kind in "SU":
        is_narrowest = np.array(items, array.dtype.kind).dtype == array.dtype
        name = {"S": "bytes", "U": "str"}[array.dtype.kind] if is_narrowest else array.dtype.str[1:]
    if not re.fullmatch(DTYPE_PATTERN, name):
        raise ValueError(f"An array of {array.dtype} cannot be saved as JSON. Cast it to a plain dtype")
    if array.dtype.kind == "S":
        items = [item.hex() for item in items]
    elif array.dtype.kind == "f":
        items = [item if math.isfinite(item) else _spell_non_finite(item) for item in items]
    node = {"$array": np.array(items, object).reshape(array.shape).tolist(), "dtype": name}
    return node if array.size else node | {"shape": list(array.shape)}


def _spell_non_finite(value: float) -> str:
    """Return "inf" or "nan" with its sign, which `str` drops from a NaN."""
    sign = "-" if math.copysign(1, value) < 0 else ""
    return sign + str(abs(value))
