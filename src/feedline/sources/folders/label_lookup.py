"""Which image each cell of a table means."""

import functools
import os
import posixpath
import re
import unicodedata
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedline.core.errors import DataError, listing
from feedline.core.spec import Array
from feedline.core.urls import redacted
from feedline.formats.grid import TEXT, Cells, flags
from feedline.sources.folders.table import Names
from feedline.sources.paths import RAW_EXTENSIONS

_EXTENSION = f"(?i)(?:{'|'.join(map(re.escape, RAW_EXTENSIONS))})$"


def have_extensions(cells: Cells) -> Array:
    return flags(pc.match_substring_regex(cells, _EXTENSION))


def names_of(cells: Cells) -> Names:
    whole = pa.LargeListArray.from_arrays([0, len(cells)], cells.view(pa.large_binary()))
    joined = pc.binary_join(whole, pa.scalar(b"\0", pa.large_binary()))[0].as_py()
    return Names([joined.decode("utf-8", "surrogatepass")] if len(cells) else [])


class _Spellings:
    """Some images, and the ways to write them."""

    def __init__(self, rows: Array, names: Cells) -> None:
        self.rows, self._written = rows, {(True, False): names}

    def written(self, has_extension: bool, is_loose: bool) -> Cells:
        if (key := (has_extension, is_loose)) not in self._written:
            self._written[key] = (
                _loose(self.written(has_extension, False))
                if is_loose
                else _part(self.written(True, False), ".", 0)
            )
        return self._written[key]


class _Matches:
    """For each cell, how many images fit it best, and the first and the last of them."""

    def __init__(self, cells: int) -> None:
        self.counts, self.first, self.last = np.zeros((3, cells), np.int64)

    def add(self, places: Array, cells: Cells, rows: Array, names: Cells) -> None:
        distinct = cells.dictionary_encode()
        codes, found = distinct.indices.to_numpy(), pc.index_in(names, distinct.dictionary)
        rows, found = rows[flags(found.is_valid())], found.drop_null().to_numpy()
        first, last = np.zeros((2, len(distinct.dictionary)), np.int64)
        first[found[::-1]], last[found] = rows[::-1], rows
        self.counts[places] = np.bincount(found, minlength=len(first))[codes]
        self.first[places], self.last[places] = first[codes], last[codes]


