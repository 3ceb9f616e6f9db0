"""Guessing, from names, which of a tree's images are masks or other targets of the rest."""

import os
import re
from collections import defaultdict
from contextlib import suppress
from typing import NamedTuple

from feedline.core.errors import DataError
from feedline.sources.folders.pairing import make_file_list, pair_files
from feedline.sources.matching import drop_extension
from feedline.sources.names import parse_name
from feedline.sources.splits import SplitView
from feedline.sources.tree import Folder

_FOLDERS_TRIED, _NAMES_TRIED = 32, 200
_START_AND_ENDING = re.compile(r"(?s)(.*?)((?:[-_. ][A-Za-z]+)?\.\w+)")
"""An ending is a name's last word, if it has several, and its extension."""


class Pairing(NamedTuple):
    """Images and their supposed targets. Each is a folder or a glob, as the user would spell it."""

    images: str
    targets: str
    folder: Folder
    """The folder of the targets."""
    ambiguity: str | None = None
    """What else the targets could be."""


def find_pairings(view: SplitView) -> list[Pairing]:
    """Find targets in a folder beside the images, or else in a folder for each sample, or else by their ending."""
    root = view.find_image_root()
    return _pair_by_folder(view, root) or _pair_within_samples(view, root) or _pair_by_ending(view, root)


def _pair_by_folder(view: SplitView, root: Folder) -> list[Pairing]:
    ancestors = [folder for folder in view.folders if folder.contains(root.path)]
    siblings = [
        child for folder in ancestors for child in view.list_subfolders(folder) if child not in ancestors
    ]
    named = {
        _enter_wrappers(view, folder): folder for folder in siblings if parse_name(folder.name).is_target
    }
    # With `val_images` beside `images` and `masks`, those masks are the training split's.
    is_training_unnamed = view.split != "train" and view.has_split_folder and "train" not in view.splits
    if is_training_unnamed or any(map(view.get_split, named)):
        named = {targets: outer for targets, outer in named.items() if view.get_split(targets)}
    return [
        pairing
        for targets, outer in named.items()
        if _has_images(view, targets) and (pairing := _pair_folders(view, ancestors, targets, outer))
    ]


def _has_images(view: SplitView, folder: Folder) -> bool:
    return any(inner.image_count for inner in view.walk(folder))


def _enter_wrappers(view: SplitView, folder: Folder) -> Folder:
    """Descend through lone subfolders that name no subject, such as this split's."""
    nonempty = [child for child in view.list_subfolders(folder) if _has_images(view, child)]
    if len(nonempty) == 1 and not folder.image_count:
        is_split = view.get_split(nonempty[0]) != view.get_split(folder)
        if is_split or parse_name(nonempty[0].name).is_generic:
            return _enter_wrappers(view, nonempty[0])
    return folder


def _pair_folders(view: SplitView, ancestors: list[Folder], targets: Folder, outer: Folder) -> Pairing | None:
    """Pair the images with a folder of supposed targets, unless that looks like a class.

    Plain names such as `images` and `masks` are enough. Under any others, the files must pair up.

    Args:
        view: The split.
        ancestors: The folders from the top down to the images.
        targets: The folder of the supposed targets.
        outer: The folder that is named for targets, which is `targets` or lies above it.
    """
    outer_name = parse_name(outer.name)
    image_branch = [folder for folder in ancestors if not folder.contains(targets.path)]
    names = {folder: parse_name(folder.name) for folder in image_branch}
    image_like = [
        folder for folder, name in names.items() if name.role == "images" or name.is_generic or name.split
    ]
    images = (image_like or ancestors)[-1]
    are_loose = not image_branch and ancestors[-1].image_count > 0
    if not image_branch and not are_loose:
        return _pair_with_two_inputs(view, ancestors[-1], targets) if outer_name.is_generic else None
    is_plain = outer_name.is_generic and (are_loose or any(names[folder].is_generic for folder in image_like))
    if not is_plain:
        if outer_name.role == "masks":
            are_photos = any(name.lower().endswith(("jpg", "jpeg")) for name in targets.images[:1])
            is_class = not image_like and are_photos
        else:  # `clear` and `rainy` are a pair, unless `fog` and `snow` lie beside them
            siblings = view.list_nonempty(ancestors[-len(image_branch) - 1])
            is_class = not image_like or any(
                not parse_name(sibling.name).role and sibling not in image_branch for sibling in siblings
            )
        if is_class or not image_branch or names[image_branch[0]].is_target or not _can_pair(images, targets):
            return None
    ambiguity = None
    if not (image_like or are_loose) or outer_name.role != "masks":
        ambiguity = (
            f"The folder {targets.given} could hold masks, other images of the same scenes, or a class"
        )
    elif (
        view.is_beside_split(targets)
        and not view.get_split(targets)
        and (view.split != "train" or _have_disjoint_subfolders(images, targets))
    ):
        ambiguity = f"The folder {targets.given} could hold the masks of another split"
    return Pairing(images.given, targets.given, targets, ambiguity)


