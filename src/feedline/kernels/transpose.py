"""Swap the rows and columns of a rectangle of bytes."""

from typing import Any

from llvmlite import ir
from numba import types

from feedline.kernels.jit import helper
from feedline.kernels.simd import instruction

TALL, WIDE = 16, 32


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
