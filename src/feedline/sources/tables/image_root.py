"""Finding the files that a table's cells name. Where the cells are exact, it runs no Python for each row."""

import functools
import os
from collections.abc import Callable, Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedline.core.errors import DataError, redact_urls
from feedline.core.spec import Array
from feedline.io.tables import TEXT, ArrowArray, ArrowColumns, as_text, to_mask
from feedline.io.text import SNIFFED_ROWS
from feedline.sources.folders.table import StringArray
from feedline.sources.matching import ID_KEYS, drop_extension, fold_id, match_names, pick_image_names
from feedline.sources.paths import IMAGE_EXTENSIONS, Missing, refuse_missing
from feedline.sources.tables.columns import find_column
from feedline.sources.tree import Folder

_MANY_IMAGES = 10_000
_PATH_TYPE = pa.large_binary()
"""Paths are binary, since files' names need not be UTF-8."""


class ImageRoot:
    """The folder of a table's images. It is listed in full only if the cells are not simply paths from it."""

    def __init__(self, folder: Folder, extensions: tuple[str, ...] = IMAGE_EXTENSIONS) -> None:
        self.folder, self.extensions = folder, extensions
        self._is_image: dict[str, bool] = {}

    @functools.cached_property
    def paths(self) -> ArrowArray:
        """The path of every image, from this folder."""
        paths = _split_runs(self.folder.join_image_paths(self.folder.walk_sorted(), self.extensions))
        if not len(paths):
            raise DataError(f"there is no image in {self.folder.path}. {self.folder.describe()}. Check root")
        return paths

    def pick_images(self, cells: Iterable[str]) -> set[str]:
        """Return the cells that name an image. Among many images, those that are spelled exactly are enough."""
        distinct = set(cells)
        if unseen := distinct - self._is_image.keys():
            self._is_image |= dict.fromkeys(unseen, False) | dict.fromkeys(self._find_images(unseen), True)
        return {cell for cell in distinct if self._is_image[cell]}

    def locate_images(
        self, table: ArrowColumns, image: str | int, missing: Missing
    ) -> tuple[Array | None, ArrowArray]:
        """Return the rows whose images are there, or None if all are, and the path of each from this folder."""
        cells = _get_image_cells(table, image)
        sample = cells.take(np.linspace(0, len(cells) - 1, min(len(cells), SNIFFED_ROWS), dtype=np.int64))
        is_path = np.array([*map(self._is_file, sample.to_pylist())])
        if len(sample) < len(cells):
            is_path = self._are_files(cells) if is_path.any() else np.zeros(len(cells), bool)
        if is_path.all():
            return None, cells.view(_PATH_TYPE)
        indices = None if is_path.any() else self._match_exactly(cells, sample[0].as_py())
        if indices is None:
            indices = self._match_loosely(cells, table.describe_row)
        paths = self.paths.take(np.maximum(indices, 0))
        if is_path.any():  # these may lie outside the folder, or have any extension
            paths = pc.if_else(is_path, cells.view(_PATH_TYPE), paths)
        if (is_found := is_path | (indices >= 0)).all():
            return None, paths
        absent, expected = np.flatnonzero(~is_found), f"an image in {self.folder.path}"
        names = [redact_urls(name[:200]) for name in cells.take(absent).to_pylist()]
        if not is_found.any():
            raise DataError(
                f"{table.describe_row(0)} names {names[0]!r}, which is not {expected}, nor is any other"
            )
        problems = dict.fromkeys(names, f"it is not {expected}. Add the file, or remove its row.")
        problems[names[0]] = f"{table.describe_row(int(absent[0]))} names it, but {problems[names[0]]}"
        refuse_missing(problems, missing)
        return np.flatnonzero(is_found), paths.filter(is_found)

    def get_class_folders(self, paths: ArrowArray) -> ArrowArray:
        """Return the first folder of each path, or an empty string for an image that lies directly here."""
        first = pc.list_element(pc.split_pattern(paths, os.sep, max_splits=1), 0)
        return pc.if_else(pc.match_substring(paths, os.sep), first, pa.scalar(b"", _PATH_TYPE)).view(TEXT)

    def resolve_paths(self, cells: ArrowArray) -> ArrowArray:
        """Make a column absolute if it names image files here, such as masks. Return any other unchanged."""
        sample = pc.replace_substring(
            cells.filter(pc.not_equal(cells, ""))[:SNIFFED_ROWS], "\\", "/"
        ).to_pylist()
        if any(drop_extension(cell) == cell for cell in sample) or not any(map(self._is_file, sample)):
            return cells
        prefix = pa.scalar(os.path.join(self.folder.path, ""), TEXT)
        absolute = pc.binary_join_element_wise(
            prefix, pc.replace_substring(cells, "\\", "/"), pa.scalar("", TEXT)
        )
        return pc.if_else(pc.match_substring_regex(cells, r"^($|/|[A-Za-z]:)"), cells, absolute)

    def _find_images(self, cells: set[str]) -> set[str]:
        if paths := {*filter(self._is_file, cells)}:
            return paths
        exact = pick_image_names(cells, self.folder.walk())
        if exact and sum(folder.image_count for folder in self.folder.walk()) > _MANY_IMAGES:
            return exact
        ids = {fold_id(os.path.basename(path)) for path in _to_strings(self.paths)}
        return {cell for cell in cells if fold_id(cell.replace("\\", "/").rpartition("/")[2]) in ids}

    def _is_file(self, cell: str) -> bool:
        return os.path.isfile(os.path.join(self.folder.path, cell))

    def _are_files(self, cells: ArrowArray) -> Array:
        """Do `_is_file` for a whole column, by listing only the folders that it names."""
        runs = ["\0".join([*self.folder.images, *self.folder.listing.files])]
        for parent in (
            _split_at_last(cells.filter(pc.match_substring(cells, "/")), "/", 0).unique().to_pylist()
        ):
            path = os.path.join(self.folder.path, parent or os.curdir)
            if os.path.isdir(path) and (folder := Folder.from_path(path)):
                names = "\0".join(filter(None, [folder.listing.images, *folder.listing.files]))
                runs.append(names and f"{parent}/" + names.replace("\0", f"\0{parent}/"))
        return to_mask(pc.is_in(cells.view(_PATH_TYPE), _split_runs(runs)))

    def _match_exactly(self, cells: ArrowArray, first: str) -> Array | None:
        """Return each cell's index in `paths`, if all are exact paths, names or stems, whichever the first is."""
        keys = self.paths if "/" in first else _split_at_last(self.paths, os.sep, -1)
        if drop_extension(first) == first:
            keys = _split_at_last(keys, ".", 0)
        cells = (pc.utf8_ltrim(cells, "/") if first.startswith("/") else cells).view(_PATH_TYPE)
        if (matches := pc.index_in(cells, keys)).null_count:
            return None
        indices, is_unlisted = to_mask(matches), np.ones(len(keys), bool)
        is_unlisted[indices] = False
        is_ambiguous = is_unlisted.any() and pc.any(pc.is_in(cells, keys.filter(is_unlisted))).as_py()
        return None if is_ambiguous else indices

    def _match_loosely(self, cells: ArrowArray, describe_row: Callable[[int], str]) -> Array:
        present = _to_strings(self.paths)
        return match_names(cells.to_pylist(), present, ID_KEYS, self.folder.path, describe_row=describe_row)


