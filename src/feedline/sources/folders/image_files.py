"""Image files that the user lists."""

import os
from collections.abc import Iterable, Mapping, Set

from feedline.core import checks
from feedline.core.urls import refuse_url
from feedline.dataset.dataset import Dataset
from feedline.sources.folders.table import ImageTable, Names, checked_mode
from feedline.sources.missing import Missing, check_missing
from feedline.sources.paths import PathLike
from feedline.transforms.decoding import Mode


def image_files(
    paths: Iterable[PathLike], *, decode: bool = True, mode: Mode = "RGB", missing: Missing = "error"
) -> Dataset:
    """These files in this order, with the columns `image` and `path`. Add others with `with_columns`.

    Args:
        paths: No file is looked at until its row is read.
        decode: If False, `image` holds each file's bytes.
        mode: "L" is grey. "raw" keeps the stored values, with the dtype and channels of the first file.
        missing: "skip" looks for each file now, and leaves out those that are absent.
    """
    decode, mode = checks.flag("decode", decode), checked_mode(mode)
    if isinstance(paths, str | os.PathLike):
        raise TypeError(f"paths must be a list of files, not {paths!r:.80}. For a folder, use image_folder")
    given = listed_paths("paths", paths)
    names = map(os.path.expanduser, given)
    present = Names(filter(os.path.isfile, names) if check_missing(missing) == "skip" else names)
    if not present:
        raise FileNotFoundError(f"None of the {len(given):,} files is there, such as {given[0]}")
    call = "image_files", {"paths": given, "decode": decode, "mode": mode, "missing": missing}
    return ImageTable("image files", os.getcwd(), "", present, None).dataset(call, decode, mode)


def listed_paths(argument: str, paths: Iterable[PathLike]) -> tuple[str, ...]:
    if isinstance(paths, bytes | Mapping) or not isinstance(paths, Iterable):
        raise TypeError(f"{argument} must be a list of files, not {paths!r:.80}")
    if isinstance(paths, Set):
        raise TypeError(f"{argument} is a set, whose order changes from run to run. Pass sorted({argument})")
    if not (given := tuple(_text(f"{argument}[{row}]", path) for row, path in enumerate(paths))):
        raise ValueError(f"{argument} is empty. Give at least one file")
    return given


def _text(place: str, path: PathLike) -> str:
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"{place} must be a str or a Path, not {path!r:.80}")
    if "\0" in (text := str(os.fsdecode(path))):
        raise ValueError(f"{place} has a NUL in it, so it is not a path: {path!r:.80}")
    if "://" in text:
        refuse_url(text)
    return text
