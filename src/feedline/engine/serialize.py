"""Writing a dataset as JSON: `{"source": {"from": function, ...}, "steps": [{"step": method, ...}]}`.

`interop/dataset_json.py` reads it back.
"""

from collections.abc import Sequence
from typing import Any

from feedline.core.errors import has_secret, is_url, redact_urls
from feedline.engine.identity import Call
from feedline.engine.source import Table
from feedline.ops.serialize import dump_document, encode_arguments
from feedline.ops.value import get_arguments

MAX_STEPS = 2000


def dump_dataset(calls: Sequence[Call]) -> str:
    """Return the JSON of the dataset that these calls made. The first is its source function's."""
    return dump_document(_encode_dataset(calls))


def check_step_count(count: int) -> None:
    if count > MAX_STEPS:
        raise ValueError(f"The dataset has {count:,} steps, over JSON's limit of {MAX_STEPS:,}. Join some")


def _encode_dataset(calls: Sequence[Call]) -> dict[str, Any]:
    source, *steps = calls
    _check_source(source)
    check_step_count(len(steps))
    return {
        "source": {"from": source.name, **encode_arguments(source.arguments)},
        "steps": [{"step": call.name, **_encode_method_arguments(call)} for call in steps],
    }


def _check_source(source: Call) -> None:
    """Refuse a source whose rows are in memory, or whose URL holds a secret."""
    if source.name == "from_huggingface":
        raise ValueError(
            "A dataset from fl.from_huggingface cannot be saved as JSON. "
            "Write its rows with save_to_disk, and read that folder with fl.open"
        )
    for argument in source.arguments.values():
        if isinstance(argument, Table):
            raise ValueError(
                f"A dataset from fl.{source.name} cannot be saved as JSON, because its rows are not in files. "
                "Save its steps with T.Compose(steps).to_json(), or its rows with fl.write_mindrecord"
            )
        for path in argument if isinstance(argument, list) else [argument]:
            if is_url(path) and has_secret(path):
                raise ValueError(
                    f"The URL {redact_urls(path)} has a password or a signature, which must not be saved as JSON. Open "
                    "it with credentials from the environment, or save only its steps with T.Compose(steps).to_json()"
                )


def _encode_method_arguments(call: Call) -> dict[str, Any]:
    match call.name:
        case "concat":
            return {"other": _encode_dataset(call.arguments["other"]._calls)}
        case "rename":
            return dict(call.arguments)
        case "select":
            return {"indices": call.arguments["indices"].tolist()}
        case "with_columns":
            return {"arrays": encode_arguments(call.arguments)}
        case "with_targets":
            targets = {
                name: {"kind": type(target).__name__, **encode_arguments(get_arguments(target))}
                for name, target in call.arguments.items()
            }
            return {"targets": targets}
    return encode_arguments(call.arguments)