def to_string_array(paths: ArrowArray) -> StringArray:
    return StringArray.from_bytes(_join_with_nuls(paths)) if len(paths) else StringArray()


def _get_image_cells(table: ArrowColumns, image: str | int) -> ArrowArray:
    """Return the column of files as text, after checking that every row names one."""
    cells = table.columns[find_column(table, image)]
    if not len(table):
        raise DataError("it has no rows")
    if pa.types.is_binary(cells.type) or pa.types.is_struct(cells.type):
        raise DataError(f"the column {image!r} holds {cells.type}, not files' names. See fl.parquet")
    cells = as_text(cells, str(image))
    if (is_nameless := to_mask(pc.or_(pc.equal(cells, ""), pc.match_substring(cells, "\0")))).any():
        raise DataError(
            f"{table.describe_row(int(is_nameless.argmax()))} names no image. Give it one, or remove the row"
        )
    return cells


def _to_strings(paths: ArrowArray) -> list[str]:
    return str(_join_with_nuls(paths), "utf-8", "surrogatepass").split("\0")


def _join_with_nuls(paths: ArrowArray) -> memoryview:
    one_list = pa.LargeListArray.from_arrays([0, len(paths)], paths.view(_PATH_TYPE))
    return memoryview(pc.binary_join(one_list, pa.scalar(b"\0", _PATH_TYPE))[0].as_buffer())


def _split_runs(runs: Iterable[str]) -> ArrowArray:
    """Make one array of paths from strings that each join several with NULs."""
    encoded = [run.encode("utf-8", "surrogatepass") for run in runs if run]
    return pc.split_pattern(pa.array(encoded, _PATH_TYPE), b"\0").flatten()


def _split_at_last(names: ArrowArray, separator: str, part: int) -> ArrowArray:
    """Do `name.rsplit(separator, 1)[part]` for each name, where `part` is 0 or -1."""
    parts = pc.split_pattern(names, separator, max_splits=1, reverse=True)
    offsets = parts.offsets.to_numpy()
    return parts.values.take(offsets[:-1] if part == 0 else offsets[1:] - 1)
