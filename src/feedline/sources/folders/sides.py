"""One side of a set of pairs: the files that a folder, a glob or a list names."""

import glob
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import PurePath
from typing import TypeAlias

import numpy as np

from feedline.core.errors import warn
from feedline.core.spec import Array
from feedline.core.urls import refuse_url
from feedline.sources.folders.image_files import listed_paths
from feedline.sources.folders.scan import Scan
from feedline.sources.folders.table import Names
from feedline.sources.paths import IMAGE_EXTENSIONS, PathLike, absolute, contents, existing, is_hidden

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

    def __str__(self) -> str:
        return f"{self.argument} ({self.given if isinstance(self.given, str) else 'a list'})"

    def paths(self) -> Iterator[str]:
        return (os.path.join(self.folder, name) for name in self.names)

    def only(self, rows: Array) -> "Side":
        is_whole = np.array_equal(rows, np.arange(len(self.names)))
        return self if is_whole else replace(self, names=Names(map(self.names.__getitem__, rows)))


def side_of(argument: str, given: Given, extensions: tuple[str, ...] = IMAGE_EXTENSIONS) -> Side:
    if not isinstance(given, str | os.PathLike):
        paths = listed_paths(argument, given)
        return Side(argument, paths, os.getcwd(), "", Names(map(os.path.expanduser, paths)))
    refuse_url(given)
    text = os.path.expanduser(given)
    is_glob = glob.has_magic(text) and not os.path.exists(text)
    parts = PurePath(text).parts
    fixed = [*takewhile(lambda part: not (is_glob and glob.has_magic(part)), parts)]
    top = existing(PurePath(*fixed), f"the folder of {argument}")
    if not top.is_dir():
        raise NotADirectoryError(f"{top} is a file. Give {argument} as a folder, a glob or a list of files")
    if is_glob:
        names = Names(_matches(top, os.path.join(*parts[len(fixed) :]), extensions))
    else:
        names = Names(_below(top, extensions))
    if not names:
        raise FileNotFoundError(
            f"Looked for {argument} ({' '.join(extensions)}) {'like' if is_glob else 'in'} {absolute(text)}. "
            f"{top} holds {contents(top)}."
        )
    return Side(argument, os.fspath(given), str(top), os.path.join(*fixed, ""), names)


def _below(top: PathLike, extensions: tuple[str, ...]) -> Iterator[str]:
    scan = Scan(absolute(top), extensions=extensions)
    yield from scan.everything()
    if scan.broken:
        warn(
            f"Skipped {len(scan.broken):,} broken link(s), such as {min(scan.broken)}. Restore or remove them"
        )


def _matches(top: PathLike, pattern: str, extensions: tuple[str, ...]) -> Iterator[str]:
    """A folder that matches stands for its images."""
    for name in sorted(
        set(glob.iglob(pattern, root_dir=top, recursive=True)), key=lambda name: name.split(os.sep)
    ):
        if any(map(is_hidden, filter(None, name.split(os.sep)))):
            continue
        if name.lower().endswith(extensions):
            yield name
        elif not pattern.endswith("*") and os.path.isdir(folder := os.path.join(top, name)):
            for run in _below(folder, extensions):
                yield from (os.path.join(name, each) for each in run.split("\0"))
