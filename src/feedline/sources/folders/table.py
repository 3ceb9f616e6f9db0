"""Images that lie one to a file, on disk or in an archive, and `fl.image_files`."""

import functools
import hashlib
import os
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from itertools import pairwise
from pathlib import Path
from typing import Any, get_args

import numpy as np

from feedline.batch.buffers import Buffers
from feedline.batch.column import Values
from feedline.batch.lazy import ByteRanges, Files, Gather, Stack, take
from feedline.core import checks
from feedline.core.errors import DataError, format_list, refuse_url
from feedline.core.files import stamp_of
from feedline.core.spec import Array, Spec
from feedline.engine.columns import with_decoding
from feedline.engine.dataset import Dataset, make_dataset
from feedline.engine.pipeline import Pipeline
from feedline.engine.source import Table
from feedline.io.archive import Archive, Zipped, refuse_bomb
from feedline.io.mapping import MapWatch
from feedline.ops.decoding import Decode, Mode, raw_like
from feedline.sources.paths import (
    IMAGE_EXTENSIONS,
    RAW_EXTENSIONS,
    Missing,
    PathLike,
    check_missing,
    name_file_in_errors,
)
from feedline.sources.shards.shard import LocalShard
from feedline.sources.tree import Folder

_CHUNK = 1 << 18


class StringArray:
    """File names in one buffer, each ended by a NUL. As `str` objects, a million would take 60 MB more."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        self._text = bytearray()
        self._starts = array("q", [0])
        self.extend(names)

    @classmethod
    def of_bytes(cls, joined: memoryview) -> "StringArray":
        """From UTF-8 with a NUL between each two."""
        names = cls()
        names._text += joined
        names.extend([""])
        return names

    def extend(self, runs: Iterable[str]) -> None:
        """Each run is a name, or several joined by NULs."""
        for run in runs:
            self._text += f"{run}\0".encode("utf-8", "surrogatepass")
        for start in range(self._starts[-1], len(self._text), _CHUNK):
            ends = np.flatnonzero(np.frombuffer(self._text[start : start + _CHUNK], np.uint8) == 0)
            self._starts.frombytes((ends + start + 1).astype(np.int64).tobytes())

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, row: int) -> str:
        return self._text[self._starts[row] : self._starts[row + 1] - 1].decode("utf-8", "surrogatepass")

    def take(self, rows: Array, prefix: str) -> list[str]:
        """Each after `prefix`. They are decoded together, since this is done for every row of every batch."""
        text, starts, start = self._text, self._starts, prefix.encode("utf-8", "surrogatepass")
        joined = start.join([b"", *[text[starts[row] : starts[row + 1]] for row in rows.tolist()]])
        return joined.decode("utf-8", "surrogatepass").split("\0")[:-1]

    def joined(self) -> bytes:
        """With a NUL between each two."""
        return bytes(memoryview(self._text)[:-1])

    def all_relative(self) -> bool:
        """False also where it is not simple to tell."""
        return os.name == "posix" and not self._text.startswith(b"/") and b"\0/" not in self._text

    def __iter__(self) -> Iterator[str]:
        return (self._text[a : b - 1].decode("utf-8", "surrogatepass") for a, b in pairwise(self._starts))


class ImageTable(Table):
    """`names` are absolute or lie in `folder`. The column `path` puts `prefix` before them instead."""

    unpaired: Mapping[str, str] = {}
    """The paths of files that lack a partner and cost no row, each with what `feedline check` says of it."""

    def __init__(
        self, title: str, folder: str, prefix: str, names: StringArray, labels: Array | None
    ) -> None:
        self.title = title
        self._folder, self._prefix, self._names = folder, prefix, names
        self._labels = None if labels is None else Stack([labels])
        label = {} if labels is None else {"label": Spec(np.int64)}
        self.columns = {"image": Spec(bytes), **label, "path": Spec(str)}

    def __len__(self) -> int:
        return len(self._names)

    def read(self, name: str, indices: Array) -> Values:
        if name == "label" and self._labels is not None:
            return Gather(self._labels, indices)
        if name == "path":
            return self._names.take(indices, self._prefix)
        if self._all_in_folder:
            return Files(self._names.take(indices, os.path.join(self._folder, "")), lambda: self._root)
        return Files([self.origin(index) for index in indices.tolist()], lambda: self._root)

    @functools.cached_property
    def _all_in_folder(self) -> bool:
        return self._names.all_relative()

    @functools.cached_property
    def _root(self) -> str:
        return os.path.commonpath({os.path.dirname(self.origin(index)) for index in range(len(self))})

    def origin(self, index: int) -> str:
        return os.path.join(self._folder, self._names[index])

    def describe_rows(self) -> object:
        """The files' paths below the deepest folder that holds them all."""
        paths = self._names.joined().replace(b"\\", b"/")
        common: Any = os.path.commonprefix(paths.split(b"\0"))  # noqa: RUF071
        return (b"\0" + paths).replace(b"\0" + common[: common.rfind(b"/") + 1], b"\0")

    def list_files(self) -> list[str]:
        if self._all_in_folder:
            return self._names.take(np.arange(len(self)), os.path.join(self._folder, ""))
        return [self.origin(index) for index in range(len(self))]

    def identity(self) -> str:
        """The first file's stamp gives each machine's own copy of the files a cache of its own."""
        digest = hashlib.blake2b(self._labels.parts[0].data if self._labels is not None else b"")
        digest.update(self._names.joined())
        first = f"{self._folder} {self._prefix} {stamp_of(self.origin(0))}" if len(self) else ""
        return f"image files {first} {digest.hexdigest()}"

    def decoding(self, mode: Mode) -> Decode:
        """For "raw", the dtype and channels are those of the first file."""
        if mode != "raw":
            return Decode(mode)
        try:
            return raw_like(self._first_file())
        except DataError as error:
            problem = f"Cannot learn the dtype and channels from the first file, {self.origin(0)}: {error}"
            raise DataError(problem) from error.__cause__

    def _first_file(self) -> bytes:
        return Path(self.origin(0)).read_bytes()

    def dataset(
        self,
        call: tuple[str, Mapping[str, Any]],
        decode: bool,
        mode: Mode,
        classes: Sequence[str] | None = None,
    ) -> Dataset:
        pipeline = Pipeline(self)
        if decode:
            pipeline = with_decoding(pipeline, "image", self.decoding(mode))
        return make_dataset(pipeline, classes=classes, call=call)


