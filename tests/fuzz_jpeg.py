"""Damaged JPEGs and wrong index entries. `NUMBA_BOUNDSCHECK=1 python tests/fuzz_jpeg.py [rounds] [seed]`."""

import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import numba
import numpy as np
import pytest
from jpegs import SAMPLINGS, by_feedline, by_pillow, encoded, outcome, scene, windows_in

from feedline.formats.jpeg.index import SeekIndex
from feedline.kernels.checked import read_bits
from feedline.kernels.digest import digest


def damaged(content, random):
    content, scan = bytearray(content), content.index(b"\xff\xda") + 14
    for _ in range(random.integers(1, 4)):
        at = random.integers(len(content) if random.integers(2) else min(scan, len(content)))
        match random.integers(8):
            case 0:
                del content[at + 1 : at + random.integers(2, 300)]
            case 1:
                content[at:at] = random.bytes(random.integers(1, 20))
            case 2:
                content[at : at + 2] = 0xFF, random.choice([0, 0xC4, 0xD0, 0xD3, 0xD9, 0xDA, 0xFF])
            case 3:
                content[at] = random.choice([0, 1, 15, 16, 0x21, 0xF0, 0xFF])
            case _:
                content[at] ^= 1 << int(random.integers(8))
    return bytes(content)


def fuzz_files(originals, rounds, random):
    """The index changes no outcome, and what our kernels accept is what Pillow gives."""
    index, seen = SeekIndex(), Counter()
    for number in range(rounds):
        content = damaged(originals[number % len(originals)], random)
        plain = outcome(content)
        assert plain == outcome(content, index) == outcome(content, index), number
        if isinstance(plain, str):
            seen["refused"] += 1
            continue
        (picture,), counts = by_feedline([content])
        seen.update(counts)
        if "in full" in counts:
            assert np.array_equal(picture, by_pillow(content)), number
            windows = windows_in(*picture.shape[:2], random)
            by_feedline([content] * len(windows), index, windows)
    return seen["refused"], seen["stock decoder"], seen["in full"]


@numba.njit
def checksum(points, key):
    return digest(points, key)


def fuzz_entries(originals, rounds, random):
    """Wrong points under a right checksum may give wrong pixels, but stay in bounds."""
    followed = 0
    for number in range(rounds):
        content = originals[number % len(originals)]
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            by_feedline([content], SeekIndex(folder))
            path = Path(folder, "jpeg-seek-v1.entries")
            entry, key = np.fromfile(path, np.int64), np.fromfile(path.with_suffix(".keys"), np.int64)[0]
            wrong = random.integers(1, len(entry), 3)
            entry[wrong] = random.integers(2**35, size=3) << 28 | random.integers(
                random.choice([9, 99]) * len(content), size=3
            )
            entry[0] = checksum(entry[1:].view(np.uint8), key)
            entry.tofile(path)
            followed += "indexed" not in by_feedline([content], SeekIndex(folder))[1]
    return followed


def main(rounds=1500, seed=0):
    with pytest.raises(IndexError):  # or the checks are off
        numba.njit(lambda array: read_bits(array, 8))(np.zeros(8, np.uint8))
    warnings.simplefilter("ignore")  # Pillow's, about damaged metadata
    random = np.random.default_rng(seed)
    originals = [
        encoded(scene(67, 150, number), sampling, orientation=number + 2, quality=95, **options)
        for number, sampling in enumerate(SAMPLINGS)
        for options in ({}, {"optimize": True}, {"restart_marker_blocks": 5})
    ]
    print(*fuzz_files(originals, rounds, random), fuzz_entries(originals, rounds // 10, random))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
