"""Datasets in YOLO's layout: a text file of objects for each image."""

import functools
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import reduce
from urllib.parse import unquote

from feedline.core import checks
from feedline.core.errors import DataError, format_list
from feedline.engine.dataset import Dataset, make_dataset
from feedline.io.text import check_encoding, decode_text
from feedline.ops.targets import Objects
from feedline.sources.detection.table import AnnotatedTable, Flaws
from feedline.sources.detection.yolo_config import YAML, Config, find_config, is_class_list
from feedline.sources.detection.yolo_labels import LabelReader
from feedline.sources.evidence import Evidence, ReaderCall, Reading
from feedline.sources.folders.pairing import side_of
from feedline.sources.folders.table import StringArray
from feedline.sources.matching import drop_extension, fold_case, match_names
from feedline.sources.names import SPLIT_WORDS, SPLITS, check_split, parse_name
from feedline.sources.paths import (
    IMAGE_EXTENSIONS,
    Missing,
    PathLike,
    contents,
    make_absolute,
    refuse_missing,
    require_path,
)
from feedline.sources.shards.shard import shared_listings
from feedline.sources.tree import Folder, read_file, read_lines

_IMAGES_FOLDER = re.compile(r"(?is)(.*[/\\](?:\w*[-_])?)((?:jpeg)?images)((?:[-_]\w*)?(?:[/\\].*)?)")
_NOTES = re.compile(rf"(?i)(classes|_?labels|readme.*|licen[cs]e|source|{'|'.join(SPLIT_WORDS)})\.txt")


# Label Studio writes a space as %20, and some tools keep the image's extension.
_LABEL_NAMES = str, lambda name: fold_case(drop_extension(unquote(name)))

_ROW = re.compile(r"\s*\d+(\.0*)?([ \t]+[-+\d.eE]+){4}")
_FILES_TRIED = 64


class Finder:
    """Paths are absolute. Links are left unresolved, as labels lie beside a link to images."""

    def __init__(self, config: Config, encoding: str | None = None) -> None:
        self._config, self._encoding = config, encoding
        self._listing = functools.cache(_listing)
        self._scanned: set[str] = set()
        """The folders all of whose images were taken."""
        self.problems: dict[str, str] = {}
        """For `refuse_missing`."""

    def has(self, split: str) -> bool:
        return all(any(map(os.path.exists, self._guesses(entry))) for entry in self._config.splits[split])

    def images(self, split: str) -> list[str]:
        found = []
        for entry in self._config.splits[split]:
            if os.path.isdir(path := self._located(split, entry)):
                found += (images := [*(side := side_of("images", path)).paths()])
                self.problems |= side.unreadable
                self._scanned.update(map(os.path.dirname, images))
            else:
                found += [path] if path.lower().endswith(IMAGE_EXTENSIONS) else self._listed(path)
        return found

    def labels(self, images: Sequence[str]) -> list[str | None]:
        """The label file of each image. One that is left over in a folder that was taken whole is a problem."""
        rows_in = defaultdict(list)
        for row, image in enumerate(images):
            rows_in[image.rpartition(os.sep)[0]].append(row)
        found: list[str | None] = [None] * len(images)
        for folder, rows in rows_in.items():
            for place in label_folders(folder):
                if not (files := [name for name in self._listing(place) if name.lower().endswith(".txt")]):
                    continue
                stems = [images[row].rpartition(os.sep)[2].rpartition(".")[0] for row in rows]
                indices = match_names(stems, [name[:-4] for name in files], _LABEL_NAMES, place).tolist()
                for row, index in zip(rows, indices, strict=True):
                    if index >= 0 and not found[row]:
                        found[row] = place + os.sep + files[index]
                lone = {*files}.difference(files[index] for index in indices if index >= 0)
                for name in sorted(lone) if folder in self._scanned else ():
                    if not _NOTES.fullmatch(name):
                        self.problems[place + os.sep + name] = (
                            "it has no image. Add that, or remove the file."
                        )
        return found

    def _located(self, split: str, entry: str) -> str:
        for path in (tried := [*dict.fromkeys(map(os.path.normpath, self._guesses(entry)))]):
            if os.path.exists(path):
                return path
        folder = self._config.folder
        raise FileNotFoundError(
            f"{self._config.source} gives {entry!r:.200} for {split}. Looked for that at {format_list(tried, 3)}. "
            f"{folder} holds {contents(folder)}. Mend the path, or fetch the data: feedline never runs `download`."
        )

    def _guesses(self, entry: str) -> Iterator[str]:
        top, base, entry = self._config.folder, _slashed(self._config.base), _slashed(entry)
        if entry.startswith("../") and not base:  # Roboflow's. What does lie above may be another dataset
            yield os.path.join(top, entry[3:])
        yield os.path.join(top, base, entry)
        yield os.path.join(top, "datasets", base, entry)
        entries = [
            os.path.join(base, _slashed(each)) for split in self._config.splits.values() for each in split
        ]
        for tail in _tails(os.path.join(base, entry), entries):
            yield os.path.join(top, tail)

    def _listed(self, file: str) -> list[str]:
        lines = [*map(_slashed, read_lines(file, self._encoding))]
        tops = os.path.dirname(file), self._config.folder

        @functools.cache
        def places(folder: str) -> list[str]:
            tails = [folder, *_tails(folder, [folder])]
            return [os.path.normpath(os.path.join(top, tail)) for tail in tails for top in tops]

        found = []
        for line in lines:
            folder, _, name = line.rpartition("/")
            if place := next((each for each in places(folder) if name in self._listing(each)), None):
                found.append(place + os.sep + name)
            else:
                problem = (
                    f"{os.path.basename(file)} lists it, but it is not there. Add it, or remove its line."
                )
                self.problems[os.path.join(places(folder)[0], name)] = problem
        if not found:
            raise DataError(
                f"None of the images in {file} is there: {format_list(lines, 2):.300}. Mend the paths"
            )
        return found


