"""A YOLO dataset's splits and classes, from its YAML file, from Darknet's files, or from its folders' names."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from feedline.core.errors import DataError, format_list
from feedline.io.text import decode_table
from feedline.sources.detection.yolo_labels import MAX_CLASSES
from feedline.sources.names import SPLIT_WORDS, SPLITS, parse_name
from feedline.sources.paths import YAML_EXTENSIONS, name_file_in_errors
from feedline.sources.splits import SplitView, list_wrappers
from feedline.sources.tree import Folder, read_table_file

_MAX_YAML_BYTES = 1 << 20
_MAX_KEYPOINTS = 10_000
_USUAL_YAML_STEMS = "data", "dataset"
_NULLS = "", "~", "null", "Null", "NULL", "None"


@dataclass(frozen=True)
class Config:
    """What a `data.yaml` says, or would say if the dataset had one."""

    source: Path
    """The YAML file, or else the folder."""
    folder: Path
    splits: Mapping[str, tuple[str, ...]]
    """Each split's folders and lists of images, as they are written."""
    names: Mapping[int, str] = field(default_factory=dict)
    base: str = ""
    """The YAML's `path`."""
    keypoint_shape: tuple[int, int] | None = None
    flip_pairs: tuple[tuple[int, int], ...] | None = None

    @property
    def is_unsplit_folder(self) -> bool:
        """Whether the dataset is a folder that names no splits, so that "train" stands for all of it."""
        return [*self.splits] == ["train"] and self.source == self.folder


def find_config(path: Path, encoding: str | None) -> Config | None:
    """Read a YAML file, or the one in a folder, or else infer a config. Return None for a folder with no images."""
    if not path.is_dir():
        return _read_yaml(path, encoding)
    top = Folder.require(path, "a YOLO dataset")
    for folder in list_wrappers(top):
        if len(files := _list_yaml_files(folder, encoding)) > 1:
            names = format_list(file.name for file in files)
            raise DataError(f"{folder.path} describes several datasets: {names}. Pass one of them")
        if files:
            return _read_yaml(files[0], encoding)
    if not (splits := _infer_splits(top)):
        return None
    config = Config(path, path, splits, _read_class_list(top, encoding))
    # One split's folder, whose YAML lies above it.
    if parse_name(top.name).split and config.is_unsplit_folder:
        files = _list_yaml_files(Folder.require(path.parent, "a YOLO dataset"), encoding)
        if files:
            return replace(_read_yaml(files[0], encoding), source=path, folder=path, splits=splits, base="")
    return config


def is_class_list(name: str) -> bool:
    """Whether a file is named like the list of classes that Darknet, LabelImg or Label Studio writes."""
    return name.lower().endswith((".names", ".labels")) or name.lower() == "classes.txt"


def _list_yaml_files(folder: Folder, encoding: str | None) -> list[Path]:
    """List the YAML files that name splits. One with a usual name counts even if damaged, so that this is reported."""
    files = [Path(file.path) for file in folder.files if file.suffix in YAML_EXTENSIONS]
    if usual := [file for stem in _USUAL_YAML_STEMS for file in files if file.stem.lower() == stem]:
        return usual[:1]
    with_splits = []
    for file in files:
        with suppress(DataError, OSError):
            if _parse_splits(_load_yaml(file, encoding)):
                with_splits.append(file)
    return with_splits


def _read_yaml(file: Path, encoding: str | None) -> Config:
    with name_file_in_errors(file):
        document = _load_yaml(file, encoding)
        if not (splits := _parse_splits(document)):
            raise DataError(f"it has no train, val or test, but {format_list(document)}")
        if not isinstance(base := document.get("path", ""), str):
            raise DataError("path must be one folder")
        shape = _parse_keypoint_shape(document)
        names = _parse_names(document, file.parent, encoding)
        return Config(
            file, file.parent, splits, names, base, shape, shape and _parse_flip_pairs(document, shape[0])
        )


def _load_yaml(file: Path, encoding: str | None) -> dict[str, Any]:
    """Load a YAML file as text, lists and dicts, without the keys that have no value."""
    import yaml

    if file.stat().st_size > _MAX_YAML_BYTES:
        raise DataError(f"it is over {_MAX_YAML_BYTES >> 20} MiB, too large for a dataset's YAML")
    text = decode_table(file.read_bytes(), encoding)
    try:
        # This loader makes only text, lists and dicts, so no tag runs, and the classes `no` and `007` keep their names.
        # Aliases are shared and never merged. Nothing here walks or prints a nested value, so they cannot multiply.
        document = yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError, ValueError, OverflowError) as error:
        problem = " ".join(str(error).replace('"<unicode string>", ', "").split())
        raise DataError(f"it is not YAML ({problem})") from error
    if not isinstance(document, dict):
        raise DataError("it must have keys such as train and names")
    return {key: value for key, value in document.items() if value and value not in _NULLS}