class Lookup:
    """A cell may be a path or a file's name, with or without the extension. The more exact spelling wins."""

    def __init__(self, top: Path, images: Names) -> None:
        self.top = top
        paths = pc.split_pattern(pa.array([images.joined()], pa.large_binary()), b"\0").flatten().view(TEXT)
        self.paths = paths if os.sep == "/" else pc.replace_substring(paths, os.sep, "/")
        is_deep = flags(pc.match_substring(self.paths, "/"))
        self._loose = _Spellings(np.flatnonzero(~is_deep), self.paths.filter(~is_deep))
        self._deep = _Spellings(np.flatnonzero(is_deep), self.paths.filter(is_deep))

    @functools.cached_property
    def _bases(self) -> _Spellings:
        return _Spellings(self._deep.rows, _part(self._deep.written(True, False), "/", -1))

    def known(self, cells: Iterable[str]) -> set[str]:
        """Those that fit any image."""
        distinct = list(set(cells))
        counts = self._matches(pa.array(distinct, TEXT)).counts
        return {cell for cell, count in zip(distinct, counts, strict=True) if count}

    def rows(self, cells: Cells, place: Callable[[int], str]) -> Array:
        """The one image of each cell."""
        found = self._matches(cells)
        for row in np.flatnonzero(found.counts != 1)[:1].tolist():
            start = f"{place(row)} names {cells[row].as_py()[:200]!r}, which"
            if not found.counts[row]:
                raise DataError(
                    f"{redacted(start)} is not an image in {self.top}. Add the file, or remove the row"
                )
            both = names_of(self.paths.take([found.first[row], found.last[row]]))
            more = f" and {found.counts[row] - 2:,} more" if found.counts[row] > 2 else ""
            raise DataError(f"{start} could be {listing(both)}{more}. Say which")
        return found.first

    def folders(self, rows: Array) -> Cells:
        """The folder in the top that holds each of these images, or empty text."""
        paths = self.paths.take(rows)
        first = pc.list_element(pc.split_pattern(paths, "/", max_splits=1), 0)
        return pc.if_else(pc.match_substring(paths, "/"), first, pa.scalar("", TEXT))

    def _matches(self, cells: Cells) -> _Matches:
        found, places = _Matches(len(cells)), np.arange(len(cells))
        cells = pc.replace_substring(cells, "\\", "/")
        if flags(pc.match_substring(cells, "/")).any():
            cells = pc.replace_substring_regex(cells, r"^\./+", "", max_replacements=1)
            is_odd = flags(pc.match_substring_regex(cells, r"/[/.]|/$"))
            cells = _changed(cells, is_odd, posixpath.normpath)
            cells = _without_start(cells, _quoted(f"{self.top.as_posix()}/"))
        # A path may start outside the folder, perhaps on another machine, and pass through it.
        through = f"(?is:(?:.*?/)??{_quoted(Path(os.path.normpath(self.top)).name)}/)"
        while len(places):
            self._match(found, places, cells)
            is_left = found.counts[places] == 0
            places, cells = places[is_left], cells.filter(is_left)
            shorter = _without_start(cells, through)
            is_left = flags(pc.not_equal(cells, shorter))
            places, cells = places[is_left], shorter.filter(is_left)
        return found

    def _match(self, found: _Matches, places: Array, cells: Cells) -> None:
        is_path, has_extension = flags(pc.match_substring(cells, "/")), have_extensions(cells)

        def among(images: _Spellings, is_wanted: Array) -> None:
            for whole, is_loose in (True, False), (True, True), (False, False), (False, True):
                is_tried = is_wanted & (found.counts[places] == 0) & (has_extension | (not whole))
                if len(images.rows) and is_tried.any():
                    tried = _loose(cells.filter(is_tried)) if is_loose else cells.filter(is_tried)
                    found.add(places[is_tried], tried, images.rows, images.written(whole, is_loose))

        among(self._deep, is_path)
        among(self._loose, ~is_path)
        if not found.counts[places[~is_path]].all():
            among(self._bases, ~is_path)


def _quoted(text: str) -> str:
    """For RE2, which takes only UTF-8."""
    return "".join(f"\\x{{{ord(letter):x}}}" for letter in text.encode(errors="replace").decode())


def _without_start(cells: Cells, pattern: str) -> Cells:
    return pc.replace_substring_regex(cells, f"^{pattern}((?s:.*))", r"\1")


def _part(names: Cells, mark: str, side: int) -> Cells:
    """What is before (0) or after (-1) the last mark."""
    parts = pc.split_pattern(names, mark, max_splits=1, reverse=True)
    starts = parts.offsets.to_numpy()
    return parts.values.take(starts[1:] - 1 if side else starts[:-1])


def _loose(names: Cells) -> Cells:
    """Without what is lost in a spreadsheet or between systems: case, accents' form and leading zeros."""
    is_odd = ~flags(pc.string_is_ascii(names))
    names = _changed(pc.ascii_lower(names), is_odd, lambda name: unicodedata.normalize("NFC", name).lower())
    is_number = pc.match_substring_regex(names, r"^(0\d+|\d+[.,]0+)$")
    numbers = pc.replace_substring_regex(names.filter(is_number), r"^0*(\d+)(?:[.,]0+)?$", r"\1")
    return pc.replace_with_mask(names, is_number, numbers) if len(numbers) else names


def _changed(cells: Cells, is_chosen: Array, change: Callable[[str], str]) -> Cells:
    """For the few that need Python. They go as bytes, since a file's name need not be UTF-8."""
    if not is_chosen.any():
        return cells
    chosen = cells.view(pa.large_binary()).filter(is_chosen).to_pylist()
    new = [change(each.decode("utf-8", "surrogatepass")).encode("utf-8", "surrogatepass") for each in chosen]
    return pc.replace_with_mask(cells, pa.array(is_chosen), pa.array(new, pa.large_binary()).view(TEXT))
