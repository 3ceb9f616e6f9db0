"""The contents of files, named but not yet read."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from feedline import kernels
from feedline.batch.buffers import Buffers
from feedline.batch.gather import Deferred
from feedline.batch.spans import Spans
from feedline.core.errors import DataError, RowError, is_about_the_file
from feedline.core.spec import Array

GROUP_BYTES = 32 * 2**20
_HAS_LIBC = os.name == "posix"


@dataclass(frozen=True)
class Files(Deferred):
    paths: Sequence[str | bytes]
    root: Callable[[], str] = os.getcwd
    """Finds the folder that holds every file of the dataset."""

    def __len__(self) -> int:
        return len(self.paths)

    def take(self, rows: Array) -> "Files":
        return Files([self.paths[row] for row in rows.tolist()], self.root)

    def load(self, buffers: Buffers) -> list[bytes]:
        return [content for _, spans in self.groups(buffers) for content in spans.load(buffers)]

    def groups(self, buffers: Buffers) -> Iterator[tuple[int, Spans]]:
        """The first row and the contents of each run of files: one file, or up to about `GROUP_BYTES`."""
        names = Spans.joined([os.fsencode(path) + b"\0" for path in self.paths])
        first = 0
        while first < len(self):
            # Python reads what the kernel would not, and so finds out what is wrong with it.
            group = _read_together(names, first, buffers) if _HAS_LIBC else self._read_in_turn(first)
            group = group or Spans.of([self._read(first)])
            yield first, group
            first += len(group)

    def _read_in_turn(self, first: int) -> Spans:
        contents, size = [], 0
        for row in range(first, len(self)):
            contents.append(self._read(row))
            size += len(contents[-1])
            if size >= GROUP_BYTES:
                break
        return Spans.of(contents)

    def _read(self, row: int) -> bytes:
        try:
            with open(self.paths[row], "rb", buffering=0) as file:
                return file.readall()
        except ValueError as error:
            raise RowError(row, f"the file cannot be read ({error}). Mend that, or leave it out.") from error
        except OSError as error:
            if not is_about_the_file(error):
                error.add_note("This is a fault of the machine and not of the sample, so it is never skipped")
                raise
            gone = isinstance(error, FileNotFoundError)
            problem = "the file is gone" if gone else f"the file cannot be read ({error.strerror})"
            if not _holds_anything(root := self.root()):
                raise DataError(
                    f"{os.fsdecode(self.paths[row])}: {problem}, and nothing else in {root} can be read. "
                    "Check that it is still mounted"
                ) from error
            remedy = "Put it back, or open the dataset again" if gone else "Mend that, or leave it out"
            raise RowError(row, f"{problem}. {remedy}.") from error


def _holds_anything(folder: str) -> bool:
    try:
        with os.scandir(folder) as entries:
            return any(entries)
    except PermissionError:  # its files may be open to whoever knows their names
        return os.access(folder, os.X_OK)
    except (FileNotFoundError, NotADirectoryError):
        return False


def _read_together(names: Spans, first: int, buffers: Buffers) -> Spans:
    memory = buffers.empty((GROUP_BYTES,), np.uint8)  # pages that stay untouched cost nothing
    addresses, lengths = np.empty((2, len(names) - first), np.int64)
    count = kernels.files.read(names.addresses[first:], names.lengths[first:], memory, addresses, lengths)
    return Spans(addresses[:count], lengths[:count], memory)
