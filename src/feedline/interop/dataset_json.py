"""Reading datasets from JSON: `{"source": {"from": function, ...}, "steps": [{"step": method, ...}]}`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar, get_args

from feedline.core import checks
from feedline.core.errors import suggest_name
from feedline.engine.dataset import Dataset
from feedline.engine.serialize import check_step_count
from feedline.interop import mindspore_datasets, mindspore_ops
from feedline.interop.json import (
    decode_arguments,
    error_at,
    expect,
    locate_errors,
    omit_keys,
    parse_document,
    refuse_unknown_keys,
    require_key,
    strip_header,
)
from feedline.interop.transform_json import TransformReader, check_keywords, is_dataset
from feedline.ops.serialize import JsonError, check_size
from feedline.ops.targets import Target
from feedline.sources.open import READERS
from feedline.sources.paths import require_path

Choice = TypeVar("Choice")

METHOD_KEYS = {
    "cache": ("folder", "max_bytes"),
    "concat": ("other",),
    "folds": ("k", "seed", "stratify", "groups", "fold", "part"),
    "keep": ("columns",),
    "map": ("operations", "input_columns", "output_columns"),
    "object_crops": ("scale",),
    "rename": ("names",),
    "select": ("indices",),
    "split": ("fractions", "seed", "stratify", "groups", "part"),
    "tiles": ("size", "overlap"),
    "with_classes": ("classes",),
    "with_columns": ("arrays",),
    "with_targets": ("targets",),
}
"""The methods of `Dataset` that a document may call, and the keys of each."""


class NoSourceError(JsonError):
    """The document has only steps, and there is no dataset to apply them to."""


def from_json(text: str | bytes, *, allow_plugins: bool = False) -> Dataset:
    """Load a dataset that `Dataset.to_json` saved, or that MindSpore's `serialize` did.

    Args:
        text: The JSON itself, and not the name of a file. Relative paths in it start from the working folder.
        allow_plugins: Let the text name a `Plugin`, and so run the code of a library of its choosing.
    """
    return _apply_document(None, parse_document(text), checks.require_bool("allow_plugins", allow_plugins))


def apply_file(dataset: Dataset | None, path: Path, *, allow_plugins: bool = False) -> Dataset:
    """Apply the steps in a file to a dataset, as `--pipeline FILE` does.

    The file holds a transform, a list of them, or a dataset, whose own source is opened only if `dataset` is None.
    """
    file = require_path(path, "a pipeline file")
    try:
        check_size(file.stat().st_size)
        return _apply_document(dataset, parse_document(file.read_bytes()), allow_plugins)
    except JsonError as error:
        raise type(error)(f"{path}: {error}") from error.__cause__


def _apply_document(dataset: Dataset | None, tree: Any, allow_plugins: bool) -> Dataset:
    reader = TransformReader(allow_plugins)
    if mindspore_ops.is_pipeline(tree):
        return mindspore_datasets.read_pipeline(dataset, tree, reader.read_step)
    if is_dataset(tree):
        return _read_dataset(dataset, tree, "", reader)
    operation = reader.read_document(tree)
    if dataset is None:
        raise NoSourceError(
            "The JSON holds a transform, not a dataset. Load it with T.from_json, or give data to apply it to"
        )
    with locate_errors(""):
        return dataset.map(operation)


def _read_dataset(dataset: Dataset | None, node: object, location: str, reader: TransformReader) -> Dataset:
    body = strip_header(node, location)
    refuse_unknown_keys(body, ("feedline", "source", "steps"), "a dataset", location)
    steps = expect(list, body.get("steps", []), f"{location}.steps")
    with locate_errors(location):
        check_step_count(len(steps))
    if dataset is None:
        if "source" not in body and not location:
            raise NoSourceError('The JSON has no "source". Add one, or give data to apply its steps to')
        dataset = _open_source(require_key(dict, body, "source", location), f"{location}.source")
    for index, step in enumerate(steps):
        with locate_errors(step_location := f"{location}.steps[{index}]"):
            dataset = _call_method(dataset, step, step_location, reader)
    return dataset


def _open_source(node: dict[str, Any], location: str) -> Dataset:
    name = require_key(str, node, "from", location)
    if name not in READERS:
        raise error_at(location, f"there is no source {name!r:.80}. {suggest_name(name[:80], READERS)}")
    arguments = omit_keys(node, "from")
    check_keywords(READERS[name], arguments, name, location)
    with locate_errors(location):
        return READERS[name](**decode_arguments(arguments, location))


def _call_method(dataset: Dataset, node: Any, location: str, reader: TransformReader) -> Dataset:
    method = require_key(str, node, "step", location)
    if method not in METHOD_KEYS:
        raise ValueError(f"a dataset has no step {method!r:.80}. {suggest_name(method[:80], METHOD_KEYS)}")
    arguments = omit_keys(node, "step")
    refuse_unknown_keys(arguments, METHOD_KEYS[method], method, location)
    match method:
        case "concat":
            other = require_key(dict, arguments, "other", location)
            return dataset.concat(_read_dataset(None, other, f"{location}.other", reader))
        case "map":
            return dataset.map(**decode_arguments(arguments, location, reader.read_step))
        case "rename":
            return dataset.rename(require_key(dict, arguments, "names", location))
        case "split":
            parts = dataset.split(**decode_arguments(omit_keys(arguments, "part"), location))
            return _choose(parts, arguments, "part", location)
        case "folds":
            folds = dataset.folds(**decode_arguments(omit_keys(arguments, "fold", "part"), location))
            return _choose(_choose(folds, arguments, "fold", location), arguments, "part", location)
        case "with_columns":
            arrays = require_key(dict, arguments, "arrays", location)
            return dataset.with_columns(**decode_arguments(arrays, f"{location}.arrays"))
        case "with_targets":
            saved = require_key(dict, arguments, "targets", location)
            targets = {name: _read_target(saved[name], f"{location}.targets.{name}") for name in saved}
            return dataset.with_targets(**targets)
    result: Dataset = getattr(dataset, method)(**decode_arguments(arguments, location))
    return result


def _choose(choices: Sequence[Choice], arguments: dict[str, Any], key: str, location: str) -> Choice:
    if not 0 <= (number := require_key(int, arguments, key, location)) < len(choices):
        raise ValueError(f"{key} must be from 0 to {len(choices) - 1}, not {number}")
    return choices[number]


def _read_target(node: Any, location: str) -> Target:
    classes = {cls.__name__: cls for cls in get_args(Target)}
    if (kind := require_key(str, node, "kind", location)) not in classes:
        raise error_at(location, f"there is no target {kind!r:.80}. {suggest_name(kind[:80], classes)}")
    target: Target = classes[kind](**decode_arguments(omit_keys(node, "kind"), location))
    return target
