"""Damaged JPEGs, damaged seek indexes, and wrong entry points."""

import functools

import numba
import numpy as np
from fuzzing import damage
from support import assert_same
from support.jpegs import SAMPLINGS, by_feedline, by_pillow, encoded, outcome, scene, windows_in

from feedline.io.seek_index import SeekIndex
from feedline.kernels.hashing import xxh64

_KEYS, _ENTRIES = "index/jpeg-seek-v1.keys", "index/jpeg-seek-v1.entries"


@functools.cache
def files():
    return [
        encoded(scene(67, 150, number), sampling, orientation=number + 2, quality=95, **options)
        for number, sampling in enumerate(SAMPLINGS)
        for options in ({}, {"optimize": True}, {"restart_marker_blocks": 5})
    ]


@functools.cache
def all_files():
    progressive = [encoded(scene(35, 70), sampling, quality=90, progressive=True) for sampling in SAMPLINGS]
    return files() + 2 * progressive


def damage_file(content, chance):
    places = chance.choice([range(content.index(b"\xff\xda") + 14), range(len(content))])
    if chance.random() < 0.85:
        return damage.to_bytes(content, chance, places, keep_length=chance.random() < 0.7)
    at, marker = chance.choice(places), chance.choice(b"\0\xc4\xd0\xd3\xd9\xda\xff")
    return content[:at] + bytes([0xFF, marker]) + content[at + 2 :]


def read_file(content):
    """The index changes no outcome, and what our kernels accept is what Pillow gives."""
    index, plain = SeekIndex(), outcome(content)
    assert plain == outcome(content, index) == outcome(content, index)
    if isinstance(plain, str):
        return "refused"
    (picture,), (route,) = by_feedline([content])
    if route == "in full":
        assert_same(picture, by_pillow(content))
        windows = windows_in(*picture.shape[:2], np.random.default_rng(len(content)))
        crops = [picture[top : top + height, left : left + width] for top, left, height, width in windows]
        assert_same(by_feedline([content] * len(windows), index, windows)[0], crops)
    return route


def indexes():
    """Each file, with a folder that indexes it alone."""
    samples = []
    for number, content in enumerate(files()):
        by_feedline([content], SeekIndex(str(number)))
        made = damage.files_in(str(number))
        samples.append(
            (content, {name: made[name.replace("index", str(number))] for name in (_KEYS, _ENTRIES)})
        )
    return samples


def damage_index(sample, chance):
    return sample[0], damage.to_one_file(sample[1], chance)


def read_index(sample):
    content, index = sample
    damage.write(index)
    (picture,), (route,) = by_feedline([content], SeekIndex("index"))
    assert_same(picture, by_pillow(content))
    assert by_feedline([content], SeekIndex("index"))[1] == {"sought": 1}
    return route


@numba.njit
def _checksum(points, key):
    return xxh64(points, key)


def forge_points(sample, chance):
    content, index = sample
    entry, key = np.frombuffer(index[_ENTRIES], np.int64).copy(), np.frombuffer(index[_KEYS], np.int64)[0]
    for point in chance.choices(range(1, len(entry)), k=3):
        position = chance.randrange(chance.choice([8 * len(content), 9 * len(content), 2**28]))
        entry[point] = chance.getrandbits(35) << 28 | position
    entry[0] = _checksum(entry[1:].view(np.uint8), key)
    return content, index | {_ENTRIES: entry.tobytes()}


def follow_points(sample):
    """Wrong points under a right checksum may give wrong pixels, but stay in bounds."""
    content, index = sample
    damage.write(index)
    (route,) = by_feedline([content], SeekIndex("index"))[1]
    assert route != "indexed"  # or they were not followed
    return route
