"""Finding the file of each image that the annotations list."""

import operator
import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import starmap, takewhile

import numpy as np

from feedline.core.errors import DataError, listing
from feedline.core.spec import Array


def located(listed: Sequence[str], present: Sequence[str]) -> Array:
    """The place in `present` of each name, or -1.

    Tools write paths into their own stores, so a name that is not there goes to the file whose path ends most like
    it. That never gives a file to two different names. If others of its folder are there, it is only missing.
    """
    places = {name.replace(os.sep, "/"): place for place, name in enumerate(present)}
    names = [name.replace("\\", "/") for name in listed]
    right = {name.rpartition("/")[0] for name in names if name in places}
    lost = [
        name for name in dict.fromkeys(names) if name not in places and name.rpartition("/")[0] not in right
    ]
    taken = {places[name] for name in names if name in places}
    namesakes = defaultdict(list)
    for name, place in places.items() if lost else ():
        if place not in taken:
            namesakes[name.rpartition("/")[2]].append(name)
    claims: dict[str, tuple[str, int]] = {}
    for name in lost:
        if candidates := namesakes.get(name.rpartition("/")[2]):
            claims[name] = _likest(name, candidates)
    best: dict[str, int] = {}
    for file, likeness in claims.values():
        best[file] = max(best.get(file, 0), likeness)
    won = {name: file for name, (file, likeness) in claims.items() if likeness == best[file]}
    for file, count in Counter(won.values()).most_common(1):
        if count > 1:
            rivals = listing((name for name in won if won[name] == file), 3)
            raise DataError(f"{file!r} could be any of the images {rivals}. Mend their file_name")
    places |= {name: places[file] for name, file in won.items()}
    return np.array([places.get(name, -1) for name in names], np.int64)


def _likest(name: str, candidates: list[str]) -> tuple[str, int]:
    """The one that shares the most parts with the end of `name`, and how many."""
    backwards = (zip(name.split("/")[::-1], each.split("/")[::-1], strict=False) for each in candidates)
    shared = [len([*takewhile(bool, starmap(operator.eq, pairs))]) for pairs in backwards]
    most = max(shared)
    likest = [each for each, count in zip(candidates, shared, strict=True) if count == most]
    if len(likest) > 1:
        raise DataError(
            f"the image {name!r} could be any of {listing(likest, 3)}. Pass the folder that holds the right one"
        )
    return likest[0], most
