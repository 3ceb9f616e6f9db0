"""The files that belong to one split: its images, the lists that name them, their sidecars and their masks."""

import functools
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from feedline.core.errors import format_list
from feedline.io.coco import looks_like_coco, map_json
from feedline.io.text import decode_text
from feedline.sources.candidates import Candidate
from feedline.sources.folders.target_search import Pairing, find_pairings
from feedline.sources.matching import drop_extension, pick_image_names
from feedline.sources.names import ILLUSTRATION_FOLDERS, parse_name
from feedline.sources.paths import TABLE_EXTENSIONS, YAML_EXTENSIONS, PathLike, make_absolute
from feedline.sources.shards.find import is_image_archive
from feedline.sources.splits import MAX_STRAY_IMAGES, SplitView
from feedline.sources.tree import MAX_ILLUSTRATIONS, File, Folder, read_file

_ANNOTATION_EXTENSIONS = ".json", *YAML_EXTENSIONS, *TABLE_EXTENSIONS
_ANNOTATION_FOLDERS = "annotations", "annotation", "labels", "meta", "lists", "splits"
"""These lie beside the images, and not above them."""
_IGNORED_FILES = re.compile(
    r"(?i)(read_?me|licen[cs]e|copying|source|credit|attribution|citation|notice|changelog|author|requirement"
    r"|(md5|sha\d*|check)_?sum|.*(submi[st]|prediction)|(sample|results)\.|classes\.|class_?names|label_?map).*"
    r"|.*\.(md|rst|pdf|html?|py|ipynb|sh|log|md5|sha\d*|cache|names|xmp|aae|[tjp][fg]w|aux\.xml"
    r"|mov|mp4|avi|zip|tar|t?gz|heic|cr[23]|nef|arw|dng|psd)"
)
_SIDECARS_SAMPLED = 32
_MAX_FILES_SAMPLED = 128
_SAMPLE_BYTES, _SAMPLE_LINES = 1 << 18, 200
_WHOLE_FILE_BYTES = 16 << 20
_ROWS_IN_A_DOCUMENT = 8
"""How many rows a JSON, XML or YAML file is assumed to have."""
_ID_HEADER = re.compile(r"(?i)id|file|image|img|name|path")
_CELL = r"[^,;|\"'<>=\[\]{}:\t\r\n]+"


@dataclass(frozen=True)
class Request:
    """What `fl.open` was asked for. Every format's finder takes one."""

    path: PathLike
    split: str | None
    """One of `SPLITS`, "all" or None."""
    encoding: str | None

    @property
    def given(self) -> str:
        """The path as the user spelled it."""
        return os.fspath(self.path)

    @functools.cached_property
    def inventory(self) -> "Inventory | None":
        """The split's files. It is None for a file that is neither an archive of images nor the split's annotations."""
        given, absolute, split = self.given, make_absolute(self.path), self.split
        is_default = split in (None, "train", "all")
        if not absolute.is_file():
            top = Folder.require(given, "a dataset")
            named = parse_name(top.name).split
            if named in ("val", "test") and is_default and SplitView(top, None).splits == (named,):
                split = named  # unzipping has left `val/val`
            return Inventory(top, given, split, self.encoding)
        if absolute.suffix.lower() not in _ANNOTATION_EXTENSIONS:
            archive = Folder.from_path(given) if is_image_archive(absolute) else None
            return Inventory(archive, given, split, self.encoding) if archive else None
        parent, name = os.path.split(given)
        file = File(str(absolute.parent), parent, name)
        if absolute.parent.name.lower() in _ANNOTATION_FOLDERS:
            parent = os.path.normpath(os.path.join(parent, os.pardir))
        named = None if file.suffix in YAML_EXTENSIONS else find_split_in_path(file)
        if named and not is_default and split != named:
            return None
        top = Folder.require(parent or os.curdir, "a dataset")
        return Inventory(top, given, named or split, self.encoding, file)


