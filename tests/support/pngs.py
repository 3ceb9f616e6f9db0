"""Writing PNGs of every kind by the letter of the specification, with any filters and chunks."""

import contextlib
import struct
import zlib
from unittest import mock

import numpy as np
from support.guards import guarded, guarded_empty

from feedline.batch.buffers import Buffers
from feedline.batch.lazy import ByteRanges

SIGNATURE = b"\x89PNG\r\n\x1a\n"
GREY, RGB, INDEXED, GREY_ALPHA, RGBA = 0, 2, 3, 4, 6
SAMPLES = {GREY: 1, RGB: 3, INDEXED: 1, GREY_ALPHA: 2, RGBA: 4}
KINDS = [
    *((colour, depth) for colour in (GREY, INDEXED) for depth in (1, 2, 4, 8)),
    (GREY, 16),
    *((colour, depth) for colour in (RGB, GREY_ALPHA, RGBA) for depth in (8, 16)),
]


def joined(chunks):
    return SIGNATURE + b"".join(
        struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))
        for name, data in chunks
    )


def chunks_of(content):
    at, chunks = len(SIGNATURE), []
    while at < len(content):
        end = at + 8 + int.from_bytes(content[at : at + 4])
        chunks.append((content[at + 4 : at + 8], content[at + 8 : end]))
        at = end + 4
    return chunks


def random_samples(height, width, colour, depth, random):
    """Opaque. Half come from a few close or extreme values, which is where Paeth's predictor has ties."""
    shape, most = (height, width, SAMPLES[colour]), 2**depth - 1
    few = random.choice([0, 1, 2, 3, 4, most // 2, most - 1, most], shape) & most
    samples = np.where(random.random((height, 1, 1)) < 0.5, few, random.integers(most + 1, size=shape))
    if colour in (GREY_ALPHA, RGBA):
        samples[..., -1] = most
    return samples.astype(np.uint16 if depth == 16 else np.uint8).reshape(shape[: 2 + (shape[2] > 1)])


def random_mask(height, width, random):
    """A few boxes and specks, which compress as well as masks do."""
    mask = np.zeros((height, width), np.uint8)
    for top, left, bottom, right in random.integers([height, width] * 2, size=(9, 4)):
        mask[top : bottom + height // 4, left : right + width // 4] = random.choice([1, 2, 3, 128, 255])
        mask[bottom, right] = random.integers(256)
    return mask


def filtered(samples, depth, filters):
    """The rows with their filter bytes. `filters` repeat."""
    flat = samples.reshape(len(samples), -1)
    if depth < 8:
        rows = np.packbits(
            np.unpackbits(flat[..., None], axis=2)[..., -depth:].reshape(len(flat), -1), axis=1
        )
    else:
        rows = flat.astype(f">u{depth // 8}").view(np.uint8)
    pixel = max(1, samples[0, 0].size * depth // 8)
    padded = np.pad(rows.astype(int), ((1, 0), (pixel, 0)))
    left, up, corner = neighbours = np.stack([padded[1:, :-pixel], padded[:-1, pixel:], padded[:-1, :-pixel]])
    paeth = np.choose(np.abs(left + up - corner - neighbours).argmin(0), neighbours)
    kinds = np.resize(filters, (len(rows), 1))
    guesses = np.choose(kinds, [0, left, up, (left + up) // 2, paeth])
    return np.hstack([kinds, rows - guesses]).astype(np.uint8).tobytes()


def written(samples, colour, depth=8, filters=(4,), *, level=6, idat=8192, before=(), after=()):
    height, width = samples.shape[:2]
    stream = zlib.compress(filtered(samples, depth, filters), level)
    palette = np.random.default_rng(depth).bytes(3 * max(1, 2**depth * 3 // 4)) if colour == INDEXED else b""
    return joined(
        [
            (b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, 0)),
            *[(b"PLTE", palette)] * bool(palette),  # too short for some of the indices
            *before,
            *((b"IDAT", stream[at : at + idat]) for at in range(0, len(stream), idat)),
            *after,
            (b"IEND", b""),
        ]
    )


@contextlib.contextmanager
def guard_pages(before):
    """Every file and every buffer touches one. Bounds checks do not reach into libdeflate."""

    def spans(contents):
        copies = [guarded(np.frombuffer(each, np.uint8), guard_before=before) for each in contents]
        return ByteRanges(
            np.array([each.ctypes.data for each in copies]), np.array([*map(len, copies)]), copies
        )

    def empty(_, shape, dtype):
        return guarded_empty(shape, dtype, guard_before=before)

    with mock.patch.object(ByteRanges, "from_bytes", spans), mock.patch.object(Buffers, "empty", empty):
        yield