def checked_mode(mode: Mode) -> Mode:
    return checks.one_of("mode", mode, get_args(Mode))


def extensions_for(mode: Mode) -> tuple[str, ...]:
    return RAW_EXTENSIONS if mode == "raw" else IMAGE_EXTENSIONS


def check_distinct(classes: Sequence[str] | None) -> tuple[str, ...] | None:
    names = None if classes is None else checks.class_names(classes)
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"classes must name each class once, but it repeats {format_list(twice)}")
    return names


def table_of(title: str, top: Folder, names: StringArray, labels: Array | None) -> ImageTable:
    """Of images below a folder, wherever that lies."""
    prefix = os.path.join(os.path.expanduser(top.given), "")
    if top.archive:
        return PackedTable(top.archive, title, top.path, prefix, names, labels)
    return ImageTable(title, top.path, prefix, names, labels)


class PackedTable(ImageTable):
    def __init__(
        self, pack: Archive, title: str, folder: str, prefix: str, names: StringArray, labels: Array | None
    ) -> None:
        super().__init__(title, folder, prefix, names, labels)
        self._file, self._is_zip = LocalShard(pack.path), pack.is_zip
        self._watch = MapWatch([self._file.version], np.zeros(1, np.int64))
        directory = pack.top.at(Path(folder).relative_to(pack.path).parts)
        assert directory
        places = map(directory.place_of, names)
        self._entries = pack.entries[np.fromiter(places, np.int64, len(names))]
        if pack.is_zip:
            with name_file_in_errors(pack.path):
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
        return ByteRanges(starts + content.ctypes.data, sizes, content, paths)

    def _first_file(self) -> bytes:
        first = self.read("image", np.zeros(1, np.int64))
        assert isinstance(first, ByteRanges | Zipped)
        return first.load(Buffers())[0]

    def identity(self) -> str:
        digest = hashlib.blake2b(self._labels.parts[0].data if self._labels is not None else b"")
        digest.update(self._entries.tobytes())
        digest.update(f"{self._prefix}\0{self._file.stamp}".encode("utf-8", "surrogatepass"))
        return f"packed images {digest.hexdigest()}"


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
    present = StringArray(filter(os.path.isfile, names) if check_missing(missing) == "skip" else names)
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
