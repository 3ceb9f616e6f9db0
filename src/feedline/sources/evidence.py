"""What a tree holds for one split, and the readings that must account for it."""

import functools
import inspect
import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from feedline.core.errors import DataError, format_list, redacted
from feedline.engine.dataset import Dataset
from feedline.io.coco import looks_like_coco, map_json
from feedline.io.text import decode_text
from feedline.sources.folders.pairing import paired, side_of
from feedline.sources.matching import drop_extension, pick_image_names
from feedline.sources.names import PICTURE_FOLDERS, parse_name
from feedline.sources.splits import MAX_STRAY_IMAGES, SplitView
from feedline.sources.tree import MAX_ILLUSTRATIONS, File, Folder, read_file

_FOLDERS_TRIED, _NAMES_TRIED = 32, 200
_ENDING = re.compile(r"(?s)(.*?)((?:[-_. ][A-Za-z]+)?\.\w+)")
"""A last word, if any, and the extension."""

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


@dataclass(frozen=True)
class ReaderCall:
    """A call of a reader. As text, it is ready to paste."""

    name: str
    """The public function's. It is "open" for a format that has no other."""
    function: Callable[..., Dataset]
    arguments: tuple[Any, ...]
    options: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, function: Callable[..., Dataset], *arguments: Any, **options: Any) -> "ReaderCall":
        name = getattr(function, "__name__", "_")
        return cls("open" if name.startswith("_") else name, function, arguments, options)

    def with_options(self, **options: Any) -> "ReaderCall":
        """With those that the reader takes, and that differ from its defaults."""
        parameters = inspect.signature(self.function).parameters
        taken = {
            name: value
            for name, value in options.items()
            if name in parameters and value != parameters[name].default
        }
        return replace(self, options={**self.options, **taken})

    def run(self) -> Dataset:
        return self.function(*self.arguments, **self.options)

    def __str__(self) -> str:
        arguments = self.arguments[: -1 if self.arguments[-1] is None else None]
        shown = [
            *(repr(redacted(each) if isinstance(each, str) else each) for each in arguments),
            *(f"{name}={value!r}" for name, value in self.options.items()),
        ]
        return f"fl.{self.name}({', '.join(shown)})"


@dataclass(frozen=True)
class Reading:
    format: str
    call: ReaderCall
    folders: Collection[Folder] = ()
    """Every image below these is a row or a target, or is left out by a list."""
    files: Collection[File] = ()
    """Those that are read, or that the format knows to be about something else."""
    targets: Collection[Folder] = ()
    """Folders that are named for masks or other targets count only if they are in or below these."""
    splits: tuple[str, ...] | Callable[[], tuple[str, ...]] | None = None
    """Where the format's own files name its splits, those, or what lists them. The call then chooses among them."""
    is_listed: bool = False
    """A list says which images are rows, so other splits may share their folder."""
    doubt: str | None = None
    """Why `fl.open` must not choose it, though the user may."""
    offer: str | None = None
    """The call that a refusal shows, for a format whose only reader is `fl.open` of the same path."""

    def list_splits(self, *found: str) -> tuple[str, ...]:
        """Return the splits that the format's own files name, or else those that the finder has `found`."""
        return found if self.splits is None else self.splits() if callable(self.splits) else self.splits

    @property
    def has_targets(self) -> bool:
        return self.call.name in ("coco", "voc", "yolo", "mask_folder", "image_pairs")


class Pairing(NamedTuple):
    images: str
    partners: str
    """Both are a folder or a glob, as the user began the path."""
    folder: Folder
    """That of the partners."""
    doubt: str | None = None


def find_pairings(view: SplitView) -> list[Pairing]:
    """Partners lie in a folder beside the images, or in a folder for each sample, or have an ending of their own."""
    root = view.find_image_root()
    above = [folder for folder in view.folders if folder.holds(root.path)]
    beside = [child for folder in above for child in view.subfolders(folder) if child not in above]
    named = {_enter(view, each): each for each in beside if parse_name(each.name).is_target}
    # With `val_images` beside `images` and `masks`, those masks are the training split's.
    has_others = view.split != "train" and view.has_own_images and "train" not in view.splits
    if has_others or any(map(view.split_of, named)):
        named = {inner: outer for inner, outer in named.items() if view.split_of(inner)}
    filled = [pair for pair in named.items() if any(folder.image_count for folder in view.walk(pair[0]))]
    pairings = filter(None, (_pair_folders(view, above, *pair) for pair in filled))
    return [*pairings] or _pair_within_samples(view, root) or _pair_by_ending(view, root)


def _enter(view: SplitView, folder: Folder) -> Folder:
    """Through lone folders that name no subject, such as this split's."""
    filled = [
        child for child in view.subfolders(folder) if any(each.image_count for each in view.walk(child))
    ]
    if len(filled) == 1 and not folder.image_count:
        is_split = view.split_of(filled[0]) != view.split_of(folder)
        if is_split or parse_name(filled[0].name).is_generic:
            return _enter(view, filled[0])
    return folder


