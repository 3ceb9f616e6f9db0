"""Image files that the user lists."""

import os
from collections.abc import Iterable, Mapping, Set

from feedline.core import checks
from feedline.dataset.dataset import Dataset
from feedline.sources.folders.table import ImageTable, Names
from feedline.sources.format import Format
from feedline.sources.paths import PathLike


def image_files(paths: Iterable[PathLike], *, decode: bool = True) -> Dataset:
    """These files in this order, with the columns `image` and `path`. Add others with `with_columns`.

    Args:
        paths: No file is looked at until its row is read.
        decode: If False, `image` holds each file's bytes.
    """
    decode = checks.flag("decode", decode)
    if isinstance(paths, str | bytes | os.PathLike | Mapping) or not isinstance(paths, Iterable):
        raise TypeError(f"paths must be a list of files, not {paths!r:.80}. For a folder, use image_folder")
    if isinstance(paths, Set):
        raise TypeError("paths is a set, whose order changes from run to run. Pass sorted(paths)")
    given = tuple(_text(row, path) for row, path in enumerate(paths))
    if not given:
        raise ValueError("paths is empty. Give at least one file")
    table = ImageTable("image files", os.getcwd(), "", Names(map(os.path.expanduser, given)), None)
    return table.dataset(("image_files", {"paths": given, "decode": decode}), decode)


def _text(row: int, path: PathLike) -> str:
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"paths[{row}] must be a str or a Path, not {path!r:.80}")
    if "\0" in (text := str(os.fsdecode(path))):
        raise ValueError(f"paths[{row}] has a NUL in it, so it is not a path: {path!r:.80}")
    return text


FORMAT = Format("image files", image_files)
