"""The one place that tells which folders hold which split, and that enters wrapper folders."""

import functools
import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from feedline.core.errors import DataError, format_list
from feedline.sources.names import PARTS, PICTURE_FOLDERS, SPLITS, Name, parse_name
from feedline.sources.paths import PathLike, make_absolute
from feedline.sources.tree import DEEPEST, Folder

MAX_STRAY_IMAGES = 5
"""So many images beside a dataset, such as a cover, are illustrations and no rows."""
_LEVELS_FOR_A_SPLIT, _SIBLINGS_TRIED = 4, 4


class SplitView:
    """A tree as one split sees it: without the folders of other splits, at whatever level they lie.

    So `train/images`, `images/train`, `train_images`, `train/train` and `cat/train` need no rule in any format.
    Images in no split's folder are the training split's, unless they lie beside its own, as `seg_pred` does
    beside `seg_train`. With the split None, the view is of everything.
    """

    def __init__(self, top: Folder, split: str | None) -> None:
        self.top, self.split = top, split
        self._splits: dict[Folder, str | None] = {top: None}
        self._children: dict[Folder, list[Folder]] = {}
        self._aside: set[Folder] = set()

    def subfolders(self, folder: Folder) -> list[Folder]:
        """Those that are not another split's."""
        if folder not in self._children:
            inherited = self._splits[folder]
            named = {} if inherited else _find_split_folders(folder)
            self._splits |= {child: named.get(child, inherited) for child in folder.folders}
            children = [
                child
                for child in folder.folders
                if not self.split or self._splits[child] in (None, self.split)
            ]
            own = [child for child in named if named[child] == self.split]
            # `train_masks` sets no images aside. Where all are named alike, as `seg_train` is, none holds masks.
            if own and any(not parse_name(child.name).is_target and child.has_images() for child in children):
                own = [child for child in own if not parse_name(child.name).is_target]
            if folder in self._aside:
                self._aside.update(children)
            elif any(map(Folder.has_images, own)):
                self._aside.update(child for child in children if not self._splits[child])
            self._children[folder] = children
        return self._children[folder]

    def walk(self, folder: Folder) -> Iterator[Folder]:
        return folder.walk(self.subfolders)

    @functools.cached_property
    def folders(self) -> list[Folder]:
        return [*self.walk(self.top)]

    def split_of(self, folder: Folder) -> str | None:
        """That which the folder's name gives, or the name of one above it."""
        return self._splits[folder]

    def is_aside(self, folder: Folder) -> bool:
        """Whether it lies beside this split's own folder, and so holds shared targets or some further split."""
        return folder in self._aside

    @functools.cached_property
    def splits(self) -> tuple[str, ...]:
        """Those that have a folder."""
        seen = {self._splits[child] for folder in self.folders for child in folder.folders}
        return tuple(split for split in SPLITS if split in seen)

    @functools.cached_property
    def has_own_images(self) -> bool:
        return any(folder.image_count and self._splits[folder] for folder in self.folders)

    def is_counted(self, folder: Folder) -> bool:
        """Whether the images directly in this folder may be the split's."""
        is_training = self.split in ("val", "test") and self.has_own_images and not self._splits[folder]
        return folder not in self._aside and not is_training

    @functools.cached_property
    def image_folders(self) -> list[Folder]:
        return [folder for folder in self.folders if folder.image_count and self.is_counted(folder)]

    @property
    def image_count(self) -> int:
        return sum(folder.image_count for folder in self.image_folders)

    @property
    def has_rows(self) -> bool:
        """Whether its images are more than a cover or the figures of a README."""
        folders = (each for each in self.image_folders if each is not self.top)
        return self.image_count > MAX_STRAY_IMAGES or any(
            not PICTURE_FOLDERS.fullmatch(each.name) for each in folders
        )

    def list_filled(self, folder: Folder) -> list[Folder]:
        """The subfolders that hold some of the split's images, at any depth."""
        return [
            child
            for child in self.subfolders(folder)
            if any(each.image_count and self.is_counted(each) for each in self.walk(child))
        ]

    def mixes_splits(self, root: Folder) -> bool:
        """Whether there are images below `root` that are not the split's."""
        return any(
            (folder.image_count and not self.is_counted(folder))
            or any(child.has_images() for child in {*folder.folders} - {*self.subfolders(folder)})
            for folder in self.walk(root)
        )

    def find_image_root(self, start: Folder | None = None, *, named_like: str = "") -> Folder:
        """The deepest folder that holds the images of a format with annotations, as `images/val` or `JPEGImages` do.

        Args:
            start: By default the top.
            named_like: The annotation file's name, which settles a choice of folders, as `instances_b` does for `b`.
        """
        folder = start or self.top
        for _ in range(2 * DEEPEST):
            filled = self.list_filled(folder)
            inner = [child for child in filled if not parse_name(child.name).is_target]
            if len(filled) == 1 and not folder.image_count:
                inner = filled  # a wrapper may have any name, such as `lung_segmentation`
            chosen = (
                [child for child in inner if f"_{named_like}".lower().endswith(f"_{child.name}".lower())]
                or [child for child in inner if _is_plain(parse_name(child.name), "images")]
                or (inner if folder.image_count <= MAX_STRAY_IMAGES * (folder is self.top) else [])
            )
            if len(chosen) > 1 and len(filled) > len(inner):
                chosen = [child for child in chosen if parse_name(child.name).role == "images"]
            if len(chosen) != 1:
                break
            folder = chosen[0]
        return folder

    def find_class_root(self, classes: Collection[str] = (), *, enters_last: bool = True) -> Folder:
        """The folder whose subfolders are the classes, below any wrappers that unzipping has left.

        Args:
            classes: Names that are never wrappers.
            enters_last: Whether a lone folder of images that is named like `images` is a wrapper or the one class.
        """
        root = folder = self.top
        for _ in range(2 * DEEPEST):
            # A class whose images are all in other splits still shows where the classes are.
            own, children = {*self.list_filled(folder)}, self.subfolders(folder)
            elsewhere = (
                each for each in children if not (self.is_aside(each) or parse_name(each.name).is_generic)
            )
            filled = [*own.union(filter(Folder.has_images, elsewhere))]
            loose = folder.image_count * self.is_counted(folder)
            if len(filled) > 1 and (not loose or folder is self.top):
                return folder
            if (
                len(filled) != 1
                or filled[0].name in classes
                or loose > MAX_STRAY_IMAGES * (folder is self.top)
            ):
                break
            outer, folder = folder, filled[0]
            name, split = parse_name(folder.name), self.split_of(folder)
            is_generic = outer is root and name.is_generic and (not split or name.split in (None, split))
            is_wrapper = is_generic or split != self.split_of(outer) or (split and folder.name == outer.name)
            if is_wrapper and (not folder.image_count or (enters_last and loose < folder.image_count)):
                root = folder
        return root


