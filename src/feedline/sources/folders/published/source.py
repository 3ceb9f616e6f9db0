"""Opening a dataset that its own marker files identify, for `fl.open`."""

import os
from collections.abc import Iterator, Sequence
from functools import partial, reduce
from pathlib import Path

import numpy as np

from feedline.core.errors import DataError, listing
from feedline.core.spec import Array
from feedline.dataset.dataset import Dataset, dataset_of
from feedline.dataset.decoding import with_decoding
from feedline.plan.arrays import ArraysTable
from feedline.plan.pipeline import Pipeline
from feedline.sources.evidence import Evidence
from feedline.sources.folders.image_folder import image_folder
from feedline.sources.folders.published import imagenet, listed
from feedline.sources.folders.published.lists import Split, Splits
from feedline.sources.folders.table import ImageTable, Names
from feedline.sources.missing import Missing, refuse_missing
from feedline.sources.paths import absolute
from feedline.sources.reading import ReaderCall, Reading
from feedline.sources.splits import list_wrappers
from feedline.sources.tree import Folder

_LAYOUTS = {
    "ImageNet": imagenet.imagenet,
    "Tiny-ImageNet": imagenet.tiny_imagenet,
    "CUB-200": listed.cub200,
    "Food-101": listed.food101,
    "Places365": listed.places365,
    "FGVC-Aircraft": listed.aircraft,
    "CelebA": listed.celeba,
}


def find_published(view: Evidence) -> Iterator[Reading]:
    top, asked = Path(view.top.path), view.asked
    roots = [(Path(folder.path), folder.given) for folder in list_wrappers(view.top)]
    if is_val := imagenet.is_flat_val(top):
        above = os.path.dirname(view.path.rstrip(os.sep)) if Path(view.path).name else os.pardir
        roots, asked = [(top.parent, above)], "val" if asked in (None, "train") else asked
    for name, layout in _LAYOUTS.items():
        for path, given in roots:
            if splits := {
                split: read for split, read in layout(path).items() if split == "val" or not is_val
            }:
                call = ReaderCall(
                    "open", partial(_open, name, os.path.expanduser(given), splits), (view.path, asked)
                )
                yield Reading(name, call, splits=tuple(splits))
                break


def _open(
    name: str, root: str, splits: Splits, path: str, split: str | None, missing: Missing = "error"
) -> Dataset:
    wanted = [*splits] if split == "all" else [split or "train"]
    if wanted[0] not in splits:
        raise FileNotFoundError(
            f"Looked for the split {wanted[0]!r} of {name} in {absolute(path)}. It has the splits {listing(splits)}."
        )
    parts = {each: _read_split(name, root, splits[each](), path, each, missing) for each in wanted}
    if 0 < len(bare := [each for each in parts if "label" not in parts[each].columns]) < len(parts):
        raise DataError(f"{name} has no labels for {listing(bare)}. Open the other splits, and concat them")
    return reduce(Dataset.concat, parts.values())


def _read_split(name: str, root: str, rows: Split, path: str, split: str, missing: Missing) -> Dataset:
    folder = os.path.join(root, rows.folder)
    if rows.names is None:
        return image_folder(folder, classes=rows.classes, missing=missing)
    if any(way in "\n".join(["", *rows.names]) for way in ("\n/", "../", "\\", "\0")):
        raise DataError(
            f"The list of {name}'s {split} images has a name that is not in {folder}. Download it again"
        )
    kept = _find_present(folder, rows.names, missing)
    names = Names(["\0".join(map(rows.names.__getitem__, kept.tolist()))] if len(kept) else [])
    columns = {column: values[kept] for column, values in rows.columns.items()}
    labels = columns.pop("label") if "label" in columns and columns["label"].ndim == 1 else None
    table = ImageTable(f"{name} {split}", str(absolute(folder)), os.path.join(folder, ""), names, labels)
    pipeline = with_decoding(Pipeline(table), "image", table.decoding("RGB"))
    if columns:
        pipeline = pipeline.joined(ArraysTable(columns, "HWC"))
    return dataset_of(
        pipeline, classes=rows.classes, call=("open", {"path": path, "split": split, "missing": missing})
    )


def _find_present(folder: str, names: Sequence[str], missing: Missing) -> Array:
    """The rows whose files are there."""
    present: set[str] = set()
    for prefix in {name[: name.rfind("/") + 1] for name in names}:
        if inner := Folder.at(os.path.join(folder, prefix)):
            present.update(prefix + name for name in inner.images)
    absent = (os.path.join(folder, name) for name in names if name not in present)
    refuse_missing(
        dict.fromkeys(absent, "it is listed, but is not there. Download or extract it again."), missing
    )
    return np.flatnonzero([name in present for name in names])
