"""Copying and transposing rectangles of bytes."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from feedline.kernels.jit import helper, inlined
from feedline.kernels.simd import (
    LANES,
    emit_shuffle,
    instruction,
    load_byte,
    load_bytes,
    make_loader,
    make_shuffler,
    memcpy,
    store,
)

BLOCK_HEIGHT, BLOCK_WIDTH = 16, 32  # of the blocks that `transpose` works in
_MIN_MEMCPY_BYTES = 128
_load_rgb = make_loader(np.uint8, 3 * BLOCK_WIDTH)
_reds, _greens, _blues = (make_shuffler(range(channel, 3 * BLOCK_WIDTH, 3)) for channel in range(3))
_load_pair = make_loader(np.uint8, 2 * LANES)
_reverse = make_shuffler(range(LANES - 1, -1, -1))
# Sixteen pixels of one RGB channel span 46 bytes: two loads of 32 that overlap cover them and no more.
_SPAN = 3 * (LANES - 1)
_SECOND_LOAD = _SPAN + 1 - 2 * LANES
_THIRDS = [byte if byte < 2 * LANES else byte - _SECOND_LOAD + 2 * LANES for byte in range(0, _SPAN + 1, 3)]
_every_third, _every_third_reversed = make_shuffler(_THIRDS), make_shuffler(reversed(_THIRDS))


@helper
def copy_block(
    source: int, row_step: int, pixel_step: int, target: int, target_step: int, height: int, width: int
) -> None:
    """Copy one channel of a rectangle into contiguous rows. Steps are in bytes, and may be negative."""
    if pixel_step == 1 and row_step == target_step == width and height > 0:
        height, width = 1, height * width
    if pixel_step == 1 and width >= _MIN_MEMCPY_BYTES:
        for y in range(height):
            memcpy(target + y * target_step, source + y * row_step, width)
        return
    if row_step == 1 and height >= BLOCK_WIDTH and width >= BLOCK_HEIGHT:  # a transposed plane
        for left in range(0, width, BLOCK_HEIGHT):
            for top in range(0, height, BLOCK_WIDTH):
                x, y = min(left, width - BLOCK_HEIGHT), min(top, height - BLOCK_WIDTH)
                _transpose_block(
                    source + x * pixel_step + y, pixel_step, target + y * target_step + x, target_step
                )
        return
    if width < LANES or not can_vectorize(pixel_step):
        for y in range(height):
            for x in range(width):
                store(target + y * target_step + x, load_byte(source + y * row_step + x * pixel_step))
        return
    # Each step gets loops of its own, since LLVM would test it for every vector.
    if pixel_step == 1:
        _copy_vectors(source, row_step, 1, target, target_step, height, width)
    elif pixel_step == -1:
        _copy_vectors(source, row_step, -1, target, target_step, height, width)
    elif pixel_step == 3:
        _copy_vectors(source, row_step, 3, target, target_step, height, width)
    else:
        _copy_vectors(source, row_step, -3, target, target_step, height, width)


@inlined
def _copy_vectors(
    source: int, row_step: int, pixel_step: int, target: int, target_step: int, height: int, width: int
) -> None:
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


@helper
def split_rgb(
    source: int, row_step: int, target: int, step: int, plane_step: int, height: int, width: int
) -> None:
    """Split interleaved rows of at least `BLOCK_WIDTH` pixels into three planes, reading them once."""
    for y in range(height):
        for start in range(0, width, BLOCK_WIDTH):
            x = min(start, width - BLOCK_WIDTH)
            pixels, at = _load_rgb(source + y * row_step + 3 * x), target + y * step + x
            store(at, _reds(pixels, pixels))
            store(at + plane_step, _greens(pixels, pixels))
            store(at + 2 * plane_step, _blues(pixels, pixels))


@helper
def transpose(source: int, source_step: int, target: int, target_step: int, height: int, width: int) -> None:
    """Transpose a rectangle. Source and target must both be padded to a whole number of blocks."""
    for y in range(0, height, BLOCK_HEIGHT):
        for x in range(0, width, BLOCK_WIDTH):
            _transpose_block(
                source + y * source_step + x, source_step, target + x * target_step + y, target_step
            )


@helper
def can_vectorize(pixel_step: int) -> bool:
    """Return whether pixels that are this many bytes apart can be loaded as a vector."""
    return abs(pixel_step) == 1 or abs(pixel_step) == 3


@inlined
def _load_pixels(address: int, step: int) -> Any:
    """Load `LANES` pixels that are `step` bytes apart."""
    if step == 1:
        return load_bytes(address)
    if step == -1:
        pixels = load_bytes(address - (LANES - 1))
        return _reverse(pixels, pixels)
    if step == 3:
        return _every_third(_load_pair(address), _load_pair(address + _SECOND_LOAD))
    return _every_third_reversed(_load_pair(address - _SPAN), _load_pair(address - _SPAN + _SECOND_LOAD))


@instruction
def _transpose_block(typing: Any, source: Any, source_step: Any, target: Any, target_step: Any) -> Any:
    """Transpose two 16 x 16 squares that lie side by side, by interleaving row n with row n + 8 four times."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        def point_to_row(first: Any, step: Any, number: int, length: int) -> Any:
            address = builder.add(first, builder.mul(step, step.type(number)))
            return builder.inttoptr(address, ir.VectorType(ir.IntType(8), length).as_pointer())

        halves = [
            [
                square + start + lane + row
                for square in (0, BLOCK_HEIGHT)
                for lane in range(8)
                for row in (0, BLOCK_WIDTH)
            ]
            for start in (0, 8)
        ]
        rows = [
            builder.load(point_to_row(values[0], values[1], number, BLOCK_WIDTH), align=1)
            for number in range(BLOCK_HEIGHT)
        ]
        for _ in range(4):
            rows = [
                emit_shuffle(builder, rows[number], rows[number + 8], half)
                for number in range(8)
                for half in halves
            ]
        for number, row in enumerate(rows):
            for square in (0, BLOCK_HEIGHT):
                column = emit_shuffle(builder, row, row, range(square, square + BLOCK_HEIGHT))
                builder.store(
                    column, point_to_row(values[2], values[3], square + number, BLOCK_HEIGHT), align=1
                )

    return types.none(*[types.int64] * 4), emit
