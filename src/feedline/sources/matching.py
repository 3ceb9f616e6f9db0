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
from feedline.sources.paths import RAW_EXTENSIONS
from feedline.sources.tree import Folder

Key: TypeAlias = Callable[[str], str]
"""A spelling of a path, under which two are compared."""
_MAX_PARTS = 64
_WHOLE_NUMBER = re.compile(r"0*(\d+)(?:[.,]0+)?")


def drop_extension(path: str) -> str:
    return path.rpartition(".")[0] if path.lower().endswith(RAW_EXTENSIONS) else path


def fold_case(path: str) -> str:
    """Without what is lost between file systems: letter case, and the form of accents."""
    return (path if path.isascii() else unicodedata.normalize("NFC", path)).lower()


def fold_id(path: str) -> str:
    """Also without the extension, and without the zeros that a spreadsheet takes from `007`."""
    folder, slash, name = fold_case(drop_extension(path)).rpartition("/")
    return folder + slash + (number[1] if (number := _WHOLE_NUMBER.fullmatch(name)) else name)


FILE_NAMES: Sequence[Key] = str, fold_case
IDS: Sequence[Key] = str, fold_case, drop_extension, fold_id


def match_names(
    listed: Sequence[str],
    present: Sequence[str],
    keys: Sequence[Key],
    root: str,
    *,
    may_be_moved: bool = False,
    place: Callable[[int], str] = lambda row: "it",
) -> Array:
    """The index in `present` of each listed name, or -1.

    A name goes to the file whose path ends most like it, under the first key that finds any. It never takes a file
    that another name fits better, nor one of another split. If others of its folder are there, it is only missing.

    Args:
        listed: Paths or bare names, with either kind of slash.
        present: Paths from `root`.
        keys: From the most exact. The last must take in the others.
        root: The folder of `present`.
        may_be_moved: Whether `upload/a.jpg` may be `images/a.jpg`. Otherwise one path must end with the other.
        place: What a message calls a listed name.
    """
    files = present if os.sep == "/" else [file.replace(os.sep, "/") for file in present]
    exact = {file: index for index, file in enumerate(files)}
    names = [
        name if name in exact else posixpath.normpath(name.replace("\\", "/")).lstrip("/") for name in listed
    ]
    matched = {name: exact[name] for name in names if name in exact}
    if lost := [name for name in dict.fromkeys(names) if name not in matched]:
        endings = {keys[-1](name.rpartition("/")[2]) for name in lost}
        near = [index for index, file in enumerate(files) if keys[-1](file.rpartition("/")[2]) in endings]
        taken, intact = set(matched.values()), {name.rpartition("/")[0] for name in matched}
        claims: dict[int, dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))
        for key in keys:
            by_tail = defaultdict(list)
            for index in near if lost else ():
                for tail in _list_tails(key(files[index])):
                    by_tail[tail].append(index)
            unmatched = []
            for name in lost:
                tail = next((tail for tail in _list_tails(key(name)) if tail in by_tail), "")
                whole = [index for index in by_tail.get(tail, ()) if key(files[index]) == tail]
                fitting = whole or by_tail.get(tail, [])
                if is_cut := tail != key(name):
                    fitting = (
                        [] if name.rpartition("/")[0] in intact or not (whole or may_be_moved) else fitting
                    )
                    fitting = [
                        i for i in fitting if i not in taken and _is_of_split(name, f"{root}/{files[i]}")
                    ]
                if len(fitting) > 1:
                    rivals = format_list((files[index] for index in fitting), 3)
                    raise DataError(
                        f"{place(names.index(name))} names {name!r:.200}, which could be {rivals}. Say which"
                    )
                if not fitting:
                    unmatched.append(name)
                elif is_cut:
                    claims[fitting[0]][tail.count("/")].append(name)
                else:
                    matched[name] = fitting[0]
                    taken.add(fitting[0])
            lost = unmatched
        for index, by_likeness in claims.items():
            if len(best := by_likeness[max(by_likeness)]) > 1:
                raise DataError(
                    f"{files[index]!r} could be any of the images {format_list(best, 3)}. Mend their paths"
                )
            if index not in taken:
                matched[best[0]] = index
    return np.array([matched.get(name, -1) for name in names], np.int64)


def _list_tails(path: str) -> Iterator[str]:
    parts = path.split("/")[-_MAX_PARTS:]
    return ("/".join(parts[start:]) for start in range(len(parts)))


def _is_of_split(name: str, file: str) -> bool:
    """False where the folders of the two give different splits, as for `test/1.jpg` and `train/1.jpg`."""
    listed, stored = (
        [
            each.split
            for each in map(parse_name, re.split(r"[/\\]", path)[-3:-1])
            if each.split and each.is_generic
        ]
        for path in (name, file)
    )
    return not listed or not stored or listed[-1] == stored[-1]


def pick_image_names(words: Collection[str], folders: Iterable[Folder]) -> set[str]:
    """The words that end in the name of an image in these folders, with or without its extension.

    It takes no Python for each image, so it is quick beside a million.
    """
    folders = [folder for folder in folders if folder.image_count]
    samples = {name for folder in folders for name in _get_ends(folder.listing.images)}
    extensions = {".jpg", ".png", *(name[name.rfind(".") :] for name in samples)}
    widths = {len(stem) for stem in map(drop_extension, samples) if stem.isdecimal()}
    spellings = defaultdict(list)
    for word in words:
        name = word.replace("\\", "/").rpartition("/")[2]
        stems = {name, *(name.zfill(width) for width in widths if name.isdecimal())}
        for spelling in (
            [name] if name != drop_extension(name) else (a + b for a in stems for b in extensions)
        ):
            spellings[spelling].append(word)
    wanted = set(spellings)
    names = {name for folder in folders if wanted for name in wanted.intersection(folder.images)}
    return {word for name in names for word in spellings[name]}


def _get_ends(joined: str) -> tuple[str, str]:
    return joined[:256].partition("\0")[0], joined[joined.rfind("\0") + 1 :]
