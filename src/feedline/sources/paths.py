"""Checking the paths that users give, and the `missing` rule for listed files that are absent."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import Literal, TypeAlias, get_args

from feedline.core import checks
from feedline.core.errors import DataError, format_list, refuse_url

Missing: TypeAlias = Literal["error", "skip"]
PathLike: TypeAlias = str | os.PathLike[str]

IMAGE_EXTENSIONS = (
    *(".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm"),
    *(".jpe", ".jfif", ".mpo", ".avif", ".jp2"),
)
RAW_EXTENSIONS = (*IMAGE_EXTENSIONS, ".npy")
OTHER_IMAGE_EXTENSIONS = (
    *(".heic", ".heif", ".jxl", ".dcm", ".exr", ".psd", ".tga"),
    *(".cr2", ".cr3", ".nef", ".arw", ".dng"),  # cameras' raw formats
)
"""Of images that take a Pillow plugin, or a reader of the user's."""
TABLE_EXTENSIONS = ".csv", ".tsv", ".txt", ".jsonl", ".ndjson", ".lst", ".list"
YAML_EXTENSIONS = ".yaml", ".yml"
_CLUTTER = {
    *("__macosx", "lost+found", "__pycache__", "$recycle.bin", "system volume information", "found.000"),
    *("@eadir", "#recycle", "#snapshot", "@recycle", "@recently-snapshot", "~snapshot", "@__thumb"),
    *("network trash folder", "temporary items", "thumbs.db", "ehthumbs.db", "desktop.ini"),
}


class MissingFiles(DataError):
    """Files that a dataset lists are absent or cannot be read."""

    problems: Mapping[str, str] = {}
    """For the path of each file, what is wrong and how to mend it."""


class OtherDataset(DataError):
    """A path holds a dataset that is easily mistaken for the one asked for."""


def check_missing(missing: Missing) -> Missing:
    return checks.require_choice("missing", missing, get_args(Missing))


def refuse_missing(problems: Mapping[str, str], missing: Missing) -> None:
    """Raise `MissingFiles` if there are any problems, unless the user has chosen to skip those files."""
    if check_missing(missing) == "error" and problems:
        path, problem = next(iter(problems.items()))
        others = f" {len(problems) - 1:,} more cannot be delivered." if len(problems) > 1 else ""
        error = MissingFiles(f'{path}: {problem}{others} To go on without, pass missing="skip".')
        error.problems = problems
        raise error


def make_absolute(path: PathLike) -> Path:
    """Return a local path in a form that later changes of the working folder cannot affect."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a str or a Path, not {path!r}")
    refuse_url(path)
    return Path(path).expanduser().absolute()


def require_path(path: PathLike, looked_for: str) -> Path:
    """Return the absolute path, or raise an error that lists the nearest folder that does exist."""
    absolute = make_absolute(path)
    if not absolute.exists():
        nearest = next((parent for parent in absolute.parents if parent.is_dir()), None)
        hint = f" {nearest} holds {format_contents(nearest)}." if nearest else ""
        raise FileNotFoundError(f"Looked for {looked_for} at {absolute}, which does not exist.{hint}")
    return absolute


def format_contents(folder: Path) -> str:
    """List the names in a folder, for a message."""
    _, folders, files = next(os.walk(folder), ("", [], []))
    return format_list(sorted(folders + files)) if folders or files else "nothing"


def is_hidden(name: str) -> bool:
    """Whether this is a dotfile, or clutter such as `Thumbs.db` or `@eaDir`."""
    return name[0] == "." or name.lower() in _CLUTTER


@contextmanager
def name_file_in_errors(path: PurePath | str) -> Iterator[None]:
    """Prefix any `DataError` in the block with "Cannot read" and the path."""
    try:
        yield
    except MissingFiles as error:
        error.args = (f"Cannot read {path}: {error}",)
        raise
    except DataError as error:
        raise DataError(f"Cannot read {path}: {error}.") from error.__cause__


def read_stamp(path: PathLike) -> str:
    """Return a string that changes whenever the file does."""
    status = os.stat(path)
    return f"{path}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"
