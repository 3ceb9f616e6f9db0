"""Which mask or target file belongs to which image."""

import functools
import glob
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import groupby, islice, product, takewhile
from pathlib import PurePath
from typing import NamedTuple, TypeAlias

import numpy as np

from feedline.core.errors import DataError, format_list, refuse_url
from feedline.core.spec import Array
from feedline.sources.folders.table import StringArray, listed_paths
from feedline.sources.paths import IMAGE_EXTENSIONS, PathLike, is_hidden, make_absolute, require_path
from feedline.sources.tree import Folder

Given: TypeAlias = PathLike | Iterable[PathLike]


_WORD_START = re.compile(r"[-_. ]|(?<=\d)\D|^\D")


@dataclass(frozen=True)
class FileList:
    argument: str
    """Its name in the call, such as "masks"."""
    given: str | tuple[str, ...]
    folder: str
    prefix: str
    """The folder as it was given."""
    names: StringArray
    unreadable: Mapping[str, str] = field(default_factory=dict)
    """What is plainly an image there and is not among the names, for `refuse_missing`."""

    def __str__(self) -> str:
        return f"{self.argument} ({self.given if isinstance(self.given, str) else 'a list'})"

    def paths(self) -> Iterator[str]:
        return (os.path.join(self.folder, name) for name in self.names)

    def only(self, rows: Array) -> "FileList":
        is_whole = np.array_equal(rows, np.arange(len(self.names)))
        return self if is_whole else replace(self, names=StringArray(map(self.names.__getitem__, rows)))


def side_of(argument: str, given: Given | Folder, extensions: tuple[str, ...] = IMAGE_EXTENSIONS) -> FileList:
    if not isinstance(given, str | os.PathLike | Folder):
        paths = listed_paths(argument, given)
        return FileList(argument, paths, os.getcwd(), "", StringArray(map(os.path.expanduser, paths)))
    given = given.given if isinstance(given, Folder) else given
    refuse_url(given)
    text = os.path.expanduser(given)
    is_glob = glob.has_magic(text) and not os.path.exists(text)
    parts = PurePath(text).parts
    fixed = [*takewhile(lambda part: not (is_glob and glob.has_magic(part)), parts)]
    if not (top := Folder.at(PurePath(*fixed))):
        file = require_path(PurePath(*fixed), f"the folder of {argument}")
        raise NotADirectoryError(f"{file} is a file. Give {argument} as a folder, a glob or a list of files")
    names, unreadable = StringArray(), dict[str, str]()
    for match in _match(top, os.path.join(*parts[len(fixed) :]), extensions) if is_glob else [top]:
        if isinstance(match, str):
            names.extend([match])
            continue
        folders = match.sort_below()
        names.extend(filter(None, (top.name_images(folder, extensions) for folder in folders)))
        unreadable |= {
            path: problem for folder in folders for path, problem in folder.find_unreadable().items()
        }
    if not names:
        raise FileNotFoundError(
            f"Looked for {argument} ({' '.join(extensions)}) {'like' if is_glob else 'in'} {make_absolute(text)}. "
            f"{top.describe()}."
        )
    return FileList(argument, os.fspath(given), top.path, os.path.join(*fixed, ""), names, unreadable)


def _match(top: Folder, pattern: str, extensions: tuple[str, ...]) -> Iterator[str | Folder]:
    """The files that a glob matches, joined by NULs, and the folders, which stand for their images."""
    matches = sorted(
        {*glob.iglob(pattern, root_dir=top.path, recursive=True)}, key=lambda name: name.split(os.sep)
    )
    shown = (name for name in matches if not any(map(is_hidden, filter(None, name.split(os.sep)))))
    for are_images, names in groupby(shown, lambda name: name.lower().endswith(extensions)):
        if are_images:
            yield "\0".join(names)
        elif not pattern.endswith("*"):
            paths = (os.path.join(top.path, name) for name in names)
            yield from filter(None, map(Folder.at, filter(os.path.isdir, paths)))


def refuse_archive(side: FileList) -> FileList:
    """For readers that open files one by one."""
    if not os.path.isdir(side.folder):
        raise NotADirectoryError(f"{side.folder} is or lies in an archive. Extract it")
    return side


class Pairs(NamedTuple):
    images: FileList
    partners: FileList
    """With a row for each of `images`."""
    lone_images: FileList
    lone_partners: FileList


def paired(images: FileList, partners: FileList) -> Pairs:
    """In the order of the images."""
    images, partners = _apart(images, partners)
    for spelling in _relative, _without_shared_folders, _base:
        ours, theirs = _Keys(images, spelling(images)), _Keys(partners, spelling(partners))
        if keys := _best_keys(ours, theirs):
            break
    else:
        raise DataError(_why_none(ours, theirs))
    found, wanted = _isin(*keys), _isin(*keys[::-1])
    _refuse_repeats(images, keys[0], found)
    _refuse_repeats(partners, keys[1], wanted)
    order = keys[1].argsort()
    return Pairs(
        images.only(np.flatnonzero(found)),
        partners.only(order[np.searchsorted(keys[1], keys[0][found], sorter=order)]),
        images.only(np.flatnonzero(~found)),
        partners.only(np.flatnonzero(~wanted)),
    )


