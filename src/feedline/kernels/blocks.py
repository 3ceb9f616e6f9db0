"""Copying and transposing rectangles of bytes."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from feedline.kernels.jit import helper
from feedline.kernels.simd import LANES, instruction, load_byte, load_bytes, loader, shuffler, store

_load_pair = loader(np.uint8, 2 * LANES)
_reverse = shuffler(range(LANES - 1, -1, -1))
# Sixteen pixels of one RGB channel span 46 bytes: two loads of 32 that overlap cover them and no more.
_SPAN = 3 * (LANES - 1)
_SECOND_LOAD = _SPAN + 1 - 2 * LANES
_THIRDS = [byte if byte < 2 * LANES else byte - _SECOND_LOAD + 2 * LANES for byte in range(0, _SPAN + 1, 3)]
_thirds, _thirds_reversed = shuffler(_THIRDS), shuffler(reversed(_THIRDS))


@helper
def is_quick(pixel_step: int) -> bool:
    """Whether pixels this far apart are loaded as vectors."""
    return abs(pixel_step) == 1 or abs(pixel_step) == 3


@helper
def _load_pixels(address: int, step: int) -> Any:
    """`LANES` pixels, `step` bytes apart. LLVM lifts the choice out of the caller's loops."""
    if step == 1:
        return load_bytes(address)
    if step == -1:
        pixels = load_bytes(address - (LANES - 1))
        return _reverse(pixels, pixels)
    if step == 3:
        return _thirds(_load_pair(address), _load_pair(address + _SECOND_LOAD))
    return _thirds_reversed(_load_pair(address - _SPAN), _load_pair(address - _SPAN + _SECOND_LOAD))


@helper
def copy_block(
    source: int, row_step: int, pixel_step: int, target: int, target_step: int, height: int, width: int
) -> None:
    if width < LANES or not is_quick(pixel_step):
        for y in range(height):
            for x in range(width):
                store(target + y * target_step + x, load_byte(source + y * row_step + x * pixel_step))
        return
    last = width - LANES  # the last vector of a row overlaps the one before it
    if last <= LANES:  # in a thumbnail, setting up a loop for each row would take most of the time
        for y in range(height):
            row, target_row = source + y * row_step, target + y * target_step
            store(target_row, _load_pixels(row, pixel_step))
            store(target_row + last, _load_pixels(row + last * pixel_step, pixel_step))
        return
    for y in range(height):
        row, target_row = source + y * row_step, target + y * target_step
        for x in range(0, last, LANES):
            store(target_row + x, _load_pixels(row + x * pixel_step, pixel_step))
        store(target_row + last, _load_pixels(row + last * pixel_step, pixel_step))


TALL, WIDE = 16, 32
_load_rgb = loader(np.uint8, 3 * WIDE)
_reds, _greens, _blues = (shuffler(range(channel, 3 * WIDE, 3)) for channel in range(3))


@helper
def split_rgb(
    source: int, row_step: int, target: int, step: int, plane: int, height: int, width: int
) -> None:
    """Interleaved rows of at least `WIDE` pixels into three planes, reading them once."""
    for y in range(height):
        for start in range(0, width, WIDE):
            x = min(start, width - WIDE)
            pixels, at = _load_rgb(source + y * row_step + 3 * x), target + y * step + x
            store(at, _reds(pixels, pixels))
            store(at + plane, _greens(pixels, pixels))
            store(at + 2 * plane, _blues(pixels, pixels))


@instruction
def _transpose_block(typing: Any, source: Any, source_step: Any, target: Any, target_step: Any) -> Any:
    """Two 16 x 16 squares, side by side. Four rounds of interleaving row n with row n + 8 transpose each."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        def line(first: Any, step: Any, number: int, length: int) -> Any:
            address = builder.add(first, builder.mul(step, step.type(number)))
            return builder.inttoptr(address, ir.VectorType(ir.IntType(8), length).as_pointer())

        def shuffled(first: Any, second: Any, lanes: list[int]) -> Any:
            return builder.shuffle_vector(first, second, ir.VectorType(ir.IntType(32), len(lanes))(lanes))

        halves = [
            [square + start + lane + row for square in (0, TALL) for lane in range(8) for row in (0, WIDE)]
            for start in (0, 8)
        ]
        rows = [builder.load(line(values[0], values[1], number, WIDE), align=1) for number in range(TALL)]
        for _ in range(4):
            rows = [shuffled(rows[number], rows[number + 8], half) for number in range(8) for half in halves]
        for number, row in enumerate(rows):
            for square in (0, TALL):
                column = shuffled(row, row, list(range(square, square + TALL)))
                builder.store(column, line(values[2], values[3], square + number, TALL), align=1)

    return types.none(*[types.int64] * 4), emit


@helper
def transpose(source: int, source_step: int, target: int, target_step: int, height: int, width: int) -> None:
    """Both sides have room for the source's height and width, rounded up to `TALL` and `WIDE`."""
    for y in range(0, height, TALL):
        for x in range(0, width, WIDE):
            _transpose_block(
                source + y * source_step + x, source_step, target + x * target_step + y, target_step
            )
