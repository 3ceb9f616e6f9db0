"""Rows that are named but not yet read or copied, so that a kernel can read them where they lie."""

import bisect
import ctypes
import enum
import itertools
import mmap
import operator
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from feedline import kernels
from feedline.batch.buffers import Buffers, aligned_empty
from feedline.core.errors import DataError, RowError, is_file_error
from feedline.core.files import note_files
from feedline.core.spec import Array, Spec, known_axes

GROUP_BYTES = 32 * 2**20
"""About how many bytes of files are held in memory at once."""

TIFF_STARTS = b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"

_MAX_TAKE_KEEPING_GIL = 500  # elements: NPY_BEGIN_THREADS_THRESHOLDED
_MAX_SMALL_ROW_BYTES = 8192  # which NumPy copies from any strides sooner than a kernel is set up
_MAX_MAPS = 8  # in a group, as each holds a descriptor
_HAS_LIBC = os.name == "posix"
_AnyMemory = ctypes.c_ubyte * sys.maxsize


@dataclass(frozen=True)
class ImageViews:
    """Where each image of a batch lies in memory, and which window of it is wanted.

    A virtual view is of an image that does not exist yet. Moves can edit it, to find which pixels are needed.
    """

    table: Array
    """A `kernels.views.VIEW` for each image."""
    channels: int
    owner: object
    """Keeps the pixels alive. It is None while the views are virtual."""

    @classmethod
    def from_images(cls, images: Sequence[Array]) -> "ImageViews":
        """Make views of HWC arrays of any sizes and strides."""
        require(
            all((image.dtype, image.shape[2:]) == (images[0].dtype, images[0].shape[2:]) for image in images)
        )
        records = [(image.ctypes.data, *image.shape[:2], *image.strides, 0, 0) for image in images]
        return cls(np.array(records, kernels.views.VIEW), images[0].shape[2], images)

    @classmethod
    def virtual(cls, count: int, heights: Array, widths: Array, channels: int) -> "ImageViews":
        """Make views of images that do not exist yet. `heights` and `widths` have one value, or one for each."""
        table = np.empty(count, kernels.views.VIEW)
        kernels.views.make_virtual(table, heights, widths)
        return cls(table, channels, None)

    @classmethod
    def empty(
        cls, windows: Array, channels: int, buffers: Buffers, multiple: int = 1, is_transient: bool = False
    ) -> "ImageViews":
        """Allocate planes of each window's height and width. See `kernels.views.lay_out`."""
        table = np.empty(len(windows), kernels.views.VIEW)
        size = kernels.views.lay_out(table, windows, channels, multiple, is_transient)
        kernels.views.place(table, memory := buffers.empty((size,), np.uint8))
        return cls(table, channels, memory)

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, rows: slice | Array) -> "ImageViews":
        return ImageViews(self.table[rows], self.channels, self.owner)

    def get_checked_table(self, channels: int) -> Array:
        """Return the table for a kernel, after checking that the pixels exist and have so many channels."""
        require(self.owner is not None and channels == self.channels)
        return self.table

    def windows(self) -> Array:
        """Return the (top, left, height, width) that each virtual view shows."""
        windows = np.empty((len(self), 4), np.int64)
        kernels.views.fill_bounds(windows, self.table)
        return windows

    def rebase(self, pixels: "ImageViews", windows: Array) -> "ImageViews":
        """Turn virtual views into real ones, given `pixels` that hold these `windows` of their images."""
        table = np.empty_like(self.table)
        require(self.owner is None and len(self) == len(pixels) == len(windows))
        require(kernels.views.rebase(table, self.table, pixels.get_checked_table(self.channels), windows))
        return ImageViews(table, self.channels, pixels.owner)

    def copy_into(self, targets: "ImageViews") -> None:
        """Copy the pixels into contiguous HWC images of the same sizes."""
        require(len(targets) == len(self))
        require(
            kernels.views.copy(
                self.get_checked_table(self.channels), targets.get_checked_table(self.channels), self.channels
            )
        )


class Footprint(enum.IntEnum):
    """How much memory some rows that are not yet copied keep alive."""

    NONE = enum.auto()  # they lie in a cache, which stays anyway
    SHOWN = enum.auto()  # just the pixels that they show
    UNKNOWN = enum.auto()  # perhaps larger images


class Deferred(ABC):
    """The values of a column, which have not been read yet."""

    footprint = Footprint.UNKNOWN

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def take(self, rows: Array) -> "Deferred":
        """Select rows, still without reading them."""

    @abstractmethod
    def load(self, buffers: Buffers) -> Array | list[Any]:
        """Read the values into memory of their own."""


