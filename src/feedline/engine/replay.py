"""One image as a record of moves and edits that were decided elsewhere, run by the kernels when it is needed.

Each kind of `Pixels` computes a window of itself from the window of its parent that this takes, so only what is used
is decoded or resized. It is `windows.RoiPlan` for users' own code, which asks for one image at a time and cannot pay
for a batch's tables. The pixels are Pillow's, bit for bit. Records never change, so images may share them.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from feedline import kernels
from feedline.batch.buffers import aligned_empty, get_address
from feedline.batch.calls import run_kernel
from feedline.core.spec import Array
from feedline.engine.output_writer import KERNEL_DTYPES
from feedline.io.jpeg_file import JpegFile
from feedline.kernels.edits import EDIT, Kind, Rounding

KERNELS = (
    *("box_blur.", "color.", "hashing.find(", "hashing.insert", "jpeg.", "png.", "rows.run_calls"),
    *("views.copy", "views.place"),
    *("paint.normalize", "paint.paint((float32", "paint.paint((uint8", "paint.paste", "pixels.run"),
    *("resize.measure", "resize.narrow", "resize.resample"),
)
"""The lines of the catalogue that a record may need."""
_MAX_DEPTH = 48  # of a record, which is run by recursion
_VIRTUAL_ROW_STEP = 1 << 32
_NO_FLOATS = np.zeros(3, np.float32)

Window: TypeAlias = tuple[int, int, int, int]
"""The top, left, height and width of a rectangle that is not empty."""


class View(NamedTuple):
    """Where the pixels of a window lie. The steps are in bytes."""

    address: int
    row_step: int
    pixel_step: int
    channel_step: int
    owner: object

    def shift(self, top: int, left: int) -> "View":
        return View(self.address + top * self.row_step + left * self.pixel_step, *self[1:])

    def to_table(self, height: int, width: int) -> Array:
        """Return it as kernels take it. The view must outlive the table."""
        return np.array([(self.address, height, width, *self[1:4], 0, 0)], kernels.views.VIEW)


class Pixels(ABC):
    """A uint8 image of one or three channels, which may not have been computed yet."""

    height: int
    width: int
    channels: int
    depth = 0
    """The number of steps back to a file or an array."""

    @abstractmethod
    def view(self, window: Window) -> View:
        """Compute a window, which lies inside the image."""

    def view_all(self) -> View:
        return self.view((0, 0, self.height, self.width))

    def to_array(self) -> Array:
        """Return a new HWC array."""
        out = np.empty((self.height, self.width, self.channels), np.uint8)
        size, view = out.shape[:2], self.view_all()
        kernels.views.copy(view.to_table(*size), _view_array(out).to_table(*size), self.channels)
        return out

    def look_up(self, table: Array, out: Array, planar: bool) -> None:
        """Fill a flat array with what each pixel stands for, as CHW or HWC. `table` has 256 values for each channel."""
        shape, view = (self.channels, self.height, self.width), self.view_all()
        if table.shape != (self.channels, 256) or out.shape != (shape[0] * shape[1] * shape[2],):
            raise IndexError(f"a table of {table.shape} and an output of {out.shape} for an image of {shape}")
        table = table.view(KERNEL_DTYPES[out.itemsize])
        fill, boxes = np.empty(3, np.uint8), np.empty((0, 1), kernels.rects.RECT)
        params = kernels.paint.PaintParams(planar, 0, fill, _NO_FLOATS, _NO_FLOATS, table, table)
        rows = out.view(table.dtype)[None]
        run_kernel(
            kernels.paint.paint,
            rows,
            view.to_table(*shape[1:]),
            boxes,
            params,
            np.empty(shape, np.uint8),
            rows[0, :0],
        )


class Stored(Pixels):
    """An HWC array that nothing will change."""

    def __init__(self, array: Array) -> None:
        self.height, self.width, self.channels = array.shape
        self._view = _view_array(array)

    def view(self, window: Window) -> View:
        return self._view.shift(window[0], window[1])


class _Computed(Pixels):
    """Pixels that cost time. They are kept once all have been asked for, at one time or in sum."""

    _whole: View | None = None
    _spent = 0
    """The area that has been computed so far."""

    def view(self, window: Window) -> View:
        top, left, height, width = window
        if self._whole is None:
            area = self.height * self.width
            if max(self._spent, height * width) < area:
                self._spent += height * width
                return self._compute(window)
            self._whole = self._compute((0, 0, self.height, self.width))
        return self._whole.shift(top, left)

    @abstractmethod
    def _compute(self, window: Window) -> View: ...


class _Step(Pixels):
    """Pixels that are made from others, and by default have their size."""

    def __init__(self, parent: Pixels) -> None:
        self._parent = parent if parent.depth < _MAX_DEPTH else Stored(parent.to_array())
        self.height, self.width, self.channels = parent.height, parent.width, parent.channels
        self.depth = self._parent.depth + 1


@dataclass
class Usage:
    """How much of their files the samples so far have asked for. Many views are quicker from one whole decoding."""

    files: int = 0
    share: float = 0.0


class Decoded(_Computed):
    """A JPEG file."""

    def __init__(self, file: JpegFile, usage: Usage) -> None:
        self._file, self._usage = file, usage
        self.height, self.width, self.channels = file.height, file.width, file.channels

    def view(self, window: Window) -> View:
        usage, area = self._usage, self.height * self.width
        if not (self._spent or self._whole):
            self._spent = area if usage.share > 1.1 * usage.files else 0
            usage.files += 1
        usage.share += window[2] * window[3] / area
        return super().view(window)

    def _compute(self, window: Window) -> View:
        return _read_view(*self._file.decode(window))


class Cropped(_Step):
    def __init__(self, parent: Pixels, window: Window) -> None:
        super().__init__(parent)
        self._top, self._left, self.height, self.width = window

    def view(self, window: Window) -> View:
        return self._parent.view((self._top + window[0], self._left + window[1], window[2], window[3]))


class Flipped(_Step):
    def __init__(self, parent: Pixels, *, vertical: bool) -> None:
        super().__init__(parent)
        self._is_vertical = vertical

    def view(self, window: Window) -> View:
        top, left, height, width = window
        if self._is_vertical:
            view = self._parent.view((self.height - top - height, left, height, width))
            return view.shift(height - 1, 0)._replace(row_step=-view.row_step)
        view = self._parent.view((top, self.width - left - width, height, width))
        return view.shift(0, width - 1)._replace(pixel_step=-view.pixel_step)


class Transposed(_Step):
    def __init__(self, parent: Pixels) -> None:
        super().__init__(parent)
        self.height, self.width = parent.width, parent.height

    def view(self, window: Window) -> View:
        top, left, height, width = window
        address, down, across, channel_step, owner = self._parent.view((left, top, width, height))
        return View(address, across, down, channel_step, owner)


class Tripled(_Step):
    """A grey image as RGB."""

    def __init__(self, parent: Pixels) -> None:
        super().__init__(parent)
        self.channels = 3

    def view(self, window: Window) -> View:
        return self._parent.view(window)._replace(channel_step=0)


class Gray(_Step, _Computed):
    """The luma of an RGB image."""

    def __init__(self, parent: Pixels) -> None:
        super().__init__(parent)
        self.channels = 1

    def _compute(self, window: Window) -> View:
        source, out = self._parent.view(window), _allocate(1, window[2], window[3])
        kernels.color.to_gray(out.address, source.to_table(window[2], window[3]))
        return out


class Padded(_Step, _Computed):
    """A window that may reach outside its parent, where it shows `fill`."""

    def __init__(self, parent: Pixels, window: Window, fill: Array) -> None:
        super().__init__(parent)
        self._top, self._left, self.height, self.width = window
        self._fill = np.full(self.channels, fill, np.uint8)

    def _compute(self, window: Window) -> View:
        top, left, height, width = self._top + window[0], self._left + window[1], window[2], window[3]
        y, rows = _find_nearest_range(top, height, self._parent.height)
        x, columns = _find_nearest_range(left, width, self._parent.width)
        source = self._parent.view((y, x, rows, columns))
        if (y, x, rows, columns) == (top, left, height, width):
            return source
        if not (top <= y < top + height and left <= x < left + width):
            return _view_array(np.full((height, width, self.channels), self._fill))
        table, out = source.to_table(rows, columns), _allocate(self.channels, height, width)
        table["top"], table["left"] = top - y, left - x
        kernels.paint.paste(out.to_table(height, width), table, self._fill)
        return out


class Resized(_Step, _Computed):
    """An image resized across and then down, by one of `kernels.resize.FILTERS`."""

    def __init__(self, parent: Pixels, height: int, width: int, filter: str) -> None:
        super().__init__(parent)
        self.height, self.width, self._filter = height, width, kernels.resize.FILTERS.index(filter)

    def _compute(self, window: Window) -> View:
        resize, parent = kernels.resize, self._parent
        whole = View(0, _VIRTUAL_ROW_STEP, 1, 0, None).to_table(parent.height, parent.width)
        jobs, results = np.array([(self.height, self.width, *window)], resize.JOB), np.empty_like(whole)
        resize.narrow_to_inputs(results, whole, jobs, self._filter)
        corner, rows, columns, *_ = results.item()
        source = parent.view((*divmod(corner, _VIRTUAL_ROW_STEP), rows, columns))
        work = whole, jobs, self._filter, self.channels
        scratch_bytes, taps = resize.measure_scratch(*work)
        step = -(-window[3] // resize.ROW_MULTIPLE) * resize.ROW_MULTIPLE
        memory = aligned_empty((self.channels * window[2] * step + scratch_bytes,), np.uint8)
        out = View(get_address(memory), step, 1, window[2] * step, memory)
        scratch = memory[len(memory) - scratch_bytes :], np.empty((2, taps), np.int32), np.empty(taps)
        run_kernel(
            resize.resample, out.to_table(*window[2:]), source.to_table(rows, columns), *work, *scratch
        )
        return out


class Edited(_Step, _Computed):
    """An image after a blend or a turn of hue. Those that follow each other run in one pass."""

    _edits: tuple[tuple[Kind, float, Rounding], ...]

    def __init__(self, parent: Pixels, kind: Kind, amount: float, rounding: Rounding = Rounding.DOWN) -> None:
        self._edits = ((kind, amount, rounding),)
        if isinstance(parent, Edited) and parent._whole is None and len(parent._edits) < _MAX_DEPTH:
            self._edits, parent = parent._edits + self._edits, parent._parent
        super().__init__(parent)

    def view(self, window: Window) -> View:
        if any(kind in (Kind.CONTRAST, Kind.SHARPNESS) for kind, _, _ in self._edits):
            self._spent = self.height * self.width  # these look beyond the window
        return super().view(window)

    def _compute(self, window: Window) -> View:
        size, edits = window[2:], np.zeros((len(self._edits), 1), EDIT)
        edits["kind"][:, 0], edits["amount"][:, 0], edits["rounding"][:, 0] = zip(*self._edits, strict=True)
        source, out = self._parent.view(window), _allocate(self.channels, *size)
        scratch = kernels.pixels.allocate_scratch(*size, size[0] * size[1], self.channels)
        run_kernel(
            kernels.pixels.run, out.to_table(*size), source.to_table(*size), self.channels, edits, scratch
        )
        return out


class Mapped(_Step, _Computed):
    """An image whose levels are looked up in a uint8 table, which has a row for each channel."""

    def __init__(self, parent: Pixels, table: Array) -> None:
        super().__init__(parent)
        self._table = table

    def _compute(self, window: Window) -> View:
        out = np.empty((self.channels, window[2], window[3]), np.uint8)
        Cropped(self._parent, window).look_up(self._table, out.reshape(-1), planar=True)
        return _view_array(out.transpose(1, 2, 0))


class Blurred(_Step, _Computed):
    """An image after some passes of a box blur. The radii are for x and y, up to `kernels.box_blur.MAX_RADIUS`."""

    def __init__(self, parent: Pixels, radii: tuple[float, float], passes: int) -> None:
        super().__init__(parent)
        self._radii, self._passes, self._spent = radii, passes, self.height * self.width

    def _compute(self, window: Window) -> View:
        size, margin = window[2:], kernels.box_blur.MARGIN
        # The plane after the spare is only for vectors to overrun.
        planes = np.empty((self.channels + 2, size[0], size[1] + 2 * margin), np.uint8)
        source, out = self._parent.view(window), _view_array(planes.transpose(1, 2, 0)).shift(0, margin)
        kernels.paint.paste(out.to_table(*size), source.to_table(*size), np.empty(self.channels, np.uint8))
        kernels.box_blur.blur(planes[:-2], planes[-2], *self._radii, self._passes)
        return out


def decode_whole(file: JpegFile) -> Array | None:
    """Return a JPEG as HWC, in one pass, or None if its scan is not regular."""
    if not (decoded := file.try_decode((0, 0, file.height, file.width))):
        return None
    out = np.empty((file.height, file.width, file.channels), np.uint8)
    kernels.views.copy(decoded[0], _view_array(out).to_table(file.height, file.width), file.channels)
    return out


def _allocate(channels: int, height: int, width: int) -> View:
    planes = np.empty(channels * height * width, np.uint8)
    return View(get_address(planes), width, 1, height * width, planes)


def _view_array(array: Array) -> View:
    row_step, pixel_step, channel_step = array.strides
    return View(array.ctypes.data, row_step, pixel_step, channel_step, array)


def _read_view(table: Any, owner: object) -> View:
    address, _, _, row_step, pixel_step, channel_step, _, _ = table.item()
    return View(address, row_step, pixel_step, channel_step, owner)


def _find_nearest_range(start: int, length: int, size: int) -> tuple[int, int]:
    """Return the start and length of the part of a range that lies in `size`, or else of the nearest index."""
    first, last = (min(max(index, 0), size - 1) for index in (start, start + length - 1))
    return first, last + 1 - first
