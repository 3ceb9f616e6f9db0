"""The folder of a table's images, and which of them each cell means."""

import functools
import os
from collections.abc import Callable, Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedline.core.errors import DataError
from feedline.core.spec import Array
from feedline.core.urls import redacted
from feedline.formats.grid import TEXT, Cells, flags
from feedline.formats.sheet import ROWS_LOOKED_AT
from feedline.sources.folders.table import Names
from feedline.sources.matching import IDS, drop_extension, fold_id, match_names, pick_image_names
from feedline.sources.missing import Missing, refuse_missing
from feedline.sources.paths import IMAGE_EXTENSIONS
from feedline.sources.tree import Folder

_MANY_IMAGES = 10_000
_BYTES = pa.large_binary()
"""Files' names need not be UTF-8."""


class Root:
    """It is listed in full only if the cells are not simply paths from it."""

    def __init__(self, folder: Folder, extensions: tuple[str, ...] = IMAGE_EXTENSIONS) -> None:
        self.folder, self._extensions = folder, extensions
        self._is_image: dict[str, bool] = {}

    @functools.cached_property
    def paths(self) -> Cells:
        """Of every image, from here."""
        paths = _split(
            [self.folder.name_images(folder, self._extensions) for folder in self.folder.sort_below()]
        )
        if not len(paths):
            raise DataError(f"there is no image in {self.folder.path}. {self.folder.describe()}. Check root")
        return paths

    def has(self, cell: str) -> bool:
        return os.path.isfile(os.path.join(self.folder.path, cell))

    def pick_images(self, cells: Iterable[str]) -> set[str]:
        """The cells that name an image. Among many images, those that are spelled exactly are enough."""
        if new := (distinct := set(cells)) - self._is_image.keys():
            self._is_image |= dict.fromkeys(new, False) | dict.fromkeys(self._find_images(new), True)
        return {cell for cell in distinct if self._is_image[cell]}

    def _find_images(self, distinct: set[str]) -> set[str]:
        if paths := {*filter(self.has, distinct)}:
            return paths
        exact = pick_image_names(distinct, self.folder.walk())
        if exact and sum(folder.image_count for folder in self.folder.walk()) > _MANY_IMAGES:
            return exact
        ids = {fold_id(os.path.basename(path)) for path in _to_strings(self.paths)}
        return {cell for cell in distinct if fold_id(cell.replace("\\", "/").rpartition("/")[2]) in ids}

    def locate(
        self, cells: Cells, place: Callable[[int], str], missing: Missing
    ) -> tuple[Array | None, Cells]:
        """The rows whose images are there, unless that is all, and the path of each from here."""
        is_no_name = pc.or_(pc.equal(cells, ""), pc.match_substring(cells, "\0"))
        for row in np.flatnonzero(flags(is_no_name))[:1].tolist():
            raise DataError(f"{place(row)} names no image. Give it one, or remove the row")
        tried = cells.take(np.linspace(0, len(cells) - 1, min(len(cells), ROWS_LOOKED_AT), dtype=np.int64))
        are_there = np.array([*map(self.has, tried.to_pylist())])
        if len(tried) < len(cells):
            are_there = self._check(cells) if are_there.any() else np.zeros(len(cells), bool)
        if are_there.all():
            return None, cells.view(_BYTES)
        exact = None if are_there.any() else self._match_exactly(cells, tried[0].as_py())
        indices = self._match(cells, place) if exact is None else exact
        paths = self.paths.take(np.maximum(indices, 0))
        if are_there.any():  # these may lie outside the folder, or have any extension
            paths = pc.if_else(are_there, cells.view(_BYTES), paths)
        if (is_found := are_there | (indices >= 0)).all():
            return None, paths
        absent, where = np.flatnonzero(~is_found), f"an image in {self.folder.path}"
        names = [redacted(name[:200]) for name in cells.take(absent).to_pylist()]
        if not is_found.any():
            raise DataError(f"{place(0)} names {names[0]!r}, which is not {where}, nor is any other")
        problem = f"it is not {where}. Add the file, or remove its row."
        first = {names[0]: f"{place(int(absent[0]))} names it, but {problem}"}
        refuse_missing(dict.fromkeys(names, problem) | first, missing)
        return np.flatnonzero(is_found), paths.filter(is_found)

    def _check(self, cells: Cells) -> Array:
        """Whether each path is a file. Only the folders that they name are listed."""
        runs = []
        for prefix in _cut(cells, "/", keeps_end=False).unique().to_pylist():
            if os.path.isdir(path := os.path.join(self.folder.path, prefix or os.curdir)) and (
                folder := Folder.at(path)
            ):
                names = "\0".join(filter(None, [folder.listing.images, *folder.listing.files]))
                runs.append(names and f"{prefix}/" + names.replace("\0", f"\0{prefix}/"))
        runs.append("\0".join([*self.folder.images, *self.folder.listing.files]))
        return flags(pc.is_in(cells.view(_BYTES), _split(runs)))

    def _match_exactly(self, cells: Cells, first: str) -> Array | None:
        """`_match` with no Python for a row, where every cell is exactly a path or a name, as the first is."""
        keys = self.paths if "/" in first else _cut(self.paths, os.sep, keeps_end=True)
        if drop_extension(first) == first:
            keys = _cut(keys, ".", keeps_end=False)
        cells = (pc.utf8_ltrim(cells, "/") if first.startswith("/") else cells).view(_BYTES)
        if (found := pc.index_in(cells, keys)).null_count:
            return None
        indices, is_unlisted = flags(found), np.ones(len(keys), bool)
        is_unlisted[indices] = False
        has_rivals = is_unlisted.any() and pc.any(pc.is_in(cells, keys.filter(is_unlisted))).as_py()
        return None if has_rivals else indices

    def _match(self, cells: Cells, place: Callable[[int], str]) -> Array:
        return match_names(cells.to_pylist(), _to_strings(self.paths), IDS, self.folder.path, place=place)

    def name_folders(self, paths: Cells) -> Cells:
        """The folder in this one that holds each image, or empty text."""
        first = pc.list_element(pc.split_pattern(paths, os.sep, max_splits=1), 0)
        return pc.if_else(pc.match_substring(paths, os.sep), first, pa.scalar(b"", _BYTES)).view(TEXT)

    def make_absolute(self, cells: Cells) -> Cells:
        """A column that names image files here, such as masks, as paths that can be opened from anywhere."""
        tried = pc.replace_substring(
            cells.filter(pc.not_equal(cells, ""))[:ROWS_LOOKED_AT], "\\", "/"
        ).to_pylist()
        if any(drop_extension(cell) == cell for cell in tried) or not any(map(self.has, tried)):
            return cells
        start, nothing = pa.scalar(os.path.join(self.folder.path, ""), TEXT), pa.scalar("", TEXT)
        whole = pc.binary_join_element_wise(start, pc.replace_substring(cells, "\\", "/"), nothing)
        return pc.if_else(pc.match_substring_regex(cells, r"^($|/|[A-Za-z]:)"), cells, whole)


def to_names(paths: Cells) -> Names:
    return Names.of_bytes(_join(paths)) if len(paths) else Names()


def _to_strings(paths: Cells) -> list[str]:
    return str(_join(paths), "utf-8", "surrogatepass").split("\0")


def _join(paths: Cells) -> memoryview:
    whole = pa.LargeListArray.from_arrays([0, len(paths)], paths.view(_BYTES))
    return memoryview(pc.binary_join(whole, pa.scalar(b"\0", _BYTES))[0].as_buffer())


def _split(runs: list[str]) -> Cells:
    """From names that are joined by NULs."""
    encoded = [run.encode("utf-8", "surrogatepass") for run in runs if run]
    return pc.split_pattern(pa.array(encoded, _BYTES), b"\0").flatten()


def _cut(names: Cells, mark: str, *, keeps_end: bool) -> Cells:
    """What is before or after the last mark. A name without one is whole if its end is kept."""
    parts = pc.split_pattern(names, mark, max_splits=1, reverse=True)
    starts = parts.offsets.to_numpy()
    return parts.values.take(
        starts[1:] - 1 if keeps_end else starts[:-1][np.diff(starts) > 1] if mark == "/" else starts[:-1]
    )
