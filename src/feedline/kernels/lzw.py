"""The LZW of TIFF and GIF. Each string in its table has been written before, so the table only says where."""

import numpy as np
from numba import int64

from feedline.core.spec import Array
from feedline.kernels.checked import make_reader, read_bits, read_word, write
from feedline.kernels.jit import no_alloc

_LITERALS, _CODES, _SLACK = 256, 4096, 16
_read_run = make_reader(_SLACK)


def decompress(stored: bytes | memoryview, size: int, literal_bits: int = 8, is_gif: bool = False) -> Array:
    """Return the first `size` bytes of a stream, or fewer if it is damaged. `literal_bits` is from 2 to 8."""
    stream, out = np.empty(len(stored) + _SLACK, np.uint8), np.empty(_LITERALS + size + _SLACK, np.uint8)
    stream[: len(stored)] = memoryview(stored)
    return out[_LITERALS:][: decode(out, stream, np.empty(_CODES + 2, np.int64), literal_bits, is_gif)]


@no_alloc
def decode(out: Array, stream: Array, starts: Array, literal_bits: int, is_gif: bool) -> int:
    """Decode into `out[_LITERALS:-_SLACK]`, and return how many bytes of that were filled before an end or an error.

    `stream` ends with `_SLACK` spare bytes. `starts` is scratch for `_CODES + 2` numbers.
    """
    for code in range(_LITERALS + 1):
        out[code], starts[code] = code & 255, code
    position, at, stop, bits = int64(0), int64(_LITERALS), len(out) - _SLACK, 8 * (len(stream) - _SLACK)
    clear, width = 1 << literal_bits, literal_bits + 1
    # The last code that is known, though not yet its last byte. None is until the stream has cleared the table.
    free = int64(-1)
    while at < stop and position + width <= bits:
        if is_gif:
            code = int64(read_word(stream, position >> 3)) >> (position & 7) & (1 << width) - 1
        else:
            code = int64(read_bits(stream, position) >> 64 - width)
        position += width
        if code == clear:
            free, width = clear + 1, literal_bits + 1
            continue
        if code == clear + 1 or code > free:
            break
        # A code stands for one code's output and the first byte of the next.
        free = min(free + 1, _CODES + 1)
        starts[free] = at
        source = starts[np.uint64(code)]
        length = min(starts[np.uint64(code + 1)] - source + (code > clear), stop - at)
        if length <= _SLACK and source + length <= at:
            write(out, at, _read_run(out, source))
        else:
            for offset in range(length):
                out[np.uint64(at + offset)] = out[np.uint64(source + offset)]
        at += length
        width += free + (not is_gif) == 1 << width and width < 12  # TIFF widens its codes one early
    return min(at, stop) - _LITERALS
