"""The readings of a tree as COCO, for `fl.open`."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from feedline.core.errors import DataError
from feedline.formats.coco.document import has_list, looks_like_coco, map_json, read_categories
from feedline.sources.detection.coco.source import coco
from feedline.sources.evidence import Evidence
from feedline.sources.reading import ReaderCall, Reading
from feedline.sources.tree import File

_OTHER_TASKS = re.compile(r"captions|image_info|panoptic|stuff")
_POSES = "person_keypoints"


def is_annotations(path: Path) -> bool:
    """Whether a file is COCO's JSON, and not a saved dataset or anything else."""
    return path.suffix.lower() == ".json" and path.is_file() and looks_like_coco(map_json(path))


def find_coco(view: Evidence) -> Iterator[Reading]:
    files = _list_files(view)
    usable = (
        files
        if view.only
        else [file for file in files if not _OTHER_TASKS.match(file.name) and _has_objects(file)]
    )
    usable = [file for file in usable if file.name.startswith("instances")] or usable
    own = [file for file in usable if view.split_of_file(file)]
    for file in own or usable:
        # COCO's own download has the same images' captions, poses and panoptic masks beside the instances.
        tasks = [each for each in files if _OTHER_TASKS.match(each.name) or each.name.startswith(_POSES)]
        masks = [folder for folder in view.folders if _OTHER_TASKS.match(folder.name)]
        targets = [
            each.folder
            for each in view.pairings
            if any(each.folder.holds(f.path) or f.holds(each.folder.path) for f in masks)
        ]
        cut_from = [each for each in files if own and not view.split_of_file(each)]
        root = view.find_image_root(named_like=file.stem)
        call = ReaderCall.of(coco, os.path.normpath(root.given), os.path.normpath(file.given))
        yield Reading("COCO", call, [view.top], [file, *tasks, *cut_from], targets, is_listed=True)


def find_poses(annotations: str) -> str:
    """The file that has the keypoints: COCO's own lie apart from the instances."""
    folder, name = os.path.split(annotations)
    poses = os.path.join(folder, name.replace("instances", _POSES, 1))
    return poses if os.path.isfile(os.path.expanduser(poses)) else annotations


def list_classification_files(view: Evidence, classes: int) -> Iterator[File]:
    """Those in COCO's form that have no objects, and a category for each class folder, as iNaturalist's do."""
    for file in _list_files(view):
        with suppress(DataError):
            if not _has_objects(file) and len(read_categories(Path(file.path), view.encoding)) == classes:
                yield file


def _list_files(view: Evidence) -> list[File]:
    files = view.lists if view.image_folders or view.only else []
    return [file for file in files if file.suffix == ".json" and is_annotations(Path(file.path))]


def _has_objects(file: File) -> bool:
    """Classification sets borrow the format too. A split may be empty, though."""
    content = map_json(Path(file.path))
    pattern = rb'"(bbox|segmentation|keypoints)"\s*:\s*[\[{]|"annotations"\s*:\s*\[\s*\]'
    return has_list(content, "images") and re.search(pattern, content) is not None
