"""The readings of a tree as a table that lists its images. Arrow is imported only if there is one."""

import os
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

from feedline.core.errors import DataError
from feedline.engine.dataset import Dataset
from feedline.io.text import NotTextError
from feedline.sources.evidence import TABLES, Evidence, ReaderCall, Reading
from feedline.sources.paths import Missing, name_file_in_errors
from feedline.sources.tree import File, Folder, read_file

if TYPE_CHECKING:
    from feedline.sources.tables.image_list import ImageList

_METADATA_NAMES = "metadata.csv", "metadata.jsonl", "metadata.parquet"
_BYTES_SEARCHED = 1 << 16


def find_tables(view: Evidence) -> Iterator[Reading]:
    for file in view.lists:
        if _is_metadata(view, file):
            # It lies in the folder of its images, or above those of the splits.
            own = (each for each in view.folders if view.split_of(each) and not each.holds(file.path))
            home = next(each for each in view.folders if each.path == file.folder)
            folder = home if view.split_of(home) else next(own, home)
            call = ReaderCall("open", partial(_open_metadata, file, folder), (view.path, view.asked))
            offer = f"fl.from_table({file.given!r}, image='file_name')"
            yield Reading("image folder with metadata", call, [view.top], [file], is_listed=True, offer=offer)
        elif (table := _examine(view, file)) and not table.is_redundant:
            yield table.make_reading()


def list_agreeing_tables(view: Evidence) -> list[File]:
    """Those that say no more of the labels than the class folders do, or are the training split's."""
    return [file for file in view.lists if (table := _examine(view, file)) and table.is_redundant]


def _examine(view: Evidence, file: File) -> "ImageList | None":
    if file.suffix in TABLES and file not in view.cache and not _is_metadata(view, file):
        from feedline.sources.tables.image_list import ImageList

        with name_file_in_errors(file.path):
            try:
                view.cache[file] = ImageList(view, file)
            except NotTextError:
                raise
            except DataError as error:
                view.cache[file] = None
                view.remarks.append(f"As a table, {file.name} cannot be read: {error}.")
    table: ImageList | None = view.cache.get(file)
    return table


def _is_metadata(view: Evidence, file: File) -> bool:
    """Other datasets have a `metadata.csv` too, but not with Hugging Face's column."""
    if file.name.lower() not in _METADATA_NAMES:
        return False
    if file.suffix != ".parquet" or view.top.archive:
        return b"file_name" in read_file(file.path, _BYTES_SEARCHED).replace(b"\0", b"").lower()
    with open(file.path, "rb") as stream:
        stream.seek(max(stream.seek(0, os.SEEK_END) - _BYTES_SEARCHED, 0))
        return b"file_name" in stream.read()


def _open_metadata(
    file: File,
    folder: Folder,
    path: str,
    split: str | None,
    missing: Missing = "error",
    encoding: str | None = None,
) -> Dataset:
    from feedline.sources.tables.image_list import read_metadata

    table, classes = read_metadata(file.path, folder, missing, encoding)
    arguments = {"path": path, "split": split, "missing": missing, "encoding": encoding}
    return table.dataset(("open", arguments), True, "RGB", classes)
