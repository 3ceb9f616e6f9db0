"""What libjpeg makes of an image that it compresses and decodes again. Huffman coding loses nothing, so is left out.

As in the decoder, the DCT works on a group of blocks, one block to a vector lane.
"""

from typing import Any

import numpy as np

from feedline.core.spec import Array
from feedline.kernels.blocks import copy_block
from feedline.kernels.checked import make_reader, write
from feedline.kernels.jit import Record, helper, inlined, no_alloc
from feedline.kernels.jpeg.blocks import (
    BLOCKS,
    PAIRED,
    PAIRED_VALUES,
    inverse_dct,
    load_quant_table,
    row_start,
    write_rows,
)
from feedline.kernels.simd import address_of, make_loader, memset, to_float32, to_int32

MCU_ROWS = 16
ROW_MULTIPLE = 16 * BLOCKS  # pixels that a group of chroma blocks covers
BETWEEN = 64 * BLOCKS  # int32 between the two passes
_load_rows, _read_values = make_loader(np.uint64, BLOCKS), make_reader(BLOCKS)


@no_alloc
def recompress(
    out: Array,
    views: Array,
    tables: Array,
    jobs: Array,
    headers: Array,
    scratch: Array,
    planes: Array,
    decoded: Array,
    samples: Array,
    between: Array,
) -> None:
    """Write each view's result into `out`, whose images are CHW.

    `tables` has each image's quantisation tables as a file would, for luma and chroma. The one job and header are
    for a whole image, and the next three arrays are the decoder's. `samples` is (3, `MCU_ROWS`, a padded width).
    """
    job, header, idct = jobs[0], headers[0], scratch[0].idct
    sampling, (_, channels, height, width) = header.h_sampling, out.shape
    for row in range(len(views)):
        for component in range(channels):
            load_quant_table(idct, component, tables[row, min(component, 1)], 0)
        y = 0
        for mcu_row in range(job.last_row + 1):
            _load_samples(samples, views[row], channels, 8 * sampling * mcu_row)
            for component in range(channels):
                blocks = 1 if component else sampling
                for block_row in range(blocks):
                    start = row_start(job, component, 8 * (mcu_row * blocks + block_row))
                    for x in range(0, 8 * blocks * job.columns, 8 * BLOCKS):
                        _transform_rows(
                            between, address_of(samples[component, 8 * block_row]) + x, samples.strides[1]
                        )
                        _transform_columns(idct, between, component)
                        # Its check for overflow cannot fail, since the coefficients come from real pixels.
                        inverse_dct(idct, component, planes, start + x, job.stride)
            y = write_rows(job, header, mcu_row, y, planes, decoded)
        for channel in range(channels):
            source = address_of(decoded) + channel * job.channel_step
            copy_block(source, job.row_step, 1, address_of(out[row, channel]), width, height, width)


