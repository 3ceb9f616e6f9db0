"""The pixels that images would have once saved as JPEGs with Pillow's defaults."""

import functools
import io

import numpy as np

from feedline import kernels
from feedline.batch.buffers import aligned_empty, allocate
from feedline.batch.lazy import view_batch
from feedline.batch.user_values import to_pil
from feedline.core.spec import Array

_MIN_WIDTH = 5  # libjpeg upsamples narrower images in another way
_DQT = b"\xff\xdb\0\x43"  # a segment with one table of 8 bits
_TABLE_BYTES = 65


def recompress(images: Array, qualities: list[int]) -> Array:
    """Return grey or RGB images as they would be decoded. Both are NHWC uint8, with any strides."""
    from PIL import Image

    count, height, width, channels = images.shape
    if width < _MIN_WIDTH:
        files = (_encode(image, quality) for image, quality in zip(images, qualities, strict=True))
        return np.array([np.atleast_3d(np.asarray(Image.open(file))) for file in files])
    kernel, (jobs, headers, pixel_bytes, plane_bytes) = kernels.recompress, _plan(height, width, channels)
    out = allocate((count, channels, height, width), np.uint8)
    kernel.recompress(
        out,
        view_batch(images).get_checked_table(channels),
        np.array([*map(_read_tables, qualities)]).reshape(count, 2, _TABLE_BYTES),
        jobs,
        headers,
        aligned_empty((1,), kernels.jpeg.decode.SCRATCH),
        np.empty(plane_bytes, np.uint8),
        np.empty(pixel_bytes, np.uint8),
        np.empty((3, kernel.MCU_ROWS, -(-width // kernel.ROW_MULTIPLE) * kernel.ROW_MULTIPLE), np.uint8),
        np.empty(kernel.BETWEEN, np.int32),
    )
    return out.transpose(0, 2, 3, 1)


def _encode(image: Array, quality: int) -> io.BytesIO:
    to_pil(image).save(file := io.BytesIO(), "JPEG", quality=quality)
    return file


@functools.cache
def _read_tables(quality: int) -> Array:
    """Return the quantisation tables that Pillow writes for luma and chroma, as its files have them."""
    segments = _encode(np.zeros((1, 1, 3), np.uint8), quality).getvalue().split(_DQT)[1:3]
    return np.frombuffer(b"".join(segment[:_TABLE_BYTES] for segment in segments), np.uint8)


@functools.lru_cache(16)
def _plan(height: int, width: int, channels: int) -> tuple[Array, Array, int, int]:
    """Return the decoder's job and header for such an image, and the bytes of its pixels and of its planes."""
    headers, sampling = np.zeros(1, kernels.jpeg.headers.HEADER), 2 if channels == 3 else 1
    across, down = (-(-side // (8 * sampling)) for side in (width, height))
    fields = [
        "ours",
        "height",
        "width",
        "components",
        "h_sampling",
        "v_sampling",
        "mcus_across",
        "mcus",
        "interval",
    ]
    headers[fields] = 1, height, width, channels, sampling, sampling, across, across * down, across * down
    jobs, views = np.empty(1, kernels.jpeg.decode.JOB), np.empty(1, kernels.views.VIEW)
    window = np.array([(0, 0, height, width)], np.int64)
    pixel_bytes, _, plane_bytes, *_ = kernels.jpeg.decode.plan(jobs, views, headers, window, channels, False)
    return jobs, headers, pixel_bytes, plane_bytes
