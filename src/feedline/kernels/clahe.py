"""Contrast-limited adaptive histogram equalisation of a tile, with OpenCV's arithmetic.

Colour goes by way of 8-bit CIELAB, of which only the lightness is equalised. Looking up and calculating are separate
loops, so that the second kind is vectorised. To keep "tile" for its usual meaning, CLAHE's tiles are cells here.
"""

import numpy as np

from feedline.core.spec import Array
from feedline.kernels.color import greater, lesser, planes_at
from feedline.kernels.convolve import fold_index
from feedline.kernels.jit import Record, helper, inlined
from feedline.kernels.maps import Size
from feedline.kernels.simd import bytes_at, ints_at

_CHUNK = 256  # pixels that are converted at a time
_XYZ_FROM_RGB = np.array(
    [[0.412453, 0.357580, 0.180423], [0.212671, 0.715160, 0.072169], [0.019334, 0.119193, 0.950227]]
) / np.array([[0.950456], [1], [1.088754]])  # relative to the white of D65
_LINEAR_WHITE, _FINE_WHITE = 255 * 8, 4096


def _make_tables() -> tuple[Array, Array, Array]:
    """Return sRGB's curve from levels to light, CIELAB's cube root in 15 bits, and the curve back to levels."""
    levels, light = np.arange(256) / 255, np.arange(_LINEAR_WHITE + 8) / _LINEAR_WHITE
    linear = np.where(levels <= 0.04045, levels / 12.92, ((levels + 0.055) / 1.055) ** 2.4)
    roots = np.where(light < (6 / 29) ** 3, light * (841 / 108) + 4 / 29, np.cbrt(light))
    fine = np.arange(_FINE_WHITE + 1) / _FINE_WHITE
    encoded = np.where(fine <= 0.0031308, fine * 12.92, 1.055 * fine ** (1 / 2.4) - 0.055)
    scaled = (linear * _LINEAR_WHITE, np.int32), (roots * 2**15, np.int32), (encoded * 255, np.uint8)
    first, second, third = (np.rint(values).astype(dtype) for values, dtype in scaled)
    return first, second, third


_LINEAR, _ROOTS, _ENCODED = _make_tables()
_TO_XYZ = tuple(np.rint(_XYZ_FROM_RGB * 2**12).astype(np.int32).ravel())
_TO_RGB = tuple((np.linalg.inv(_XYZ_FROM_RGB) * _FINE_WHITE).astype(np.float32).ravel())


@helper
def equalize_tiles(tile: int, stride: int, channels: int, size: Size, edit: Record, scratch: int) -> None:
    """Apply a CLAHE edit in place. `scratch` holds three ints for each pixel of a chunk, and of a row."""
    area = size[0] * size[1]
    for start in range(0, area if channels == 3 else 0, _CHUNK):
        _rgb_to_lab(tile + start, stride, min(area - start, _CHUNK), scratch)
    rows, columns = int(edit["matrix"][0]), int(edit["matrix"][1])
    extra = 1 if size[0] % rows or size[1] % columns else 0  # OpenCV pads both sides, or neither
    cell = size[0] // rows + extra, size[1] // columns + extra
    tables = np.empty((rows, columns, 256), np.uint8)
    _fill_tables(tables, tile, size, cell, edit["amount"])
    _blend_tables(tile, size, cell, tables, scratch)
    for start in range(0, area if channels == 3 else 0, _CHUNK):
        _lab_to_rgb(tile + start, stride, min(area - start, _CHUNK), scratch)


