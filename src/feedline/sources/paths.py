"""Paths as users give them, and the rule for listed files that cannot be delivered."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Literal, TypeAlias, TypeVar, get_args

from feedline.core import checks
from feedline.core.errors import DataError, format_list, refuse_url
from feedline.io import mapping
from feedline.io.mapping import Version

Missing: TypeAlias = Literal["error", "skip"]


PathLike: TypeAlias = str | os.PathLike[str]
Parsed = TypeVar("Parsed")

IMAGE_EXTENSIONS = (
    *(".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm"),
    *(".jpe", ".jfif", ".mpo", ".avif", ".jp2"),
)
RAW_EXTENSIONS = (*IMAGE_EXTENSIONS, ".npy")
_LEFT_BEHIND = {
    *("__macosx", "lost+found", "__pycache__", "$recycle.bin", "system volume information", "found.000"),
    *("@eadir", "#recycle", "#snapshot", "@recycle", "@recently-snapshot", "~snapshot", "@__thumb"),
    *("network trash folder", "temporary items", "thumbs.db", "ehthumbs.db", "desktop.ini"),
}


class MissingFiles(DataError):
    """`problems` says, for the path of each file, what is wrong and how to mend it."""

    problems: Mapping[str, str] = {}


def check_missing(missing: Missing) -> Missing:
    return checks.one_of("missing", missing, get_args(Missing))


def refuse_missing(problems: Mapping[str, str], missing: Missing) -> None:
    """Raise `MissingFiles` if there are any, unless the user has chosen to skip them."""
    if check_missing(missing) == "error" and problems:
        path, problem = next(iter(problems.items()))
        others = f" {len(problems) - 1:,} more cannot be delivered." if len(problems) > 1 else ""
        error = MissingFiles(f'{path}: {problem}{others} To go on without, pass missing="skip".')
        error.problems = problems
        raise error


class OtherDataset(DataError):
    """A path holds a dataset that is easily mistaken for the one asked for."""


def make_absolute(path: PathLike) -> Path:
    """A path that later changes of the working folder cannot move."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a str or a Path, not {path!r}")
    refuse_url(path)
    return Path(path).expanduser().absolute()


def require_path(path: PathLike, looked_for: str) -> Path:
    full = make_absolute(path)
    if not full.exists():
        above = next((parent for parent in full.parents if parent.is_dir()), None)
        found = f" {above} holds {contents(above)}." if above else ""
        raise FileNotFoundError(f"Looked for {looked_for} at {full}, which does not exist.{found}")
    return full


def contents(folder: Path) -> str:
    _, folders, files = next(os.walk(folder), ("", [], []))
    return format_list(sorted(folders + files)) if folders or files else "nothing"


def is_hidden(name: str) -> bool:
    """Whether this is a dotfile, or clutter such as `Thumbs.db` or `@eaDir`."""
    return name[0] == "." or name.lower() in _LEFT_BEHIND


@contextmanager
def name_file_in_errors(path: PurePath | str) -> Iterator[None]:
    """Put the file's name before the cause that a format gives."""
    try:
        yield
    except MissingFiles as error:
        error.args = (f"Cannot read {path}: {error}",)
        raise
    except DataError as error:
        raise DataError(f"Cannot read {path}: {error}.") from error.__cause__


def stamp(path: PathLike) -> str:
    """Text that changes whenever the file does."""
    status = os.stat(path)
    return f"{path}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


@dataclass(frozen=True)
class File:
    """A file on disk, or one that was read out of an archive, whose path then goes through the archive's."""

    path: Path
    stamp: str
    content: mapping.Bytes | None = None
    version: Version | None = None
    """Of one on disk."""

    @classmethod
    def on_disk(cls, path: Path) -> "File":
        return cls(path, stamp(path), version=Version.of(path))

    def parse(self, parser: Callable[[mapping.Bytes], Parsed]) -> Parsed:
        with name_file_in_errors(self.path):
            if self.content is not None:
                return parser(self.content)
            content = mapping.mapped(self.path)
            parsed = parser(content)
            mapping.evict(content)  # a look at every label has touched nearly every page
            return parsed
