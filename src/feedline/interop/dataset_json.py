"""Datasets as JSON: `{feedline: 1, source: {from: name, ...}, steps: [{step: method, ...}]}`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_args

from feedline.core import checks
from feedline.core.errors import holds_secret, is_url, redacted, suggest_name
from feedline.engine.dataset import Dataset
from feedline.engine.identity import Call
from feedline.interop import mindspore_datasets, mindspore_ops, transform_json
from feedline.interop.json import (
    JsonError,
    at,
    check_size,
    decoded,
    encoded,
    expect,
    fault,
    member,
    parsed,
    refuse_object,
    refuse_unknown,
    unversioned,
    written,
)
from feedline.interop.transform_json import Parser, check_keys, is_dataset
from feedline.ops.targets import Target
from feedline.ops.value import arguments_of
from feedline.sources.open import FUNCTIONS
from feedline.sources.paths import require_path

MAX_STEPS = 2000


def check_count(steps: int) -> None:
    if steps > MAX_STEPS:
        raise ValueError(f"The dataset has {steps:,} steps, over JSON's limit of {MAX_STEPS:,}. Join some")


def to_json(dataset: Dataset) -> str:
    return written(_tree_of(dataset))


def _tree_of(dataset: Dataset) -> dict[str, Any]:
    source, *steps = dataset._calls
    if source.name == "from_huggingface":
        raise ValueError(
            "A dataset from fl.from_huggingface cannot be saved as JSON. "
            "Write its rows with save_to_disk, and read that folder with fl.open"
        )
    if source.name not in FUNCTIONS:
        raise ValueError(
            f"A dataset from fl.{source.name} cannot be saved as JSON, because its rows are not in files. "
            "Save its steps with T.Compose(steps).to_json(), or its rows with fl.write_mindrecord"
        )
    paths = [
        path
        for given in source.arguments.values()
        for path in (given if isinstance(given, list) else [given])
    ]
    if secret := next((path for path in paths if is_url(path) and holds_secret(path)), None):
        raise ValueError(
            f"The URL {redacted(secret)} has a password or a signature, which must not be saved as JSON. Open it with "
            "credentials from the environment, or save only its steps with T.Compose(steps).to_json()"
        )
    check_count(len(steps))
    return {
        "source": {"from": source.name, **_encoded(source.arguments)},
        "steps": [{"step": call.name, **_arguments(call)} for call in steps],
    }


def _arguments(call: Call) -> dict[str, Any]:
    match call.name:
        case "select":
            return {"indices": call.arguments["indices"].tolist()}
        case "rename":
            return dict(call.arguments)
        case "with_columns":
            return {"arrays": _encoded(call.arguments)}
        case "with_targets":
            kinds = call.arguments.items()
            return {
                "targets": {
                    name: {"kind": type(each).__name__, **_encoded(arguments_of(each))}
                    for name, each in kinds
                }
            }
        case "concat":
            return {"other": _tree_of(call.arguments["other"])}
    return _encoded(call.arguments)


def _encoded(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {name: encoded(value, transform_json.tree_of) for name, value in arguments.items()}


STEPS = {
    "cache": ("folder", "max_bytes"),
    "concat": ("other",),
    "keep": ("columns",),
    "map": ("operations", "input_columns", "output_columns"),
    "rename": ("names",),
    "select": ("indices",),
    "split": ("fractions", "seed", "stratify", "groups", "part"),
    "with_classes": ("classes",),
    "with_columns": ("arrays",),
    "with_targets": ("targets",),
}
"""The methods that a document may call, and their keys."""


class NoSourceError(JsonError):
    """The document has only steps, and there is no dataset to apply them to."""


def from_json(text: str | bytes, *, allow_plugins: bool = False) -> Dataset:
    """The dataset that `Dataset.to_json` saved, or that MindSpore's `serialize` did.

    Args:
        text: The JSON itself. Relative paths in it start from the working folder.
        allow_plugins: Let the text name a `Plugin`, and so run the code of a library of its choosing.
    """
    return _applied(None, parsed(text), Parser(checks.flag("allow_plugins", allow_plugins)))


def apply_file(dataset: Dataset | None, path: Path, *, allow_plugins: bool = False) -> Dataset:
    """What `--pipeline FILE` does. The file holds a transform, a list of them, or a dataset.

    A dataset's own source is opened only when `dataset` is None.
    """
    full = require_path(path, "a pipeline file")
    try:
        check_size(full.stat().st_size)
        return _applied(dataset, parsed(full.read_bytes()), Parser(allow_plugins))
    except JsonError as error:
        raise type(error)(f"{path}: {error}") from error.__cause__


def _applied(dataset: Dataset | None, tree: Any, parser: Parser) -> Dataset:
    if mindspore_ops.is_pipeline(tree):
        return mindspore_datasets.dataset(dataset, tree, parser)
    if is_dataset(tree):
        return _dataset(dataset, tree, "", parser)
    operation = parser.whole(tree)
    if dataset is None:
        raise NoSourceError(
            "The JSON holds a transform, not a dataset. Load it with T.from_json, or give data to apply it to"
        )
    with at(""):
        return dataset.map(operation)


def _dataset(dataset: Dataset | None, node: object, place: str, parser: Parser) -> Dataset:
    tree = unversioned(node, place)
    refuse_unknown(tree, ("feedline", "source", "steps"), "a dataset", place)
    steps = expect(list, tree.get("steps", []), f"{place}.steps")
    with at(place):
        check_count(len(steps))
    if dataset is None:
        if "source" not in tree and not place:
            raise NoSourceError('The JSON has no "source". Add one, or give data to apply its steps to')
        dataset = _source(member(dict, tree, "source", place), f"{place}.source")
    for index, step in enumerate(steps):
        dataset = _step(dataset, step, f"{place}.steps[{index}]", parser)
    return dataset


def _source(node: dict[str, Any], place: str) -> Dataset:
    name = member(str, node, "from", place)
    if name not in FUNCTIONS:
        raise fault(place, f"there is no source {name!r:.80}. {suggest_name(name[:80], FUNCTIONS)}")
    function, given = FUNCTIONS[name], _without(node, "from")
    check_keys(function, given, name, place)
    with at(place):
        return function(**_plain(given, place))


def _step(dataset: Dataset, node: Any, place: str, parser: Parser) -> Dataset:
    name = member(str, node, "step", place)
    if name not in STEPS:
        raise fault(place, f"a dataset has no step {name!r:.80}. {suggest_name(name[:80], STEPS)}")
    given = _without(node, "step")
    refuse_unknown(given, STEPS[name], name, place)
    with at(place):
        match name:
            case "map":
                arguments = {key: decoded(each, f"{place}.{key}", parser.step) for key, each in given.items()}
                return dataset.map(**arguments)
            case "concat":
                other = member(dict, given, "other", place)
                return dataset.concat(_dataset(None, other, f"{place}.other", parser))
            case "rename":
                return dataset.rename(member(dict, given, "names", place))
            case "with_columns":
                return dataset.with_columns(**_plain(member(dict, given, "arrays", place), f"{place}.arrays"))
            case "with_targets":
                kinds = member(dict, given, "targets", place).items()
                return dataset.with_targets(
                    **{key: _target(each, f"{place}.targets.{key}") for key, each in kinds}
                )
            case "split":
                part = member(int, given, "part", place)
                parts = dataset.split(**_plain(_without(given, "part"), place))
                if not 0 <= part < len(parts):
                    raise ValueError(f"part must be from 0 to {len(parts) - 1}, not {part}")
                return parts[part]
        result: Dataset = getattr(dataset, name)(**_plain(given, place))
    return result


def _target(node: Any, place: str) -> Target:
    kinds = {kind.__name__: kind for kind in get_args(Target)}
    if (name := member(str, node, "kind", place)) not in kinds:
        raise fault(place, f"there is no target {name!r:.80}. {suggest_name(name[:80], kinds)}")
    target: Target = kinds[name](**_plain(_without(node, "kind"), place))
    return target


def _without(node: Mapping[str, Any], left_out: str) -> dict[str, Any]:
    return {key: value for key, value in node.items() if key != left_out}


def _plain(node: Mapping[str, Any], place: str) -> dict[str, Any]:
    return {key: decoded(value, f"{place}.{key}", refuse_object) for key, value in node.items()}
