"""TIFF's LZW. Each string in its table has been written before, so the table only says where."""

import numpy as np
from numba import int64

from feedline.core.spec import Array
from feedline.kernels.checked import make_reader, read_bits, write
from feedline.kernels.jit import no_alloc

LITERALS, CODES, SLACK = 256, 4096, 16
_CLEAR, _END = 256, 257
_read_run = make_reader(SLACK)


@no_alloc
def decode(out: Array, stream: Array, starts: Array) -> int:
    """Decode into `out[LITERALS:-SLACK]`, and return how many bytes of that were filled before an end or an error.

    `stream` ends with `SLACK` spare bytes. `starts` is scratch for `CODES + 2` numbers.
    """
    for code in range(LITERALS + 1):
        out[code], starts[code] = code & 255, code
    position, at, stop, bits = int64(0), int64(LITERALS), len(out) - SLACK, 8 * (len(stream) - SLACK)
    free, width = int64(_END), int64(9)  # the last code that is known, though not yet its last byte
    if read_bits(stream, 0) >> 64 - width != _CLEAR:  # as in the old kind, whose bits run the other way
        return 0
    while at < stop and position + width <= bits:
        code = int64(read_bits(stream, position) >> 64 - width)
        position += width
        if code == _CLEAR:
            free, width = _END, 9
            continue
        if code == _END or code > free:
            break
        # A code stands for one code's output and the first byte of the next.
        free = min(free + 1, CODES + 1)
        starts[free] = at
        source = starts[np.uint64(code)]
        length = min(starts[np.uint64(code + 1)] - source + (code >= LITERALS), stop - at)
        if length <= SLACK and source + length <= at:
            write(out, at, _read_run(out, source))
        else:
            for offset in range(length):
                out[np.uint64(at + offset)] = out[np.uint64(source + offset)]
        at += length
        width += free + 1 == 1 << width and width < 12  # TIFF widens its codes one early
    return min(at, stop) - LITERALS
