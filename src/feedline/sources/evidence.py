"""What a tree holds for one split besides its images, all of which a reading must account for."""

import functools
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from feedline.core.errors import listing
from feedline.formats.coco.document import looks_like_coco, map_json
from feedline.formats.text import decode_text
from feedline.sources.folders.partners import Pairing, find_pairings
from feedline.sources.matching import drop_extension, pick_image_names
from feedline.sources.names import PICTURE_FOLDERS, parse_name
from feedline.sources.reading import Reading
from feedline.sources.splits import MAX_STRAY_IMAGES, SplitView
from feedline.sources.tree import MAX_ILLUSTRATIONS, File, Folder, read_file

TABLES = ".csv", ".tsv", ".txt", ".jsonl", ".ndjson", ".lst", ".list"
_DOCUMENTS = ".json", ".xml", ".yaml", ".yml"
_NOTES = re.compile(
    r"(?i)(read_?me|licen[cs]e|copying|source|credit|attribution|citation|notice|changelog|author|requirement"
    r"|(md5|sha\d*|check)_?sum|.*(submi[st]|prediction)|(sample|results)\.|classes\.|class_?names|label_?map).*"
    r"|.*\.(md|rst|pdf|html?|py|ipynb|sh|log|md5|sha\d*|cache|names|xmp|aae|[tjp][fg]w|aux\.xml"
    r"|mov|mp4|avi|zip|tar|t?gz|heic|cr[23]|nef|arw|dng|psd)"
)
_HEAD, _LINES, _SAMPLED, _MAX_LOOKED_INTO = 1 << 18, 200, 32, 128
_ROWS_OF_A_DOCUMENT, _MAX_READ_WHOLE = 8, 16 << 20
_ID_HEADING = re.compile(r"(?i)id|file|image|img|name|path")
_CELL = r"[^,;|\"'<>=\[\]{}:\t\r\n]+"