def label_folders(images: str) -> list[str]:
    """Where the labels of a folder of images may be. Darknet keeps them beside the images."""
    match = _IMAGES_FOLDER.fullmatch(images)
    found = [f"{match[1]}{name}{match[3]}" for name in ("labels", "Labels", "LABELS")] if match else []
    return [*([each for each in found if os.path.isdir(each)] or found)[:1], images]


def _listing(folder: str) -> frozenset[str]:
    listed = Folder.at(folder) if os.path.isdir(folder) else None
    return frozenset([*listed.images, *listed.listing.files] if listed else ())


def _slashed(path: str) -> str:
    return os.path.expanduser(path.replace("\\", "/").replace("\0", "?"))


def _tails(path: str, siblings: Sequence[str]) -> Iterator[str]:
    """A path less ever more of its start, but never less what tells its split from its siblings'."""
    parts = path.split("/")[-64:]
    for count in range(1, len(parts) + 1):
        head, tail = "/".join(parts[:count]), "/".join(parts[count:])
        is_shared = all(f"{each}/".startswith(f"{head}/") for each in siblings)
        if parse_name(tail).split or (is_shared and not parse_name(head).split):
            yield tail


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
    """YOLO's boxes, polygons or poses, with the columns `image`, `objects` and `path`.

    An image whose label file is missing or empty has no objects. Oriented boxes are not supported.

    Args:
        path: The YAML file or its folder, or a folder with `images` and `labels`, or with the labels beside the images.
        split: "train", "val", "test" or "all".
        masks: Give each object's polygon as `masks`.
        keypoints: Give `keypoints`, as the YAML's kpt_shape and flip_idx describe them.
        background: Add 1 to every label, so that 0 is the background, as an R-CNN needs.
        missing: "skip" leaves out listed images that are absent, and label files that have no image.
        encoding: Of the YAML and the lists, if they are not Unicode.
    """
    split, encoding = check_split(split) or "train", check_encoding(encoding)
    flags = {"masks": masks, "keypoints": keypoints, "background": background}
    flags = {name: checks.flag(name, value) for name, value in flags.items()}
    if not (config := find_config(top := require_path(path, "a YOLO dataset"), encoding)):
        raise FileNotFoundError(
            f"Looked for a data.yaml, or for images with label files, in {top}. It holds {contents(top)}."
        )
    if split == "all":
        parts = (
            yolo(path, each, **flags, missing=missing, encoding=encoding) for each in _list_splits(config)
        )
        return reduce(Dataset.concat, parts)
    if (
        [*config.splits] == ["train"]
        and split == parse_name(config.folder.name).split
        and config.source == config.folder
    ):
        split = "train"
    if split not in config.splits:
        raise FileNotFoundError(
            f"Looked for the split {split!r} in {config.source}. It has {format_list(config.splits)}."
        )
    if keypoints and not config.pose:
        raise DataError(
            f"{config.source} has no kpt_shape, such as [17, 3]. Add that, or leave keypoints=True out"
        )
    finder, flaws = Finder(config, encoding), Flaws(f"the split {split!r} of {config.source}")
    files = finder.labels(images := finder.images(split))
    if not any(files) and split != "test":
        raise DataError(
            f"None of the {len(images):,} images for {split} in {config.source} has labels. Those of {images[0]} "
            f"would be a .txt file of its name in {format_list(label_folders(os.path.dirname(images[0])))}. "
            "For the images alone, use fl.image_folder"
        )
    refuse_missing(finder.problems, missing)
    reader = LabelReader(images, files, config.names.keys() or None, config.pose, masks, keypoints, flaws)
    objects = reader.read()
    if not len(objects.boxes):
        flaws.add("images, which are all, have no objects", images[0], len(images))
    flaws.tell()
    classes = [config.names.get(number, str(number)) for number in range(max(config.names, default=-1) + 1)]
    if background:
        objects = objects.with_fields({"labels": objects.fields["labels"] + 1})
        classes = classes and ["background", *classes]
    folder = os.path.join(os.path.normpath(config.folder), "")
    prefix = _as_given(path, folder) if all(image.startswith(folder) for image in images) else None
    names = StringArray(images if prefix is None else (image[len(folder) :] for image in images))
    table = AnnotatedTable(f"YOLO {config.folder.name} {split}", folder, prefix or "", names, objects)
    table.repeats = reader.repeats
    unlabelled = (image for image, file in zip(images, files, strict=True) if not file)
    table.unpaired = dict.fromkeys(
        unlabelled, "it has no label file, so it is background. If that is meant, add an empty one."
    )
    return make_dataset(
        table,
        classes=classes or None,
        call=(
            "yolo",
            {"path": os.fspath(path), "split": split, **flags, "missing": missing, "encoding": encoding},
        ),
        decode=["image"],
        targets={
            "objects": Objects("xyxy", normalized=True, flip_pairs=config.flip_pairs if keypoints else None)
        },
        is_upright=True,
    )


