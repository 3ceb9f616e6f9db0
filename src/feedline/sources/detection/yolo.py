"""`fl.yolo`, and `fl.open`'s finder for YOLO's layout, which has a text file of objects for each image."""

from __future__ import annotations

import functools
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from feedline.core import checks
from feedline.core.errors import DataError, format_list
from feedline.engine.dataset import Dataset, make_dataset
from feedline.io.text import check_encoding, decode_text
from feedline.ops.targets import Objects
from feedline.sources.candidates import Candidate, ReaderCall
from feedline.sources.detection.table import BACKGROUND, AnnotatedTable, AnnotationWarnings
from feedline.sources.detection.yolo_config import Config, find_config, is_class_list
from feedline.sources.detection.yolo_labels import LabelReader
from feedline.sources.folders.pairing import make_file_list
from feedline.sources.folders.table import StringArray
from feedline.sources.inventory import Inventory, Request
from feedline.sources.matching import MAX_PATH_PARTS, drop_extension, fold_case, match_names
from feedline.sources.names import SPLIT_WORDS, SPLITS, check_split, parse_name
from feedline.sources.paths import (
    IMAGE_EXTENSIONS,
    YAML_EXTENSIONS,
    Missing,
    PathLike,
    format_contents,
    make_absolute,
    refuse_missing,
    require_path,
)
from feedline.sources.shards.shard import shared_listings
from feedline.sources.tree import File, Folder, read_file, read_lines

_IMAGES_FOLDER = re.compile(r"(?is)(.*[/\\](?:\w*[-_])?)((?:jpeg)?images)((?:[-_]\w*)?(?:[/\\].*)?)")
"""Splits a path round its last `images`."""
_NOT_LABELS = re.compile(rf"(?i)(classes|_?labels|readme.*|licen[cs]e|source|{'|'.join(SPLIT_WORDS)})\.txt")
# Label Studio writes a space as %20, and some tools keep the image's extension.
_LABEL_KEYS = str, lambda name: fold_case(drop_extension(unquote(name)))
_LABEL_ROW = re.compile(r"\s*\d+(\.0*)?([ \t]+[-+\d.eE]+){4}")
_FILES_TRIED = 64


@shared_listings()
def yolo(
    path: PathLike,
    split: str = "train",
    *,
    masks: bool = False,
    keypoints: bool = False,
    background: bool = False,
    missing: Missing = "error",
    encoding: str | None = None,
) -> Dataset:
    """Open YOLO's boxes, polygons or poses, with the columns `image`, `objects` and `path`.

    An image whose label file is missing or empty has no objects. Oriented boxes are not supported.

    Args:
        path: The YAML file or its folder, or a folder with `images` and `labels`, or with the labels beside the images.
        split: "train", "val", "test" or "all".
        masks: If True, objects also have `masks`, from their polygons.
        keypoints: If True, objects also have `keypoints`, as the YAML's `kpt_shape` and `flip_idx` describe them.
        background: Add 1 to every label, so that 0 is the background, as an R-CNN needs.
        missing: "error" refuses listed images that are absent, and label files that have no image. "skip" leaves
            them out.
        encoding: The encoding of the YAML and the lists, if they are not Unicode.

    Notes:
        A path that was written for another machine is looked for beside the YAML. Its `download:` is never run.
        Poses need `kpt_shape`, and `flip_idx` for a flip.
    """
    split, encoding = check_split(split) or "train", check_encoding(encoding)
    flags = {"masks": masks, "keypoints": keypoints, "background": background}
    options: dict[str, Any] = {name: checks.require_bool(name, value) for name, value in flags.items()}
    options |= {"missing": missing, "encoding": encoding}
    top = require_path(path, "a YOLO dataset")
    if not (config := find_config(top, encoding)):
        raise FileNotFoundError(
            f"Looked for a data.yaml, or for images with label files, in {top}. It holds {format_contents(top)}."
        )
    if split == "all":
        datasets = (yolo(path, name, **options) for name in _list_splits(config))
        return functools.reduce(Dataset.concat, datasets)
    if config.is_unsplit_folder and split == parse_name(config.folder.name).split:
        split = "train"  # the folder is that split's own, and the config calls all that it holds "train"
    if split not in config.splits:
        raise FileNotFoundError(
            f"Looked for the split {split!r} in {config.source}. It has {format_list(config.splits)}."
        )
    if keypoints and not config.keypoint_shape:
        raise DataError(
            f"{config.source} has no kpt_shape, such as [17, 3]. Add that, or leave keypoints=True out"
        )
    table = _read_split(path, config, split, masks, keypoints, missing, encoding)
    classes = [config.names.get(number, str(number)) for number in range(max(config.names, default=-1) + 1)]
    if background:
        table.objects = table.objects.with_fields({"labels": table.objects.fields["labels"] + 1})
        classes = classes and [BACKGROUND, *classes]
    call = "yolo", {"path": os.fspath(path), "split": split, **options}
    flip_pairs = config.flip_pairs if keypoints else None
    targets = {"objects": Objects("xyxy", normalized=True, flip_pairs=flip_pairs)}
    return make_dataset(
        table, classes=classes or None, call=call, decode=["image"], targets=targets, is_upright=True
    )


