"""Folders on disk or in an archive. Each is listed at most once while a dataset is being opened."""

import functools
import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from feedline.core.errors import DataError, format_list
from feedline.io import archive
from feedline.io.archive import Archive, Directory
from feedline.io.text import LARGEST, text_of
from feedline.sources.paths import (
    IMAGE_EXTENSIONS,
    PathLike,
    is_hidden,
    make_absolute,
    name_file_in_errors,
    require_path,
    stamp,
)
from feedline.sources.shards.shard import shared_listings

DEEPEST = 4
"""How far below a path the files that mark a format are looked for."""
MAX_ILLUSTRATIONS = 100
_MAX_SEARCHED, _MANY_FOLDERS = 2_000, 16
_LABEL_FILES = ".txt", ".xml"
_UNREAD_IMAGES = (
    ".heic",
    ".heif",
    ".jxl",
    ".dcm",
    ".exr",
    ".psd",
    ".tga",
    ".cr2",
    ".cr3",
    ".nef",
    ".arw",
    ".dng",
)


class Listing(NamedTuple):
    """The names in one folder, sorted, without hidden files and clutter."""

    images: str
    """Joined by NULs, which takes a third of a list's memory."""
    image_count: int
    files: list[str]
    folders: dict[str, bool]
    """Whether each is a link."""
    broken: list[str]
    """Links to nothing, and special files."""


