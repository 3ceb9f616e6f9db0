"""Converting contiguous arrays between layouts and to float16, which NumPy does a value at a time."""

import numpy as np

from feedline.core.spec import Array
from feedline.kernels.jit import helper, kernel


@kernel
def transpose(out: Array, images: Array, channels: int, to_planes: bool) -> None:
    """Copy flat images from HWC to CHW, or else back."""
    for row in range(len(out)):
        if to_planes:
            split_channels(out[row].reshape(channels, -1), images[row])
        else:
            join_channels(out[row], images[row].reshape(channels, -1))


@kernel
def to_float16(out: Array, values: Array) -> bool:
    """Round flat float32 to float16, whose bits go into the uint16 `out`. Return False if one is too large or NaN."""
    is_finite = True
    for at in range(len(values)):
        size = abs(values[at])
        is_finite &= size < np.float32(65520)
        bits = np.float32(size).view(np.uint32)
        normal = np.uint32(bits - np.uint32((112 << 23) - 0xFFF) + (bits >> 13 & 1)) >> 13
        # Beside a half, a float32 has the precision of the least float16.
        small = np.float32(size + np.float32(0.5)).view(np.uint32) & 0x7FF
        sign = np.float32(values[at]).view(np.uint32) >> 16 & 0x8000
        out[at] = np.uint32(small if size < np.float32(2**-14) else normal) | sign
    return is_finite


@helper
def split_channels(planes: Array, pixels: Array) -> None:
    """Copy flat, interleaved pixels into a flat plane for each channel."""
    channels, area = planes.shape
    if channels == 3:  # a constant step, which LLVM vectorises
        for at in range(area):
            for channel in range(3):
                planes[channel, at] = pixels[np.uint64(3 * at + channel)]
        return
    for channel in range(channels):
        for at in range(area):
            planes[channel, at] = pixels[np.uint64(channels * at + channel)]


@helper
def join_channels(pixels: Array, planes: Array) -> None:
    """Undo `split_channels`."""
    channels, area = planes.shape
    if channels == 3:
        for at in range(area):
            for channel in range(3):
                pixels[np.uint64(3 * at + channel)] = planes[channel, at]
        return
    for channel in range(channels):
        for at in range(area):
            pixels[np.uint64(channels * at + channel)] = planes[channel, at]
