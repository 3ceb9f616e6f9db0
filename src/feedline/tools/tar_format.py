"""Rows as the members of WebDataset's tar shards."""

import io
import json
import re
import tarfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from feedline.batch.column import Column
from feedline.batch.context import BatchContext
from feedline.core.errors import DataError
from feedline.core.spec import Spec
from feedline.engine.columns import get_values
from feedline.engine.probe import Probe
from feedline.engine.source import Source
from feedline.ops.decoding import ENCODED
from feedline.sources.shards.manifest import ManifestEntry
from feedline.sources.shards.notes import NAME, Notes
from feedline.sources.shards.webdataset import digest_notes, find_doubled_families
from feedline.tools.export import ShardFormat

_JSON = "json"
_BUFFER_BYTES = 2**20
_MAX_NUMBERS_IN_JSON = 16
_MAX_EXTENSION_LENGTH = 80  # so that names fit a plain header
_EXTENSIONS_BY_START = {
    rb"\xff\xd8": "jpg",
    rb"\x89PNG": "png",
    rb"RIFF....WEBP": "webp",
    rb"II[*+]|MM\0[*+]": "tif",
    rb"GIF8": "gif",
    rb"BM": "bmp",
    rb"P[1-6]\s": "ppm",
    rb"....ftypavi": "avif",
    rb"....ftyp(hei|mif)": "heic",
    rb"....jP  ": "jp2",
    rb"\x93NUMPY": "npy",
}
_HEADER = tarfile.TarInfo().tobuf(tarfile.USTAR_FORMAT)
_NAME_BYTES, _SIZE, _CHECKSUM = 100, slice(124, 136), slice(148, 156)
_BLANK_CHECKSUM = int(_HEADER[_CHECKSUM].rstrip(b"\0 "), 8) - sum(_HEADER[_SIZE])


class Members(NamedTuple):
    """The headers, contents and padding of some rows' files."""

    pieces: list[bytes]
    rows: int

    @property
    def nbytes(self) -> int:
        return sum(map(len, self.pieces))


@dataclass
class TarFormat(ShardFormat[Members, ManifestEntry]):
    notes: Notes
    names: Sequence[str] = ()

    @classmethod
    def from_sample(cls, notes: Notes, sample: Source) -> "TarFormat":
        """Choose each column's extension. That of the first image serves all, as Hugging Face needs one for all."""
        columns, taken = {}, {_JSON}
        objects = tuple(f"{target.name}." for target in notes.targets if target.kind == "Objects")
        for number, (name, column) in enumerate(notes.columns.items()):
            first = Probe(sample, [name]).load([0])[0][0] if column.spec == ENCODED else b""
            extension = _JSON if name.startswith(objects) else _choose_extension(name, column.spec, first)
            if extension in taken - {_JSON}:  # as readers fold case
                extension = f"{number}_{extension}"
            taken.add(extension)
            columns[name] = msgspec.structs.replace(column, extension=extension)
        return cls(msgspec.structs.replace(notes, columns=columns))

    def encode(self, columns: dict[str, Column], context: BatchContext) -> Members:
        files: dict[str, list[bytes]] = {}
        entries: dict[str, list[Any]] = {}
        for name, stored in self.notes.columns.items():
            values = get_values(columns[name])
            if stored.extension == _JSON:
                entries[name] = [value if isinstance(value, str) else value.tolist() for value in values]
            elif stored.spec == ENCODED:
                files[stored.extension] = values
            else:
                encode = (
                    _encode_array if stored.extension.endswith("npy") else lambda value: str(value).encode()
                )
                files[stored.extension] = [*map(encode, values)]
        if entries:
            rows = zip(*entries.values(), strict=True)
            files[_JSON] = [json.dumps(dict(zip(entries, row, strict=True))).encode() for row in rows]
        pieces: list[bytes] = []
        for row, key in enumerate(context.rows.tolist()):
            for extension, contents in files.items():
                pieces += _make_member(f"{key:09}.{extension}", contents[row])
        return Members(pieces, len(context))

    def write(self, folder: Path, shard_id: int, chunks: Iterator[Members]) -> ManifestEntry:
        rows, notes = 0, self.notes.to_json()
        with (folder / self.names[shard_id]).open("wb", _BUFFER_BYTES) as file:
            file.writelines(_make_member(NAME, notes))
            for chunk in chunks:
                file.writelines(chunk.pieces)
                rows += chunk.rows
            file.write(bytes(2 * tarfile.BLOCKSIZE))
            size = file.tell()
        extensions = [*dict.fromkeys(column.extension for column in self.notes.columns.values())]
        doubled = find_doubled_families(extensions, np.ones((len(extensions), 1), bool))
        return ManifestEntry(
            self.names[shard_id], size, rows, dict.fromkeys(extensions, rows), doubled, digest_notes(notes)
        )


def _choose_extension(name: str, spec: Spec, first: bytes) -> str:
    """Return the extension by which WebDataset's readers decode such a column."""
    stem = re.sub(r"[^a-z0-9_-]", "_", name.lower())[:_MAX_EXTENSION_LENGTH]
    if spec == ENCODED:
        kinds = (kind for start, kind in _EXTENSIONS_BY_START.items() if re.match(start, first, re.DOTALL))
        return next(kinds, "bin") if name == "image" else f"{stem}.{next(kinds, 'bin')}"
    if name == "label" and not spec.shape and np.can_cast(spec.dtype, np.int64) and spec.dtype != bool:
        return "cls"
    if name == "caption" and spec == Spec(str):
        return "txt"
    is_small = len(spec.shape) < 2 and (
        spec.dtype.kind != "f" or not spec.shape or (spec.shape[0] or np.inf) <= _MAX_NUMBERS_IN_JSON
    )
    return _JSON if is_small else f"{stem}.npy"


def _encode_array(values: Any) -> bytes:
    np.save(file := io.BytesIO(), values)
    return file.getvalue()


def _make_member(name: str, content: bytes) -> tuple[bytes, bytes, bytes]:
    """Return a file's header, content and padding. `tarfile` would take longer than reading a photo does."""
    if len(content) >= 8**11:
        raise DataError(f"{name} would take {len(content):,} bytes, more than a tar's 8 GiB. Write Parquet")
    encoded, size = name.encode(), b"%011o\0" % len(content)
    checksum = b"%06o\0 " % (_BLANK_CHECKSUM + sum(encoded) + sum(size))
    parts = (
        encoded.ljust(_NAME_BYTES, b"\0"),
        _HEADER[_NAME_BYTES : _SIZE.start],
        size,
        _HEADER[_SIZE.stop : _CHECKSUM.start],
        checksum,
    )
    return b"".join((*parts, _HEADER[_CHECKSUM.stop :])), content, bytes(-len(content) % tarfile.BLOCKSIZE)
