"""What a YOLO dataset says of itself: in a YAML file, in Darknet's files, or only by its folders' names."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from feedline.core.errors import DataError, format_list
from feedline.io.text import text_of
from feedline.sources.detection.yolo_labels import MAX_CLASSES
from feedline.sources.names import SPLIT_WORDS, SPLITS, parse_name
from feedline.sources.paths import name_file_in_errors
from feedline.sources.splits import SplitView, list_wrappers
from feedline.sources.tree import Folder, read_table_file

YAML = ".yaml", ".yml"
_LARGEST_YAML, _MAX_KEYPOINTS = 1 << 20, 10_000
_USUAL_NAMES = "data", "dataset"
_NOTHING = "", "~", "null", "Null", "NULL", "None"


@dataclass(frozen=True)
class Config:
    source: Path
    """The YAML file, or else the folder."""
    folder: Path
    splits: Mapping[str, tuple[str, ...]]
    """The folders and lists of each, as they are written."""
    names: Mapping[int, str] = field(default_factory=dict)
    base: str = ""
    """The YAML's `path`."""
    pose: tuple[int, int] | None = None
    flip_pairs: tuple[tuple[int, int], ...] | None = None


def find_config(path: Path, encoding: str | None) -> Config | None:
    if not path.is_dir():
        return _of_yaml(path, encoding)
    top = Folder.require(path, "a YOLO dataset")
    for folder in list_wrappers(top):
        if len(files := _list_yaml_files(folder, encoding)) > 1:
            raise DataError(
                f"{folder.path} describes several datasets: {format_list(f.name for f in files)}. Pass one of them"
            )
        if files:
            return _of_yaml(files[0], encoding)
    if not (splits := _find_splits(top)):
        return None
    config = Config(path, path, splits, _read_class_list(top, encoding))
    if parse_name(top.name).split and [*splits] == ["train"]:  # one split's folder, whose YAML lies above it
        for file in _list_yaml_files(Folder.require(path.parent, "a YOLO dataset"), encoding)[:1]:
            return replace(_of_yaml(file, encoding), source=path, folder=path, splits=splits, base="")
    return config


def _list_yaml_files(folder: Folder, encoding: str | None) -> list[Path]:
    """One with a usual name counts even if it is damaged, so that this is reported."""
    files = [Path(file.path) for file in folder.files if file.suffix in YAML]
    if usual := [file for name in _USUAL_NAMES for file in files if file.stem.lower() == name]:
        return usual[:1]
    found = []
    for file in files:
        with suppress(DataError, OSError):
            found += [file] * bool(_splits(_document(file, encoding)))
    return found


def _document(file: Path, encoding: str | None) -> dict[str, Any]:
    import yaml

    if file.stat().st_size > _LARGEST_YAML:
        raise DataError(f"it is over {_LARGEST_YAML >> 20} MiB, too large for a dataset's YAML")
    text = text_of(file.read_bytes(), encoding)
    try:
        # This loader makes only text, lists and dicts, so no tag runs, and the classes `no` and `007` keep their names.
        # Aliases are shared and never merged. Nothing here walks or prints a nested value, so they cannot multiply.
        document = yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError, ValueError, OverflowError) as error:
        problem = " ".join(str(error).replace('"<unicode string>", ', "").split())
        raise DataError(f"it is not YAML ({problem})") from error
    if not isinstance(document, dict):
        raise DataError("it must have keys such as train and names")
    return {key: value for key, value in document.items() if value and value not in _NOTHING}


def _of_yaml(file: Path, encoding: str | None) -> Config:
    with name_file_in_errors(file):
        document = _document(file, encoding)
        if not (splits := _splits(document)):
            raise DataError(f"it has no train, val or test, but {format_list(document)}")
        if not isinstance(base := document.get("path", ""), str):
            raise DataError("path must be one folder")
        pose = _pose(document)
        names = _names(document, file.parent, encoding)
        return Config(file, file.parent, splits, names, base, pose, pose and _flip_pairs(document, pose[0]))


