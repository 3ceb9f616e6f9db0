"""What a YOLO dataset says of itself: in a YAML file, in Darknet's files, or only by its folders' names."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from feedline.core.errors import DataError, listing
from feedline.formats.sheet import text_of
from feedline.sources.detection.yolo_labels import MOST_CLASSES
from feedline.sources.folders.image_folder import folders_in
from feedline.sources.paths import DEEPEST, is_hidden, naming
from feedline.sources.splits import SPLIT_WORDS, split_folders

YAML = ".yaml", ".yml"
_LARGEST_YAML, _MOST_KEYPOINTS = 1 << 20, 10_000
_USUAL_NAMES = "data", "dataset"
_NOTHING = "", "~", "null", "Null", "NULL", "None"
_CLASS_LISTS = "*.names", "classes.txt", "labels/classes.txt", "labels/*/classes.txt", "*/labels/classes.txt"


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


def config_of(path: Path, depth: int = 0) -> Config | None:
    if not path.is_dir():
        return _of_yaml(path)
    if files := _yaml_files(path):
        if len(files) > 1:
            raise DataError(
                f"{path} describes several datasets: {listing(f.name for f in files)}. Pass one of them"
            )
        return _of_yaml(files[0])
    folders = folders_in(path)
    if splits := _splits_of_folder(path, folders):
        return Config(path, path, splits, _listed_names(path))
    return config_of(path / folders[0], depth + 1) if len(folders) == 1 and depth < DEEPEST else None


def _yaml_files(folder: Path) -> list[Path]:
    """One with a usual name counts even if it is damaged, so that this is reported."""
    files = sorted(
        folder / name for name in os.listdir(folder) if name.lower().endswith(YAML) and not is_hidden(name)
    )
    if usual := [file for name in _USUAL_NAMES for file in files if file.stem.lower() == name]:
        return usual[:1]
    found = []
    for file in files:
        with suppress(DataError, OSError):
            found += [file] * bool(_splits(_document(file)))
    return found


def _document(file: Path) -> dict[str, Any]:
    import yaml

    if file.stat().st_size > _LARGEST_YAML:
        raise DataError(f"it is over {_LARGEST_YAML >> 20} MiB, too large for a dataset's YAML")
    text = text_of(file)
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


def _of_yaml(file: Path) -> Config:
    with naming(file):
        document = _document(file)
        if not (splits := _splits(document)):
            raise DataError(f"it has no train, val or test, but {listing(document)}")
        if not isinstance(base := document.get("path", ""), str):
            raise DataError("path must be one folder")
        pose = _pose(document)
        names = _names(document, file.parent)
        return Config(file, file.parent, splits, names, base, pose, pose and _flip_pairs(document, pose[0]))


def _splits(document: Mapping[str, Any]) -> dict[str, tuple[str, ...]]:
    return {
        SPLIT_WORDS[key]: tuple(dict.fromkeys(_texts(key, [value] if isinstance(value, str) else value)))
        for key, value in document.items()
        if key in SPLIT_WORDS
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


def _names(document: Mapping[str, Any], folder: Path) -> dict[int, str]:
    count = _numbers("nc", [document["nc"]], MOST_CLASSES)[0] if "nc" in document else None
    if isinstance(given := document.get("names"), dict):
        return dict(
            zip(_numbers("names", [*given], MOST_CLASSES), _texts("names", [*given.values()]), strict=True)
        )
    if given is None:
        return _listed_names(folder) or {number: str(number) for number in range(count or 0)}
    if count not in (None, len(names := _texts("names", given))):
        raise DataError(f"nc is {count}, but names has {len(names)}. Look for a missing comma, or remove nc")
    return dict(enumerate(names))


def _pose(document: Mapping[str, Any]) -> tuple[int, int] | None:
    if "kpt_shape" not in document:
        return None
    shape = _numbers("kpt_shape", document["kpt_shape"], _MOST_KEYPOINTS)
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


def _listed_names(folder: Path) -> dict[int, str]:
    """Darknet, LabelImg and Label Studio write a name to a line."""
    for file in (file for pattern in _CLASS_LISTS for file in sorted(folder.glob(pattern))):
        if not is_hidden(file.name):
            with naming(file):
                return dict(enumerate(line.strip() for line in text_of(file).strip().splitlines()))
    return {}


def _splits_of_folder(top: Path, folders: list[str]) -> Mapping[str, tuple[str, ...]]:
    is_darknet = any(top.glob("*.names"))
    lists = {
        split: (f"{word}.txt",) for word, split in SPLIT_WORDS.items() if (top / f"{word}.txt").is_file()
    }
    if lists and (is_darknet or "labels" in folders):
        return lists
    if "images" in folders and "labels" in folders:
        inner = split_folders(folders_in(top / "images"))
        return {split: (f"images/{name}",) for split, name in inner.items()} or {"train": ("images",)}
    outer = split_folders(folders)
    if any((top / name / "labels").is_dir() for name in outer.values()):
        return {
            split: (f"{name}/images",) for split, name in outer.items() if (top / name / "images").is_dir()
        }
    return (
        {"train": (".",)}
        if (is_darknet and not outer) or ((top / "classes.txt").is_file() and not folders)
        else {}
    )
