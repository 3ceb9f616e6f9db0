"""Tables of images that lie one to a file, on disk or in an archive, and `fl.image_files`."""

from __future__ import annotations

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
from feedline.batch.column import Column, Values
from feedline.batch.lazy import ByteRanges, Files, Gather, Stack, take
from feedline.core import checks
from feedline.core.errors import DataError, format_list, refuse_url
from feedline.core.files import read_file_stamp
from feedline.core.spec import Array, Spec
from feedline.engine.columns import add_decoding
from feedline.engine.dataset import Dataset, make_dataset
from feedline.engine.pipeline import Pipeline
from feedline.engine.source import Source, Table
from feedline.io import plugins
from feedline.io.archive import Archive, ZippedFiles, refuse_zip_bomb
from feedline.io.mapping import OverwriteDetector
from feedline.ops.decoding import Decode, DecodeMode, infer_raw_decode
from feedline.sources.paths import (
    IMAGE_EXTENSIONS,
    RAW_EXTENSIONS,
    Missing,
    PathLike,
    check_missing,
    name_file_in_errors,
)
from feedline.sources.shards.shard import LocalShard

_SCAN_BYTES = 1 << 18


def image_files(
    paths: Iterable[PathLike], *, decode: bool = True, mode: DecodeMode = "RGB", missing: Missing = "error"
) -> Dataset:
    """Open these files in this order, with the columns `image` and `path`. Add others with `with_columns`.

    Args:
        paths: The image files, of which there must be at least one.
        decode: If False, `image` holds each file's bytes.
        mode: "RGB", "L" for grey, or "raw" to keep the stored values, with the dtype and channels of the first file.
        missing: With "error", an absent file raises when its row is read. "skip" looks for each file now, and leaves
            out those that are absent.
    """
    decode, mode = checks.require_bool("decode", decode), check_mode(mode)
    if isinstance(paths, str | os.PathLike):
        raise TypeError(f"paths must be a list of files, not {paths!r:.80}. For a folder, use image_folder")
    listed = check_paths("paths", paths)
    expanded = map(os.path.expanduser, listed)
    names = StringArray(filter(os.path.isfile, expanded) if check_missing(missing) == "skip" else expanded)
    if not names:
        raise FileNotFoundError(f"None of the {len(listed):,} files is there, such as {listed[0]}")
    call = "image_files", {"paths": listed, "decode": decode, "mode": mode, "missing": missing}
    return ImageTable("image files", os.getcwd(), "", names, None).to_dataset(call, None, decode, mode)


class StringArray:
    """File names in one buffer, each ended by a NUL. As `str` objects, a million would take 60 MB more."""

    def __init__(self, runs: Iterable[str] = ()) -> None:
        self._text = bytearray()
        self._starts = array("q", [0])
        self.extend(runs)

    @classmethod
    def from_bytes(cls, joined: memoryview) -> StringArray:
        """Make an array from UTF-8 names that are joined by NULs."""
        names = cls()
        names._text += joined
        names.extend([""])
        return names

    def to_bytes(self) -> bytes:
        """Return the names as UTF-8, joined by NULs."""
        return bytes(memoryview(self._text)[:-1])

    def extend(self, runs: Iterable[str]) -> None:
        """Append names. Each run is one name, or several joined by NULs."""
        for run in runs:
            self._text += f"{run}\0".encode("utf-8", "surrogatepass")
        for start in range(self._starts[-1], len(self._text), _SCAN_BYTES):
            ends = np.flatnonzero(np.frombuffer(self._text[start : start + _SCAN_BYTES], np.uint8) == 0)
            self._starts.frombytes((ends + start + 1).astype(np.int64).tobytes())

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, row: int) -> str:
        return self._text[self._starts[row] : self._starts[row + 1] - 1].decode("utf-8", "surrogatepass")

    def __iter__(self) -> Iterator[str]:
        return (
            self._text[start : end - 1].decode("utf-8", "surrogatepass")
            for start, end in pairwise(self._starts)
        )

    def take(self, rows: Array, prefix: str) -> list[str]:
        """Return these rows' names, each after `prefix`. They are decoded together, since every batch needs this."""
        text, starts, encoded_prefix = self._text, self._starts, prefix.encode("utf-8", "surrogatepass")
        joined = encoded_prefix.join([b"", *[text[starts[row] : starts[row + 1]] for row in rows.tolist()]])
        return joined.decode("utf-8", "surrogatepass").split("\0")[:-1]

    def are_all_relative(self) -> bool:
        """Whether every name is surely a relative path. On Windows, where that is hard to tell, it is False."""
        return os.name == "posix" and not self._text.startswith(b"/") and b"\0/" not in self._text


