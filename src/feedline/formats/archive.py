"""Files read straight out of a tar or zip archive. Nothing is extracted, so no name can do harm."""

import bz2
import gzip
import lzma
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from functools import partial
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from feedline.core.errors import DataError, is_about_the_file
from feedline.formats.mapping import Bytes, blank

MOST_ENTRIES = 1_000
# Photographs hardly compress. Any archive may expand to the floor, which all of CIFAR fits.
_EXPANSION, _EXPANSION_FLOOR = 20, 300 << 20
_CHUNK = 1 << 16
ZIP = b"PK\x03\x04"
_DECOMPRESSORS: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b\x08": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}


class _Entry(NamedTuple):
    name: PurePosixPath
    size: int
    open: Callable[[], Any] | None  # None for folders and links


def is_archive(path: Path) -> bool:
    start = _start(path)
    return start.startswith((ZIP, *_DECOMPRESSORS)) or start[257:262] == b"ustar"


def first_names(path: Path, count: int) -> Iterator[PurePosixPath]:
    """The files at the start of an archive. It is read only as far as they are asked for."""
    with _entries(path) as entries:
        yield from (entry.name for entry in islice(entries, count) if entry.open)


def read(path: Path, wanted: Callable[[PurePosixPath], bool]) -> dict[PurePosixPath, Bytes | None]:
    """Every file's name, with the content of the wanted ones, in one pass."""
    files: dict[PurePosixPath, Bytes | None] = {}
    allowance = Allowance(path)
    with _entries(path) as entries:
        for count, entry in enumerate(entries, 1):
            if count > MOST_ENTRIES:
                raise DataError(f"it has more than {MOST_ENTRIES:,} entries. Extract it, and pass the folder")
            if entry.open and wanted(entry.name):
                allowance.spend(entry.size)
                files[entry.name] = _content(entry.open, entry.size)
            elif entry.open:
                files[entry.name] = None
    return files


class Allowance:
    """The bytes that an archive may expand to."""

    def __init__(self, path: Path) -> None:
        self.limit = max(_EXPANSION_FLOOR, _EXPANSION * path.stat().st_size)
        self.spent = 0

    def spend(self, size: int) -> None:
        self.spent += size
        if self.spent > self.limit:
            raise DataError(
                f"it expands to more than {self.limit >> 20:,} MiB, too much for its size. "
                f"If you trust it, extract it and pass the folder"
            )


class _Metered:
    """A stream that pays for every byte, since tarfile reads headers of any size that they claim."""

    def __init__(self, stream: Any, allowance: Allowance) -> None:
        self.stream, self.allowance = stream, allowance

    def read(self, size: int) -> bytes:
        chunk: bytes = self.stream.read(size)
        self.allowance.spend(len(chunk))
        return chunk


def _start(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(512)


@contextmanager
def _entries(path: Path) -> Iterator[Iterator[_Entry]]:
    entries = _zip_entries if _start(path).startswith(ZIP) else _tar_entries
    with reporting_damage(), closing(entries(path)) as opened:
        yield opened


@contextmanager
def reporting_damage() -> Iterator[None]:
    try:
        yield
    except DataError:
        raise
    except (
        *(tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError),
        *(EOFError, OSError, ValueError, RuntimeError),
    ) as error:
        if isinstance(error, OSError) and not (
            isinstance(error, gzip.BadGzipFile) or is_about_the_file(error)
        ):
            raise
        raise DataError(f"the archive is truncated or damaged ({error}). Download it again") from error


def _tar_entries(path: Path) -> Generator[_Entry, None, None]:
    start = _start(path)
    opener = next((each for magic, each in _DECOMPRESSORS.items() if start.startswith(magic)), open)
    with opener(path, "rb") as raw:
        stream: Any = _Metered(raw, Allowance(path))
        with tarfile.open(fileobj=stream, mode="r|", bufsize=_CHUNK) as tar:
            for member in tar:
                open_member = partial(tar.extractfile, member) if member.isfile() else None
                yield _Entry(PurePosixPath(member.name), member.size, open_member)
            # tarfile takes a cut or damaged header for the end. After the real one come only zeros.
            zeros = tar.fileobj.read(tarfile.BLOCKSIZE)
            if zeros != bytes(tarfile.BLOCKSIZE):
                raise EOFError("no end-of-archive marker")
        while stream.read(_CHUNK):  # the checksum comes last
            pass


def _zip_entries(path: Path) -> Generator[_Entry, None, None]:
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            check_method(member)
            open_member = None if member.is_dir() else partial(archive.open, member)
            yield _Entry(PurePosixPath(member.filename), member.file_size, open_member)


def check_method(member: zipfile.ZipInfo) -> None:
    """zipfile cannot bound what other methods expand to."""
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) or member.flag_bits & 1:
        raise DataError("it is encrypted, or not compressed with deflate. Extract it first")


def _content(open_entry: Callable[[], Any], size: int) -> Bytes:
    if not size:
        return b""
    content = blank(size)
    with open_entry() as stream:
        shutil.copyfileobj(stream, content, _CHUNK)
    if content.tell() < size:
        raise EOFError("a file is shorter than its header says")
    return content
