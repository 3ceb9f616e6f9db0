"""Large runs of bytes, held as memory maps so that dropping one gives its pages back at once."""

import mmap
import os
from pathlib import Path
from typing import TypeAlias

Bytes: TypeAlias = mmap.mmap | bytes


def mapped(path: Path) -> Bytes:
    """A file's content, read-only. It stays mapped while any view of it lives."""
    with path.open("rb") as file:
        if not os.fstat(file.fileno()).st_size:
            return b""  # which cannot be mapped
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def blank(size: int) -> mmap.mmap:
    """Memory to write to. malloc would keep blocks of a CIFAR batch's size after they are freed."""
    return mmap.mmap(-1, size, access=mmap.ACCESS_COPY)


def evict(content: Bytes) -> None:
    """Stop counting the pages of a `mapped` file against this process. They come back when read."""
    if isinstance(content, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        content.madvise(mmap.MADV_DONTNEED)
