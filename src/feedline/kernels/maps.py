"""Where each pixel of a warp's result comes from: by a matrix, a distortion or an elastic field.

A coordinate counts from the image's corner, so the first pixel's centre is at 0.5. The tables `by_column` and `by_row`
hold three numbers for each column and row, from which a row of points is quick to make.
"""

import math
from typing import Any

import numpy as np

from feedline.core.spec import Array
from feedline.kernels.convolve import convolve, fill_gaussian
from feedline.kernels.edits import NEAREST, Border, Map
from feedline.kernels.jit import Record, helper, inlined
from feedline.kernels.random import gaussian, uniform

Size = tuple[int, int]

_CELLS_IN_SIGMA = 3  # of an elastic field's lattice: interpolating between them is right to 1% of the shifts


@inlined
def is_row_shift(edit: Record) -> bool:
    """Return whether each row of the result is a contiguous part of a row of the source."""
    matrix = edit["matrix"]
    is_shift = matrix[0] == 1 and matrix[3] == matrix[6] == matrix[7] == 0
    return bool(is_shift and edit["filter"] == NEAREST and is_plain_warp(edit))


@inlined
def is_plain_warp(edit: Record) -> bool:
    """Return whether a warp is by a matrix and has a border of one colour, so that `tabulate_axis` is all it needs."""
    return bool(
        edit["map"] == Map.MATRIX and (edit["border"] == Border.HARD or edit["border"] == Border.FADING)
    )


@helper
def tabulate_axis(table: Any, length: int, edit: Record, axis: int) -> None:
    """Write what each column (axis 0) or row (axis 1) adds to a source's x, then to its y, then to its divisor.

    For the nearest pixel of an affine map, Pillow steps in 16 bits of fixed point, or by repeated sums when
    nothing turns. Ties fall as they do there only if this does the same.
    """
    matrix = edit["matrix"]
    stepped = (
        edit["filter"] == NEAREST and edit["border"] == Border.HARD and matrix[6] == 0 and matrix[7] == 0
    )
    for part in range(3):
        step, constant = matrix[3 * part + axis], matrix[3 * part + 2] if part < 2 else 1.0
        start = step / 2 + (constant if part % 2 == axis else 0.0)
        is_fixed_point = stepped and part < 2 and (matrix[1] != 0 or matrix[3] != 0)
        if is_fixed_point:
            corner = constant + matrix[3 * part] / 2 + matrix[3 * part + 1] / 2
            start, step = _round_to_fixed_point(corner) if axis else 0.0, _round_to_fixed_point(step)
        for index in range(length):
            table[part * length + index] = start + step * np.int32(index)
        # Repeated sums round otherwise than products, unless every one of them is exact.
        is_exact = not step or (step == 1 and 2 * start == np.floor(2 * start) and abs(start) < 2**40)
        for index in range(length if stepped and not (is_exact or is_fixed_point) else 0):
            table[part * length + index], start = start, start + step


@inlined
def _round_to_fixed_point(value: float) -> Any:
    return np.floor(value * 65536 + 0.5) / 65536


@helper
def tabulate_map(by_column: Any, by_row: Any, size: Size, edit: Record) -> Array:
    """Fill the tables of any map, for a result of this size. Returns the rows of an elastic field, or no rows."""
    if edit["map"] == Map.ELASTIC:
        return _make_elastic_field(by_row, size, edit)
    for axis in range(2):
        table, length = by_row if axis else by_column, size[1 - axis]
        if edit["map"] == Map.MATRIX:
            tabulate_axis(table, length, edit, axis)
        elif edit["map"] == Map.GRID:
            _tabulate_grid(table, length, edit, axis)
        else:
            _tabulate_lens(table, length, edit, math.hypot(size[0], size[1]))
    return np.empty((0, 0), np.float32)


@helper
def locate_row(
    points: Any, by_column: Any, by_row: Any, field: Array, size: Size, y: int, edit: Record
) -> None:
    """Write the x of each source of the result's row `y` into `points`, and then each y."""
    (height, width), kind = size, edit["map"]
    first, second, third = by_row[y], by_row[height + y], by_row[2 * height + y]
    if kind == Map.MATRIX:
        for x in range(width):
            points[x], points[width + x] = by_column[x] + first, by_column[width + x] + second
        for x in range(width if edit["matrix"][6] != 0 or edit["matrix"][7] != 0 else 0):
            points[x] /= by_column[2 * width + x] + third
            points[width + x] /= by_column[2 * width + x] + third
        return
    if kind == Map.GRID:
        for x in range(width):
            points[x], points[width + x] = by_column[x], first
    elif kind == Map.ELASTIC:
        across, down, share = int(first), int(second), np.float32(third)
        for x in range(width):
            points[x] = np.int32(x) + _lerp(field[across, x], field[across + 1, x], share)
        for x in range(width):
            points[width + x] = y + _lerp(field[down, x], field[down + 1, x], share)
    else:
        strength = edit["matrix"][0] + (edit["matrix"][1] - edit["matrix"][0]) * uniform(edit["seed"], 0)
        outer = strength if kind == Map.CAMERA else 0.0
        for x in range(width):
            square = by_column[width + x] + second
            factor = 1 + square * (strength + square * outer)
            points[x], points[width + x] = by_column[x] * factor + width / 2, first * factor + height / 2
    # These count from the first pixel's centre. OpenCV holds them as float32, and rounds ties to even.
    is_nearest = edit["filter"] == NEAREST
    for at in range(2 * width):
        point = np.float32(points[at])
        points[at] = (np.rint(point) if is_nearest else point) + 0.5


