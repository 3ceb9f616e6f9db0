"""From a row of a PNG's samples to what is asked for: those samples, or grey or RGB as Pillow converts them."""

from numba import int64, uint32, uint64

from feedline.core.spec import Array
from feedline.kernels.jit import helper, inlined
from feedline.kernels.png.headers import Record
from feedline.kernels.simd.checked import reader, write

AS_STORED = 0  # in place of a number of channels
TABLE_BYTES = 3 * 256 + 1

_read_pixel = reader(4)


@helper
def fill_table(table: Array, header: Record, content: Array, channels: int) -> None:
    """The colour of each index or level of grey. Indices beyond the palette are black."""
    levels = 1 << header.depth
    for level in range(levels):
        for channel in range(3):
            value = int64(0 if header.palette else level * 255 // (levels - 1))
            if level < header.colours:
                value = int64(content[header.palette + 3 * level + channel])
            table[3 * level + channel] = value
        if channels == 1:
            table[3 * level] = _luma(table, uint64(3 * level))


@helper
def unpack(row: Array, depth: int, out: Array) -> None:
    """Samples of 1, 2 or 4 bits, to fill `out`."""
    for x in range(len(out)):
        out[uint64(x)] = row[uint64(x * depth >> 3)] >> 8 - depth - (x * depth & 7) & (1 << depth) - 1


@helper
def is_opaque(row: Array, samples: int) -> bool:
    """Of whole pixels that end in alpha."""
    alpha, last = 255, uint64(samples - 1)
    for at in range(uint64(len(row))):
        alpha &= row[at] if at & last == last else 255
    return alpha == 255


@helper
def convert(row: Array, header: Record, table: Array, out: Array, channels: int) -> None:
    """Fill `out`. Indices are unsigned, so that the loops vectorise."""
    samples, one, two, three = uint64(header.samples), uint64(1), uint64(2), uint64(3)
    if header.depth == 16:
        for x in range(uint64(len(out) // 2)):
            out[two * x], out[two * x + one] = row[two * x + one], row[two * x]
    elif channels == AS_STORED or (channels == header.samples and header.depth == 8 and not header.palette):
        for at in range(uint64(len(out))):
            out[at] = row[at]
    elif channels == 1:
        for x in range(uint64(len(out))):
            out[x] = _luma(row, samples * x) if samples > two else table[three * row[samples * x]]
    else:
        source, last = row if samples > two else table, uint64(len(out) // 3) - one
        for x in range(last + one):
            at = samples * x if samples > two else three * row[x]
            if x < last:  # with a byte too many, which the next pixel overwrites
                write(out, three * x, _read_pixel(source, at))
            else:
                for channel in range(three):
                    out[three * x + channel] = source[at + channel]


@inlined
def _luma(colours: Array, at: int) -> int:
    red, green, blue = colours[at], colours[at + uint64(1)], colours[at + uint64(2)]
    return int(uint32(19595 * red + 38470 * green + 7471 * blue + 0x8000) >> 16)
