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
from feedline.io import archive, plugins
from feedline.io.archive import Archive, Directory
from feedline.io.text import MAX_BYTES, decode_table
from feedline.sources.paths import (
    IMAGE_EXTENSIONS,
    OTHER_IMAGE_EXTENSIONS,
    PathLike,
    is_hidden,
    make_absolute,
    name_file_in_errors,
    read_stamp,
    require_path,
)
from feedline.sources.shards.shard import shared_listings

MAX_DEPTH = 4
"""How far below a path to look for the files that mark a format."""
MAX_ILLUSTRATIONS = 100
"""Up to this many images may be only the illustrations of a dataset in another format."""

_MAX_FOLDERS_SEARCHED = 2_000
_MANY_FOLDERS = 16
_LABEL_EXTENSIONS = ".txt", ".xml"


class Listing(NamedTuple):
    """The names in one folder, sorted, without hidden files and clutter."""

    images: str
    """The images' names joined by NULs, which takes a third of a list's memory."""
    image_count: int
    files: list[str]
    """The files that are not images."""
    folders: dict[str, bool]
    """For each subfolder, whether it is a link."""
    broken: list[str]
    """Dangling links and special files."""


@dataclass(eq=False)
class Folder:
    """A folder on disk, or in a zip or a plain tar, which is listed when it is first looked into."""

    path: str
    """The absolute path. In an archive it goes through the archive's path, as in `/data/pets.zip/train`."""
    given: str
    """The path as the user would spell it, for calls and for the column `path`."""
    archive: Archive | None = None
    _directory: Directory | None = None
    _real_path: str = ""
    """The path with links resolved, and a separator at its end."""
    _real_top: str = ""
    _is_link: bool = False
    _listings: dict[str, Listing | None] = field(default_factory=dict, repr=False)

    @classmethod
    def from_path(cls, path: PathLike) -> "Folder | None":
        """Open a folder, a zip, a plain tar, or a folder in one of those. Return None for any other path."""
        absolute = make_absolute(path)
        opened = directory = None
        if not os.path.isdir(absolute):
            file = next((start for start in (absolute, *absolute.parents) if os.path.exists(start)), absolute)
            if not (os.path.isfile(file) and (opened := _open_archive(file, read_stamp(file)))):
                return None
            if not (directory := opened.top.find_folder(absolute.relative_to(file).parts)):
                return None
        with shared_listings() as listings:
            real = _resolve(absolute)
            return cls(str(absolute), os.fspath(path), opened, directory, real, real, False, listings.local)

    @classmethod
    def require(cls, path: PathLike, looked_for: str) -> "Folder":
        """Open a folder or an archive, or raise an error that says what is there instead."""
        if folder := cls.from_path(path):
            return folder
        if not (absolute := make_absolute(path)).exists():
            nearest = next(filter(None, map(cls.from_path, absolute.parents)), None)
            if nearest and nearest.archive:
                raise FileNotFoundError(f"Looked for {looked_for} at {absolute}. {nearest.describe()}.")
        raise NotADirectoryError(
            f"{require_path(path, looked_for)} is a file, not {looked_for}, a zip or a plain tar. "
            "If it is another archive, extract it. Or see fl.image_files and fl.open"
        )

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    @property
    def path_prefix(self) -> str:
        """What the column `path` puts before the names of the images here."""
        return os.path.join(os.path.expanduser(self.given), "")

    @property
    def listing(self) -> Listing:
        if not (listing := self._listings.get(self.path)):
            listing = self._listings[self.path] = self._scan(math.inf)
        assert listing
        return listing

    @property
    def images(self) -> list[str]:
        """The names of the images directly in this folder."""
        return self.listing.images.split("\0") if self.listing.images else []

    @property
    def image_count(self) -> int:
        return self.listing.image_count

    @functools.cached_property
    def files(self) -> list["File"]:
        """The files directly in this folder that are not images."""
        return [File(self.path, self.given, name) for name in self.listing.files]

    @functools.cached_property
    def folders(self) -> list["Folder"]:
        """The subfolders, without links that lead back up."""
        children = []
        for name, is_link in self.listing.folders.items():
            path, real = os.path.join(self.path, name), self._real_path + name + os.sep
            if is_link or os.name == "nt":  # Windows' junctions do not count as links
                real = _resolve(path)
                if self._real_path.startswith(real) or self._real_top.startswith(real):
                    continue
            given = os.path.join(self.given, name)
            directory = self._directory and self._directory.folders[name]
            children.append(
                Folder(path, given, self.archive, directory, real, self._real_top, is_link, self._listings)
            )
        return children

    def find_folder(self, lower_name: str) -> "Folder | None":
        """Return the subfolder that has this name in any letter case."""
        return {folder.name.lower(): folder for folder in self.folders}.get(lower_name)

    def find_file(self, lower_name: str) -> "File | None":
        """Return the file that has this name in any letter case."""
        return next((file for file in self.files if file.name.lower() == lower_name), None)

    def contains(self, path: str) -> bool:
        """Whether a path is this folder's own, or lies below it."""
        return path == self.path or path.startswith(os.path.join(self.path, ""))

    def has_images(self) -> bool:
        """Whether there is an image at any depth."""
        return any(folder.image_count for folder in self.walk())

    def describe(self) -> str:
        """Say what the folder holds, for a message."""
        names = sorted([*self.listing.folders, *self.listing.files, *self.listing.broken, *self.images])
        return f"{self.path} holds {format_list(names) if names else 'nothing'}"

    def walk(self, children: Callable[["Folder"], Iterable["Folder"]] | None = None) -> Iterator["Folder"]:
        """Yield this folder and those below it, once each even where links give two routes to one.

        Args:
            children: Picks the subfolders to enter. By default all are entered.
        """
        visited, pending = set(), deque([self])
        while pending:
            if (folder := pending.pop())._real_path not in visited:
                visited.add(folder._real_path)
                yield folder
                for child in reversed([*children(folder)] if children else folder.folders):
                    # Links come last, so that a folder goes by its own name.
                    (pending.appendleft if child._is_link else pending.append)(child)

    def walk_sorted(self) -> list["Folder"]:
        """Return the folders of `walk` in torchvision's order, which is the order of rows."""
        return [self, *(folder for child in self.folders for folder in sort_folders(child.walk()))]

    def join_image_paths(
        self, folders: Iterable["Folder"], extensions: tuple[str, ...] = IMAGE_EXTENSIONS
    ) -> Iterator[str]:
        """For each of `folders` that has images, yield their paths from this folder, joined by NULs."""
        for folder in folders:
            names = folder.listing.images
            if extensions != IMAGE_EXTENSIONS:
                everything = folder.images + folder.listing.files
                names = "\0".join(sorted(name for name in everything if name.lower().endswith(extensions)))
            if names:
                prefix = os.path.join(folder.path[len(self.path) :].lstrip(os.sep), "")
                yield prefix + names.replace("\0", f"\0{prefix}")

    def _search_files(self) -> Iterator[list[Path]]:
        level, budget = [self], _MAX_FOLDERS_SEARCHED
        for _ in range(MAX_DEPTH + 1):
            yield [Path(folder.path, name) for folder in level for name in folder._list_marker_files()]
            level = [child for folder in level for child in folder._list_searchable_folders()][:budget]
            budget -= len(level)

    def _list_marker_files(self) -> list[str]:
        names = self.listing.files
        if len(names) <= MAX_ILLUSTRATIONS:
            return names
        return [name for name in names if not name.endswith(_LABEL_EXTENSIONS)]

    def _list_searchable_folders(self) -> list["Folder"]:
        def list_if_small(folder: Folder) -> Listing | None:
            if folder.path not in self._listings:
                with suppress(OSError):
                    self._listings[folder.path] = folder._scan(MAX_ILLUSTRATIONS)
            listing = self._listings.get(folder.path)
            return listing if listing and listing.image_count <= MAX_ILLUSTRATIONS else None

        are_classes = len(self.folders) > _MANY_FOLDERS and all(
            not listing or listing.image_count for listing in map(list_if_small, self.folders[:4])
        )
        return [] if are_classes else [*filter(list_if_small, self.folders)]

    def _scan(self, max_images: float) -> Listing | None:
        """List the folder, or give up and return None at more than `max_images` images or label files."""
        images, files, folders, broken = list[str](), list[str](), dict[str, bool](), list[str]()
        extensions = IMAGE_EXTENSIONS + plugins.list_extensions()
        if directory := self._directory:
            for name in directory.files:
                (images if name[0] != "." and name.lower().endswith(extensions) else files).append(name)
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
                        elif name[0] == "." or not name.lower().endswith(extensions):
                            files.append(name)
                            if len(files) == max_images and _are_label_files(files):
                                return None
                        else:
                            images.append(name)
                            if len(images) > max_images:
                                return None
                    except OSError:  # a link to itself
                        broken.append(name)
        images.sort()
        folders = {name: folders[name] for name in _sort_visible(folders)}
        return Listing("\0".join(images), len(images), _sort_visible(files), folders, _sort_visible(broken))