class ImageTable(Table):
    """Image files on disk, with the columns `image` (the encoded bytes), `path`, and `label` if there are labels.

    Args:
        title: What messages and `explain` call the table.
        folder: The absolute folder that relative names start from.
        prefix: What the column `path` puts before each name, which is `folder` as the user spelled it.
        names: The path of each row's file.
        labels: The int64 label of each row, or None.
    """

    unpaired: Mapping[str, str] = {}
    """Files that lack a counterpart but cost no row: the path of each, and what `feedline check` says about it."""

    def __init__(
        self, title: str, folder: str, prefix: str, names: StringArray, labels: Array | None
    ) -> None:
        self.title = title
        self._folder, self._prefix, self._names = folder, prefix, names
        self._labels = None if labels is None else Stack([labels])
        label_column = {} if labels is None else {"label": Spec(np.int64)}
        self.columns = {"image": Spec(bytes), **label_column, "path": Spec(str)}

    def __len__(self) -> int:
        return len(self._names)

    def read(self, name: str, indices: Array) -> Values:
        if name == "label" and self._labels is not None:
            return Gather(self._labels, indices)
        if name == "path":
            return self._names.take(indices, self._prefix)
        return self.get_image_files(indices)

    def get_image_files(self, indices: Array) -> Files:
        """Return the files of these rows, which are read only when their bytes are needed."""
        return Files(self._get_paths(indices), lambda: self._common_folder)

    def origin(self, index: int) -> str:
        return os.path.join(self._folder, self._names[index])

    def describe_rows(self) -> object:
        """Return the files' paths below the deepest folder that holds them all."""
        paths = self._names.to_bytes().replace(b"\\", b"/")
        common: Any = os.path.commonprefix(paths.split(b"\0"))  # noqa: RUF071
        return (b"\0" + paths).replace(b"\0" + common[: common.rfind(b"/") + 1], b"\0")

    def list_files(self) -> list[str]:
        return self._get_paths(np.arange(len(self)))

    def identity(self) -> str:
        digest = hashlib.blake2b(self._labels.parts[0].data if self._labels is not None else b"")
        digest.update(self._names.to_bytes())
        # The first file's stamp gives each machine's own copy of the files a cache of its own.
        first = f"{self._folder} {self._prefix} {read_file_stamp(self.origin(0))}" if len(self) else ""
        return f"image files {first} {digest.hexdigest()}"

    def make_decoder(self, mode: DecodeMode) -> Decode:
        """Make the step that decodes the images. For "raw", it has the dtype and channels of the first file."""
        if mode != "raw":
            return Decode(mode)
        try:
            ((_, file),) = Column(self.read("image", np.zeros(1, np.int64))).read_groups(Buffers())
            return infer_raw_decode(file)
        except DataError as error:
            problem = f"Cannot learn the dtype and channels from the first file, {self.origin(0)}: {error}"
            raise DataError(problem) from error.__cause__

    def to_dataset(
        self,
        call: tuple[str, Mapping[str, Any]],
        classes: Sequence[str] | None = None,
        decode: bool = True,
        mode: DecodeMode = "RGB",
        beside: Source | None = None,
    ) -> Dataset:
        """Wrap the table in a Dataset, with any further columns of `beside`.

        `call` is the name and arguments of the reader that would open it again.
        """
        pipeline = Pipeline(self) if beside is None else Pipeline(self).join(beside)
        if decode:
            pipeline = add_decoding(pipeline, "image", self.make_decoder(mode))
        return make_dataset(pipeline, classes=classes, call=call)

    @functools.cached_property
    def _are_names_relative(self) -> bool:
        return self._names.are_all_relative()

    @functools.cached_property
    def _common_folder(self) -> str:
        return os.path.commonpath({os.path.dirname(self.origin(index)) for index in range(len(self))})

    def _get_paths(self, indices: Array) -> list[str]:
        if self._are_names_relative:
            return self._names.take(indices, os.path.join(self._folder, ""))
        return [self.origin(index) for index in indices.tolist()]