def _pair_with_two_inputs(view: SplitView, root: Folder, targets: Folder) -> Pairing | None:
    """Pair folders such as change detection's `A`, `B` and `label`, if all three hold the same names."""
    inputs = [folder for folder in view.list_nonempty(root) if not folder.contains(targets.path)]
    stems = {*map(drop_extension, targets.images)}
    are_alike = stems and all({*map(drop_extension, folder.images)} == stems for folder in inputs[:2])
    if len(inputs) != 2 or not are_alike:
        return None
    ambiguity = f"The folder {targets.given} could hold the masks of several images, or a class"
    return Pairing(inputs[0].given, targets.given, targets, ambiguity)


def _can_pair(images: Folder, targets: Folder) -> bool:
    """Whether most of the targets have an image."""
    with suppress(DataError, FileNotFoundError):
        pairs = pair_files(make_file_list("images", images.given), make_file_list("masks", targets.given))
        return len(pairs.images.names) > len(pairs.unpaired_targets.names)
    return False


def _have_disjoint_subfolders(images: Folder, targets: Folder) -> bool:
    """Whether both have subfolders and share none, like MVTec's `train/good` and `ground_truth/broken`."""
    image_names, target_names = images.listing.folders, targets.listing.folders
    return bool(image_names and target_names) and image_names.keys().isdisjoint(target_names)


def _pair_within_samples(view: SplitView, root: Folder) -> list[Pairing]:
    """Pair the files where each sample or class has a folder, with `images` and `masks` in it."""
    if len(samples := view.list_nonempty(root)) < 2:
        return []
    by_role = {parse_name(folder.name).role: folder.name for folder in view.list_nonempty(samples[0])}
    images, targets = by_role.get("images"), by_role.get("masks") or by_role.get("targets")
    if not (images and targets and images in samples[1].listing.folders):
        return []
    ambiguity = f"The folders in {root.given} could be samples, classes or splits"
    every_sample = os.path.join(root.given, "*")
    return [Pairing(os.path.join(every_sample, images), os.path.join(every_sample, targets), root, ambiguity)]


def _pair_by_ending(view: SplitView, root: Folder) -> list[Pairing]:
    """Pair `7.jpg` with `7_mask.png`, `7_HR.png` or `7.png` in the same folder, but not with `7_flipped.jpg`."""
    for folder in [folder for folder in view.image_folders if root.contains(folder.path)][:_FOLDERS_TRIED]:
        names, by_start = folder.images[:_NAMES_TRIED], defaultdict(list)
        for match in filter(None, map(_START_AND_ENDING.fullmatch, names)):
            by_start[match[1]].append(match[2])
        endings = [ending for group in by_start.values() if len(group) > 1 for ending in group]
        distinct = sorted({*endings}, key=lambda ending: (ending.lower().endswith(".png"), ending))
        of_targets = [ending for ending in distinct if parse_name(drop_extension(ending)).is_target]
        if 2 * len(endings) > len(names) and (of_targets or not any(map(drop_extension, distinct))):
            ending = (of_targets or distinct)[-1]
            is_mask = len(of_targets) == 1 and parse_name(drop_extension(ending)).role == "masks"
            ambiguity = (
                None if is_mask else f"The files that end in {ending!r} could be masks, targets or rows"
            )
            return [Pairing(root.given, os.path.join(root.given, "**", f"*{ending}"), root, ambiguity)]
    return []