def _read_split(
    path: PathLike,
    config: Config,
    split: str,
    masks: bool,
    keypoints: bool,
    missing: Missing,
    encoding: str | None,
) -> AnnotatedTable:
    locator = _FileLocator(config, encoding)
    images = locator.find_images(split)
    label_files = locator.find_label_files(images)
    if not any(label_files) and split != "test":
        raise DataError(
            f"None of the {len(images):,} images for {split} in {config.source} has labels. Those of {images[0]} "
            f"would be a .txt file of its name in {format_list(_list_label_folders(os.path.dirname(images[0])))}. "
            "For the images alone, use fl.image_folder"
        )
    refuse_missing(locator.problems, missing)
    warnings = AnnotationWarnings(f"the split {split!r} of {config.source}")
    reader = LabelReader(
        images, label_files, config.names.keys() or None, config.keypoint_shape, masks, keypoints, warnings
    )
    objects = reader.read()
    if not len(objects.boxes):
        warnings.add("images, which are all, have no objects", images[0], len(images))
    warnings.emit()
    folder = os.path.join(os.path.normpath(config.folder), "")
    if all(image.startswith(folder) for image in images):
        prefix, names = _make_prefix(path, folder), StringArray(image[len(folder) :] for image in images)
    else:
        prefix, names = "", StringArray(images)
    table = AnnotatedTable(f"YOLO {config.folder.name} {split}", folder, prefix, names, objects)
    table.repeats = reader.repeats
    unlabelled = (image for image, file in zip(images, label_files, strict=True) if not file)
    table.unpaired = dict.fromkeys(
        unlabelled, "it has no label file, so it is background. If that is meant, add an empty one."
    )
    return table


def _make_prefix(path: PathLike, folder: str) -> str:
    """Spell an absolute folder for the column `path`, which is relative if the user's path was."""
    if os.path.isabs(os.path.expanduser(path)):
        return folder
    return os.path.join(os.path.relpath(folder), "").removeprefix(f".{os.sep}")


