"""Which folders hold which split, which folders are only wrappers, and how splits share their classes."""

import functools
import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from feedline.core.errors import DataError, format_list
from feedline.sources.names import ILLUSTRATION_FOLDERS, LAYOUT_FOLDERS, SPLITS, parse_name
from feedline.sources.paths import PathLike, make_absolute
from feedline.sources.tree import MAX_DEPTH, Folder

MAX_STRAY_IMAGES = 5
"""Up to this many images beside a dataset, such as a cover, are illustrations and not rows."""

_MAX_LEVELS_ABOVE = 4
"""How many of the last parts of a path may name its split."""
_SIBLINGS_TRIED = 4


class SplitView:
    """A tree as one split sees it: without the folders of other splits, at whatever level they lie.

    So `train/images`, `images/train`, `train_images`, `train/train` and `cat/train` need no rule in any format.
    Images in no split's folder are the training split's, unless they lie beside its own, as `seg_pred` does
    beside `seg_train`. With the split None, the view shows everything.
    """

    def __init__(self, top: Folder, split: str | None) -> None:
        self.top, self.split = top, split
        self._folder_splits: dict[Folder, str | None] = {top: None}
        self._subfolders: dict[Folder, list[Folder]] = {}
        self._beside_split: set[Folder] = set()

    def list_subfolders(self, folder: Folder) -> list[Folder]:
        """List the subfolders that are not another split's."""
        if folder not in self._subfolders:
            inherited = self._folder_splits[folder]
            named = {} if inherited else _find_split_folders(folder)
            self._folder_splits |= {child: named.get(child, inherited) for child in folder.folders}
            children = [
                child
                for child in folder.folders
                if not self.split or self.get_split(child) in (None, self.split)
            ]
            split_folders = [child for child in named if named[child] == self.split]
            # `train_masks` sets no images aside. Where all are named alike, as `seg_train` is, none holds masks.
            if split_folders and any(not _is_target(child) and child.has_images() for child in children):
                split_folders = [child for child in split_folders if not _is_target(child)]
            if folder in self._beside_split:
                self._beside_split.update(children)
            elif any(map(Folder.has_images, split_folders)):
                self._beside_split.update(child for child in children if not self.get_split(child))
            self._subfolders[folder] = children
        return self._subfolders[folder]

    def list_nonempty(self, folder: Folder) -> list[Folder]:
        """List the subfolders that hold some of the split's images, at any depth."""
        return [
            child
            for child in self.list_subfolders(folder)
            if any(inner.image_count and self.is_counted(inner) for inner in self.walk(child))
        ]

    def walk(self, folder: Folder) -> Iterator[Folder]:
        return folder.walk(self.list_subfolders)

    def get_split(self, folder: Folder) -> str | None:
        """Return the split that a folder, or one above it, is named for."""
        return self._folder_splits[folder]

    def is_beside_split(self, folder: Folder) -> bool:
        """Whether a folder lies beside this split's own, and so holds shared targets or some further split."""
        return folder in self._beside_split

    def is_counted(self, folder: Folder) -> bool:
        """Whether the images directly in a folder may be the split's."""
        is_training = self.split in ("val", "test") and self.has_split_folder and not self.get_split(folder)
        return folder not in self._beside_split and not is_training

    def mixes_splits(self, root: Folder) -> bool:
        """Whether there are images below `root` that are not the split's."""
        return any(
            (folder.image_count and not self.is_counted(folder))
            or any(child.has_images() for child in {*folder.folders} - {*self.list_subfolders(folder)})
            for folder in self.walk(root)
        )

    @functools.cached_property
    def folders(self) -> list[Folder]:
        """Every folder in the view, with the top first."""
        return [*self.walk(self.top)]

    @functools.cached_property
    def splits(self) -> tuple[str, ...]:
        """The splits that have a folder."""
        present = {self.get_split(child) for folder in self.folders for child in folder.folders}
        return tuple(split for split in SPLITS if split in present)

    @functools.cached_property
    def has_split_folder(self) -> bool:
        """Whether some images lie in or below a folder that is named for the split."""
        return any(folder.image_count and self.get_split(folder) for folder in self.folders)

    @functools.cached_property
    def image_folders(self) -> list[Folder]:
        """The folders that directly hold the split's images."""
        return [folder for folder in self.folders if folder.image_count and self.is_counted(folder)]

    @property
    def image_count(self) -> int:
        return sum(folder.image_count for folder in self.image_folders)

    @property
    def has_rows(self) -> bool:
        """Whether the split's images are more than a cover or the figures of a README."""
        return self.image_count > MAX_STRAY_IMAGES or any(
            folder is not self.top and not ILLUSTRATION_FOLDERS.fullmatch(folder.name)
            for folder in self.image_folders
        )

    def find_image_root(self, start: Folder | None = None, *, named_like: str = "") -> Folder:
        """Find the deepest folder that holds an annotated dataset's images, such as `images/val` or `JPEGImages`.

        Args:
            start: Where to look. By default the top.
            named_like: The annotation file's name, which settles a choice of folders, as `instances_b` does for `b`.
        """
        folder = start or self.top
        for _ in range(2 * MAX_DEPTH):
            nonempty = self.list_nonempty(folder)
            options = [child for child in nonempty if not _is_target(child)]
            if len(nonempty) == 1 and not folder.image_count:
                options = nonempty  # a wrapper may have any name, such as `lung_segmentation`
            chosen = (
                [child for child in options if f"_{named_like}".lower().endswith(f"_{child.name}".lower())]
                or [child for child in options if _is_named_images(child)]
                or (options if folder.image_count <= self._get_max_strays(folder) else [])
            )
            if len(chosen) > 1 and len(nonempty) > len(options):
                chosen = [child for child in chosen if parse_name(child.name).role == "images"]
            if len(chosen) != 1:
                break
            folder = chosen[0]
        return folder

    def find_class_root(self, classes: Collection[str] = (), *, enters_last: bool = True) -> Folder:
        """Find the folder whose subfolders are the classes, below any wrappers that unzipping has left.

        Args:
            classes: Names that are never wrappers.
            enters_last: Whether a lone folder of images that is named like `images` is a wrapper, not the one class.
        """
        root = folder = self.top
        for _ in range(2 * MAX_DEPTH):
            # A class whose images are all in other splits still shows where the classes are.
            class_like = (
                child
                for child in self.list_subfolders(folder)
                if not (self.is_beside_split(child) or parse_name(child.name).is_generic)
            )
            nonempty = [*{*self.list_nonempty(folder), *filter(Folder.has_images, class_like)}]
            loose_count = folder.image_count if self.is_counted(folder) else 0
            if len(nonempty) > 1 and (not loose_count or folder is self.top):
                return folder
            has_loose_rows = loose_count > self._get_max_strays(folder)
            if len(nonempty) != 1 or nonempty[0].name in classes or has_loose_rows:
                break
            parent, folder = folder, nonempty[0]
            name, split = parse_name(folder.name), self.get_split(folder)
            is_generic = parent is root and name.is_generic and (not split or name.split in (None, split))
            is_wrapper = (
                is_generic or split != self.get_split(parent) or (split and folder.name == parent.name)
            )
            if is_wrapper and (not folder.image_count or (enters_last and loose_count < folder.image_count)):
                root = folder
        return root

    def list_classes(self, root: Folder) -> list[str]:
        """Name the class folders. An empty one counts, so that it shifts no label, unless it is like `labels`."""
        nonempty = {folder.name for folder in self.list_nonempty(root)}
        names = (folder.name for folder in self.list_subfolders(root) if not self.is_beside_split(folder))
        return [
            name for name in names if name in nonempty or (nonempty and not LAYOUT_FOLDERS.fullmatch(name))
        ]

    def _get_max_strays(self, folder: Folder) -> int:
        return MAX_STRAY_IMAGES if folder is self.top else 0


