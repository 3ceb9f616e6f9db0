"""Which images of a tree are the masks or targets of others."""

import os
import re
from collections import defaultdict
from contextlib import suppress
from typing import NamedTuple

from feedline.core.errors import DataError
from feedline.sources.folders.pairing import paired
from feedline.sources.folders.sides import side_of
from feedline.sources.matching import drop_extension
from feedline.sources.names import parse_name
from feedline.sources.splits import SplitView
from feedline.sources.tree import Folder

_FOLDERS_TRIED, _NAMES_TRIED = 32, 200
_ENDING = re.compile(r"(?s)(.*?)((?:[-_. ][A-Za-z]+)?\.\w+)")
"""A last word, if any, and the extension."""


class Pairing(NamedTuple):
    images: str
    partners: str
    """Both are a folder or a glob, as the user began the path."""
    folder: Folder
    """That of the partners."""
    doubt: str | None = None


def find_pairings(view: SplitView) -> list[Pairing]:
    """Partners lie in a folder beside the images, or in a folder for each sample, or have an ending of their own."""
    root = view.find_image_root()
    above = [folder for folder in view.folders if folder.holds(root.path)]
    beside = [child for folder in above for child in view.subfolders(folder) if child not in above]
    named = {_enter(view, each): each for each in beside if parse_name(each.name).is_target}
    # With `val_images` beside `images` and `masks`, those masks are the training split's.
    has_others = view.split != "train" and view.has_own_images and "train" not in view.splits
    if has_others or any(map(view.split_of, named)):
        named = {inner: outer for inner, outer in named.items() if view.split_of(inner)}
    filled = [pair for pair in named.items() if any(folder.image_count for folder in view.walk(pair[0]))]
    pairings = filter(None, (_pair_folders(view, above, *pair) for pair in filled))
    return [*pairings] or _pair_within_samples(view, root) or _pair_by_ending(view, root)


def _enter(view: SplitView, folder: Folder) -> Folder:
    """Through lone folders that name no subject, such as this split's."""
    filled = [
        child for child in view.subfolders(folder) if any(each.image_count for each in view.walk(child))
    ]
    if len(filled) == 1 and not folder.image_count:
        is_split = view.split_of(filled[0]) != view.split_of(folder)
        if is_split or parse_name(filled[0].name).is_generic:
            return _enter(view, filled[0])
    return folder


def _pair_folders(view: SplitView, above: list[Folder], partners: Folder, outer: Folder) -> Pairing | None:
    """Plain names such as `images` and `masks` are enough. Others could be classes, so their files must pair up.

    Args:
        view: The split.
        above: The folders from the top to the images.
        partners: The folder of the supposed masks.
        outer: The one that is named for them, which is that or lies above it.
    """
    way = [folder for folder in above if not folder.holds(partners.path)]
    names = {folder: parse_name(folder.name) for folder in way}
    named = [each for each, name in names.items() if name.role == "images" or name.is_generic or name.split]
    images, are_loose = (named or above)[-1], not way and above[-1].image_count > 0
    is_plain = parse_name(outer.name).is_generic and (
        are_loose or any(names[each].is_generic for each in named)
    )
    if not way and not are_loose:
        return _pair_with_all(view, above[-1], partners) if parse_name(outer.name).is_generic else None
    if not is_plain:
        are_photos = any(name.lower().endswith(("jpg", "jpeg")) for name in partners.images[:1])
        if parse_name(outer.name).role == "masks":
            is_class = not named and are_photos
        else:  # `clear` and `rainy` are a pair, unless `fog` and `snow` lie beside them
            siblings = view.list_filled(above[-len(way) - 1])
            is_class = not named or any(
                not parse_name(each.name).role and each not in way for each in siblings
            )
        if is_class or not way or names[way[0]].is_target or not _pair_up(images, partners):
            return None
    doubt = None
    if not (named or are_loose) or parse_name(outer.name).role != "masks":
        doubt = f"The folder {partners.given} could hold masks, other images of the same scenes, or a class"
    elif (
        view.is_aside(partners)
        and not view.split_of(partners)
        and (view.split != "train" or _are_sorted_apart(images, partners))
    ):
        doubt = f"The folder {partners.given} could hold the masks of another split"
    return Pairing(images.given, partners.given, partners, doubt)


def _pair_with_all(view: SplitView, root: Folder, partners: Folder) -> Pairing | None:
    """`A`, `B` and `label`, as for change detection, where all three hold the same names."""
    others = [folder for folder in view.list_filled(root) if not folder.holds(partners.path)]
    names = [{*map(drop_extension, folder.images)} for folder in (partners, *others[:_FOLDERS_TRIED])]
    if len(others) != 2 or not names[0] or any(each != names[0] for each in names):
        return None
    doubt = f"The folder {partners.given} could hold the masks of several images, or a class"
    return Pairing(others[0].given, partners.given, partners, doubt)


def _pair_up(images: Folder, partners: Folder) -> bool:
    with suppress(DataError, FileNotFoundError):
        pairs = paired(side_of("images", images), side_of("masks", partners))
        return len(pairs.images.names) > len(pairs.lone_partners.names)
    return False


def _are_sorted_apart(images: Folder, partners: Folder) -> bool:
    """As MVTec's `train/good` and `ground_truth/broken` are."""
    ours, theirs = images.listing.folders, partners.listing.folders
    return bool(ours and theirs) and ours.keys().isdisjoint(theirs)


def _pair_within_samples(view: SplitView, root: Folder) -> list[Pairing]:
    """A folder for each sample or class, with `images` and `masks` in each."""
    if len(filled := view.list_filled(root)) > 1:
        inner = {parse_name(each.name).role: each.name for each in view.list_filled(filled[0])}
        names = inner.get("images"), inner.get("masks") or inner.get("targets")
        if names[0] and names[1] and names[0] in filled[1].listing.folders:
            images, partners = (os.path.join(root.given, "*", str(name)) for name in names)
            return [
                Pairing(
                    images, partners, root, f"The folders in {root.given} could be samples, classes or splits"
                )
            ]
    return []


def _pair_by_ending(view: SplitView, root: Folder) -> list[Pairing]:
    """`7.jpg` beside `7_mask.png`, `7_HR.png` or `7.png`. Beside `7_flipped.jpg`, both are rows."""
    for folder in [each for each in view.image_folders if root.holds(each.path)][:_FOLDERS_TRIED]:
        names, by_start = folder.images[:_NAMES_TRIED], defaultdict(list)
        for match in filter(None, map(_ENDING.fullmatch, names)):
            by_start[match[1]].append(match[2])
        endings = [ending for group in by_start.values() if len(group) > 1 for ending in group]
        kinds = sorted({*endings}, key=lambda ending: (ending.lower().endswith(".png"), ending))
        targets = [kind for kind in kinds if parse_name(drop_extension(kind)).is_target]
        if 2 * len(endings) > len(names) and (targets or not any(map(drop_extension, kinds))):
            ending = (targets or kinds)[-1]
            is_mask = len(targets) == 1 and parse_name(drop_extension(ending)).role == "masks"
            doubt = None if is_mask else f"The files that end in {ending!r} could be masks, targets or rows"
            return [Pairing(root.given, os.path.join(root.given, "**", f"*{ending}"), root, doubt)]
    return []