class _FileLocator:
    """Finds a split's images and label files, as absolute paths. Links stay unresolved, as labels lie beside them."""

    def __init__(self, config: Config, encoding: str | None) -> None:
        self._config, self._encoding = config, encoding
        self._list_names = functools.cache(_list_names)
        self._whole_folders: set[str] = set()
        """The folders all of whose images were taken."""
        self.problems: dict[str, str] = {}
        """The files that are absent or left over, for `refuse_missing`."""

    def find_images(self, split: str) -> list[str]:
        images = []
        for entry in self._config.splits[split]:
            if os.path.isdir(path := self._locate_entry(split, entry)):
                files = make_file_list("images", path)
                paths = [*files.iter_paths()]
                images += paths
                self.problems |= files.unreadable
                self._whole_folders.update(map(os.path.dirname, paths))
            else:
                images += [path] if path.lower().endswith(IMAGE_EXTENSIONS) else self._read_image_list(path)
        return images

    def find_label_files(self, images: Sequence[str]) -> list[str | None]:
        """Return each image's label file. One that is left over, where a whole folder was taken, is a problem."""
        rows_by_folder = defaultdict(list)
        for row, image in enumerate(images):
            rows_by_folder[image.rpartition(os.sep)[0]].append(row)
        label_files: list[str | None] = [None] * len(images)
        for image_folder, rows in rows_by_folder.items():
            for folder in _list_label_folders(image_folder):
                if not (
                    names := [name for name in self._list_names(folder) if name.lower().endswith(".txt")]
                ):
                    continue
                stems = [images[row].rpartition(os.sep)[2].rpartition(".")[0] for row in rows]
                indices = match_names(stems, [name[:-4] for name in names], _LABEL_KEYS, folder).tolist()
                for row, index in zip(rows, indices, strict=True):
                    if index >= 0 and not label_files[row]:
                        label_files[row] = folder + os.sep + names[index]
                if image_folder in self._whole_folders:
                    unused = sorted({*names}.difference(names[index] for index in indices if index >= 0))
                    paths = (folder + os.sep + name for name in unused if not _NOT_LABELS.fullmatch(name))
                    self.problems |= dict.fromkeys(paths, "it has no image. Add that, or remove the file.")
        return label_files

    def _locate_entry(self, split: str, entry: str) -> str:
        guesses = [*dict.fromkeys(map(os.path.normpath, _guess_paths(self._config, entry)))]
        if path := next(filter(os.path.exists, guesses), None):
            return path
        folder = self._config.folder
        raise FileNotFoundError(
            f"{self._config.source} gives {entry!r:.200} for {split}. Looked for that at {format_list(guesses, 3)}. "
            f"{folder} holds {format_contents(folder)}. "
            "Mend the path, or fetch the data: feedline never runs `download`."
        )

    def _read_image_list(self, file: str) -> list[str]:
        """Find each line's image. A line may lead outside the dataset, so only the folders that it names are listed."""
        lines = [*map(_normalize_path, read_lines(file, self._encoding))]
        roots = os.path.dirname(file), self._config.folder

        @functools.cache
        def guess_folders(listed: str) -> list[str]:
            tails = [listed, *_list_tails(listed, [listed])]
            return [os.path.normpath(os.path.join(root, tail)) for tail in tails for root in roots]

        images = []
        problem = f"{os.path.basename(file)} lists it, but it is not there. Add it, or remove its line."
        for line in lines:
            listed, _, name = line.rpartition("/")
            if folder := next(
                (guess for guess in guess_folders(listed) if name in self._list_names(guess)), None
            ):
                images.append(folder + os.sep + name)
            else:
                self.problems[os.path.join(guess_folders(listed)[0], name)] = problem
        if not images:
            raise DataError(
                f"None of the images in {file} is there: {format_list(lines, 2):.300}. Mend the paths"
            )
        return images


def _guess_paths(config: Config, entry: str) -> Iterator[str]:
    """Yield the paths that an entry of the YAML may mean, likeliest first. It was often written on another machine."""
    base, entry = _normalize_path(config.base), _normalize_path(entry)
    # Roboflow writes this. What does lie above may be another dataset.
    if entry.startswith("../") and not base:
        yield os.path.join(config.folder, entry[3:])
    yield os.path.join(config.folder, base, entry)
    yield os.path.join(config.folder, "datasets", base, entry)
    siblings = [
        os.path.join(base, _normalize_path(path)) for entries in config.splits.values() for path in entries
    ]
    for tail in _list_tails(os.path.join(base, entry), siblings):
        yield os.path.join(config.folder, tail)