def list_wrappers(top: Folder) -> Iterator[Folder]:
    """Yield the top, the only folder in it, the only folder in that, and so on."""
    for _ in range(MAX_DEPTH + 1):
        yield top
        if len(top.folders) != 1 or top.image_count > MAX_STRAY_IMAGES:
            return
        top = top.folders[0]


def find_only_split(top: Folder, advice: str) -> str | None:
    """Return the one split that all images below `top` belong to, or None if no folder is named for a split.

    Images of several splits are an error, which ends with `advice`.
    """
    whole = SplitView(top, None)
    if not whole.splits:
        return None
    for split in dict.fromkeys((*whole.splits, "train")):
        if SplitView(top, split).image_count == whole.image_count:
            return split
    named = (folder for folder in whole.folders if whole.get_split(folder) and parse_name(folder.name).split)
    paths = format_list((os.path.relpath(folder.path, top.path) for folder in named), 4)
    raise DataError(f"{top.path} holds the splits {paths}, whose rows must not mix. {advice}")


def find_training_path(held_out: PathLike) -> Path | None:
    """Find the training split's counterpart of a held-out split's path, such as `train.csv` for `val.csv`."""
    parts = Path(os.path.abspath(make_absolute(held_out))).parts
    for level in reversed(range(max(len(parts) - _MAX_LEVELS_ABOVE, 1), len(parts))):
        if training := _find_training_sibling(Path(*parts[:level]), parts[level]):
            for part in parts[level + 1 :]:
                inner = _find_training_sibling(training, part) or training / part
                if not (inner.exists() or Folder.from_path(inner)):
                    return None if os.path.isfile(make_absolute(held_out)) else training
                training = inner
            return training
    return None