class File(NamedTuple):
    """A file in a `Folder`. `path` and `given` mean what they do there."""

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
        """The extension, in lower case."""
        return self.name[len(self.stem) :].lower()


def search_files(path: Path) -> Iterator[list[Path]]:
    """Yield the files that may mark a format, level by level down to `MAX_DEPTH`.

    Folders that are full of images or labels are skipped without being listed, which keeps ImageNet quick.
    A path that is not a folder on disk gives one empty level.
    """
    return folder._search_files() if path.is_dir() and (folder := Folder.from_path(path)) else iter([[]])


def sort_folders(folders: Iterable[Folder]) -> list[Folder]:
    return sorted(folders, key=lambda folder: folder.path.replace(os.sep, "/"))


def find_unreadable(
    folders: Iterable[Folder], extensions: tuple[str, ...] = IMAGE_EXTENSIONS
) -> dict[str, str]:
    """Find the broken links and unsupported images directly in these folders, for `refuse_missing`.

    An image with a converted copy beside it does not count, nor does any if the user has chosen `extensions`.
    """
    problems, others = (
        {},
        OTHER_IMAGE_EXTENSIONS if extensions[: len(IMAGE_EXTENSIONS)] == IMAGE_EXTENSIONS else (),
    )
    for folder in folders:
        for name in folder.listing.broken:
            problem = "it is a broken link, or no regular file. Restore it or remove it."
            problems[os.path.join(folder.path, name)] = problem
        unsupported = [name for name in folder.listing.files if name.lower().endswith(others)]
        converted = {name.rpartition(".")[0] for name in folder.images} if unsupported else set()
        for name in unsupported:
            stem, _, extension = name.rpartition(".")
            if stem not in converted:
                problem = (
                    f"feedline does not read .{extension} images. Convert it to PNG or JPEG, register a Pillow plugin "
                    "for it, or list it undecoded with extensions= and decode=False."
                )
                problems[os.path.join(folder.path, name)] = problem
    return problems