def _parse_splits(document: Mapping[str, Any]) -> dict[str, tuple[str, ...]]:
    splits = {}
    for key, value in document.items():
        if split := SPLIT_WORDS.get(key.lower()):
            entries = _check_strings(key, [value] if isinstance(value, str) else value)
            splits[split] = tuple(dict.fromkeys(entries))
    return splits


def _parse_names(document: Mapping[str, Any], folder: Path, encoding: str | None) -> dict[int, str]:
    count = _parse_integers("nc", [document["nc"]], MAX_CLASSES)[0] if "nc" in document else None
    if isinstance(names := document.get("names"), dict):
        numbers = _parse_integers("names", [*names], MAX_CLASSES)
        return dict(zip(numbers, _check_strings("names", [*names.values()]), strict=True))
    if names is None:
        listed = _read_class_list(Folder.require(folder, "a YOLO dataset"), encoding)
        return listed or {number: str(number) for number in range(count or 0)}
    if count not in (None, len(_check_strings("names", names))):
        raise DataError(f"nc is {count}, but names has {len(names)}. Look for a missing comma, or remove nc")
    return dict(enumerate(names))


def _parse_keypoint_shape(document: Mapping[str, Any]) -> tuple[int, int] | None:
    if "kpt_shape" not in document:
        return None
    shape = _parse_integers("kpt_shape", document["kpt_shape"], _MAX_KEYPOINTS)
    if len(shape) != 2 or not shape[0] or shape[1] not in (2, 3):
        raise DataError("kpt_shape must be a count of keypoints and then 2 or 3, such as [17, 3]")
    return shape[0], shape[1]


def _parse_flip_pairs(document: Mapping[str, Any], count: int) -> tuple[tuple[int, int], ...] | None:
    if "flip_idx" not in document:
        return None
    mirrors = _parse_integers("flip_idx", document["flip_idx"], count)
    if len(mirrors) != count or any(mirrors[mirror] != index for index, mirror in enumerate(mirrors)):
        raise DataError(
            f"flip_idx must name the mirror image of each of the {count} keypoints, so that they swap in pairs"
        )
    return tuple((index, mirror) for index, mirror in enumerate(mirrors) if index < mirror)


def _check_strings(key: str, value: Any) -> list[str]:
    if not isinstance(value, list) or not all(isinstance(item, str) and "\0" not in item for item in value):
        raise DataError(f"{key} must be a plain list, such as [a, b]")
    return value


def _parse_integers(key: str, value: Any, limit: int) -> list[int]:
    for text in _check_strings(key, value):
        if not (text.isdecimal() and len(text) < 10 and int(text) < limit):
            raise DataError(f"{key} has {text!r:.40} in place of a whole number from 0 to {limit - 1:,}")
    return [*map(int, value)]


def _read_class_list(top: Folder, encoding: str | None) -> dict[int, str]:
    """Read the nearest list of classes, which has a name on each line. The training split's comes first."""
    if not (files := [file for folder in top.walk() for file in folder.files if is_class_list(file.name)]):
        return {}
    nearest = min(
        files, key=lambda file: (file.folder.count(os.sep), parse_name(file.folder).split != "train")
    )
    with name_file_in_errors(nearest.path):
        text = decode_table(read_table_file(nearest.path), encoding)
    return dict(enumerate(map(str.strip, text.strip().splitlines())))


def _infer_splits(top: Folder) -> Mapping[str, tuple[str, ...]]:
    """Find lists such as `train.txt`, or else the folders of each split's images."""
    files = [file for folder in list_wrappers(top) for file in folder.files if file.suffix == ".txt"]
    if lists := {
        name.split: (file.path,) for file in files if (name := parse_name(file.stem)).split and not name.rest
    }:
        return lists
    views = {split: SplitView(top, split) for split in SPLITS}
    present = [split for split, view in views.items() if view.has_split_folder]
    if not present and views["train"].image_folders:
        present = ["train"]
    return {split: _list_image_folders(views[split]) for split in present}


def _list_image_folders(view: SplitView) -> tuple[str, ...]:
    """Return the one folder above the split's images, or each of their folders if another split's lie among them."""
    root = view.find_image_root()
    if not view.mixes_splits(root):
        return (root.path,)
    return tuple(folder.path for folder in view.image_folders if root.contains(folder.path))