class Evidence(SplitView):
    """What every format is given.

    Args:
        top: The folder that is opened, or that of the file.
        path: As the user gave it.
        asked: The split that the user asked for, "all", or None.
        encoding: Of text files.
        only: The one file of annotations to look at, if that is what was opened.
    """

    def __init__(
        self, top: Folder, path: str, asked: str | None, encoding: str | None, only: File | None = None
    ) -> None:
        super().__init__(top, asked if asked in ("val", "test") else "train")
        self.path, self.asked, self.encoding, self.only = path, asked, encoding, only
        self.cache: dict[Any, Any] = {}
        """For what two formats would otherwise each work out."""
        self.remarks: list[str] = []
        """Why a file gave no reading, in case nothing else fits."""

    @functools.cached_property
    def named_split(self) -> str | None:
        """The split that the top itself is, as `data/valid` is, if it has none inside."""
        name = parse_name(self.top.name.partition(".")[0])
        return name.split if name.is_generic and not self.splits else None

    @functools.cached_property
    def is_present(self) -> bool:
        """Whether anything says that this split is there."""
        if self.only:
            return self.split == (find_split_of(self.only) or "train")
        if self.split in (*self.splits, self.named_split) or any(map(self.split_of_file, self.lists)):
            return True
        return self.split == "train" and (not self.splits or self.has_rows)

    def split_of_file(self, file: File) -> str | None:
        split = parse_name(file.stem).split
        return None if split == self.named_split or self.only else split

    @functools.cached_property
    def files(self) -> list[File]:
        """Every file that is no image, note or clutter, and is not among another split's images."""
        folders = (each for each in self.folders if self.is_counted(each) or not each.image_count)
        return [file for folder in folders for file in folder.files if not _NOTES.fullmatch(file.name)]

    @functools.cached_property
    def sidecars(self) -> dict[str, list[File]]:
        """By extension, the files that sit one to an image."""
        groups = defaultdict(list)
        for file in [] if self.only else self.files:
            groups[file.suffix].append(file)
        images = self.image_count
        samples = {
            suffix: {file.stem for file in files[:: len(files) // _SAMPLED + 1]}
            for suffix, files in groups.items()
            if 0 < images <= 10 * len(files)
        }
        named = pick_image_names(set().union(*samples.values()), self.image_folders)

        def are_as_many(suffix: str) -> bool:
            """Their names may differ from the images', as `gt_7.txt` does from `img_7.jpg`."""
            are_lists = all(parse_name(stem).split for stem in samples[suffix])
            return 2 * len(groups[suffix]) >= max(images, 4 * MAX_STRAY_IMAGES) and not are_lists

        return {
            suffix: groups[suffix]
            for suffix, stems in samples.items()
            if stems & named or are_as_many(suffix)
        }

    @property
    def lists(self) -> list[File]:
        """The files that name several of the images, and are not named for another split."""
        return [file for file in self._all_lists if self.split_of_file(file) in (None, self.split)]

    def lists_every_image(self, file: File) -> bool:
        """Whether a file names all of the split's images and no splits, so that to leave it unread changes no row."""
        words = _Head.of(file, self.encoding, _MAX_READ_WHOLE).words
        if (
            len(
                {
                    name.split
                    for word in words
                    if len(word) < 12 and (name := parse_name(word)).split and not name.rest
                }
            )
            > 1
        ):
            return False
        root, partners = self.find_image_root(), [pairing.folder for pairing in self.pairings]
        own = [each for each in self.image_folders if root.holds(each.path) and each not in partners]
        named = {drop_extension(word.rpartition("/")[2]) for word in pick_image_names(words, own)}
        return bool(own) and all(drop_extension(name) in named for folder in own for name in folder.images)

    @functools.cached_property
    def _all_lists(self) -> list[File]:
        if self.only or not self.image_folders:
            return [self.only] if self.only else []
        elsewhere = {*self.splits} - {self.split}  # the lists of a split with its own folder are about that
        texts = [
            file
            for file in self.files
            if file.suffix in TABLES + _DOCUMENTS
            if file.suffix not in self.sidecars or (file.stem.isalpha() and parse_name(file.stem).split)
            if self.split_of_file(file) not in elsewhere
        ]
        nearest = sorted(texts, key=lambda file: file.folder.count(os.sep))[:_MAX_LOOKED_INTO]
        heads = {file: _Head.of(file, self.encoding) for file in nearest}
        named = pick_image_names(set().union(*(head.words for head in heads.values())), self.image_folders)
        stored = [file for file in self.files if file.name.lower() == "metadata.parquet"]
        # `Meta/3.png` is not `Test/3.png`.
        ours = {part for folder in self.image_folders for part in folder.path.split(os.sep)}
        theirs = {
            name
            for folder in self.folders
            for name in folder.listing.folders
            if not parse_name(name).is_generic or parse_name(name).split
        } - ours
        named = {word for word in named if theirs.isdisjoint(word.split("/")[-2:-1])}
        lists = [file for file, head in heads.items() if self._is_list(file, head, named)]
        usual = {name.split for file in lists if not (name := parse_name(file.stem)).is_rare}
        return [
            file for file in lists if not (name := parse_name(file.stem)).is_rare or name.split not in usual
        ] + stored

    def _is_list(self, file: File, head: "_Head", named: set[str]) -> bool:
        files = {word for word in head.words & named if word != drop_extension(word)}
        has_extensions = any(word != drop_extension(word) for word in head.words)
        ids = set() if has_extensions and head.may_hold_ids else (head.words & named) - files
        if not head.may_hold_ids or (head.rows < _LINES and 20 * len(ids) < self.image_count):
            ids = {word for word in ids if not word.isdecimal()}  # which any file may hold
        if self.split_of_file(file):  # a split may list videos or classes
            ids |= head.words & {folder.name for folder in self.image_folders}
        return (
            len(files) >= min(2, self.image_count, head.rows)
            or 2 * len(ids) >= min(head.rows, self.image_count)
            or (file.stem.lower() == "metadata" and "file_name" in head.words)
            or (
                file.suffix == ".json" and not self.top.archive and looks_like_coco(map_json(Path(file.path)))
            )
        )

    @functools.cached_property
    def has_many_images(self) -> bool:
        """Whether they are more than the illustrations of a dataset in another format."""
        folders = [each for each in self.image_folders if not PICTURE_FOLDERS.fullmatch(each.name)]
        are_split = len(self.splits) > 1 and self.has_own_images
        are_classes = len({*folders} - {self.top}) > 1 and self.image_count > MAX_STRAY_IMAGES
        return self.image_count > MAX_ILLUSTRATIONS or are_classes or are_split

    @functools.cached_property
    def pairings(self) -> list[Pairing]:
        return find_pairings(self) if self.image_folders and not self.only else []

    def find_unplaced(self, reading: Reading) -> list[str]:
        """What a reading does not account for, each as a clause."""
        clauses = []

        def name(paths: Sequence[str]) -> str:
            return listing((os.path.relpath(path, self.top.path) for path in paths), 3)

        left = [each for each in self.image_folders if not any(f.holds(each.path) for f in reading.folders)]
        if (count := sum(each.image_count for each in left)) > min(MAX_STRAY_IMAGES, self.image_count // 2):
            clauses.append(f"leaves out the {count:,} image(s) in {name([each.path for each in left])}")
        targets = [
            each for each in self.pairings if not any(f.holds(each.folder.path) for f in reading.targets)
        ]
        if targets:
            clauses.append(
                f"does not take {listing((each.partners for each in targets), 3)} for masks or targets"
            )
        read = set(reading.files)
        lists = [file for file in (self.lists if reading.is_listed else self._all_lists) if file not in read]
        if reading.has_targets:  # as ADE20K's scenes lie beside its masks
            lists = [file for file in lists if not self.lists_every_image(file)]
        if lists:
            clauses.append(f"does not read {name([file.path for file in lists])}, which names the images")
        for files in self.sidecars.values():
            if unread := [file.path for file in files if file not in read and file not in self._all_lists]:
                clauses.append(
                    f"does not read the files that sit one to an image, such as {name(unread[:1])}"
                )
        return clauses


def find_split_of(file: File) -> str | None:
    """Return the split that a file is named for, or else its folder."""
    return parse_name(file.stem).split or parse_name(os.path.basename(file.folder)).split


class _Head(NamedTuple):
    """The start of a text file."""

    words: set[str]
    """Its cells, and their first words."""
    rows: int
    may_hold_ids: bool
    """It is a table with no header, or with a heading for files. Other numbers may be epochs."""

    @classmethod
    def of(cls, file: File, encoding: str | None, max_bytes: int = _HEAD) -> "_Head":
        text = decode_text(read_file(file.path, max_bytes), encoding, errors="replace")
        lines = (
            [line for line in text.splitlines()[: _LINES if max_bytes == _HEAD else None] if line.strip()]
            if file.suffix in TABLES
            else []
        )
        cells = {cell.strip() for cell in re.findall(_CELL, "\n".join(lines) or text)}
        if not lines and max_bytes == _HEAD:  # coordinates, of which there are many
            cells = {cell for cell in cells if cell.strip("0123456789.-e ")}
        may_hold_ids = any(_ID_HEADING.search(line) for line in lines[:3]) or any(
            line[0].isdecimal() for line in lines[:1]
        )
        words = cells | {word for cell in cells for word in cell.split()[:2]}
        return cls(words, len(lines) or _ROWS_OF_A_DOCUMENT, may_hold_ids)