class Inventory(SplitView):
    """One split's view of a tree, with the files that describe its images.

    Args:
        top: The folder that was opened, or the folder of `opened_file`.
        path: The path as the user gave it.
        requested: The split that the user asked for, "all", or None.
        encoding: The encoding of text files that are not Unicode.
        opened_file: The annotation file, if the user opened that and not a folder. No other is then looked at.
    """

    def __init__(
        self,
        top: Folder,
        path: str,
        requested: str | None,
        encoding: str | None,
        opened_file: File | None = None,
    ) -> None:
        super().__init__(top, requested if requested in ("val", "test") else "train")
        self.path, self.requested, self.encoding, self.opened_file = path, requested, encoding, opened_file
        self.parsed_tables: dict[File, Any] = {}
        """A cache for the tables that two formats would otherwise each parse."""
        self.hints: list[str] = []
        """Why a file gave no candidate, for the error if nothing else fits."""

    @property
    def is_folder_on_disk(self) -> bool:
        """Whether the user opened a folder, and not an archive or an annotation file."""
        return not (self.opened_file or self.top.archive)

    @functools.cached_property
    def top_split(self) -> str | None:
        """The split that the top folder itself is named for, as `data/valid` is, if it has no splits inside."""
        name = parse_name(self.top.name.partition(".")[0])
        return name.split if name.is_generic and not self.splits else None

    @functools.cached_property
    def is_present(self) -> bool:
        """Whether anything says that this split is there."""
        if self.opened_file:
            return self.split == (find_split_in_path(self.opened_file) or "train")
        if self.split in (*self.splits, self.top_split) or any(map(self.get_file_split, self.lists)):
            return True
        return self.split == "train" and (not self.splits or self.has_rows)

    @functools.cached_property
    def has_many_images(self) -> bool:
        """Whether the images are more than the illustrations of a dataset in another format."""
        folders = {folder for folder in self.image_folders if not ILLUSTRATION_FOLDERS.fullmatch(folder.name)}
        are_split = len(self.splits) > 1 and self.has_split_folder
        are_classes = len(folders - {self.top}) > 1 and self.image_count > MAX_STRAY_IMAGES
        return self.image_count > MAX_ILLUSTRATIONS or are_classes or are_split

    @functools.cached_property
    def files(self) -> list[File]:
        """Every file that is no image, README, licence or clutter, and is not among another split's images."""
        folders = (folder for folder in self.folders if self.is_counted(folder) or not folder.image_count)
        return [
            file for folder in folders for file in folder.files if not _IGNORED_FILES.fullmatch(file.name)
        ]

    @functools.cached_property
    def sidecars(self) -> dict[str, list[File]]:
        """By extension, the files of which there is one for each image, such as YOLO's labels."""
        if self.opened_file:
            return {}
        by_suffix = defaultdict(list)
        for file in self.files:
            by_suffix[file.suffix].append(file)
        image_count = self.image_count
        sampled_stems = {
            suffix: {file.stem for file in files[:: len(files) // _SIDECARS_SAMPLED + 1]}
            for suffix, files in by_suffix.items()
            if 0 < image_count <= 10 * len(files)
        }
        image_stems = pick_image_names(set().union(*sampled_stems.values()), self.image_folders)
        sidecars = {}
        for suffix, stems in sampled_stems.items():
            # Their names may differ from the images', as `gt_7.txt` does from `img_7.jpg`.
            are_as_many = 2 * len(by_suffix[suffix]) >= max(image_count, 4 * MAX_STRAY_IMAGES)
            if stems & image_stems or (are_as_many and not all(parse_name(stem).split for stem in stems)):
                sidecars[suffix] = by_suffix[suffix]
        return sidecars

    @property
    def lists(self) -> list[File]:
        """The files that name several of the images, and are not named for another split."""
        return [file for file in self._all_lists if self.get_file_split(file) in (None, self.split)]

    @functools.cached_property
    def pairings(self) -> list[Pairing]:
        """The ways in which some of the images may be masks or other targets of the rest."""
        return find_pairings(self) if self.image_folders and not self.opened_file else []

    def get_file_split(self, file: File) -> str | None:
        """Return the split that a file is named for, unless the user opened that very split or file."""
        split = parse_name(file.stem).split
        return None if split == self.top_split or self.opened_file else split

    def list_omissions(self, candidate: Candidate) -> list[str]:
        """Say what a candidate does not account for, in clauses such as "does not read labels.csv"."""

        def format_paths(entries: Sequence[File | Folder]) -> str:
            return format_list((os.path.relpath(entry.path, self.top.path) for entry in entries), 3)

        clauses = []
        left_out = [
            folder
            for folder in self.image_folders
            if not any(root.contains(folder.path) for root in candidate.folders)
        ]
        if (count := sum(folder.image_count for folder in left_out)) > min(
            MAX_STRAY_IMAGES, self.image_count // 2
        ):
            clauses.append(f"leaves out the {count:,} image(s) in {format_paths(left_out)}")
        unused_targets = [
            pairing.targets
            for pairing in self.pairings
            if not any(root.contains(pairing.folder.path) for root in candidate.target_folders)
        ]
        if unused_targets:
            clauses.append(f"does not take {format_list(unused_targets, 3)} for masks or targets")
        read = set(candidate.files)
        lists = [
            file for file in (self.lists if candidate.is_listed else self._all_lists) if file not in read
        ]
        if candidate.has_targets:  # as ADE20K's list of scenes lies beside its masks
            lists = [file for file in lists if not self._lists_every_image(file)]
        if lists:
            clauses.append(f"does not read {format_paths(lists)}, which names the images")
        for files in self.sidecars.values():
            if unread := [file for file in files if file not in read and file not in self._all_lists]:
                clauses.append(
                    f"does not read the files that sit one to an image, such as {format_paths(unread[:1])}"
                )
        return clauses

    @functools.cached_property
    def _all_lists(self) -> list[File]:
        """The files that name several of the images, whichever split they are named for."""
        if self.opened_file:
            return [self.opened_file]
        if not self.image_folders:
            return []
        other_splits = {*self.splits} - {
            self.split
        }  # the lists of a split with its own folder are about that
        text_files = [
            file
            for file in self.files
            if file.suffix in (*_ANNOTATION_EXTENSIONS, ".xml")
            if file.suffix not in self.sidecars or (file.stem.isalpha() and parse_name(file.stem).split)
            if self.get_file_split(file) not in other_splits
        ]
        nearest = sorted(text_files, key=lambda file: file.folder.count(os.sep))[:_MAX_FILES_SAMPLED]
        samples = {file: _sample_text(file, self.encoding) for file in nearest}
        image_names = self._pick_own_images(set().union(*(sample.words for sample in samples.values())))
        lists = [file for file, sample in samples.items() if self._is_list(file, sample, image_names)]
        names = {file: parse_name(file.stem) for file in lists}
        usual_splits = {name.split for name in names.values() if not name.is_rare}
        lists = [file for file, name in names.items() if not name.is_rare or name.split not in usual_splits]
        return lists + [file for file in self.files if file.name.lower() == "metadata.parquet"]

    def _pick_own_images(self, words: set[str]) -> set[str]:
        """Return the words that name the split's images. `Meta/3.png` does not name `Test/3.png`."""
        other_folders = {
            name
            for folder in self.folders
            for name in folder.listing.folders
            if not parse_name(name).is_generic or parse_name(name).split
        }
        other_folders -= {part for folder in self.image_folders for part in folder.path.split(os.sep)}
        image_names = pick_image_names(words, self.image_folders)
        return {word for word in image_names if other_folders.isdisjoint(word.split("/")[-2:-1])}

    def _is_list(self, file: File, sample: "_TextSample", image_names: set[str]) -> bool:
        file_names = {word for word in sample.words & image_names if word != drop_extension(word)}
        has_extensions = any(word != drop_extension(word) for word in sample.words)
        ids = set() if has_extensions and sample.may_hold_ids else (sample.words & image_names) - file_names
        if not sample.may_hold_ids or (sample.rows < _SAMPLE_LINES and 20 * len(ids) < self.image_count):
            ids = {word for word in ids if not word.isdecimal()}  # any file may hold numbers
        if self.get_file_split(file):  # a split may list videos or classes
            ids |= sample.words & {folder.name for folder in self.image_folders}
        return (
            len(file_names) >= min(2, self.image_count, sample.rows)
            or 2 * len(ids) >= min(sample.rows, self.image_count)
            or (file.stem.lower() == "metadata" and "file_name" in sample.words)
            or (
                file.suffix == ".json" and not self.top.archive and looks_like_coco(map_json(Path(file.path)))
            )
        )

    def _lists_every_image(self, file: File) -> bool:
        """Whether a file names all of the split's images and no splits, so that leaving it unread changes no row."""
        words = _sample_text(file, self.encoding, is_whole=True).words
        short_names = (parse_name(word) for word in words if len(word) < 12)
        if len({name.split for name in short_names if name.split and not name.rest}) > 1:
            return False
        root, target_folders = self.find_image_root(), [pairing.folder for pairing in self.pairings]
        folders = [
            folder
            for folder in self.image_folders
            if root.contains(folder.path) and folder not in target_folders
        ]
        stems = {drop_extension(word.rpartition("/")[2]) for word in pick_image_names(words, folders)}
        return bool(folders) and all(
            drop_extension(name) in stems for folder in folders for name in folder.images
        )


def find_split_in_path(file: File) -> str | None:
    """Return the split that a file, or else its folder, is named for."""
    return parse_name(file.stem).split or parse_name(os.path.basename(file.folder)).split


class _TextSample(NamedTuple):
    words: set[str]
    """The file's cells, and the first two words of each."""
    rows: int
    may_hold_ids: bool
    """Whether it is a table with no header, or with a header for files. In any other, numbers may be epochs."""


def _sample_text(file: File, encoding: str | None, *, is_whole: bool = False) -> _TextSample:
    """Collect the words at the start of a text file, or in all of it, without knowing its format."""
    max_bytes, max_lines = (_WHOLE_FILE_BYTES, None) if is_whole else (_SAMPLE_BYTES, _SAMPLE_LINES)
    text = decode_text(read_file(file.path, max_bytes), encoding, errors="replace")
    lines = [*filter(str.strip, text.splitlines()[:max_lines])] if file.suffix in TABLE_EXTENSIONS else []
    cells = {cell.strip() for cell in re.findall(_CELL, "\n".join(lines) or text)}
    if not lines and not is_whole:  # drop coordinates, of which a document has many
        cells = {cell for cell in cells if cell.strip("0123456789.-e ")}
    may_hold_ids = bool(lines) and (lines[0][0].isdecimal() or any(map(_ID_HEADER.search, lines[:3])))
    words = cells | {word for cell in cells for word in cell.split()[:2]}
    return _TextSample(words, len(lines) or _ROWS_IN_A_DOCUMENT, may_hold_ids)