@helper
def _fill_tables(tables: Array, plane: int, size: Size, cell: Size, clip_limit: float) -> None:
    """Write each cell's look-up table. Cells that overhang the image see it reflected."""
    (height, width), (cell_height, cell_width), (rows, columns, _) = size, cell, tables.shape
    limit = max(int(clip_limit * cell_height * cell_width / 256), 1)
    scale, counts = np.float32(255) / np.float32(cell_height * cell_width), np.empty(512, np.int32)
    for row in range(rows):
        for column in range(columns):
            counts[:] = 0
            left, right = column * cell_width, (column + 1) * cell_width
            for y in range(row * cell_height, (row + 1) * cell_height):
                pixels = bytes_at(plane + fold_index(y, height, True) * width)
                # Neighbours are often equal, and would wait for each other.
                for x in range(left, min(right, width)):
                    counts[np.uint64(pixels[x] + 256 * (x & 1))] += 1
                for x in range(max(left, width), right):
                    counts[pixels[fold_index(x, width, True)]] += 1
            excess = total = 0
            for level in range(256):
                count = counts[level] + counts[256 + level]
                counts[level], excess = min(count, limit), excess + max(count - limit, 0)
            for index in range(excess % 256):
                counts[index * (256 // (excess % 256))] += 1
            for level in range(256):
                total += counts[level] + excess // 256
                tables[row, column, level] = np.int32(np.rint(np.float32(total) * scale))


@helper
def _blend_tables(plane: int, size: Size, cell: Size, tables: Array, scratch: int) -> None:
    """Look each pixel up in the tables of the four nearest cells, which are packed into one, and interpolate."""
    (height, width), (rows, columns, _), words = size, tables.shape, ints_at(scratch)
    packed, packed_top = np.empty((columns + 1) * 256, np.int32), -2
    starts, shares = np.empty(width, np.uint32), np.empty(width, np.float32)
    for x in range(width):
        left, shares[x] = _locate(x, cell[1])
        starts[x] = (left + 1) * 256
    for y in range(height):
        (top, down), pixels = _locate(y, cell[0]), bytes_at(plane + y * width)
        for column in range(columns + 1 if top != packed_top else 0):
            upper, lower = tables[max(top, 0)], tables[min(top + 1, rows - 1)]
            left, right = max(column - 1, 0), min(column, columns - 1)
            for level in range(256):
                above = upper[left, level] | upper[right, level] << 8
                packed[np.uint64(column * 256 + level)] = (
                    above | lower[left, level] << 16 | lower[right, level] << 24
                )
        packed_top = top
        for x in range(width):
            words[x] = packed[starts[x] + pixels[x]]
        for x in range(width):
            above, below = _blend_bytes(words[x], shares[x]), _blend_bytes(words[x] >> 16, shares[x])
            pixels[x] = np.int32(np.rint(above * (np.float32(1) - down) + below * down))


@inlined
def _locate(at: int, cell: int) -> tuple[int, np.float32]:
    """Return the cell whose centre comes before a pixel, and how far the pixel is towards the next."""
    position = np.float32(at) * (np.float32(1) / np.float32(cell)) - np.float32(0.5)
    return int(np.floor(position)), position - np.floor(position)


@inlined
def _blend_bytes(word: np.int32, share: np.float32) -> np.float32:
    first, second = np.float32(np.int32(word & 255)), np.float32(np.int32(word >> 8 & 255))
    return first * (np.float32(1) - share) + second * share


@helper
def _rgb_to_lab(tile: int, stride: int, count: int, scratch: int) -> None:
    (first, second, third), words, m = planes_at(tile, stride), ints_at(scratch), _TO_XYZ
    for at in range(count):
        words[at], words[_CHUNK + at] = _LINEAR[first[at]], _LINEAR[second[at]]
        words[2 * _CHUNK + at] = _LINEAR[third[at]]
    for at in range(count):
        red, green, blue = words[at], words[_CHUNK + at], words[2 * _CHUNK + at]
        words[at] = np.int32(red * m[0] + green * m[1] + blue * m[2] + 2048) >> 12
        words[_CHUNK + at] = np.int32(red * m[3] + green * m[4] + blue * m[5] + 2048) >> 12
        words[2 * _CHUNK + at] = np.int32(red * m[6] + green * m[7] + blue * m[8] + 2048) >> 12
    for start in range(0, 3 * _CHUNK, _CHUNK):
        for at in range(start, start + count):
            words[at] = _ROOTS[np.uint32(words[at])]
    for at in range(count):
        x, y, z = words[at], words[_CHUNK + at], words[2 * _CHUNK + at]
        first[at] = np.int32(296 * y - 1336934 + 2**14) >> 15  # 2.55 * (116 * y - 16)
        second[at] = np.int32(500 * (x - y) + 257 * 2**14) >> 15
        third[at] = np.int32(200 * (y - z) + 257 * 2**14) >> 15


@helper
def _lab_to_rgb(tile: int, stride: int, count: int, scratch: int) -> None:
    (first, second, third), words, m = planes_at(tile, stride), ints_at(scratch), _TO_RGB
    for at in range(count):
        root = np.float32(first[at]) * np.float32(100 / 255 / 116) + np.float32(16 / 116)
        x = _cube(root + (np.float32(second[at]) - np.float32(128)) * np.float32(1 / 500))
        y, z = _cube(root), _cube(root - (np.float32(third[at]) - np.float32(128)) * np.float32(1 / 200))
        words[at] = _to_index(x * m[0] + y * m[1] + z * m[2])
        words[_CHUNK + at] = _to_index(x * m[3] + y * m[4] + z * m[5])
        words[2 * _CHUNK + at] = _to_index(x * m[6] + y * m[7] + z * m[8])
    for at in range(count):
        first[at], second[at] = _ENCODED[np.uint32(words[at])], _ENCODED[np.uint32(words[_CHUNK + at])]
        third[at] = _ENCODED[np.uint32(words[2 * _CHUNK + at])]


@inlined
def _cube(root: np.float32) -> np.float32:
    line = (root - np.float32(4 / 29)) * np.float32(108 / 841)
    return root * root * root if root > np.float32(6 / 29) else line


@inlined
def _to_index(light: np.float32) -> np.int32:
    return np.int32(lesser(greater(light, np.float32(0)), np.float32(_FINE_WHITE)) + np.float32(0.5))