@dataclass(eq=False)
class Folder:
    path: str
    """Absolute. In an archive it goes through the archive's path, as in `/data/pets.zip/train`."""
    given: str
    """The path as the user began it, for calls and for the column `path`."""
    archive: Archive | None = None
    _directory: Directory | None = None
    _real: str = ""
    """With links resolved, and a separator at its end."""
    _real_top: str = ""
    _is_link: bool = False
    _listings: dict[str, Listing | None] = field(default_factory=dict, repr=False)

    @classmethod
    def at(cls, path: PathLike) -> "Folder | None":
        """None unless the path is a folder, a zip, a plain tar, or a folder in one of those."""
        full = make_absolute(path)
        opened = directory = None
        if not os.path.isdir(full):
            file = next((each for each in (full, *full.parents) if os.path.exists(each)), full)
            if not (os.path.isfile(file) and (opened := _open_archive(file, stamp(file)))):
                return None
            if not (directory := opened.top.at(full.relative_to(file).parts)):
                return None
        with shared_listings() as listings:
            real = _resolve(full)
            return cls(str(full), os.fspath(path), opened, directory, real, real, False, listings.local)

    @classmethod
    def require(cls, path: PathLike, looked_for: str) -> "Folder":
        if folder := cls.at(path):
            return folder
        if not (full := make_absolute(path)).exists():
            above = next(filter(None, map(cls.at, full.parents)), None)
            if above and above.archive:
                raise FileNotFoundError(f"Looked for {looked_for} at {full}. {above.describe()}.")
        raise NotADirectoryError(
            f"{require_path(path, looked_for)} is a file, not {looked_for}, a zip or a plain tar. "
            "If it is another archive, extract it. Or see fl.image_files and fl.open"
        )

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    @property
    def listing(self) -> Listing:
        if not (known := self._listings.get(self.path)):
            known = self._listings[self.path] = self._scan(math.inf)
        assert known
        return known

    @property
    def images(self) -> list[str]:
        return self.listing.images.split("\0") if self.listing.images else []

    @property
    def image_count(self) -> int:
        return self.listing.image_count

    @functools.cached_property
    def files(self) -> list["File"]:
        """Those that are no images."""
        return [File(self.path, self.given, name) for name in self.listing.files]

    @functools.cached_property
    def folders(self) -> list["Folder"]:
        """Without links that lead back up."""
        children = []
        for name, is_link in self.listing.folders.items():
            path, real = os.path.join(self.path, name), self._real + name + os.sep
            if is_link or os.name == "nt":  # Windows' junctions do not count as links
                real = _resolve(path)
                if self._real.startswith(real) or self._real_top.startswith(real):
                    continue
            given, directory = (
                os.path.join(self.given, name),
                self._directory and self._directory.folders[name],
            )
            children.append(
                Folder(path, given, self.archive, directory, real, self._real_top, is_link, self._listings)
            )
        return children

    def child(self, *names: str) -> "Folder | None":
        """The folder in this one that has the first of these lower-case names, in any case."""
        by_name = {folder.name.lower(): folder for folder in self.folders}
        return next((by_name[name] for name in names if name in by_name), None)

    def file(self, name: str) -> "File | None":
        """The file with this lower-case name, in any case."""
        return next((file for file in self.files if file.name.lower() == name), None)

    def holds(self, path: str) -> bool:
        """Whether a path is this folder's own, or lies below it."""
        return path == self.path or path.startswith(os.path.join(self.path, ""))

    def describe(self) -> str:
        names = sorted([*self.listing.folders, *self.listing.files, *self.listing.broken, *self.images])
        return f"{self.path} holds {format_list(names) if names else 'nothing'}"

    def walk(self, children: Callable[["Folder"], Iterable["Folder"]] | None = None) -> Iterator["Folder"]:
        """This folder and those below it. Where links give two routes to a folder, one is taken."""
        seen, waiting = set(), deque([self])
        while waiting:
            if (folder := waiting.pop())._real not in seen:
                seen.add(folder._real)
                yield folder
                for child in reversed([*children(folder)] if children else folder.folders):
                    # Links wait for the rest, so that a folder goes by its own name.
                    (waiting.appendleft if child._is_link else waiting.append)(child)

    def has_images(self) -> bool:
        return any(folder.image_count for folder in self.walk())

    def sort_below(self) -> list["Folder"]:
        """The folders of `walk` in torchvision's order, which is the order of rows."""
        return [self, *(folder for child in self.folders for folder in sort_folders(child.walk()))]

    def name_images(self, folder: "Folder", extensions: tuple[str, ...] = IMAGE_EXTENSIONS) -> str:
        """The paths from here of the images in a folder below, joined by NULs."""
        names = folder.listing.images
        if extensions != IMAGE_EXTENSIONS:
            everything = folder.images + folder.listing.files
            names = "\0".join(sorted(name for name in everything if name.lower().endswith(extensions)))
        prefix = os.path.join(folder.path[len(self.path) :].lstrip(os.sep), "")
        return names and prefix + names.replace("\0", f"\0{prefix}")

    def find_unreadable(self) -> dict[str, str]:
        """What is plainly an image here and gives no row, for `refuse_missing`. A converted copy stands in."""
        problems = dict.fromkeys(
            self.listing.broken, "it is a broken link, or no regular file. Restore it or remove it."
        )
        if unread := [name for name in self.listing.files if name.lower().endswith(_UNREAD_IMAGES)]:
            stems = {name.rpartition(".")[0] for name in self.images}
            for stem, _, kind in (name.rpartition(".") for name in unread):
                if stem not in stems:
                    problems[f"{stem}.{kind}"] = (
                        f"feedline does not read .{kind} images. Convert it to PNG or JPEG."
                    )
        return {os.path.join(self.path, name): problem for name, problem in problems.items()}

    def search(self) -> Iterator[list[Path]]:
        """The files here that are no images, then those one folder down, and so on to `DEEPEST`.

        Folders that are full of images or labels are passed over without being listed, which keeps ImageNet quick.
        """
        level, room = [self], _MAX_SEARCHED
        for _ in range(DEEPEST + 1):
            yield [Path(folder.path, name) for folder in level for name in folder._list_markers()]
            level = [child for folder in level for child in folder._list_searchable()][:room]
            room -= len(level)

    def _list_markers(self) -> list[str]:
        names = self.listing.files
        return (
            names
            if len(names) <= MAX_ILLUSTRATIONS
            else [name for name in names if not name.endswith(_LABEL_FILES)]
        )

    def _list_searchable(self) -> list["Folder"]:
        def peek(folder: Folder) -> Listing | None:
            if folder.path not in self._listings:
                with suppress(OSError):
                    self._listings[folder.path] = folder._scan(MAX_ILLUSTRATIONS)
            known = self._listings.get(folder.path)
            return known if known and known.image_count <= MAX_ILLUSTRATIONS else None

        firsts = map(peek, self.folders[:4])
        are_classes = len(self.folders) > _MANY_FOLDERS and all(
            not each or each.image_count for each in firsts
        )
        return [] if are_classes else [*filter(peek, self.folders)]

    def _scan(self, max_images: float) -> Listing | None:
        """None if there are more images, or label files, than that."""
        images, files, folders, broken = list[str](), list[str](), dict[str, bool](), list[str]()
        if directory := self._directory:
            for name in directory.files:
                (images if name[0] != "." and name.lower().endswith(IMAGE_EXTENSIONS) else files).append(name)
            folders, broken = dict.fromkeys(directory.folders, False), directory.special
        else:
            with os.scandir(self.path) as entries:
                for entry in entries:
                    name = entry.name
                    try:
                        if not entry.is_file():
                            if entry.is_dir():
                                folders[name] = entry.is_symlink()
                            else:
                                broken.append(name)
                        elif name[0] == "." or not name.lower().endswith(IMAGE_EXTENSIONS):
                            files.append(name)
                            if len(files) == max_images and _are_labels(files):
                                return None
                        else:
                            images.append(name)
                            if len(images) > max_images:
                                return None
                    except OSError:  # a link to itself
                        broken.append(name)
        images.sort()
        files, names, broken = (
            sorted(name for name in kind if not is_hidden(name)) for kind in (files, folders, broken)
        )
        return Listing("\0".join(images), len(images), files, {name: folders[name] for name in names}, broken)