def _is_plain(name: Name, role: str) -> bool:
    return name.is_generic and name.role == role


def list_wrappers(top: Folder) -> Iterator[Folder]:
    """The top, the only folder in it, the only one in that, and so on."""
    for _ in range(DEEPEST + 1):
        yield top
        if len(top.folders) != 1 or top.image_count > MAX_STRAY_IMAGES:
            return
        top = top.folders[0]


def _find_split_folders(folder: Folder) -> dict[Folder, str]:
    """The split of each subfolder that holds one. A `train` among `bus` and `car` is a class."""
    names = {child: name for child in folder.folders if (name := parse_name(child.name)).split}
    usual = {name.split for name in names.values() if not name.is_rare}
    names = {child: name for child, name in names.items() if not (name.is_rare and name.split in usual)}
    if not usual:
        return {}
    alike = defaultdict(set)
    for name in names.values():
        alike[name.rest].add(name.split)
    bare = alike[""]
    chosen = {
        child: name
        for child, name in names.items()
        if (name.is_generic and not name.is_rare)
        or (len(alike[name.rest]) > 1 and (name.is_generic or name.is_target or name.split not in bare))
    }
    if len({name.split for name in chosen.values()}) == 1:
        are_numbered = len(chosen) > 1 and all(name.rest.isdecimal() for name in chosen.values())
        others = [
            child
            for child in folder.folders
            if child not in chosen and not (name := parse_name(child.name)).is_generic and not name.is_target
        ]
        is_class = any(map(Folder.has_images, others)) and not any(
            _holds_classes(each, others) for each in chosen
        )
        is_wrapper = len(chosen) == 1 and any(map(_holds_splits, chosen))
        wrapped = (inner for other in others[:_SIBLINGS_TRIED] for inner in list_wrappers(other))
        if are_numbered or is_wrapper or (is_class and not any(map(_holds_splits, wrapped))):
            return {}
    return {child: name.split for child, name in chosen.items() if name.split}


