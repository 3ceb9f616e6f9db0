"""`LazyCore`: what a Pillow image holds in place of pixels, until something needs them.

An `Image` is a thin layer of Python over a C object, its core. Standing in for the core leaves Pillow's own code to
check arguments and to carry `info` and palettes along, and the image keeps its plain type.
"""

import functools
import math
import sys
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image, _imaging

from feedline import kernels
from feedline.core.spec import Array
from feedline.engine import replay
from feedline.engine.replay import Pixels
from feedline.interop.pillow_releases import resizes_down_first
from feedline.interop.recording.patches import FORCED, RECORDED, current
from feedline.kernels.edits import Kind

_MAX_SIDE, _MAX_AREA = 1 << 15, 1 << 27  # past which Pillow is left to succeed, or to run out of memory
_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic", 4: "box"}
_TURNS = {0: "x", 1: "y", 2: "ty", 3: "xy", 4: "tx", 5: "t", 6: "txy"}
"""Each `Image.Transpose` as a transposition, and flips along x and y."""
_GAUSSIAN_PASSES = 3


def _recordable(record: Callable[..., "LazyCore | None"]) -> Callable[..., Any]:
    """Make a method of the core from one that returns None for arguments that it does not know."""
    name = record.__name__

    @functools.wraps(record)
    def call(core: "LazyCore", *arguments: Any) -> Any:
        fetch = current.fetch
        if fetch is None or core.real is not None or (result := record(core, *arguments)) is None:
            return getattr(core.realize(), name)(*arguments)
        fetch.calls[RECORDED, name] += 1
        return result

    return call


class LazyCore:
    """An L, P or RGB image as a record. Any method that is not written here is called on real pixels."""

    readonly = 0
    real: Any = None
    """The real core, once there is one. It may have been edited, so the record is then of no use."""
    blend: tuple[Pixels, Kind] | None = None
    """If this is an enhancer's degenerate image, the pixels that it is of and the edit that blends the two."""

    def __init__(self, pixels: Pixels, mode: str, palette: Any = None) -> None:
        """`palette` is a real core of one pixel, which holds the palette of a P image."""
        self.pixels, self.mode, self._palette = pixels, mode, palette
        self.size, self.bands, self._lock = (pixels.width, pixels.height), pixels.channels, threading.Lock()

    def __getattr__(self, name: str) -> Any:
        is_of_palette = "palette" in name and self._palette is not None and self.real is None
        return getattr(self._palette if is_of_palette else self.realize(), name)

    def realize(self, reason: str | None = None) -> Any:
        """Make the pixels, and return the real core. By default the reason is the Pillow call under way."""
        with self._lock:
            if self.real is None:
                self.real = make_real_core(self.pixels.to_array(), self.mode, self._palette)
                # On any other thread, the one that records may be reading the record.
                if fetch := current.fetch:
                    fetch.calls[FORCED, reason or _name_pillow_call()] += 1
                    del self.pixels
        return self.real

    def derive(self, pixels: Pixels, mode: str | None = None) -> "LazyCore":
        palette = None if self._palette is None else self._palette.copy()
        return LazyCore(pixels, mode or self.mode, palette)

    def make_blank(self) -> Any:
        """Return a real core of one pixel, with this one's mode and palette."""
        return _imaging.fill(self.mode, (1, 1), 0) if self._palette is None else self._palette.copy()

    def pixel_access(self, readonly: int) -> Any:
        return _PixelAccess(self, readonly)

    @_recordable
    def copy(self) -> "LazyCore":
        return self.derive(self.pixels)

    @_recordable
    def crop(self, box: tuple[int, int, int, int]) -> "LazyCore | None":
        left, top, right, bottom = box
        return self.show_window((top, left, bottom - top, right - left), 0)

    def show_window(self, window: replay.Window, fill: Any) -> "LazyCore | None":
        """Return a window that shows `fill` where it reaches outside, or None if it is empty or absurd."""
        top, left, height, width = window
        if not _is_modest(width, height) or max(abs(top), abs(left)) > _MAX_SIDE:
            return None
        if min(top, left) >= 0 and left + width <= self.size[0] and top + height <= self.size[1]:
            return self.derive(replay.Cropped(self.pixels, window))
        return self.derive(replay.Padded(self.pixels, window, fill))

    @_recordable
    def resize(self, size: Any, resample: Any, box: Any) -> "LazyCore | None":
        is_whole = type(box) is tuple and box == (0, 0, *self.size)
        if not (is_whole and len(size) == 2 and are_integers(*size, resample) and resample in _FILTERS):
            return None
        width, height = map(int, size)
        if not (_is_modest(width, height) and _is_modest(*self.size)):
            return None
        if resample and resizes_down_first(self.size[1] - height, self.size[0] - width):
            turned = replay.Resized(replay.Transposed(self.pixels), width, height, _FILTERS[resample])
            return self.derive(replay.Transposed(turned))
        return self.derive(replay.Resized(self.pixels, height, width, _FILTERS[resample]))

    @_recordable
    def transpose(self, method: Any) -> "LazyCore | None":
        if not (are_integers(method) and method in _TURNS):
            return None
        pixels = self.pixels
        for turn in _TURNS[method]:
            pixels = (
                replay.Transposed(pixels) if turn == "t" else replay.Flipped(pixels, vertical=turn == "y")
            )
        return self.derive(pixels)

    @_recordable
    def convert(self, mode: Any, dither: Any = 0) -> "LazyCore | None":
        if not are_integers(dither):
            return None
        if (self.mode, mode) == ("RGB", "L"):
            return self.derive(replay.Gray(self.pixels), "L")
        return self.derive(replay.Tripled(self.pixels), "RGB") if (self.mode, mode) == ("L", "RGB") else None

    @_recordable
    def point(self, levels: list[Any], mode: Any) -> "LazyCore | None":
        if mode is not None or self.mode == "P" or len(levels) != 256 * self.bands:
            return None
        table = np.array(levels)
        if table.dtype != np.int64 or table.min() < 0 or table.max() > 255:
            return None
        return self.derive(replay.Mapped(self.pixels, table.astype(np.uint8).reshape(-1, 256)))

    @_recordable
    def box_blur(self, radii: Any) -> "LazyCore | None":
        return self._blur(radii, float, 1)

    @_recordable
    def gaussian_blur(self, sigmas: Any) -> "LazyCore | None":
        return self._blur(sigmas, _compute_box_radius, _GAUSSIAN_PASSES)

    def _blur(self, sizes: Any, to_radius: Callable[[float], float], passes: int) -> "LazyCore | None":
        if self.mode == "P" or type(sizes) not in (tuple, list) or len(sizes) != 2:
            return None
        if not all(
            isinstance(size, int | float) and 0 <= size < kernels.box_blur.MAX_RADIUS for size in sizes
        ):
            return None
        return self.derive(replay.Blurred(self.pixels, (to_radius(sizes[0]), to_radius(sizes[1])), passes))