class ArchiveTable(ImageTable):
    """An `ImageTable` whose folder lies in a zip or a plain tar, which is read in place."""

    def __init__(
        self, archive: Archive, title: str, folder: str, prefix: str, names: StringArray, labels: Array | None
    ) -> None:
        super().__init__(title, folder, prefix, names, labels)
        self._file, self._is_zip = LocalShard(archive.path), archive.is_zip
        self._watch = OverwriteDetector([self._file.version], np.zeros(1, np.int64))
        directory = archive.top.find_folder(Path(folder).relative_to(archive.path).parts)
        assert directory
        self._entries = archive.entries[np.fromiter(map(directory.find_index, names), np.int64, len(names))]
        if archive.is_zip:
            with name_file_in_errors(archive.path):
                refuse_zip_bomb(archive.path, self._entries)

    def read(self, name: str, indices: Array) -> Values:
        return self._get_members(indices) if name == "image" else super().read(name, indices)

    def identity(self) -> str:
        digest = hashlib.blake2b(self._labels.parts[0].data if self._labels is not None else b"")
        digest.update(self._entries.tobytes())
        digest.update(f"{self._prefix}\0{self._file.stamp}".encode("utf-8", "surrogatepass"))
        return f"packed images {digest.hexdigest()}"

    def _get_members(self, indices: Array) -> ZippedFiles | ByteRanges:
        content = self._file.content()
        self._watch.check(indices)
        paths = self._names.take(indices, os.path.join(self._folder, ""))
        if self._is_zip:
            return ZippedFiles(paths, content=content, entries=self._entries, rows=indices)
        starts, sizes = (take(self._entries[field], indices) for field in ("start", "size"))
        return ByteRanges(starts + content.ctypes.data, sizes, content, paths)


def check_mode(mode: DecodeMode) -> DecodeMode:
    return checks.require_choice("mode", mode, get_args(DecodeMode))


def get_extensions(mode: DecodeMode, chosen: Sequence[str] | None = None) -> tuple[str, ...]:
    """Return the extensions of the files that count as images: those that the user has chosen, or a mode's."""
    return (
        tuple(chosen)
        if chosen
        else RAW_EXTENSIONS + plugins.list_extensions()
        if mode == "raw"
        else IMAGE_EXTENSIONS
    )


def check_extensions(argument: str, extensions: str | Sequence[str] | None) -> tuple[str, ...] | None:
    """Return extensions in lower case and with their dot, however they were spelled: "dcm", ".DCM" or "*.dcm"."""
    if extensions is None:
        return None
    bare = (extension.lower().lstrip("*.") for extension in checks.require_names(argument, extensions))
    return tuple(extension and f".{extension}" for extension in bare)


def check_classes(classes: Sequence[str] | None) -> tuple[str, ...] | None:
    """Check that a `classes` argument is None, or names each class once."""
    names = None if classes is None else checks.require_class_names(classes)
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"classes must name each class once, but it repeats {format_list(repeated)}")
    return names


def check_paths(argument: str, paths: Iterable[PathLike]) -> tuple[str, ...]:
    """Check that an argument is an ordered, non-empty collection of local paths, and return them as text."""
    if isinstance(paths, bytes | Mapping) or not isinstance(paths, Iterable):
        raise TypeError(f"{argument} must be a list of files, not {paths!r:.80}")
    if isinstance(paths, Set):
        raise TypeError(f"{argument} is a set, whose order changes from run to run. Pass sorted({argument})")
    if not (checked := tuple(_check_path(f"{argument}[{row}]", path) for row, path in enumerate(paths))):
        raise ValueError(f"{argument} is empty. Give at least one file")
    return checked


def _check_path(argument: str, path: PathLike) -> str:
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"{argument} must be a str or a Path, not {path!r:.80}")
    if "\0" in (text := str(os.fsdecode(path))):
        raise ValueError(f"{argument} has a NUL in it, so it is not a path: {path!r:.80}")
    if "://" in text:
        refuse_url(text)
    return text