def _splits(document: Mapping[str, Any]) -> dict[str, tuple[str, ...]]:
    return {
        SPLIT_WORDS[key.lower()]: tuple(
            dict.fromkeys(_texts(key, [value] if isinstance(value, str) else value))
        )
        for key, value in document.items()
        if key.lower() in SPLIT_WORDS
    }


def _texts(key: str, value: Any) -> list[str]:
    if not isinstance(value, list) or not all(isinstance(each, str) and "\0" not in each for each in value):
        raise DataError(f"{key} must be a plain list, such as [a, b]")
    return value


def _numbers(key: str, value: Any, limit: int) -> list[int]:
    for text in _texts(key, value):
        if not (text.isdecimal() and len(text) < 10 and int(text) < limit):
            raise DataError(f"{key} has {text!r:.40} in place of a whole number from 0 to {limit - 1:,}")
    return [*map(int, value)]


def _names(document: Mapping[str, Any], folder: Path, encoding: str | None) -> dict[int, str]:
    count = _numbers("nc", [document["nc"]], MAX_CLASSES)[0] if "nc" in document else None
    if isinstance(given := document.get("names"), dict):
        return dict(
            zip(_numbers("names", [*given], MAX_CLASSES), _texts("names", [*given.values()]), strict=True)
        )
    if given is None:
        return _read_class_list(Folder.require(folder, "a YOLO dataset"), encoding) or {
            number: str(number) for number in range(count or 0)
        }
    if count not in (None, len(names := _texts("names", given))):
        raise DataError(f"nc is {count}, but names has {len(names)}. Look for a missing comma, or remove nc")
    return dict(enumerate(names))


def _pose(document: Mapping[str, Any]) -> tuple[int, int] | None:
    if "kpt_shape" not in document:
        return None
    shape = _numbers("kpt_shape", document["kpt_shape"], _MAX_KEYPOINTS)
    if len(shape) != 2 or not shape[0] or shape[1] not in (2, 3):
        raise DataError("kpt_shape must be a count of keypoints and then 2 or 3, such as [17, 3]")
    return shape[0], shape[1]


def _flip_pairs(document: Mapping[str, Any], count: int) -> tuple[tuple[int, int], ...] | None:
    if "flip_idx" not in document:
        return None
    order = _numbers("flip_idx", document["flip_idx"], count)
    if len(order) != count or any(order[other] != own for own, other in enumerate(order)):
        raise DataError(
            f"flip_idx must name the mirror image of each of the {count} keypoints, so that they swap in pairs"
        )
    return tuple((own, other) for own, other in enumerate(order) if own < other)


def _read_class_list(top: Folder, encoding: str | None) -> dict[int, str]:
    """Darknet, LabelImg and Label Studio write a name to a line."""
    files = [file for folder in top.walk() for file in folder.files if is_class_list(file.name)]
    for file in sorted(
        files, key=lambda file: (file.folder.count(os.sep), parse_name(file.folder).split != "train")
    )[:1]:
        with name_file_in_errors(file.path):
            return dict(
                enumerate(map(str.strip, text_of(read_table_file(file.path), encoding).strip().splitlines()))
            )
    return {}


def is_class_list(name: str) -> bool:
    return name.lower().endswith((".names", ".labels")) or name.lower() == "classes.txt"


def _find_splits(top: Folder) -> Mapping[str, tuple[str, ...]]:
    """Lists such as `train.txt`, or else the folders of each split's images."""
    files = [file for folder in list_wrappers(top) for file in folder.files if file.suffix == ".txt"]
    if lists := {
        name.split: (file.path,) for file in files if (name := parse_name(file.stem)).split and not name.rest
    }:
        return lists
    views = [SplitView(top, split) for split in SPLITS]
    present = [view for view in views if view.has_own_images] or [
        view for view in views[:1] if view.image_folders
    ]
    splits = {}
    for view in present:
        root = view.find_image_root()
        own = [folder for folder in view.image_folders if root.holds(folder.path)]
        splits[str(view.split)] = tuple(
            folder.path for folder in (own if view.mixes_splits(root) else [root])
        )
    return splits
