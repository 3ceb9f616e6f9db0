"""Folders that lie in a zip or a plain tar, named by paths that go through it, as in `pets.zip/train`."""

import functools
import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from feedline.batch.buffers import Buffers
from feedline.batch.column import Values
from feedline.batch.deferred import Spans, take
from feedline.core.errors import listing
from feedline.core.spec import Array
from feedline.formats import archive, packed, tar
from feedline.formats.packed import Directory, Zipped
from feedline.formats.watch import MapWatch
from feedline.sources.folders.table import ImageTable, Names
from feedline.sources.paths import PathLike, absolute, contents, existing, naming, stamp
from feedline.sources.shards.shard import LocalShard


class Entry(NamedTuple):
    """What `os.scandir` would give, were the archive extracted."""

    name: str
    folder: str
    kind: str

    @property
    def path(self) -> str:
        return os.path.join(self.folder, self.name)

    def is_file(self) -> bool:
        return self.kind == "file"

    def is_dir(self) -> bool:
        return self.kind == "folder"

    def is_symlink(self) -> bool:
        return False


class Pack(NamedTuple):
    """One folder of an archive."""

    file: Path
    is_zip: bool
    directory: Directory
    entries: Array


def pack_at(path: Path) -> Pack | None:
    """None unless the path is an archive, or a folder in one."""
    file = next((each for each in (path, *path.parents) if os.path.exists(each)), None)
    if not file or not file.is_file():
        return None
    head = LocalShard(file).head()
    is_zip = head.startswith(archive.ZIP)
    if not is_zip and not tar.starts_like(head):
        return None
    top, entries = _tree(file, is_zip, stamp(file))
    if (directory := top.at(path.relative_to(file).parts)) is None:
        return None
    return Pack(file, is_zip, directory, entries)


@functools.lru_cache(maxsize=1)  # one opening looks at many of its folders
def _tree(file: Path, is_zip: bool, version: str) -> tuple[Directory, Array]:
    with naming(file):
        return packed.tree_of(file, is_zip)


def is_folder(path: Path) -> bool:
    return path.is_dir() or pack_at(path) is not None


def existing_folder(path: PathLike, looked_for: str) -> Path:
    """As `existing`, but it may lie in an archive."""
    if pack_at(full := absolute(path)):
        return full
    if not full.exists() and (above := next(filter(pack_at, full.parents), None)):
        raise FileNotFoundError(f"Looked for {looked_for} at {full}. {above} holds {contents_of(above)}.")
    return existing(path, looked_for)


def contents_of(folder: Path) -> str:
    pack = pack_at(folder)
    return listing(sorted([*pack.directory.folders, *pack.directory.files])) if pack else contents(folder)


def scandir(top: Path, pack: Pack | None, prefix: str) -> AbstractContextManager[Iterator[Any]]:
    """`os.scandir` of a folder below `top`, whose pack is given if it has one."""
    folder = os.path.join(top, prefix)
    if not pack:
        return os.scandir(folder)
    found = pack.directory.at(prefix.split(os.sep)[:-1]) or Directory()
    kinds: dict[str, Iterable[str]] = {"file": found.files, "folder": found.folders, "special": found.special}
    return nullcontext(Entry(name, folder, kind) for kind, names in kinds.items() for name in names)


def table_of(title: str, top: Path, prefix: str, names: Names, labels: Array | None) -> ImageTable:
    """Of images below a folder, wherever that lies."""
    if pack := pack_at(top):
        return PackedTable(pack, title, str(top), prefix, names, labels)
    return ImageTable(title, str(top), prefix, names, labels)


class PackedTable(ImageTable):
    def __init__(
        self, pack: Pack, title: str, folder: str, prefix: str, names: Names, labels: Array | None
    ) -> None:
        super().__init__(title, folder, prefix, names, labels)
        self._file, self._is_zip = LocalShard(pack.file), pack.is_zip
        self._watch = MapWatch([self._file.version], np.zeros(1, np.int64))
        places = map(pack.directory.place_of, names)
        self._entries = pack.entries[np.fromiter(places, np.int64, len(names))]
        if pack.is_zip:
            with naming(pack.file):
                packed.refuse_bomb(pack.file, self._entries)

    def read(self, name: str, indices: Array) -> Values:
        if name != "image":
            return super().read(name, indices)
        content = self._file.content()
        self._watch.check(indices)
        paths = self._names.take(indices, os.path.join(self._folder, ""))
        if self._is_zip:
            return Zipped(paths, content=content, entries=self._entries, rows=indices)
        starts, sizes = (take(self._entries[field], indices) for field in ("start", "size"))
        return Spans(starts + content.ctypes.data, sizes, content, paths)

    def _first_file(self) -> bytes:
        first = self.read("image", np.zeros(1, np.int64))
        assert isinstance(first, Spans | Zipped)
        return first.load(Buffers())[0]

    def identity(self) -> str:
        digest = hashlib.blake2b(self._labels.parts[0].data if self._labels is not None else b"")
        digest.update(self._entries.tobytes())
        digest.update(f"{self._prefix}\0{self._file.stamp}".encode("utf-8", "surrogatepass"))
        return f"packed images {digest.hexdigest()}"