class Stack:
    """Arrays with rows of one dtype and shape, treated as one long array. They may have any strides."""

    def __init__(self, parts: Sequence[Array]) -> None:
        self.parts = tuple(parts)
        self.starts = np.cumsum([0, *map(len, parts)])
        self.dtype = parts[0].dtype
        self.row_shape = parts[0].shape[1:]

    def __len__(self) -> int:
        return int(self.starts[-1])

    def __reduce__(self) -> tuple[Any, ...]:
        return Stack, (self.parts,)  # addresses mean nothing in another process

    def get_row(self, index: int) -> Any:
        """Return a view of one row."""
        part = bisect.bisect_right(self.starts, index) - 1
        return self.parts[part][index - self.starts[part]]

    @cached_property
    def is_planar_rgb(self) -> bool:
        """Whether the rows are HWC views of three planes of bytes, as CIFAR's are."""
        is_rgb = self.dtype == np.uint8 and self.row_shape[2:] == (3,) and all(self.row_shape)
        return is_rgb and all(part.strides[2] == 1 for part in self.parts)

    @cached_property
    def memory(self) -> Array:
        """A table with a row for each part: its address, then its strides."""
        return np.array([(part.ctypes.data, *part.strides) for part in self.parts], np.int64)


@dataclass(frozen=True)
class Gather(Deferred):
    """Some rows of a `Stack`, not yet copied. The indices are int64 and in range."""

    stack: Stack
    indices: Array

    def __len__(self) -> int:
        return len(self.indices)

    def take(self, rows: Array) -> "Gather":
        return Gather(self.stack, take(self.indices, rows))

    def views(self, *, planar: bool) -> ImageViews:
        """Make views of rows that are images, CHW if `planar` and otherwise HWC."""
        stack, table = self.stack, np.empty(len(self), kernels.views.VIEW)
        height, width, channels = known_axes(Spec(stack.dtype, stack.row_shape, "CHW" if planar else None))
        require(
            kernels.views.view_rows(table, self.indices, stack.starts, stack.memory, planar, height, width)
        )
        return ImageViews(table, channels, stack)

    def load(self, buffers: Buffers) -> Array:
        parts, starts = self.stack.parts, self.stack.starts
        if len(parts) == 1 and parts[0].ndim == 1:
            return take(parts[0], self.indices)
        out = buffers.empty((len(self), *self.stack.row_shape), self.stack.dtype)
        if len(self) == 1 and out.nbytes < _MAX_SMALL_ROW_BYTES:
            out[0] = self.stack.get_row(self.indices[0])
            return out
        if len(parts) == 1 and parts[0].flags.c_contiguous:
            return parts[0].take(self.indices, axis=0, out=out, mode="clip")  # "raise" would copy twice
        if len(self) and self.stack.is_planar_rgb:  # which NumPy would interleave a byte at a time
            self.views(planar=False).copy_into(view_batch(out))
            return out
        owners = np.searchsorted(starts, self.indices, side="right") - 1
        for owner in np.unique(owners):
            rows = np.flatnonzero(owners == owner)
            out[rows] = parts[owner][self.indices[rows] - starts[owner]]
        return out


@dataclass(frozen=True)
class ByteRanges(Deferred):
    """A range of bytes for each row. Its maker has checked that each lies in memory that `owner` keeps alive."""

    addresses: Array
    lengths: Array
    """Both are int64, with a value for each row."""
    owner: object
    paths: Sequence[str] = ()
    """The files that they were read from, if each was one."""
    hashes: Array | None = None
    """Each JPEG's key in the seek index. Only files that were just read into memory have these."""

    @classmethod
    def from_bytes(cls, strings: Sequence[bytes]) -> "ByteRanges":
        """Point at the contents of `bytes` objects, without copying them."""
        addresses = [np.frombuffer(string, np.uint8).ctypes.data for string in strings]
        return cls(np.array(addresses, np.int64), np.array([*map(len, strings)], np.int64), tuple(strings))

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, row: int) -> bytes:
        return ctypes.string_at(int(self.addresses[row]), int(self.lengths[row]))

    def view(self, row: int) -> memoryview:
        """Return a row without copying it. It is valid while these ranges live."""
        return memoryview(_AnyMemory.from_address(int(self.addresses[row]))).cast("B")[: self.lengths[row]]

    def find_repeats(self) -> list[int]:
        """Return the rows that are the very bytes of the row before, as an image's windows are."""
        if len({*self.addresses.tolist()}) == len(self):
            return []
        spans = [*zip(self.addresses.tolist(), self.lengths.tolist(), strict=True)]
        return [*itertools.compress(itertools.count(1), map(operator.eq, spans, spans[1:]))]

    def take(self, rows: Array) -> "ByteRanges":
        paths = [self.paths[row] for row in rows.tolist()] if self.paths else ()
        hashes = None if self.hashes is None else take(self.hashes, rows)
        return ByteRanges(take(self.addresses, rows), take(self.lengths, rows), self.owner, paths, hashes)

    def load(self, buffers: Buffers) -> list[bytes]:
        return [*map(ctypes.string_at, self.addresses.tolist(), self.lengths.tolist())]


