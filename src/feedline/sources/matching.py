"""Finding the file that each listed name means, though the list was written on another machine or by hand."""

import os
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import TypeAlias

import numpy as np

from feedline.core.errors import DataError, format_list
from feedline.core.spec import Array
from feedline.sources.names import parse_name
from feedline.sources.paths import OTHER_IMAGE_EXTENSIONS, RAW_EXTENSIONS
from feedline.sources.tree import Folder

Key: TypeAlias = Callable[[str], str]
"""Normalises a path for comparison, like the `key` of `sorted`."""

MAX_PATH_PARTS = 64
_EXTENSIONS = *RAW_EXTENSIONS, *OTHER_IMAGE_EXTENSIONS
_WHOLE_NUMBER = re.compile(r"0*(\d+)(?:[.,]0+)?")


def drop_extension(path: str) -> str:
    """Remove an image's extension, and leave any other."""
    return path.rpartition(".")[0] if path.lower().endswith(_EXTENSIONS) else path


def fold_case(path: str) -> str:
    """Remove what is lost between file systems: letter case, and the Unicode form of accents."""
    return (path if path.isascii() else unicodedata.normalize("NFC", path)).lower()


def fold_id(path: str) -> str:
    """Apply `fold_case`, and remove the extension and the zeros that a spreadsheet takes from `007`."""
    folder, slash, name = fold_case(drop_extension(path)).rpartition("/")
    return folder + slash + (number[1] if (number := _WHOLE_NUMBER.fullmatch(name)) else name)


FILE_NAME_KEYS: Sequence[Key] = str, fold_case
ID_KEYS: Sequence[Key] = str, fold_case, drop_extension, fold_id


def match_names(
    listed: Sequence[str],
    present: Sequence[str],
    keys: Sequence[Key],
    root: str,
    *,
    may_be_moved: bool = False,
    describe_row: Callable[[int], str] = lambda row: "it",
) -> Array:
    """Return the index in `present` of each listed name, or -1.

    A name goes to the file whose path ends most like it, under the first key that finds any. It never takes a file
    that another name fits better, nor one of another split. If others of its folder are there, it is only missing.

    Args:
        listed: Paths or bare names, with either kind of slash.
        present: Paths from `root`.
        keys: Ordered from the most exact. Paths that are equal under any key must be equal under the last.
        root: The folder of `present`.
        may_be_moved: Whether `upload/a.jpg` may be `images/a.jpg`. Otherwise one path must end with the other.
        describe_row: Says where a listed name was written, for messages.
    """
    files = present if os.sep == "/" else [file.replace(os.sep, "/") for file in present]
    exact = {file: index for index, file in enumerate(files)}
    names = [
        name if name in exact else posixpath.normpath(name.replace("\\", "/")).lstrip("/") for name in listed
    ]
    matched = {name: exact[name] for name in names if name in exact}
    if unmatched := [name for name in dict.fromkeys(names) if name not in matched]:
        base_names = {keys[-1](name.rpartition("/")[2]) for name in unmatched}
        similar = [
            index for index, file in enumerate(files) if keys[-1](file.rpartition("/")[2]) in base_names
        ]
        taken = set(matched.values())
        intact_folders = {name.rpartition("/")[0] for name in matched}
        # For each file, the names that match it only in part, by the number of folders that they share with it.
        partial_matches: dict[int, dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))
        for key in keys:
            if not unmatched:
                break
            by_tail = defaultdict(list)
            for index in similar:
                for tail in _list_tails(key(files[index])):
                    by_tail[tail].append(index)
            pending, unmatched = unmatched, []
            for name in pending:
                tail = next((tail for tail in _list_tails(key(name)) if tail in by_tail), "")
                whole_paths = [index for index in by_tail.get(tail, ()) if key(files[index]) == tail]
                options = whole_paths or by_tail.get(tail, [])
                if is_partial := tail != key(name):
                    if name.rpartition("/")[0] in intact_folders or not (whole_paths or may_be_moved):
                        options = []
                    options = [
                        index
                        for index in options
                        if index not in taken and _may_share_split(name, f"{root}/{files[index]}")
                    ]
                if len(options) > 1:
                    paths = format_list((files[index] for index in options), 3)
                    raise DataError(
                        f"{describe_row(names.index(name))} names {name!r:.200}, which could be {paths}. Say which"
                    )
                if not options:
                    unmatched.append(name)
                elif is_partial:
                    partial_matches[options[0]][tail.count("/")].append(name)
                else:
                    matched[name] = options[0]
                    taken.add(options[0])
        for index, by_depth in partial_matches.items():
            if len(best := by_depth[max(by_depth)]) > 1:
                raise DataError(
                    f"{files[index]!r} could be any of the images {format_list(best, 3)}. Mend their paths"
                )
            if index not in taken:
                matched[best[0]] = index
    return np.array([matched.get(name, -1) for name in names], np.int64)


def pick_image_names(words: Collection[str], folders: Iterable[Folder]) -> set[str]:
    """Return the words that end in the name of an image in these folders, with or without its extension.

    It runs no Python for each image, so it is quick beside a million.
    """
    folders = [folder for folder in folders if folder.image_count]
    samples = {name for folder in folders for name in _get_first_and_last(folder.listing.images)}
    extensions = {".jpg", ".png", *(name[name.rfind(".") :] for name in samples)}
    widths = {len(stem) for stem in map(drop_extension, samples) if stem.isdecimal()}
    words_by_file = defaultdict(list)
    for word in words:
        name = word.replace("\\", "/").rpartition("/")[2]
        if name != drop_extension(name):
            words_by_file[name].append(word)
            continue
        for stem in {name, *(name.zfill(width) for width in widths if name.isdecimal())}:
            for extension in extensions:
                words_by_file[stem + extension].append(word)
    wanted = set(words_by_file)
    present = {name for folder in folders if wanted for name in wanted.intersection(folder.images)}
    return {word for name in present for word in words_by_file[name]}


def _list_tails(path: str) -> Iterator[str]:
    """Yield `a/b/c`, `b/c` and `c`."""
    parts = path.split("/")[-MAX_PATH_PARTS:]
    return ("/".join(parts[start:]) for start in range(len(parts)))


def _may_share_split(listed: str, file: str) -> bool:
    """Whether the folders of two paths do not name different splits, as `test/1.jpg` and `train/1.jpg` do."""

    def find_split(path: str) -> str | None:
        folders = map(parse_name, reversed(re.split(r"[/\\]", path)[-3:-1]))
        return next((name.split for name in folders if name.split and name.is_generic), None)

    return len({find_split(listed), find_split(file)} - {None}) < 2


def _get_first_and_last(joined: str) -> tuple[str, str]:
    return joined[:256].partition("\0")[0], joined[joined.rfind("\0") + 1 :]
