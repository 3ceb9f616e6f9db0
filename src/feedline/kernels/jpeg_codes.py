"""Huffman tables, as look-ups on the next few bits of a scan."""

import numpy as np

from feedline.core.spec import Array
from feedline.kernels.jit import helper
from feedline.kernels.jpeg_headers import FIRST_DC_TABLE, Record

PEEK = 11  # bits in a look-up
END_OF_BLOCK = 96  # as a step through the 64 coefficients: further than any two runs of zeros go
_TOO_LONG = 127  # likewise, for a symbol that one look-up does not cover; its length is given as 0
_LARGEST_SPEC = 16 + 256

CODE = np.dtype(
    [
        # For AC tables: up to two symbols with their values. The second repeats the first if only one fits.
        ("length", np.uint8, 2**PEEK),
        ("step", np.uint8, 2**PEEK),
        ("first_step", np.uint8, 2**PEEK),
        ("first_value", np.int8, 2**PEEK),
        ("second_value", np.int8, 2**PEEK),
        ("first_length", np.uint8, 2**PEEK),
        # One symbol without its value, as its code's length << 8 | the symbol. 0 for a longer code.
        ("symbol", np.uint16, 2**PEEK),
        # By length: the first 16-bit pattern beyond its codes, and what turns a code into a place in `spec`.
        ("limit", np.int64, 17),
        ("offset", np.int64, 17),
        ("spec", np.uint8, _LARGEST_SPEC),  # as in the file: a count for each length, then the symbols
        ("built", np.int64),
    ]
)


@helper
def prepare(codes: Array, number: int, content: Array, start: int) -> bool:
    """Make `codes[number]` the table at `start` in a file, and say if it is valid."""
    code, size = codes[number], 16
    for at in range(16):
        size += content[start + at]
    for at in range(size):
        code.built &= code.spec[at] == content[start + at]  # most encoders write the same tables each time
        code.spec[at] = content[start + at]
    if not code.built:
        code.built = _build_singles(code, number >= FIRST_DC_TABLE)
        if code.built and number < FIRST_DC_TABLE:
            _build_pairs(code)
    return bool(code.built)


@helper
def _build_singles(code: Record, for_dc: bool) -> bool:
    place, pattern, filled = 16, 0, 0
    for length in range(1, 17):
        code.offset[length] = place - pattern
        for _ in range(code.spec[length - 1]):
            symbol = code.spec[place]
            place, pattern = place + 1, pattern + 1
            if pattern >= 1 << length or (for_dc and symbol > 15):  # no code may be all ones
                return False
            while length <= PEEK and filled < pattern << PEEK - length:
                code.symbol[np.uint64(filled)] = length << 8 | symbol
                filled += 1
        code.limit[length] = pattern << 16 - length
        pattern <<= 1
    for unused in range(filled, 2**PEEK):
        code.symbol[unused] = 0
    return True


@helper
def _build_pairs(code: Record) -> None:
    for pattern in range(2**PEEK):
        found = np.int64(code.symbol[pattern])
        size = found & 15
        length = (found >> 8) + size
        fits = (found > 0) & (length <= PEEK) & (size < 8)
        code.first_length[pattern] = length if fits else 0
        code.first_step[pattern] = step_of(found) if fits else _TOO_LONG
        code.first_value[pattern] = extended(pattern >> (PEEK - length & 15), size) if fits else 0
    for pattern in range(2**PEEK):
        length, step = code.first_length[pattern], code.first_step[pattern]
        rest = pattern << (length & 15) & 2**PEEK - 1
        more = code.first_length[rest]
        both = (step < END_OF_BLOCK) & (more > 0) & (length + more <= PEEK)
        code.length[pattern] = length + more * both
        code.step[pattern] = step + code.first_step[rest] * both
        code.second_value[pattern] = code.first_value[np.uint64(rest if both else pattern)]


@helper
def step_of(symbol: int) -> int:
    """How far an AC symbol moves through its block."""
    run = symbol >> 4 & 15
    return run + 1 if (symbol & 15 != 0) | (run == 15) else END_OF_BLOCK


@helper
def extended(bits: int, size: int) -> int:
    """The number that the lowest `size` bits stand for: those that start with 0 are negative."""
    ones = (1 << size) - 1
    bits &= ones
    return bits - (ones & (2 * bits - ones) >> 63)


@helper
def long_symbol(code: Record, bits: np.uint64) -> int:
    """Like `code.symbol`, for the codes that it lacks. 0 if the bits start no code."""
    pattern = np.int64(bits >> 48)
    for length in range(PEEK + 1, 17):
        if pattern < code.limit[length]:
            return length << 8 | code.spec[code.offset[length] + (pattern >> 16 - length)]  # type: ignore[no-any-return]
    return 0