class AdoptedCore(LazyCore):
    """A real image, for the length of one call that our kernels are quicker at. It is copied only if need be."""

    def __init__(self, image: Image.Image, core: Any) -> None:
        self._image, self._core, self._palette = image, core, None
        self.mode, self.size, self.bands = core.mode, core.size, core.bands

    @functools.cached_property
    def pixels(self) -> Pixels:  # type: ignore[override]
        return copy_pixels(self._image)

    def realize(self, reason: str | None = None) -> Any:
        return self._core


class _PixelAccess:
    """What `load()` returns. Most callers drop it, so the pixels wait until one is asked for."""

    def __init__(self, core: LazyCore, readonly: int) -> None:
        self._core, self._readonly = core, readonly

    @functools.cached_property
    def _access(self) -> Any:
        return self._core.realize("load()[x, y]").pixel_access(self._readonly)

    def __getitem__(self, point: Any) -> Any:
        return self._access[point]

    def __setitem__(self, point: Any, color: Any) -> None:
        self._access[point] = color


def get_lazy_core(image: object) -> LazyCore | None:
    """Load an image, and return its core if that is still a record."""
    if not isinstance(image, Image.Image):
        return None
    if image.format in ("JPEG", "MPO", "PNG") or image.palette:  # no other file loads as a record
        image.load()
    core: object = image._im
    return core if type(core) is LazyCore and core.real is None and core.mode == image.mode else None


def copy_pixels(image: Image.Image) -> Pixels:
    """Return a copy of a real L or RGB image."""
    return replay.Stored(np.frombuffer(image.tobytes(), np.uint8).reshape(image.height, image.width, -1))


def make_real_core(samples: Array, mode: str, palette: Any = None) -> Any:
    """Return a core of Pillow's that holds a copy of an HW or HWC array."""
    size = samples.shape[1::-1]
    image = Image.Image()._new(_imaging.new(mode, size) if palette is None else palette.crop((0, 0, *size)))
    image.frombytes(samples.data)
    return image._im


def are_integers(*values: object) -> bool:
    return all(isinstance(value, int | np.integer) for value in values)


def _is_modest(width: int, height: int) -> bool:
    return 0 < width <= _MAX_SIDE and 0 < height <= _MAX_SIDE and width * height <= _MAX_AREA


def _compute_box_radius(sigma: float) -> float:
    """Return the radius of the box whose passes make a Gaussian (Gwosdek et al., 2011), rounded as Pillow has it."""
    variance = np.float32(sigma) * np.float32(sigma) / _GAUSSIAN_PASSES
    whole = np.float32(math.floor((float(np.float32(math.sqrt(12 * float(variance) + 1))) - 1) / 2))
    part = (2 * whole + 1) * (whole * (whole + 1) - 3 * variance)
    return float(whole + part / (6 * (variance - (whole + 1) * (whole + 1))))


def _name_pillow_call() -> str:
    """Return the name of the outermost of the Pillow functions that led here, which is the one that the user called."""
    name, frame = "Image.im", sys._getframe(1)
    while frame.f_back and (module := frame.f_globals.get("__name__", "")).startswith(("PIL.", __package__)):
        if module.startswith("PIL."):
            name = f"{module.removeprefix('PIL.')}.{frame.f_code.co_name}"
        frame = frame.f_back
    return name
