"""`fl.open`'s finder for tables that list a tree's images. Arrow is imported only if there is one."""

import os
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

from feedline.core.errors import DataError
from feedline.engine.dataset import Dataset
from feedline.io.text import NotTextError
from feedline.sources.candidates import Candidate, ReaderCall
from feedline.sources.inventory import Inventory, Request
from feedline.sources.paths import TABLE_EXTENSIONS, Missing, name_file_in_errors
from feedline.sources.tree import File, Folder, read_file

if TYPE_CHECKING:
    from feedline.sources.tables.image_list import ImageList

_METADATA_NAMES = "metadata.csv", "metadata.jsonl", "metadata.parquet"
_BYTES_SEARCHED = 1 << 16


def find_tables(request: Request) -> Iterator[Candidate]:
    """Propose each table that names the split's images, unless it only repeats the class folders."""
    if not (view := request.inventory):
        return
    for file in view.lists:
        if _is_metadata(view, file):
            yield _propose_metadata(view, file)
        elif (table := _parse_image_list(view, file)) and not table.is_redundant:
            yield table.make_candidate()


def list_redundant_tables(view: Inventory) -> list[File]:
    """List the tables that say no more about the labels than the class folders do, or are the training split's."""
    return [file for file in view.lists if (table := _parse_image_list(view, file)) and table.is_redundant]


def _parse_image_list(view: Inventory, file: File) -> "ImageList | None":
    if file.suffix in TABLE_EXTENSIONS and file not in view.parsed_tables and not _is_metadata(view, file):
        from feedline.sources.tables.image_list import ImageList

        with name_file_in_errors(file.path):
            try:
                view.parsed_tables[file] = ImageList(view, file)
            except NotTextError:
                raise
            except DataError as error:
                view.parsed_tables[file] = None
                view.hints.append(f"As a table, {file.name} cannot be read: {error}.")
    table: ImageList | None = view.parsed_tables.get(file)
    return table


def _is_metadata(view: Inventory, file: File) -> bool:
    """Whether a file is Hugging Face's metadata. Other datasets have a `metadata.csv` too, but no `file_name` in it."""
    if file.name.lower() not in _METADATA_NAMES:
        return False
    if file.suffix != ".parquet" or view.top.archive:
        return b"file_name" in read_file(file.path, _BYTES_SEARCHED).replace(b"\0", b"").lower()
    with open(file.path, "rb") as stream:  # Parquet names its columns at its end
        stream.seek(max(stream.seek(0, os.SEEK_END) - _BYTES_SEARCHED, 0))
        return b"file_name" in stream.read()


def _propose_metadata(view: Inventory, file: File) -> Candidate:
    # The file lies in the folder of its images, or above the folders of the splits.
    parent = next(folder for folder in view.folders if folder.path == file.folder)
    split_folders = (
        folder for folder in view.folders if view.get_split(folder) and not folder.contains(file.path)
    )
    images = parent if view.get_split(parent) else next(split_folders, parent)
    call = ReaderCall.from_function(partial(_open_metadata, file, images), view.path, view.requested)
    offer = f"fl.from_table({file.given!r}, image='file_name')"
    return Candidate("image folder with metadata", call, [view.top], [file], is_listed=True, offer=offer)


def _open_metadata(
    file: File,
    folder: Folder,
    path: str,
    split: str | None,
    missing: Missing = "error",
    encoding: str | None = None,
) -> Dataset:
    from feedline.sources.tables.read import read_metadata

    table, classes = read_metadata(file.path, folder, missing, encoding)
    arguments = {"path": path, "split": split, "missing": missing, "encoding": encoding}
    return table.to_dataset(("open", arguments), classes)
