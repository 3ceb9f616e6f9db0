"""The text of saved pipelines: its version, limits and layout, and errors that name a place in it."""

import json
import reprlib
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from feedline.core.errors import DataError, suggestion

VERSION = 1
MOST_CHARACTERS = 256 << 20
MOST_LEVELS = 150

_WIDTH = 100
_KINDS = {dict: "an object", list: "a list", str: "a string", int: "a whole number", bool: "true or false"}

Kind = TypeVar("Kind")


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
            raise fault(place, f"{owner} has no key {key!r:.80}. {suggestion(key[:80], known)}")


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
    if characters > MOST_CHARACTERS:
        raise JsonError(
            f"The JSON is over the limit of {MOST_CHARACTERS >> 20} MiB. Keep large columns in a data file"
        )


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    node = dict(pairs)
    if len(node) < len(pairs):
        twice = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise ValueError(f"the key {twice!r:.80} appears twice in {reprlib.repr(node)}")
    return node


def _check_depth(tree: object) -> None:
    level = [tree]
    for _ in range(MOST_LEVELS + 1):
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
    return JsonError(f"The JSON nests over the limit of {MOST_LEVELS} levels. Use flatter lists")
