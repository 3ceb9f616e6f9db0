"""Images that lie in a zip or a plain tar, named by paths that go through it, as in `pets.zip/train`."""

import hashlib
import os
from pathlib import Path

import numpy as np

from feedline.batch.buffers import Buffers
from feedline.batch.column import Values
from feedline.batch.deferred import Spans, take
from feedline.core.spec import Array
from feedline.formats.archive import Archive, Zipped, refuse_bomb
from feedline.formats.watch import MapWatch
from feedline.sources.folders.table import ImageTable, Names
from feedline.sources.paths import naming
from feedline.sources.shards.shard import LocalShard
from feedline.sources.tree import Folder


def table_of(title: str, top: Folder, names: Names, labels: Array | None) -> ImageTable:
    """Of images below a folder, wherever that lies."""
    prefix = os.path.join(os.path.expanduser(top.given), "")
    if top.archive:
        return PackedTable(top.archive, title, top.path, prefix, names, labels)
    return ImageTable(title, top.path, prefix, names, labels)


class PackedTable(ImageTable):
    def __init__(
        self, pack: Archive, title: str, folder: str, prefix: str, names: Names, labels: Array | None
    ) -> None:
        super().__init__(title, folder, prefix, names, labels)
        self._file, self._is_zip = LocalShard(pack.path), pack.is_zip
        self._watch = MapWatch([self._file.version], np.zeros(1, np.int64))
        directory = pack.top.at(Path(folder).relative_to(pack.path).parts)
        assert directory
        places = map(directory.place_of, names)
        self._entries = pack.entries[np.fromiter(places, np.int64, len(names))]
        if pack.is_zip:
            with naming(pack.path):
                refuse_bomb(pack.path, self._entries)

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