@helper
def _load_samples(samples: Array, view: Record, channels: int, top: int) -> None:
    """Fill in a row of MCUs, as grey or as luma and halved chroma. Beyond the image its edges repeat."""
    height, width = view["height"], view["width"]
    padded = -(-width // 16) * 16
    for channel in range(channels):
        for y in range(MCU_ROWS if channels == 3 else 8):
            line, source = address_of(samples[channel, y]), view["address"] + channel * view["channel_step"]
            copy_block(
                source + min(top + y, height - 1) * view["row_step"], 0, view["pixel_step"], line, 0, 1, width
            )
            memset(line + width, samples[channel, y, width - 1], padded - width)
    if channels == 1:
        return
    for y in range(MCU_ROWS):
        _convert_to_ycbcr(samples[0, y], samples[1, y], samples[2, y], padded)
    for component in range(1, 3):
        for y in range(8):
            halved, upper, lower = (
                samples[component, y],
                samples[component, 2 * y],
                samples[component, 2 * y + 1],
            )
            if top + 2 * y >= height:
                copy_block(address_of(samples[component, y - 1]), 0, 1, address_of(halved), 0, 1, padded // 2)
                continue
            for x in range(padded // 2):  # libjpeg rounds down and up by turns
                left, right = np.uint64(2 * x), np.uint64(2 * x + 1)
                halved[x] = (
                    upper[left] + upper[right] + lower[left] + lower[right] + np.uint64(1 + (x & 1)) >> 2
                )


@helper
def _convert_to_ycbcr(first: Array, second: Array, third: Array, count: int) -> None:
    for x in range(count):
        red, green, blue = np.int32(first[x]), np.int32(second[x]), np.int32(third[x])
        first[x] = np.int32(19595 * red + 38470 * green + 7471 * blue + 32768) >> 16
        second[x] = np.int32(32768 * blue - 11059 * red - 21709 * green + (128 << 16) + 32767) >> 16
        third[x] = np.int32(32768 * red - 27439 * green - 5329 * blue + (128 << 16) + 32767) >> 16


@helper
def _transform_rows(between: Array, corner: int, stride: int) -> None:
    for y in range(8):
        words = _load_rows(corner + y * stride)
        outputs = _fdct_1d(
            _get_sample(words, 0), _get_sample(words, 1), _get_sample(words, 2), _get_sample(words, 3),
            _get_sample(words, 4), _get_sample(words, 5), _get_sample(words, 6), _get_sample(words, 7),
        )  # fmt: skip
        for x in range(8):
            write(between, (8 * x + y) * BLOCKS, outputs[x] + (1 << 10) >> 11)


@helper
def _transform_columns(idct: Record, between: Array, component: int) -> None:
    """Finish the DCT, and store it quantised, in the decoder's layout."""
    for x in range(8):
        at, scale = 8 * x * BLOCKS, 64 * component + 8 * x
        outputs = _fdct_1d(
            _read_values(between, at), _read_values(between, at + BLOCKS),
            _read_values(between, at + 2 * BLOCKS), _read_values(between, at + 3 * BLOCKS),
            _read_values(between, at + 4 * BLOCKS), _read_values(between, at + 5 * BLOCKS),
            _read_values(between, at + 6 * BLOCKS), _read_values(between, at + 7 * BLOCKS),
        )  # fmt: skip
        for pair in range(4):
            low = _quantize(outputs[PAIRED[2 * pair]], idct.scales[scale + 2 * pair])
            high = _quantize(outputs[PAIRED[2 * pair + 1]], idct.scales[scale + 2 * pair + 1])
            write(idct.group, (4 * x + pair) * PAIRED_VALUES, low & 0xFFFF | high << 16)


@inlined
def _get_sample(words: Any, x: int) -> Any:
    return to_int32(words >> 8 * x & 255) - 128


@inlined
def _quantize(output: Any, step: int) -> Any:
    """Round an output of the second pass to 8 times a coefficient, and that to the nearest step."""
    value = output + (1 << 14) >> 15
    sign = value >> 31 | 1
    return to_int32((to_float32(value * sign + 4 * step) + 0.5) * (0.125 / step)) * sign


@inlined
def _fdct_1d(x0: Any, x1: Any, x2: Any, x3: Any, x4: Any, x5: Any, x6: Any, x7: Any) -> Any:
    """Return the eight outputs of Loeffler, Ligtenberg and Moschytz's transform, in units of 2**-13."""
    outer, inner = (x0 + x7) - (x3 + x4), (x1 + x6) - (x2 + x5)
    ends, middles = (x0 + x7) + (x3 + x4), (x1 + x6) + (x2 + x5)
    d0, d1, d2, d3 = x0 - x7, x1 - x6, x2 - x5, x3 - x4
    return (
        ends + middles << 13,
        d0 * 11363 + d1 * 9633 + d2 * 6437 + d3 * 2260,
        outer * 10703 + inner * 4433,
        d0 * 9633 - d1 * 2259 - d2 * 11362 - d3 * 6436,
        ends - middles << 13,
        d0 * 6437 - d1 * 11362 + d2 * 2261 + d3 * 9633,
        outer * 4433 - inner * 10704,
        d0 * 2260 - d1 * 6436 + d2 * 9633 - d3 * 11363,
    )