def _pair_folders(view: SplitView, above: list[Folder], partners: Folder, outer: Folder) -> Pairing | None:
    """Plain names such as `images` and `masks` are enough. Others could be classes, so their files must pair up.

    Args:
        view: The split.
        above: The folders from the top to the images.
        partners: The folder of the supposed masks.
        outer: The one that is named for them, which is that or lies above it.
    """
    way = [folder for folder in above if not folder.holds(partners.path)]
    names = {folder: parse_name(folder.name) for folder in way}
    named = [each for each, name in names.items() if name.role == "images" or name.is_generic or name.split]
    images, are_loose = (named or above)[-1], not way and above[-1].image_count > 0
    is_plain = parse_name(outer.name).is_generic and (
        are_loose or any(names[each].is_generic for each in named)
    )
    if not way and not are_loose:
        return _pair_with_all(view, above[-1], partners) if parse_name(outer.name).is_generic else None
    if not is_plain:
        are_photos = any(name.lower().endswith(("jpg", "jpeg")) for name in partners.images[:1])
        if parse_name(outer.name).role == "masks":
            is_class = not named and are_photos
        else:  # `clear` and `rainy` are a pair, unless `fog` and `snow` lie beside them
            siblings = view.list_filled(above[-len(way) - 1])
            is_class = not named or any(
                not parse_name(each.name).role and each not in way for each in siblings
            )
        if is_class or not way or names[way[0]].is_target or not _pair_up(images, partners):
            return None
    doubt = None
    if not (named or are_loose) or parse_name(outer.name).role != "masks":
        doubt = f"The folder {partners.given} could hold masks, other images of the same scenes, or a class"
    elif (
        view.is_aside(partners)
        and not view.split_of(partners)
        and (view.split != "train" or _are_sorted_apart(images, partners))
    ):
        doubt = f"The folder {partners.given} could hold the masks of another split"
    return Pairing(images.given, partners.given, partners, doubt)


def _pair_with_all(view: SplitView, root: Folder, partners: Folder) -> Pairing | None:
    """`A`, `B` and `label`, as for change detection, where all three hold the same names."""
    others = [folder for folder in view.list_filled(root) if not folder.holds(partners.path)]
    names = [{*map(drop_extension, folder.images)} for folder in (partners, *others[:_FOLDERS_TRIED])]
    if len(others) != 2 or not names[0] or any(each != names[0] for each in names):
        return None
    doubt = f"The folder {partners.given} could hold the masks of several images, or a class"
    return Pairing(others[0].given, partners.given, partners, doubt)


def _pair_up(images: Folder, partners: Folder) -> bool:
    with suppress(DataError, FileNotFoundError):
        pairs = paired(side_of("images", images), side_of("masks", partners))
        return len(pairs.images.names) > len(pairs.lone_partners.names)
    return False


def _are_sorted_apart(images: Folder, partners: Folder) -> bool:
    """As MVTec's `train/good` and `ground_truth/broken` are."""
    ours, theirs = images.listing.folders, partners.listing.folders
    return bool(ours and theirs) and ours.keys().isdisjoint(theirs)


def _pair_within_samples(view: SplitView, root: Folder) -> list[Pairing]:
    """A folder for each sample or class, with `images` and `masks` in each."""
    if len(filled := view.list_filled(root)) > 1:
        inner = {parse_name(each.name).role: each.name for each in view.list_filled(filled[0])}
        names = inner.get("images"), inner.get("masks") or inner.get("targets")
        if names[0] and names[1] and names[0] in filled[1].listing.folders:
            images, partners = (os.path.join(root.given, "*", str(name)) for name in names)
            return [
                Pairing(
                    images, partners, root, f"The folders in {root.given} could be samples, classes or splits"
                )
            ]
    return []


def _pair_by_ending(view: SplitView, root: Folder) -> list[Pairing]:
    """`7.jpg` beside `7_mask.png`, `7_HR.png` or `7.png`. Beside `7_flipped.jpg`, both are rows."""
    for folder in [each for each in view.image_folders if root.holds(each.path)][:_FOLDERS_TRIED]:
        names, by_start = folder.images[:_NAMES_TRIED], defaultdict(list)
        for match in filter(None, map(_ENDING.fullmatch, names)):
            by_start[match[1]].append(match[2])
        endings = [ending for group in by_start.values() if len(group) > 1 for ending in group]
        kinds = sorted({*endings}, key=lambda ending: (ending.lower().endswith(".png"), ending))
        targets = [kind for kind in kinds if parse_name(drop_extension(kind)).is_target]
        if 2 * len(endings) > len(names) and (targets or not any(map(drop_extension, kinds))):
            ending = (targets or kinds)[-1]
            is_mask = len(targets) == 1 and parse_name(drop_extension(ending)).role == "masks"
            doubt = None if is_mask else f"The files that end in {ending!r} could be masks, targets or rows"
            return [Pairing(root.given, os.path.join(root.given, "**", f"*{ending}"), root, doubt)]
    return []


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
            return format_list((os.path.relpath(path, self.top.path) for path in paths), 3)

        left = [each for each in self.image_folders if not any(f.holds(each.path) for f in reading.folders)]
        if (count := sum(each.image_count for each in left)) > min(MAX_STRAY_IMAGES, self.image_count // 2):
            clauses.append(f"leaves out the {count:,} image(s) in {name([each.path for each in left])}")
        targets = [
            each for each in self.pairings if not any(f.holds(each.folder.path) for f in reading.targets)
        ]
        if targets:
            clauses.append(
                f"does not take {format_list((each.partners for each in targets), 3)} for masks or targets"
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
