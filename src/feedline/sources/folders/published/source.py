"""Opening a dataset that its own marker files identify, for `fl.open`."""

import os
from collections.abc import Callable
from functools import partial, reduce
from itertools import chain
from pathlib import Path

from feedline.core.errors import DataError, listing
from feedline.dataset.dataset import Dataset, dataset_of
from feedline.dataset.decoding import with_decoding
from feedline.plan.arrays import ArraysTable
from feedline.plan.pipeline import Pipeline
from feedline.sources.folders.image_folder import image_folder
from feedline.sources.folders.nesting import lone_folders
from feedline.sources.folders.published import imagenet, listed
from feedline.sources.folders.published.lists import Split, Splits
from feedline.sources.folders.table import ImageTable, Names
from feedline.sources.format import Format
from feedline.sources.paths import PathLike, absolute

_Layout = Callable[[Path], Splits]


def _found(layout: _Layout, path: PathLike) -> tuple[str, Splits]:
    """The layout's root, spelled as `path` is, and its splits."""
    top, given = absolute(path), os.path.expanduser(path)
    if imagenet.is_flat_val(top) and "val" in (splits := layout(top.parent)):
        root = os.path.dirname(given.rstrip(os.sep)) if Path(given).name else os.pardir
        return root, {"val": splits["val"]}
    for inner in chain([Path()], lone_folders(top)) if top.is_dir() else ():
        if splits := layout(top / inner):
            return os.path.join(given, *inner.parts), splits
    return given, {}


def _open(name: str, layout: _Layout, path: PathLike, split: str | None) -> Dataset:
    root, splits = _found(layout, path)
    if imagenet.is_flat_val(absolute(path)) and split in (None, "train"):  # as any folder that is given alone
        split = next(iter(splits))
    wanted = [*splits] if split == "all" else [split or "train"]
    if wanted[0] not in splits:
        raise FileNotFoundError(
            f"Looked for the split {wanted[0]!r} of {name} in {absolute(path)}. It has the splits {listing(splits)}."
        )
    parts = {each: _dataset(name, root, splits[each](), path, each) for each in wanted}
    if 0 < len(bare := [each for each in parts if "label" not in parts[each].columns]) < len(parts):
        raise DataError(f"{name} has no labels for {listing(bare)}. Open the other splits, and concat them")
    return reduce(Dataset.concat, parts.values())


def _dataset(name: str, root: str, rows: Split, path: PathLike, split: str) -> Dataset:
    folder = os.path.join(root, rows.folder)
    if rows.names is None:
        return image_folder(folder, classes=rows.classes)
    names = Names([joined] if (joined := "\0".join(rows.names)) else [])
    if len(names) != len(rows.names) or any(way in f"\0{joined}" for way in ("\0/", "../", "\\")):
        raise DataError(
            f"The list of {name}'s {split} images has a name that is not in {folder}. Download it again"
        )
    columns = dict(rows.columns)
    labels = columns.pop("label") if "label" in columns and columns["label"].ndim == 1 else None
    table = ImageTable(f"{name} {split}", str(absolute(folder)), os.path.join(folder, ""), names, labels)
    pipeline = with_decoding(Pipeline(table), "image", table.decoding("RGB"))
    if columns:
        pipeline = pipeline.joined(ArraysTable(columns, "HWC"))
    return dataset_of(
        pipeline, classes=rows.classes, call=("open", {"path": os.fspath(path), "split": split})
    )


def _format(name: str, layout: _Layout) -> Format:
    return Format(
        name,
        None,
        partial(_open, name, layout),
        splits=lambda path: tuple(_found(layout, path)[1]),
        recognises=lambda path: bool(_found(layout, path)[1]),
    )


FORMATS = (
    _format("ImageNet", imagenet.imagenet),
    _format("Tiny-ImageNet", imagenet.tiny_imagenet),
    _format("CUB-200", listed.cub200),
    _format("Food-101", listed.food101),
    _format("Places365", listed.places365),
    _format("CelebA", listed.celeba),
)
