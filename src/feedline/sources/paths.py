"""Paths as users give them, and files that lie in a folder or an archive."""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import TypeAlias, TypeVar

from feedline.core.errors import DataError, listing
from feedline.core.urls import refuse_url
from feedline.formats import mapping
from feedline.formats.watch import Version

PathLike: TypeAlias = str | os.PathLike[str]
Parsed = TypeVar("Parsed")

DEEPEST, MOST_FOLDERS, MOST_IMAGES = 4, 2_000, 100
IMAGE_EXTENSIONS = (
    *(".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm"),
    *(".jpe", ".jfif", ".mpo", ".avif", ".jp2"),
)
RAW_EXTENSIONS = (*IMAGE_EXTENSIONS, ".npy")
_LEFT_BEHIND = {
    *("__macosx", "lost+found", "__pycache__", "$recycle.bin", "system volume information", "found.000"),
    *("@eadir", "#recycle", "#snapshot", "@recycle", "@recently-snapshot", "~snapshot", "@__thumb"),
    *("network trash folder", "temporary items"),
}


class OtherDataset(DataError):
    """A path holds a dataset that is easily mistaken for the one asked for."""


def absolute(path: PathLike) -> Path:
    """A path that later changes of the working folder cannot move."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a str or a Path, not {path!r}")
    refuse_url(path)
    return Path(path).expanduser().absolute()


def existing(path: PathLike, looked_for: str) -> Path:
    full = absolute(path)
    if not full.exists():
        above = next((parent for parent in full.parents if parent.is_dir()), None)
        found = f" {above} holds {contents(above)}." if above else ""
        raise FileNotFoundError(f"Looked for {looked_for} at {full}, which does not exist.{found}")
    return full


def contents(folder: Path) -> str:
    _, folders, files = next(os.walk(folder), ("", [], []))
    return listing(sorted(folders + files)) if folders or files else "nothing"


def is_hidden(name: str) -> bool:
    """Or left behind by a system, a NAS or a program."""
    return name[0] == "." or name.lower() in _LEFT_BEHIND


def levels(top: Path) -> Iterator[list[Path]]:
    """The files in a folder, then those one folder down, and so on, without images or hidden files."""
    level, room = [top], MOST_FOLDERS
    for _ in range(DEEPEST + 1):
        below: list[Path] = []
        found: list[Path] = []
        for folder in level:
            files, folders = _searched(folder, most_images=math.inf if folder is top else MOST_IMAGES)
            found += sorted(files)
            below += sorted(folders)
        yield found
        level = below[:room]
        room -= len(level)


def _searched(folder: Path, most_images: float) -> tuple[list[Path], list[Path]]:
    """Its files and folders. Giving up on one that is full of images keeps ImageNet quick to pass over."""
    files, folders, images = list[Path](), list[Path](), 0
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.lower().endswith(IMAGE_EXTENSIONS):
                if (images := images + 1) > most_images:
                    return [], []
            elif not is_hidden(entry.name):
                (folders if os.path.isdir(entry) else files).append(folder / entry.name)
    return files, folders


@contextmanager
def naming(path: PurePath | str) -> Iterator[None]:
    """Put the file's name before the cause that a format gives."""
    try:
        yield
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
        with naming(self.path):
            if self.content is not None:
                return parser(self.content)
            content = mapping.mapped(self.path)
            parsed = parser(content)
            mapping.evict(content)  # a look at every label has touched nearly every page
            return parsed
