"""Datasets as JSON: `{"feedline": 1, "source": {"from": name, ...}, "steps": [{"step": method, ...}]}`."""

from collections.abc import Mapping
from typing import Any

from feedline.dataset.calls import Call
from feedline.dataset.dataset import Dataset
from feedline.transforms import serial
from feedline.transforms.json_text import written
from feedline.transforms.json_values import encoded

SOURCES = (
    "cifar10",
    "cifar100",
    "fashion_mnist",
    "image_files",
    "image_folder",
    "mindrecord",
    "mnist",
    "open",
    "parquet",
    "webdataset",
)
"""The public functions that a document may call."""
MOST_STEPS = 2000


def check_count(steps: int) -> None:
    if steps > MOST_STEPS:
        raise ValueError(f"The dataset has {steps:,} steps, over JSON's limit of {MOST_STEPS:,}. Join some")


def to_json(dataset: Dataset) -> str:
    return written(_tree_of(dataset))


def _tree_of(dataset: Dataset) -> dict[str, Any]:
    source, *steps = dataset._calls
    if source.name not in SOURCES:
        raise ValueError(
            f"A dataset from fl.{source.name} cannot be saved as JSON, because its rows are not in files. "
            "Save its steps with T.Compose(steps).to_json(), or its rows with fl.write_mindrecord"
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
        case "with_columns":
            return {"arrays": _encoded(call.arguments)}
        case "concat":
            return {"other": _tree_of(call.arguments["other"])}
    return _encoded(call.arguments)


def _encoded(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {name: encoded(value, serial.tree_of) for name, value in arguments.items()}
