"""From a file's categories to labels, and to the keypoints that a mirror swaps."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from feedline.core.errors import DataError, listing
from feedline.dataset.class_names import NO_CATEGORY
from feedline.formats.coco.document import Category
from feedline.targets.mirroring import find_twins

MOST_ID = 100_000
_BACKGROUND, _UNUSED = "background", "N/A"


class Numbering(NamedTuple):
    names: list[str]
    ids: list[int]
    """Both are by label."""
    labels: dict[int | None, int]
    """By category id. One that `classes` omits is not here."""


def numbering(
    categories: Sequence[Category],
    used: Collection[int | None],
    classes: Sequence[str] | None,
    background: bool,
) -> Numbering:
    """`used` are the ids that annotations have."""
    named: dict[int, str] = {}
    for each in sorted(_without_dummy(categories, used), key=lambda each: each.id):
        if named.setdefault(each.id, str(each.name)) != str(each.name):
            raise DataError(f"the category id {each.id} is both {named[each.id]!r} and {each.name!r}")
    if classes == "ids":
        return _by_id(named, used, background)
    names = [*(named.values() if classes is None else classes)]
    labels = dict(zip(named, range(len(named)), strict=True)) if classes is None else _by_name(named, names)
    # labelme's classes begin with one, as do those of a dataset that was opened with background=True.
    has_background = (
        names and _is_background(names[0]) and all(labels.get(each) != 0 for each in used if each is not None)
    )
    if background and not has_background:
        names, labels = [_BACKGROUND, *names], {each: label + 1 for each, label in labels.items()}
    ids = {label: each for each, label in reversed(labels.items())}
    return Numbering(
        names, [ids.get(label, NO_CATEGORY) for label in range(len(names))], dict(labels.items())
    )


def _without_dummy(categories: Sequence[Category], used: Collection[int | None]) -> Sequence[Category]:
    """Roboflow's first category is only the others' parent. A real class may have its name."""
    if len(categories) < 2:
        return categories
    first, *others = sorted(categories, key=lambda each: each.id)
    is_parent = all(each.supercategory == first.name for each in others)
    return others if first.supercategory == "none" and is_parent and first.id not in used else categories


def _is_background(name: str) -> bool:
    return name.strip("_").lower() == _BACKGROUND


def _by_id(named: dict[int, str], used: Collection[int | None], background: bool) -> Numbering:
    if wild := [each for each in named if not 0 <= each <= MOST_ID]:
        raise DataError(
            f'classes="ids" needs category ids from 0 to {MOST_ID:,}, not {wild[0]}. Leave it out'
        )
    if background and 0 in named and (0 in used or not _is_background(named[0])):
        raise DataError(
            f'background=True reserves label 0, which classes="ids" gives to {named[0]!r}. Leave one of them out'
        )
    labels = range(max(named, default=0) + 1)
    names = [named.get(label, _BACKGROUND if background and not label else _UNUSED) for label in labels]
    ids = [label if label in named else NO_CATEGORY for label in labels]
    return Numbering(names, ids, {each: each for each in named})


def _by_name(named: dict[int, str], names: list[str]) -> dict[int, int]:
    known = set(named.values())
    if twice := [name for name, count in Counter(names).items() if count > 1 and name in known]:
        raise ValueError(f"classes must name each class once, but it repeats {listing(twice)}")
    if known and known.isdisjoint(names):
        raise DataError(f"classes has {listing(names, 5)}, but its categories are {listing(named.values())}")
    label_of = {name: label for label, name in enumerate(names)}
    return {each: label_of[name] for each, name in named.items() if name in label_of}


def flip_pairs_of(categories: Sequence[Category]) -> list[tuple[int, int]] | None:
    """None unless the names tell: some have a side, each of those has its twin, and the categories agree."""
    found = {_twins(each.keypoints) for each in categories if each.keypoints}
    return [*pairs] if len(found) == 1 and (pairs := found.pop()) else None


def _twins(names: Sequence[str | int]) -> tuple[tuple[int, int], ...] | None:
    twins = find_twins(names)
    if len({*names}) < len(names) or -1 in twins:
        return None
    return tuple((number, twin) for number, twin in enumerate(twins) if number < twin)