class File(NamedTuple):
    folder: str
    given_folder: str
    name: str

    @property
    def path(self) -> str:
        return os.path.join(self.folder, self.name)

    @property
    def given(self) -> str:
        return os.path.join(self.given_folder, self.name)

    @property
    def stem(self) -> str:
        return self.name.rpartition(".")[0] or self.name

    @property
    def suffix(self) -> str:
        return self.name[len(self.stem) :].lower()


def read_file(path: PathLike, max_bytes: int) -> bytes:
    """The start of a file on disk or in an archive."""
    try:
        with open(path, "rb") as file:
            return file.read(min(os.fstat(file.fileno()).st_size, max_bytes))
    except (NotADirectoryError, FileNotFoundError):
        folder, name = os.path.split(path)
        inside = Folder.at(folder)
        if not (inside and inside.archive and inside._directory and name in inside._directory.files):
            raise
        return inside.archive.read(inside._directory.files[name], max_bytes)


def search(path: Path) -> Iterator[list[Path]]:
    """`Folder.search` of a folder on disk. Any other path has no files."""
    return folder.search() if path.is_dir() and (folder := Folder.at(path)) else iter([[]])


def sort_folders(folders: Iterable[Folder]) -> list[Folder]:
    return sorted(folders, key=lambda folder: folder.path.replace(os.sep, "/"))


@functools.lru_cache(maxsize=1)  # one opening looks at many of its folders
def _open_archive(file: Path, version: str) -> Archive | None:
    with name_file_in_errors(file):
        return archive.open_archive(file)


def _are_labels(names: list[str]) -> bool:
    return all(name.endswith(_LABEL_FILES) or is_hidden(name) for name in names)


def _resolve(path: str | Path) -> str:
    return os.path.join(os.path.realpath(path), "")


def read_table_file(path: PathLike) -> bytes:
    """All of a table or a list."""
    if os.path.isfile(path) and os.path.getsize(path) > LARGEST:
        raise DataError(f"it is over {LARGEST >> 30} GiB, too large for a table of labels")
    return read_file(path, LARGEST)


def read_lines(path: PathLike, encoding: str | None) -> list[str]:
    """The lines of a list that are not empty, without spaces round them."""
    with name_file_in_errors(os.fspath(path)):
        text = text_of(read_table_file(path), encoding)
    return [*filter(None, map(str.strip, text.splitlines()))]
