"""Listing files from a folder, a glob or a list, and pairing each image with its mask or target by name."""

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
from feedline.sources.folders.table import StringArray, check_paths
from feedline.sources.paths import IMAGE_EXTENSIONS, PathLike, is_hidden, make_absolute, require_path
from feedline.sources.tree import Folder, find_unreadable

FilesLike: TypeAlias = PathLike | Iterable[PathLike]
"""A folder, a glob or a list of files."""

_WORD_START = re.compile(r"[-_. ]|(?<=\d)\D|^\D")


@dataclass(frozen=True)
class FileList:
    """The files that one argument of a reader stands for. `folder`, `prefix` and `names` are as in `ImageTable`."""

    argument: str
    """The argument's name, such as "masks"."""
    given: str | tuple[str, ...]
    """The argument's value."""
    folder: str
    prefix: str
    names: StringArray
    unreadable: Mapping[str, str] = field(default_factory=dict)
    """The broken links and unsupported images that were left out, for `refuse_missing`."""

    def __str__(self) -> str:
        return f"{self.argument} ({self.given if isinstance(self.given, str) else 'a list'})"

    def iter_paths(self) -> Iterator[str]:
        return (os.path.join(self.folder, name) for name in self.names)

    def take(self, rows: Array) -> "FileList":
        is_whole = np.array_equal(rows, np.arange(len(self.names)))
        return self if is_whole else replace(self, names=StringArray(map(self.names.__getitem__, rows)))


class Pairs(NamedTuple):
    """Images and their targets, row for row, and the files of each kind that were left over."""

    images: FileList
    targets: FileList
    unpaired_images: FileList
    unpaired_targets: FileList


def make_file_list(
    argument: str, files: FilesLike, extensions: tuple[str, ...] = IMAGE_EXTENSIONS
) -> FileList:
    """List the images in a folder, or that match a glob, or take a list as it is. `argument` names it in messages."""
    if not isinstance(files, str | os.PathLike):
        paths = check_paths(argument, files)
        return FileList(argument, paths, os.getcwd(), "", StringArray(map(os.path.expanduser, paths)))
    refuse_url(files)
    text = os.path.expanduser(files)
    is_glob = glob.has_magic(text) and not os.path.exists(text)
    parts = PurePath(text).parts
    fixed = [*takewhile(lambda part: not (is_glob and glob.has_magic(part)), parts)]
    if not (top := Folder.from_path(PurePath(*fixed))):
        file = require_path(PurePath(*fixed), f"the folder of {argument}")
        raise NotADirectoryError(f"{file} is a file. Give {argument} as a folder, a glob or a list of files")
    names, unreadable = StringArray(), dict[str, str]()
    for match in _expand_glob(top, os.path.join(*parts[len(fixed) :]), extensions) if is_glob else [top]:
        if isinstance(match, str):
            names.extend([match])
        else:
            folders = match.walk_sorted()
            names.extend(top.join_image_paths(folders, extensions))
            unreadable |= find_unreadable(folders)
    if not names:
        raise FileNotFoundError(
            f"Looked for {argument} ({' '.join(extensions)}) {'like' if is_glob else 'in'} {make_absolute(text)}. "
            f"{top.describe()}."
        )
    return FileList(argument, os.fspath(files), top.path, os.path.join(*fixed, ""), names, unreadable)


def refuse_archive(files: FileList) -> None:
    """Raise if the files lie in an archive, for readers that open them one by one."""
    if not os.path.isdir(files.folder):
        raise NotADirectoryError(f"{files.folder} is or lies in an archive. Extract it")


def pair_files(images: FileList, targets: FileList) -> Pairs:
    """Pair files by name, less the extension and an ending that all of one kind share. The images give the order."""
    images, targets = _remove_overlap(images, targets)
    for make_key in _by_whole_path, _by_unshared_folders, _by_base_name:
        image_stems, target_stems = _Stems(images, make_key(images)), _Stems(targets, make_key(targets))
        if hashes := _hash_with_best_endings(image_stems, target_stems):
            break
    else:
        raise DataError(_explain_no_pairs(image_stems, target_stems))
    image_hashes, target_hashes = hashes
    has_target, has_image = _isin(image_hashes, target_hashes), _isin(target_hashes, image_hashes)
    _refuse_repeats(images, image_hashes, has_target)
    _refuse_repeats(targets, target_hashes, has_image)
    order = target_hashes.argsort()
    return Pairs(
        images.take(np.flatnonzero(has_target)),
        targets.take(order[np.searchsorted(target_hashes, image_hashes[has_target], sorter=order)]),
        images.take(np.flatnonzero(~has_target)),
        targets.take(np.flatnonzero(~has_image)),
    )


def _expand_glob(top: Folder, pattern: str, extensions: tuple[str, ...]) -> Iterator[str | Folder]:
    """Yield the images that a glob matches, in runs joined by NULs, and the folders, which stand for their images."""
    matches = sorted(
        {*glob.iglob(pattern, root_dir=top.path, recursive=True)}, key=lambda name: name.split(os.sep)
    )
    visible = (name for name in matches if not any(map(is_hidden, filter(None, name.split(os.sep)))))
    for are_images, names in groupby(visible, lambda name: name.lower().endswith(extensions)):
        if are_images:
            yield "\0".join(names)
        elif not pattern.endswith("*"):
            paths = (os.path.join(top.path, name) for name in names)
            yield from filter(None, map(Folder.from_path, filter(os.path.isdir, paths)))