@dataclass(frozen=True)
class Files(Deferred):
    """A file for each row, not yet opened."""

    paths: Sequence[str]
    root: Callable[[], str] = os.getcwd
    """Finds the folder that holds every file of the dataset."""

    def __len__(self) -> int:
        return len(self.paths)

    def take(self, rows: Array) -> "Files":
        return Files([self.paths[row] for row in rows.tolist()], self.root)

    def load(self, buffers: Buffers) -> list[bytes]:
        return [content for _, group in self.read_groups(buffers) for content in group.load(buffers)]

    def read_groups(self, buffers: Buffers) -> Iterator[tuple[int, ByteRanges]]:
        """Read the files in groups, and yield each one's first row and contents.

        A group is up to about `GROUP_BYTES`, or one larger file. A file that consecutive rows name is read once. A
        large TIFF is mapped instead, since only some of its tiles may be wanted.
        """
        note_files(self.paths)
        first = 0
        while first < len(self):
            # Python reads what the kernel would not, and so finds out what is wrong with it.
            group = _read_with_kernel(self.paths[first:], buffers) or self._read_with_python(first)
            yield first, group
            first += len(group)

    def _read_with_python(self, first: int) -> ByteRanges:
        contents: list[Any] = []
        size = 0
        for row in range(first, len(self)):
            if contents and self.paths[row] == self.paths[row - 1]:
                contents.append(contents[-1])
            elif size >= GROUP_BYTES:
                break
            else:
                contents.append(self._read(row))
                size += len(contents[-1]) if isinstance(contents[-1], bytes) else GROUP_BYTES // _MAX_MAPS
        return replace(ByteRanges.from_bytes(contents), paths=self.paths[first : first + len(contents)])

    def _read(self, row: int) -> bytes | mmap.mmap:
        try:
            with open(self.paths[row], "rb", buffering=0) as file:
                if os.fstat(file.fileno()).st_size >= kernels.files.MIN_MAPPED_BYTES:
                    if file.read(4) in TIFF_STARTS:
                        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
                    file.seek(0)
                return file.readall()
        except ValueError as error:
            raise RowError(row, f"the file cannot be read ({error}). Mend that, or leave it out.") from error
        except OSError as error:
            if not is_file_error(error):
                error.add_note("This is a fault of the machine and not of the sample, so it is never skipped")
                raise
            gone = isinstance(error, FileNotFoundError)
            problem = "the file is gone" if gone else f"the file cannot be read ({error.strerror})"
            if not _has_readable_entries(root := self.root()):
                raise DataError(
                    f"{self.paths[row]}: {problem}, and nothing else in {root} can be read. "
                    "Check that it is still mounted"
                ) from error
            remedy = "Put it back, or open the dataset again" if gone else "Mend that, or leave it out"
            raise RowError(row, f"{problem}. {remedy}.") from error