def _hashes(texts: Iterable[str]) -> Array:
    return np.fromiter(map(hash, texts), np.int64)


def _isin(keys: Array, others: Array) -> Array:
    """As `np.isin`, in a fraction of its time and memory."""
    ordered = np.sort(others)
    return np.asarray(ordered.take(np.searchsorted(ordered, keys), mode="clip") == keys)


def _apart(images: FileList, partners: FileList) -> tuple[FileList, FileList]:
    """Where one side takes in the other, as a folder does a glob of its masks, it gives those files up."""
    outer, inner = sorted(os.path.join(os.path.normpath(side.folder), "") for side in (images, partners))
    if isinstance(images.given, str) and isinstance(partners.given, str) and not inner.startswith(outer):
        return images, partners
    ours, theirs = (_hashes(map(os.path.normpath, side.paths())) for side in (images, partners))
    also_theirs, also_ours = _isin(ours, theirs), _isin(theirs, ours)
    if also_ours.all() and also_theirs.all():
        if partners.argument == "masks":
            raise DataError(
                f"{images} and {partners} are the same files. Tell them apart, as with '*_mask.png'"
            )
    elif also_ours.all():
        images = images.only(np.flatnonzero(~also_theirs))
    elif also_theirs.all():
        partners = partners.only(np.flatnonzero(~also_ours))
    return images, partners


def _relative(side: FileList) -> Callable[[str], str]:
    return str


def _without_shared_folders(side: FileList) -> Callable[[str], str]:
    """For lists, and for globs such as `*/masks/*.png`."""
    shared = set(side.names[0].split(os.sep)[:-1])
    for name in side.names:
        shared.intersection_update(name.split(os.sep))
    return lambda name: os.sep.join(part for part in name.split(os.sep) if part not in shared)


def _base(side: FileList) -> Callable[[str], str]:
    """For sides that are sorted into folders differently."""
    return os.path.basename


class _Keys:
    """One side's names in one spelling, less the extension, and less any of the endings that all share."""

    def __init__(self, side: FileList, spelling: Callable[[str], str]) -> None:
        self.side, self._spelling = side, spelling
        shared = os.path.basename(next(self.stems()))
        for stem in self.stems():
            while not stem.endswith(shared):
                shared = shared[1:]
        # An ending never starts within a number, which names an image. Nor is it all of a name.
        endings = (shared[match.start() :] for match in _WORD_START.finditer(shared))
        self.endings = [*(each for each in endings if each != next(self.stems())), ""]
        """From the longest, which is mostly the one."""

    def stems(self) -> Iterator[str]:
        return (self._spelling(name).rpartition(".")[0] or name for name in self.side.names)

    def hashes(self, ending: str) -> Array:
        return _hashes(stem.removesuffix(ending) for stem in self.stems())


def _best_keys(ours: _Keys, theirs: _Keys) -> tuple[Array, Array] | None:
    """Under the endings that pair the most files."""
    best, most = None, 0
    our_hashes, their_hashes = functools.lru_cache(1)(ours.hashes), functools.cache(theirs.hashes)
    for our_ending, their_ending in product(ours.endings, theirs.endings):
        keys = our_hashes(our_ending), their_hashes(their_ending)
        if (count := _isin(*keys).sum()) > most:
            best, most = keys, count
        if most == min(map(len, keys)):
            break
    return best


def _refuse_repeats(side: FileList, keys: Array, used: Array) -> None:
    ordered = np.sort(keys[used])
    if len(repeats := ordered[1:][ordered[1:] == ordered[:-1]]):
        first = keys[_isin(keys, repeats).argmax()]
        names = (side.names[row] for row in np.flatnonzero(keys == first).tolist())
        raise DataError(
            f"In {side}, {format_list(names, 4)} would have the same partner. "
            f"Give {side.argument} as a glob or a list that takes only one of them"
        )


def _why_none(ours: _Keys, theirs: _Keys) -> str:
    """Mostly one side has several files for each of the other's, so that no ending is shared by all."""
    for one, other in (ours, theirs), (theirs, ours):
        for name, stem in islice(zip(one.side.names, one.stems(), strict=True), 3):
            start = re.compile(re.escape(stem.removesuffix(one.endings[0])) + r"([-_. ].*\.\w+)")
            matches = (start.fullmatch(os.path.basename(each)) for each in other.side.names)
            if endings := sorted({match[1] for match in matches if match}):
                likeliest = next(
                    (each for each in endings if re.search("label|mask", each, re.I)), endings[0]
                )
                return (
                    f"Not all {other.side} end alike, and the partner of {name!r} could be the one that ends in "
                    f"{format_list(endings, 6)}. Give {other.side.argument} as a glob that takes one kind, such as "
                    f"{os.path.join(other.side.prefix, '**', '*' + likeliest)!r}"
                )
    return (
        f"None of the {ours.side}, such as {ours.side.names[0]!r}, is named like one of the {theirs.side}, such as "
        f"{theirs.side.names[0]!r}. Files pair by name, less the extension and an ending that all of one side share. "
        "To pair two lists by their order, use fl.image_files(images).with_columns(...).with_targets(...)"
    )