def _list_tails(path: str, siblings: Sequence[str]) -> Iterator[str]:
    """Yield a path less ever more of its start, but never less the part that tells its split from its siblings'."""
    parts = path.split("/")[-MAX_PATH_PARTS:]
    for count in range(1, len(parts) + 1):
        head, tail = "/".join(parts[:count]), "/".join(parts[count:])
        is_shared = all(f"{sibling}/".startswith(f"{head}/") for sibling in siblings)
        if parse_name(tail).split or (is_shared and not parse_name(head).split):
            yield tail


def _normalize_path(path: str) -> str:
    return os.path.expanduser(path.replace("\\", "/").replace("\0", "?"))


def _list_label_folders(images: str) -> list[str]:
    """List where the labels of a folder of images may be: in `labels`, or beside the images, as in Darknet."""
    if not (match := _IMAGES_FOLDER.fullmatch(images)):
        return [images]
    spellings = [f"{match[1]}{name}{match[3]}" for name in ("labels", "Labels", "LABELS")]
    return [next(filter(os.path.isdir, spellings), spellings[0]), images]


def _list_names(path: str) -> frozenset[str]:
    folder = Folder.from_path(path) if os.path.isdir(path) else None
    return frozenset([*folder.images, *folder.listing.files] if folder else ())


def _list_splits(config: Config) -> tuple[str, ...]:
    """List the splits whose files are there, as Roboflow's YAML names all three, whichever were exported."""

    def is_present(split: str) -> bool:
        return all(any(map(os.path.exists, _guess_paths(config, entry))) for entry in config.splits[split])

    named = tuple(split for split in SPLITS if split in config.splits)
    return tuple(filter(is_present, named)) or named


def find_yolo(request: Request) -> Iterator[Candidate]:
    """Recognise a YAML file that was opened itself, or a tree that shows YOLO's labels."""
    if not (view := request.inventory) or not (config := _find_tree_config(view)):
        return
    is_split = not config.is_unsplit_folder or bool(view.splits)
    if view.opened_file:
        files = [view.opened_file]
    else:
        files = [file for file in view.files if file.suffix in (".txt", *YAML_EXTENSIONS)]
    call = ReaderCall.from_function(yolo, view.path, view.requested or "train")
    splits = _list_splits(config) if is_split else ()
    yield Candidate("YOLO", call, [view.top], files, splits=splits, is_listed=True, has_targets=True)


def _find_tree_config(view: Inventory) -> Config | None:
    """Read the config of a tree that is YOLO's. A YAML is no proof, as classes and masks are described by them too."""
    path = make_absolute(view.path)
    if view.opened_file:
        return find_config(path, view.encoding) if _is_yaml(view.opened_file) else None
    if view.top.archive:
        return None
    # A held-out split may have no labels of its own, or lie wherever the YAML says.
    may_be_held_out = view.split != "train" and any(map(_is_yaml, view.files))
    if _has_labels(view) or (
        may_be_held_out and _has_labels(Inventory(view.top, view.path, None, view.encoding))
    ):
        return find_config(path, view.encoding)
    # The images lie elsewhere.
    if not (view.image_folders or view.splits) and any(map(_is_yaml, view.top.files)):
        with suppress(DataError):
            return find_config(path, view.encoding)
    return None


def _is_yaml(file: File) -> bool:
    return file.suffix in YAML_EXTENSIONS


def _has_labels(view: Inventory) -> bool:
    """Whether text files lie in `labels` or one to an image, and hold YOLO's rows or are declared to."""

    def is_in_labels(file: File) -> bool:
        return "labels" in file.folder[len(view.top.path) :].lower()

    files = view.sidecars.get(".txt") or [
        file for file in view.files if file.suffix == ".txt" and is_in_labels(file)
    ]
    if not files:
        return False
    sample = files[:: len(files) // _FILES_TRIED + 1]
    heads = (decode_text(read_file(file.path, 256), errors="replace") for file in sample)
    texts = [text for text in heads if text.strip()]
    is_declared = any(
        _is_yaml(file) or is_class_list(file.name) for folder in view.folders for file in folder.files
    )
    weak_signs = is_declared, is_in_labels(files[0]), not texts
    return any(map(_LABEL_ROW.match, texts)) or sum(weak_signs) > 1
