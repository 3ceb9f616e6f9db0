"""One side of a set of pairs: the files that a folder, a glob or a list names."""

import glob
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import groupby, takewhile
from pathlib import PurePath
from typing import TypeAlias

import numpy as np

from feedline.core.spec import Array
from feedline.core.urls import refuse_url
from feedline.sources.folders.image_files import listed_paths
from feedline.sources.folders.table import Names
from feedline.sources.paths import IMAGE_EXTENSIONS, PathLike, absolute, existing, is_hidden
from feedline.sources.tree import Folder

Given: TypeAlias = PathLike | Iterable[PathLike]


@dataclass(frozen=True)
class Side:
    argument: str
    """Its name in the call, such as "masks"."""
    given: str | tuple[str, ...]
    folder: str
    prefix: str
    """The folder as it was given."""
    names: Names
    unreadable: Mapping[str, str] = field(default_factory=dict)
    """What is plainly an image there and is not among the names, for `refuse_missing`."""

    def __str__(self) -> str:
        return f"{self.argument} ({self.given if isinstance(self.given, str) else 'a list'})"

    def paths(self) -> Iterator[str]:
        return (os.path.join(self.folder, name) for name in self.names)

    def only(self, rows: Array) -> "Side":
        is_whole = np.array_equal(rows, np.arange(len(self.names)))
        return self if is_whole else replace(self, names=Names(map(self.names.__getitem__, rows)))


def side_of(argument: str, given: Given | Folder, extensions: tuple[str, ...] = IMAGE_EXTENSIONS) -> Side:
    if not isinstance(given, str | os.PathLike | Folder):
        paths = listed_paths(argument, given)
        return Side(argument, paths, os.getcwd(), "", Names(map(os.path.expanduser, paths)))
    given = given.given if isinstance(given, Folder) else given
    refuse_url(given)
    text = os.path.expanduser(given)
    is_glob = glob.has_magic(text) and not os.path.exists(text)
    parts = PurePath(text).parts
    fixed = [*takewhile(lambda part: not (is_glob and glob.has_magic(part)), parts)]
    if not (top := Folder.at(PurePath(*fixed))):
        file = existing(PurePath(*fixed), f"the folder of {argument}")
        raise NotADirectoryError(f"{file} is a file. Give {argument} as a folder, a glob or a list of files")
    names, unreadable = Names(), dict[str, str]()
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
            f"Looked for {argument} ({' '.join(extensions)}) {'like' if is_glob else 'in'} {absolute(text)}. "
            f"{top.describe()}."
        )
    return Side(argument, os.fspath(given), top.path, os.path.join(*fixed, ""), names, unreadable)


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


def refuse_archive(side: Side) -> Side:
    """For readers that open files one by one."""
    if not os.path.isdir(side.folder):
        raise NotADirectoryError(f"{side.folder} is or lies in an archive. Extract it")
    return side
