"""Damaged PNGs, most of them under right checksums, since a wrong one ends the matter."""

import functools
import zlib

import numpy as np
from fuzzing import damage
from support import assert_same
from support.jpegs import by_feedline, outcome, windows_in
from support.pngs import GREY, KINDS, chunks_of, guard_pages, joined, random_mask, random_samples, written

from feedline.batch.buffers import Buffers
from feedline.batch.lazy import ByteRanges
from feedline.core.errors import DataError, RowError
from feedline.io.codecs import DecodeOptions, decode
from feedline.io.decoder import BatchDecoder, count_pixels, decode_png_samples

_METADATA = [
    (b"gAMA", bytes(4)),
    (b"pHYs", bytes(9)),
    (b"tEXt", b"Title\0A picture"),
    (b"zTXt", b"Comment\0\0" + zlib.compress(b"words " * 20)),
    (b"iCCP", b"Profile\0\0" + zlib.compress(bytes(200))),
    (b"iTXt", b'XML:com.adobe.xmp\0\0\0\0\0<a tiff:Orientation="1"/>'),
    (b"eXIf", b"MM\0*\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0\x01\0\0\0\0\0\0"),
]
_NAMES = b"IHDR PLTE IDAT IEND tRNS cHRM sRGB acTL fcTL fdAT tEXt zTXt iTXt eXIf prVt".split()
_MOST_PIXELS = 2**22  # the fuzzer has little memory


@functools.cache
def files():
    random = np.random.default_rng(0)
    masks = [written(random_mask(90, 131, random), GREY, 8, filters) for filters in (1, 4, [4, 2, 1])]
    return masks * 2 + [
        written(random_samples(37, 29, *kind, random), *kind, random.integers(5, size=37), **options)
        for kind in KINDS
        for options in ({"idat": 300}, {"level": 0}, {"before": _METADATA, "after": _METADATA[2:4]})
    ]


def damage_file(content, chance):
    chunks = chunks_of(content)
    name, data = chunks[place := chance.randrange(len(chunks))]
    match chance.randrange(8):
        case 0:
            return damage.to_bytes(content, chance)
        case 1:
            chunks[0] = b"IHDR", damage.to_bytes(chunks[0][1], chance, keep_length=True)
        case 2:
            chunks.insert(
                chance.randrange(len(chunks)), chunks.pop(place) if chance.random() < 0.5 else (name, data)
            )
        case 3:
            chunks.insert(
                place, (chance.choice(_NAMES), chance.randbytes(chance.choice([0, 1, 2, 6, 9, 32])))
            )
        case 4:
            rows = zlib.decompress(b"".join(data for name, data in chunks if name == b"IDAT"))
            first = [name for name, _ in chunks].index(b"IDAT")
            chunks[first:-1] = [(b"IDAT", zlib.compress(damage.to_bytes(rows, chance)))]
        case _:
            chunks[place] = name, damage.to_bytes(data, chance)
    return joined(chunks)


def read_file(content):
    """The whole picture has the stock route's outcome, and no window strays out of bounds."""
    with guard_pages(before=len(content) % 2):
        if count_pixels(ByteRanges.from_bytes([content]))[0] > _MOST_PIXELS:
            return "too large"
        decode_png_samples(ByteRanges.from_bytes([content]), Buffers())
        try:
            expected = decode(content, DecodeOptions())
        except DataError as error:
            expected = str(error)
        if isinstance(expected, str):
            assert outcome(content) == expected
            _decode_top(content)
            return "refused"
        (picture,), (route,) = by_feedline([content])
        assert_same(picture, expected)
        windows = windows_in(*picture.shape[:2], np.random.default_rng(len(content)))
        crops = [picture[top : top + height, left : left + width] for top, left, height, width in windows]
        assert_same(by_feedline([content] * len(windows), None, windows)[0], crops)
    return route


def _decode_top(content):
    """The damage may lie below it."""
    try:
        BatchDecoder(ByteRanges.from_bytes([content]), DecodeOptions()).decode(
            range(1), np.array([(0, 0, 1, 1)]), Buffers()
        )
    except RowError:
        return