def _as_given(path: PathLike, folder: str) -> str:
    """Relative, if the user's path was."""
    if os.path.isabs(os.path.expanduser(path)):
        return folder
    return os.path.join(os.path.relpath(folder), "").removeprefix(f".{os.sep}")


def _list_splits(config: Config) -> tuple[str, ...]:
    """Roboflow's YAML names all three, whichever were exported."""
    named = tuple(split for split in SPLITS if split in config.splits)
    return tuple(filter(Finder(config).has, named)) or named


def find_yolo(view: Evidence) -> Iterator[Reading]:
    """Classes and masks are described by such YAML files too, so a tree must show some labels."""
    call = ReaderCall.of(yolo, view.path, view.asked or "train")
    if view.only:
        if view.only.suffix in YAML and (config := find_config(make_absolute(view.path), view.encoding)):
            yield Reading("YOLO", call, [view.top], [view.only], splits=_list_splits(config))
        return
    if view.top.archive:
        return
    labels = [file for file in view.files if file.suffix == ".txt"]
    # A held-out split may have no labels of its own, or lie wherever the YAML says.
    may_be_yolo = view.split != "train" and any(file.suffix in YAML for file in view.files)
    if _shows_labels(view) or (
        may_be_yolo and _shows_labels(Evidence(view.top, view.path, None, view.encoding))
    ):
        config = find_config(make_absolute(view.path), view.encoding)
    elif not (view.image_folders or view.splits) and any(
        file.suffix in YAML for file in view.top.files
    ):  # the images lie elsewhere
        config = None
        with suppress(DataError):
            config = find_config(make_absolute(view.path), view.encoding)
    else:
        return
    if config:
        is_split = [*config.splits] != ["train"] or config.source != config.folder or bool(view.splits)
        files = [*labels, *(file for file in view.files if file.suffix in YAML)]
        yield Reading(
            "YOLO", call, [view.top], files, splits=_list_splits(config) if is_split else (), is_listed=True
        )


def _shows_labels(view: Evidence) -> bool:
    """Whether text files lie in `labels` or one to an image, and hold YOLO's rows or are declared to."""
    files = view.sidecars.get(".txt") or [
        file
        for file in view.files
        if file.suffix == ".txt" and "labels" in file.folder[len(view.top.path) :].lower()
    ]
    texts = (
        decode_text(read_file(file.path, 256), errors="replace")
        for file in files[:: len(files) // _FILES_TRIED + 1]
    )
    filled = [text for text in texts if text.strip()]
    is_declared = any(
        file.suffix in YAML or is_class_list(file.name) for folder in view.folders for file in folder.files
    )
    is_in_labels = any("labels" in file.folder[len(view.top.path) :].lower() for file in files[:1])
    signs = is_declared, is_in_labels, bool(files and not filled)
    return any(map(_ROW.match, filled)) or (bool(files) and sum(signs) > 1)
