"""Which image a cell of a table means."""

import os
import posixpath
import re
import unicodedata
from bisect import bisect_left
from collections.abc import Callable
from pathlib import Path

import numpy as np

from feedline.sources.files import IMAGE_EXTENSIONS
from feedline.sources.image_table import Names

_NUMBER = re.compile(r"0*(\d+)(?:[.,]0+)?")


def _path(name: str) -> str:
    return name.replace(os.sep, "/")


def _base(name: str) -> str:
    return name.rpartition(os.sep)[2]


# The ways to name an image, from the most exact.
_SPELLINGS: tuple[Callable[[str], str], ...] = (
    _path,
    lambda name: _path(name).rpartition(".")[0],
    _base,
    lambda name: _base(name).rpartition(".")[0],
)


def _loose(text: str) -> str:
    """Without what is lost in a spreadsheet or between systems: case, accents' form and leading zeros."""
    if number := _NUMBER.fullmatch(text):
        return number[1]
    return unicodedata.normalize("NFC", text).lower()


class Lookup:
    """Sorted hashes of the spellings that turn out to be needed. A dict would take ten times the memory."""

    def __init__(self, top: Path, images: Names) -> None:
        self._images, self._top = images, Path(os.path.normpath(top)).name.lower()
        self._top_as_given = f"{top.as_posix()}/"
        self._indexes: dict[Callable[[str], str], tuple[memoryview, memoryview]] = {}

    def rows(self, cell: str) -> list[int]:
        """The images that fit best. More than one means that the cell is ambiguous."""
        name = cell.replace("\\", "/")
        if "/" not in name:
            return self._matches(name)
        name = posixpath.normpath(name).removeprefix(self._top_as_given)
        return self._matches(name) or self._from_above(name.split("/"))

    def _from_above(self, parts: list[str]) -> list[int]:
        """A path that starts outside the folder, perhaps on another machine, and passes through it."""
        for place, part in enumerate(parts[:-1], 1):
            if part.lower() == self._top and (rows := self._matches("/".join(parts[place:]))):
                return rows
        return []

    def _matches(self, name: str) -> list[int]:
        loose, has_extension = _loose(name), name.lower().endswith(IMAGE_EXTENSIONS)
        for spelling in _SPELLINGS if has_extension else _SPELLINGS[1::2]:
            if spelling not in self._indexes:
                self._indexes[spelling] = self._new_index(spelling)
            hashes, order = self._indexes[spelling]
            place, spelled = bisect_left(hashes, hash(loose)), {}
            while place < len(hashes) and hashes[place] == hash(loose):
                spelled[order[place]] = spelling(self._images[order[place]])
                place += 1
            rows = [row for row, text in spelled.items() if text == name]
            if rows := rows or [row for row, text in spelled.items() if _loose(text) == loose]:
                return sorted(rows)
        return []

    def _new_index(self, spelling: Callable[[str], str]) -> tuple[memoryview, memoryview]:
        hashes = np.fromiter((hash(_loose(spelling(name))) for name in self._images), np.int64)
        order = hashes.argsort().astype(np.uint32)
        hashes.sort()
        return hashes.data, order.data