def _holds_splits(folder: Folder) -> bool:
    return len({*_find_split_folders(folder).values()}) > 1


def _holds_classes(folder: Folder, siblings: Sequence[Folder]) -> bool:
    """Where every class has folders of its own, as with one for each video, those are no classes."""
    inner = {*folder.listing.folders}
    if folder.image_count or len(inner) < 2:
        return False
    nested = (len(each.folders) > 1 and inner.isdisjoint(each.listing.folders) for each in siblings)
    return len(siblings) < 2 or not all(nested)


def find_only_split(top: Folder, remedy: str) -> str | None:
    """The split that every image below `top` is of, or None if no folder names one. Several are refused."""
    whole = SplitView(top, None)
    if not whole.splits:
        return None
    for split in dict.fromkeys((*whole.splits, "train")):
        if SplitView(top, split).image_count == whole.image_count:
            return split
    named = (each for each in whole.folders if whole.split_of(each) and parse_name(each.name).split)
    folders = format_list((os.path.relpath(each.path, top.path) for each in named), 4)
    raise DataError(f"{top.path} holds the splits {folders}, whose rows must not mix. {remedy}")


def find_training_twin(path: PathLike) -> Path | None:
    """For the path of a held-out split, that of the training split beside it, as `train.csv` is for `val.csv`."""
    parts = Path(os.path.abspath(make_absolute(path))).parts
    start = max(len(parts) - _LEVELS_FOR_A_SPLIT, 1)
    for first in reversed(range(start, len(parts))):
        if twin := _find_sibling(Path(*parts[:first]), parts[first]):
            for part in parts[first + 1 :]:
                inner = _find_sibling(twin, part) or twin / part
                if not (inner.exists() or Folder.at(inner)):
                    return None if os.path.isfile(make_absolute(path)) else twin
                twin = inner
            return twin
    return None


def _find_sibling(parent: Path, held_out: str) -> Path | None:
    """What is named as `held_out` is but for its split, or else the only one named plainly for training."""
    stem, suffix = os.path.splitext(held_out)
    if (own := parse_name(stem)).split not in ("val", "test") or (
        not os.access(parent, os.R_OK) and parent.exists()
    ):
        return None
    if not (folder := Folder.at(parent)):
        return None
    siblings = [*folder.listing.folders, *folder.listing.files]
    parsed = {
        name: parse_name(name.removesuffix(suffix))
        for name in siblings
        if os.path.splitext(name)[1] == suffix
    }
    training = {name: each for name, each in parsed.items() if each.split == "train"}
    training = {name: each for name, each in training.items() if not each.is_rare} or training
    twins = [name for name, each in training.items() if each.rest == own.rest] or [
        name for name, each in training.items() if own.is_generic and each.is_generic and not each.is_target
    ]
    return parent / twins[0] if len(twins) == 1 else None


def share_classes(own: Sequence[str], training: Sequence[str] | None) -> Sequence[str]:
    """The training split's classes, and after them any that it lacks.

    Splits with several classes and none in common, as in few-shot learning, each keep their own.
    """
    known = set(training or ())
    if not training or (len(own) > 1 and known.isdisjoint(own)):
        return own
    return [*training, *(name for name in own if name not in known)]


def list_classes(view: SplitView, root: Folder) -> list[str]:
    """The names of the class folders. An empty one counts, so that it shifts no label, unless it is like `labels`."""
    filled = {*view.list_filled(root)}
    folders = (each for each in view.subfolders(root) if filled and not view.is_aside(each))
    return [each.name for each in folders if each in filled or not PARTS.fullmatch(each.name)]


def list_training_folders(held_out: Folder) -> list[str]:
    """The class folders of the training split that lies beside a held-out one."""
    if (twin := find_training_twin(held_out.path)) and (top := Folder.at(twin)):
        return list_classes(view := SplitView(top, None), view.find_class_root())
    return []