def _remove_overlap(images: FileList, targets: FileList) -> tuple[FileList, FileList]:
    """Where one list includes the other, as a folder does a glob of its masks, take those files out of it."""
    outer, inner = sorted(os.path.join(os.path.normpath(files.folder), "") for files in (images, targets))
    if isinstance(images.given, str) and isinstance(targets.given, str) and not inner.startswith(outer):
        return images, targets
    image_hashes, target_hashes = (
        _hash(map(os.path.normpath, files.iter_paths())) for files in (images, targets)
    )
    is_also_target, is_also_image = _isin(image_hashes, target_hashes), _isin(target_hashes, image_hashes)
    if is_also_image.all() and is_also_target.all():
        if targets.argument == "masks":
            raise DataError(
                f"{images} and {targets} are the same files. Tell them apart, as with '*_mask.png'"
            )
    elif is_also_image.all():
        images = images.take(np.flatnonzero(~is_also_target))
    elif is_also_target.all():
        targets = targets.take(np.flatnonzero(~is_also_image))
    return images, targets


def _by_whole_path(files: FileList) -> Callable[[str], str]:
    return str


def _by_unshared_folders(files: FileList) -> Callable[[str], str]:
    """Make a key that drops the folders which every path has, for lists and for globs such as `*/masks/*.png`."""
    shared = set(files.names[0].split(os.sep)[:-1])
    for name in files.names:
        shared.intersection_update(name.split(os.sep))
    return lambda name: os.sep.join(part for part in name.split(os.sep) if part not in shared)


def _by_base_name(files: FileList) -> Callable[[str], str]:
    """Make a key for images and targets that are sorted into folders differently."""
    return os.path.basename


class _Stems:
    """A list's names under one key, without their extensions."""

    def __init__(self, files: FileList, key: Callable[[str], str]) -> None:
        self.files, self._key = files, key
        first = next(iter(self))
        shared = os.path.basename(first)
        for stem in self:
            while not stem.endswith(shared):
                shared = shared[1:]
        # An ending never starts within a number, which names an image. Nor is it all of a name.
        endings = (shared[match.start() :] for match in _WORD_START.finditer(shared))
        self.endings = [*(ending for ending in endings if ending != first), ""]
        """The endings that all stems share, such as `_mask`. The longest comes first, as it is usually right."""

    def __iter__(self) -> Iterator[str]:
        return (self._key(name).rpartition(".")[0] or name for name in self.files.names)

    def hash_without(self, ending: str) -> Array:
        return _hash(stem.removesuffix(ending) for stem in self)


def _hash_with_best_endings(images: _Stems, targets: _Stems) -> tuple[Array, Array] | None:
    """Hash both lists of stems, less the endings that pair the most files. Return None if none pair."""
    best, best_count = None, 0
    hash_images = functools.lru_cache(1)(images.hash_without)
    hash_targets = functools.cache(targets.hash_without)
    for image_ending, target_ending in product(images.endings, targets.endings):
        hashes = hash_images(image_ending), hash_targets(target_ending)
        if (count := _isin(*hashes).sum()) > best_count:
            best, best_count = hashes, count
        if best_count == min(map(len, hashes)):
            break
    return best


def _hash(texts: Iterable[str]) -> Array:
    return np.fromiter(map(hash, texts), np.int64)


def _isin(values: Array, others: Array) -> Array:
    """Do what `np.isin` does, in a fraction of its time and memory."""
    ordered = np.sort(others)
    return np.asarray(ordered.take(np.searchsorted(ordered, values), mode="clip") == values)


def _refuse_repeats(files: FileList, hashes: Array, is_paired: Array) -> None:
    ordered = np.sort(hashes[is_paired])
    if len(repeats := ordered[1:][ordered[1:] == ordered[:-1]]):
        first = hashes[_isin(hashes, repeats).argmax()]
        names = (files.names[row] for row in np.flatnonzero(hashes == first).tolist())
        raise DataError(
            f"In {files}, {format_list(names, 4)} would have the same partner. "
            f"Give {files.argument} as a glob or a list that takes only one of them"
        )


def _explain_no_pairs(images: _Stems, targets: _Stems) -> str:
    """Say why nothing pairs. Usually one list has several files for each of the other's, so no ending is shared."""
    for single, multiple in (images, targets), (targets, images):
        for name, stem in islice(zip(single.files.names, single, strict=True), 3):
            pattern = re.compile(re.escape(stem.removesuffix(single.endings[0])) + r"([-_. ].*\.\w+)")
            matches = (pattern.fullmatch(os.path.basename(path)) for path in multiple.files.names)
            if endings := sorted({match[1] for match in matches if match}):
                likeliest = next(
                    (ending for ending in endings if re.search("label|mask", ending, re.I)), endings[0]
                )
                return (
                    f"Not all {multiple.files} end alike, and the partner of {name!r} could be the one that ends in "
                    f"{format_list(endings, 6)}. Give {multiple.files.argument} as a glob that takes one kind, such as "
                    f"{os.path.join(multiple.files.prefix, '**', '*' + likeliest)!r}"
                )
    return (
        f"None of the {images.files}, such as {images.files.names[0]!r}, is named like one of the {targets.files}, "
        f"such as {targets.files.names[0]!r}. "
        "Files pair by name, less the extension and an ending that all of one side share. "
        "To pair two lists by their order, use fl.image_files(images).with_columns(...).with_targets(...)"
    )
