"""MNIST's idx files of unsigned bytes, gzipped or not. Errors give the cause; the caller names the file."""

import gzip
import io
import math
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from feedline.core.errors import DataError
from feedline.core.spec import Array
from feedline.io.mapping import Bytes, map_anonymous
from feedline.io.sniff import refuse_failed_download

_MAX_GZIPPED_BYTES = 1 << 30
_GZIP, _MAGIC, _CHUNK = b"\x1f\x8b", b"\x00\x00\x08", 1 << 20
_MAX_EXPANSION = 1032  # that deflate can reach
_REMEDY = "Download or copy it again"


def read_start(path: Path, size: int) -> bytes:
    """Return the first bytes of a file, after any gzip, or no bytes if it cannot be read."""
    with suppress(OSError, EOFError, zlib.error), path.open("rb") as file:
        return (gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == _GZIP else file).read(size)
    return b""


def is_idx(path: Path) -> bool:
    """Whether the file starts as idx labels or images do."""
    return read_start(path, 4) in (_MAGIC + b"\x01", _MAGIC + b"\x03")


def read_image_size(path: Path) -> tuple[int, ...]:
    """Return the height and width that a file of images states, or zeros if it is too short to."""
    return struct.unpack(">2I", read_start(path, 16)[8:].ljust(8, b"\0"))


def parse(content: Bytes, row_shape: tuple[int, ...]) -> Array:
    """Return a read-only array whose rows must have this shape. Unless gzipped, it is a view of `content`."""
    refuse_failed_download(content)
    header = 8 + 4 * len(row_shape)
    if content[:2] == _GZIP:
        with _open_gzip(content) as stream:
            shape = _parse_header(stream.read(header), row_shape)
            data = _inflate(stream, math.prod(shape), _MAX_EXPANSION * len(content))
    else:
        shape, data = _parse_header(content[:header], row_shape), memoryview(content)[header:]
    if len(data) != math.prod(shape):
        problem = "is truncated" if len(data) < math.prod(shape) else "is too long"
        raise DataError(f"it {problem}: its header promises {shape[0]:,} rows. {_REMEDY}")
    return np.frombuffer(data.toreadonly(), np.uint8).reshape(shape)


def _parse_header(header: bytes, row_shape: tuple[int, ...]) -> tuple[int, ...]:
    axes = 1 + len(row_shape)
    if not header.startswith(_MAGIC) and not _MAGIC.startswith(header):
        raise DataError(f"it is not an idx file of unsigned bytes: it starts {header[:4]!r}. {_REMEDY}")
    if len(header) > 3 and header[3] != axes:
        kind = "images" if row_shape else "labels"
        raise DataError(f"its array has {header[3]} axes, but {kind} have {axes}. Check the files' names")
    if len(header) < 4 + 4 * axes:
        raise DataError(f"it is truncated in its header. {_REMEDY}")
    shape = struct.unpack(f">{axes}I", header[4:])
    if shape[1:] != row_shape:
        raise DataError(f"its rows have the shape {shape[1:]}, not {row_shape}")
    return shape


def _inflate(stream: gzip.GzipFile, size: int, max_size: int) -> memoryview:
    """Read up to one byte more than `size`, which shows an excess or makes gzip verify its checksum."""
    if size > _MAX_GZIPPED_BYTES:
        raise DataError(
            f"its header promises over {_MAX_GZIPPED_BYTES >> 30} GiB. If that is true, gunzip it"
        )
    data = map_anonymous(min(size, max_size) + 1)  # pages cost nothing until they are written
    while chunk := stream.read(min(_CHUNK, len(data) - data.tell())):
        data.write(chunk)
    return memoryview(data)[: data.tell()]


@contextmanager
def _open_gzip(content: Bytes) -> Iterator[gzip.GzipFile]:
    try:
        with gzip.GzipFile(fileobj=io.BytesIO(content)) as stream:
            yield stream
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise DataError(f"it is truncated or damaged ({error}). {_REMEDY}") from error