@dataclass(frozen=True)
class RaggedImages(Deferred):
    """Images of different sizes, as windows into pixels that have not been copied out yet."""

    views: ImageViews
    sizes: Array
    """The height and width of each view's window."""
    fill: tuple[int, ...] | None
    """The value of each channel where a window reaches outside its image. None if no window can."""
    spec: Spec
    """A spec that covers them all. It is uint8, and HWC or of two axes."""
    footprint: Footprint = Footprint.UNKNOWN

    @classmethod
    def empty(cls, sizes: Array, spec: Spec, channels: int, buffers: Buffers) -> "RaggedImages":
        """Allocate uninitialised images of these heights and widths, each as contiguous planes."""
        windows = np.hstack([sizes, sizes], dtype=np.int64)
        return cls(ImageViews.empty(windows, channels, buffers), sizes, None, spec, Footprint.SHOWN)

    @classmethod
    def concat(cls, parts: Sequence["RaggedImages"]) -> "RaggedImages | None":
        """Join batches without copying pixels. Returns None if their specs or fills differ."""
        fills = {part.fill for part in parts} - {None}
        if len(fills) > 1 or len({part.spec for part in parts}) > 1:
            return None
        views = [part.views for part in parts]
        all_views = ImageViews(np.concatenate([view.table for view in views]), views[0].channels, views)
        sizes = np.concatenate([part.sizes for part in parts])
        footprint = max(part.footprint for part in parts)
        return cls(all_views, sizes, next(iter(fills), None), parts[0].spec, footprint)

    def __len__(self) -> int:
        return len(self.sizes)

    def take(self, rows: Array) -> "RaggedImages":
        return replace(self, views=self.views[rows], sizes=self.sizes[rows])

    def load(self, buffers: Buffers) -> list[Array]:
        channels, planar = self.views.channels, self
        if self.fill is not None or not {*self.views.table["pixel_step"].tolist()} <= {1, channels}:
            planar = RaggedImages.empty(self.sizes, self.spec, channels, buffers)
            self.paste(planar.views)
        images = [np.empty((*size, channels), np.uint8) for size in self.sizes.tolist()]
        planar.views.copy_into(ImageViews.from_images(images))
        return images if self.spec.layout else [image[..., 0] for image in images]

    def paste(self, targets: ImageViews) -> None:
        """Copy the images into planar `targets` of the same sizes, adding the fill."""
        channels, table = self.views.channels, targets.table
        require(len(table) == len(self) and (table["pixel_step"] == 1).all())
        require((table["height"] == self.sizes[:, 0]).all() and (table["width"] == self.sizes[:, 1]).all())
        fill = np.full(channels, self.fill or 0, np.uint8)
        kernels.paint.paste(targets.get_checked_table(channels), self.views.get_checked_table(channels), fill)


def repeat_row(rows: Array, count: int) -> Gather:
    """Return so many rows, which are all the first of an array."""
    return Gather(Stack([rows]), np.frombuffer(bytearray(8 * count), np.int64))  # `np.zeros` gives up the GIL


def view_batch(images: Array) -> ImageViews:
    """Make views of the images in an NHWC array."""
    return Gather(Stack([images]), np.array(range(len(images)), np.int64)).views(planar=False)


def view_as_array(view: Array, channels: int) -> Array:
    """Return the image of one `VIEW` as an HWC array, which does not keep its memory alive."""
    address, height, width, *steps, _, _ = view.item()
    first = np.ctypeslib.as_array((ctypes.c_ubyte * 1).from_address(address))
    return np.lib.stride_tricks.as_strided(first, (height, width, channels), steps)


def take(values: Array, indices: Array) -> Array:
    """Return `values[indices]` without releasing the GIL, for a 1-D array of numbers and indices that are in range.

    `kernels.jit.with_gil` says why.
    """
    out = aligned_empty((len(indices),), values.dtype)
    if len(indices) <= _MAX_TAKE_KEEPING_GIL or values.itemsize > 8 or not values.flags.aligned:
        out[:] = values[indices]
    else:
        bits = f"u{values.itemsize}"
        values = values.view(bits)
        values.flags.writeable = False  # so that one compilation serves read-only arrays too
        kernels.rows.take(out.view(bits), values, indices)
    return out


def require(condition: object) -> None:
    """Raise unless a condition that a kernel relies on holds. Unlike `assert`, this stays under `python -O`.

    Kernels check no bounds themselves.
    """
    if not condition:
        raise RuntimeError("A kernel was about to be given memory of the wrong size. Please report this")


def _has_readable_entries(folder: str) -> bool:
    """Whether a folder seems to be there with its files, and not unmounted."""
    try:
        with os.scandir(folder) as entries:
            return any(entries)
    except PermissionError:  # its files may be open to whoever knows their names
        return os.access(folder, os.X_OK)
    except (FileNotFoundError, NotADirectoryError):
        return False


def _read_with_kernel(paths: Sequence[str], buffers: Buffers) -> ByteRanges | None:
    """Read files until the buffer is full or one cannot be read. None if a path has a NUL, which ends a C string."""
    names = os.fsencode("\0".join(paths)) + b"\0"
    if not _HAS_LIBC or names.count(0) != len(paths):
        return None
    memory = buffers.empty((GROUP_BYTES,), np.uint8)  # pages that stay untouched cost nothing
    table = np.empty((3, len(paths)), np.int64)
    count = kernels.files.read(np.frombuffer(names, np.uint8), memory, table[0], table[1], table[2])
    return ByteRanges(table[0, :count], table[1, :count], memory, paths[:count], table[2, :count])