@helper
def fold_row(points: Any, count: int, size: Size, border: int, filter: int) -> None:
    """Bring `count` points that lie outside an image of this size back in, if the border repeats or mirrors it."""
    if border == Border.HARD or border == Border.FADING:
        return
    for axis in range(2):
        length, start = size[1 - axis], axis * count
        mirror = 0.5 if border == Border.REFLECT else 0.0
        period = max(2 * length - 4 * mirror, 1.0)
        frequency, is_mirrored = 1 / period, border != Border.EDGE
        rounds = is_mirrored and filter == NEAREST  # OpenCV rounds first, and here ties go to even
        for at in range(start, start + count):
            point = np.rint(points[at] - 0.5) + 0.5 if rounds else points[at]
            folded = abs(point - mirror - np.rint((point - mirror) * frequency) * period) + mirror
            point = folded if is_mirrored else point
            point = point if point > 0.5 else 0.5
            points[at] = point if point < length - 0.5 else length - 0.5


@inlined
def _lerp(start: np.float32, end: np.float32, share: np.float32) -> np.float32:
    return start + (end - start) * share


@helper
def _tabulate_grid(table: Any, length: int, edit: Record, axis: int) -> None:
    """Stretch each cell of one axis by its own factor. One more cell takes the pixels that are left over."""
    low, high, cells, keeps_length = (
        edit["matrix"][0],
        edit["matrix"][1],
        int(edit["matrix"][2]),
        edit["matrix"][3],
    )
    cell, spans, total = max(length // cells, 1), np.empty(cells + 1), 0.0
    for index in range(cells + 1):
        pixels = max(length - cells * cell, 0) if keeps_length and index == cells else cell
        spans[index] = pixels * (1 + low + (high - low) * uniform(edit["seed"], 2 * index + axis))
        total += spans[index]
    source, factor = 0.0, length / total if keeps_length and total else 1.0
    for index in range(cells + 1):
        start, span = index * cell, spans[index] * factor
        stop = min(start + cell, length) if index < cells else length
        for at in range(start, stop):
            table[at] = source + span * (at - start) / max(stop - start - 1, 1)
        source += span


@helper
def _tabulate_lens(table: Any, length: int, edit: Record, diagonal: float) -> None:
    """Write how far each column or row is from the centre, and then what it adds to the square of the radius."""
    center, unit = (
        ((length - 1) / 2, 1.0 * length) if edit["map"] == Map.CAMERA else (length / 2, diagonal / 2)
    )
    for at in range(length):
        table[at], table[length + at] = at - center, ((at - center) / unit) ** 2


@helper
def _make_elastic_field(by_row: Any, size: Size, edit: Record) -> Array:
    """Return rows of shifts in pixels, and write between which of them each row of the image lies.

    The field is that of noise for each pixel, blurred. A wide blur sees only the mean of each cell of a lattice, so
    just those means are drawn. A ring of cells round it stands for the edge pixels, which the blur repeats. The shifts
    along y continue below those along x.
    """
    (height, width), seed, options = size, edit["seed"], edit["matrix"]
    alpha, sigma, reach, planes = options[0], options[1], options[2], int(options[3])
    cell = max(sigma / _CELLS_IN_SIGMA, 1.0) if reach >= 4 * sigma else 1.0
    rows, columns = math.ceil(height / cell), math.ceil(width / cell)
    cell_height, cell_width = height / rows, width / columns
    deviation = alpha / (math.sqrt(3) if options[4] else _draw_largest_normal(seed, planes * height * width))
    noise = np.empty((planes * rows + 2, columns + 2), np.float32)
    for row in range(len(noise)):
        is_inner = 0 < row <= planes * rows
        counter = 1 + (row if cell > 1 else min(max(row, 1), planes * rows)) * (columns + 2)
        scale = deviation / math.sqrt(cell_width * (cell_height if is_inner else 1.0))
        for column in range(columns + 2):
            noise[row, column] = gaussian(seed, counter + column) * scale
        for ring, inner in ((0, 1), (columns + 1, columns)):
            noise[row, ring] = noise[row, ring] * math.sqrt(cell_width) if cell > 1 else noise[row, inner]
    x_weights = np.empty(math.ceil(reach / cell_width) + 1, np.float32)
    y_weights = np.empty(math.ceil(reach / cell_height) + 1, np.float32)
    fill_gaussian(x_weights, sigma / cell_width)
    fill_gaussian(y_weights, sigma / cell_height)
    smooth, field = np.empty(noise.shape, np.float32), np.empty((len(noise), width), np.float32)
    convolve(smooth, noise, 1, x_weights, y_weights, False)
    for row in range(len(field)):
        for x in range(width):
            position = (x + 0.5) / cell_width + 0.5
            left = int(position)
            field[row, x] = _lerp(smooth[row, left], smooth[row, left + 1], np.float32(position - left))
    for y in range(height):
        position = (y + 0.5) / cell_height + 0.5
        top = int(position)
        by_row[y], by_row[height + y], by_row[2 * height + y] = top, top + (planes - 1) * rows, position - top
    return field


@helper
def _draw_largest_normal(seed: int, count: int) -> float:
    """Draw the largest magnitude among `count` standard normal numbers, by inverting the normal's far tail."""
    tail, largest = -math.log(uniform(seed, 0) + 2.0**-54) / (2 * count), 4.0
    for _ in range(4):
        largest = math.sqrt(max(-2 * math.log(tail * (largest + 1 / largest) * math.sqrt(2 * math.pi)), 1.0))
    return largest