def read_file(path: PathLike, max_bytes: int) -> bytes:
    """Read up to `max_bytes` of a file on disk or in an archive."""
    try:
        with open(path, "rb") as file:
            return file.read(min(os.fstat(file.fileno()).st_size, max_bytes))
    except (NotADirectoryError, FileNotFoundError):
        parent, name = os.path.split(path)
        folder = Folder.from_path(parent)
        if not (folder and folder.archive and folder._directory and name in folder._directory.files):
            raise
        return folder.archive.read(folder._directory.files[name], max_bytes)


def read_table_file(path: PathLike) -> bytes:
    """Read all of a table or a list, unless it is unreasonably large."""
    if os.path.isfile(path) and os.path.getsize(path) > MAX_BYTES:
        raise DataError(f"it is over {MAX_BYTES >> 30} GiB, too large for a table of labels")
    return read_file(path, MAX_BYTES)


def read_lines(path: PathLike, encoding: str | None) -> list[str]:
    """Read the lines of a text file, stripped, without the empty ones."""
    with name_file_in_errors(os.fspath(path)):
        text = decode_table(read_table_file(path), encoding)
    return [*filter(None, map(str.strip, text.splitlines()))]


@functools.lru_cache(maxsize=1)  # one opening looks at many of an archive's folders
def _open_archive(file: Path, version: str) -> Archive | None:
    with name_file_in_errors(file):
        return archive.open_archive(file)


def _are_label_files(names: list[str]) -> bool:
    return all(name.endswith(_LABEL_EXTENSIONS) or is_hidden(name) for name in names)


def _sort_visible(names: Iterable[str]) -> list[str]:
    return sorted(name for name in names if not is_hidden(name))


def _resolve(path: str | Path) -> str:
    return os.path.join(os.path.realpath(path), "")