def find_training_folder(held_out: Folder) -> Folder | None:
    """Find the training split's counterpart of a held-out split's folder."""
    return Folder.from_path(path) if (path := find_training_path(held_out.path)) else None


def list_training_classes(held_out: Folder) -> list[str]:
    """List the class folders of the training split that lies beside a held-out one."""
    if not (top := find_training_folder(held_out)):
        return []
    view = SplitView(top, None)
    return view.list_classes(view.find_class_root())


def share_classes(classes: Sequence[str], training: Sequence[str] | None) -> Sequence[str]:
    """Return the training split's classes, followed by any of a held-out split's `classes` that it lacks.

    Splits with several classes and none in common, as in few-shot learning, each keep their own.
    """
    known = set(training or ())
    if not training or (len(classes) > 1 and known.isdisjoint(classes)):
        return classes
    return [*training, *(name for name in classes if name not in known)]


def _is_target(folder: Folder) -> bool:
    return parse_name(folder.name).is_target


def _is_named_images(folder: Folder) -> bool:
    name = parse_name(folder.name)
    return name.is_generic and name.role == "images"


def _find_split_folders(folder: Folder) -> dict[Folder, str]:
    """Return the split of each subfolder that holds one. A `train` among `bus` and `car` is a class."""
    names = {child: name for child in folder.folders if (name := parse_name(child.name)).split}
    usual = {name.split for name in names.values() if not name.is_rare}
    if not usual:
        return {}
    names = {child: name for child, name in names.items() if not (name.is_rare and name.split in usual)}
    splits_by_rest = defaultdict(set)
    for name in names.values():
        splits_by_rest[name.rest].add(name.split)
    bare_splits = splits_by_rest[""]
    chosen = {}
    for child, name in names.items():
        # `seg_train` is a split only beside the likes of `seg_test`.
        is_in_series = len(splits_by_rest[name.rest]) > 1 and (
            name.is_generic or name.is_target or name.split not in bare_splits
        )
        if is_in_series or (name.is_generic and not name.is_rare):
            chosen[child] = name
    if len({name.split for name in chosen.values()}) == 1:
        are_numbered = len(chosen) > 1 and all(name.rest.isdecimal() for name in chosen.values())
        siblings = [
            child
            for child in folder.folders
            if child not in chosen and not parse_name(child.name).is_generic and not _is_target(child)
        ]
        is_class = any(map(Folder.has_images, siblings)) and not any(
            _holds_classes(child, siblings) for child in chosen
        )
        is_wrapper = len(chosen) == 1 and any(map(_holds_splits, chosen))
        wrapped = (inner for sibling in siblings[:_SIBLINGS_TRIED] for inner in list_wrappers(sibling))
        if are_numbered or is_wrapper or (is_class and not any(map(_holds_splits, wrapped))):
            return {}
    return {child: name.split for child, name in chosen.items() if name.split}


def _holds_splits(folder: Folder) -> bool:
    return len({*_find_split_folders(folder).values()}) > 1


def _holds_classes(folder: Folder, siblings: Sequence[Folder]) -> bool:
    """Whether a folder's subfolders are classes. They are not if every sibling has its own, say one for each video."""
    names = {*folder.listing.folders}
    if folder.image_count or len(names) < 2:
        return False
    return len(siblings) < 2 or not all(
        len(sibling.folders) > 1 and names.isdisjoint(sibling.listing.folders) for sibling in siblings
    )


def _find_training_sibling(parent: Path, held_out: str) -> Path | None:
    """Find the entry that is named like `held_out` but for its split, or else the only plain training entry."""
    stem, suffix = os.path.splitext(held_out)
    wanted = parse_name(stem)
    if wanted.split not in ("val", "test") or (not os.access(parent, os.R_OK) and parent.exists()):
        return None
    if not (folder := Folder.from_path(parent)):
        return None
    names = {
        entry: parse_name(entry.removesuffix(suffix))
        for entry in (*folder.listing.folders, *folder.listing.files)
        if os.path.splitext(entry)[1] == suffix
    }
    training = {entry: name for entry, name in names.items() if name.split == "train"}
    training = {entry: name for entry, name in training.items() if not name.is_rare} or training
    matches = [entry for entry, name in training.items() if name.rest == wanted.rest]
    if not matches and wanted.is_generic:
        matches = [entry for entry, name in training.items() if name.is_generic and not name.is_target]
    return parent / matches[0] if len(matches) == 1 else None
