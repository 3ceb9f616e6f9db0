"""What is wrong with a dataset on disk: rows that cannot be read, repeated images, and uneven classes."""

import hashlib
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from feedline.batch.column import Column
from feedline.core.errors import DataError, listing
from feedline.core.spec import Array
from feedline.dataset import find_columns
from feedline.dataset.dataset import Dataset
from feedline.sources.folders.pairs import partners_of, unpaired
from feedline.sources.missing import MissingFiles
from feedline.targets.fitting import files_of
from feedline.tools.census import in_sight
from feedline.tools.check.boxes import BadBox, bad_boxes
from feedline.tools.check.findings import BOX_TITLES, Balance, Box, BoxKind, Findings, Location, Unreadable
from feedline.tools.data import Data
from feedline.tools.shares import masks_in, pixel_counts
from feedline.tools.stored_objects import OBJECTS, annotations_in, as_stored, objects_in
from feedline.tools.sweep import Fault, Piece, Progress, class_counts, labels_in, sweep

_DIGEST = np.dtype("S16")
_NO_LABEL = -1  # as the hidden labels of a test set are stored
_UNEVEN = 2
_RESERVED = ("background", "N/A")  # as sources name the labels that no object may have


class _Read(NamedTuple):
    rows: Array
    digests: list[bytes]
    labels: list[find_columns.Label] | None
    flaws: dict[int, str]
    unknown: list[Fault]


@dataclass
class CheckedSplit:
    """What is remembered of each row."""

    name: str
    dataset: Dataset
    image: str
    digests: Array
    """Empty for a row that cannot be read."""
    labels: list[find_columns.Label]
    faults: list[Fault] = field(default_factory=list)
    flaws: dict[int, str] = field(default_factory=dict)
    unknown: list[Fault] = field(default_factory=list)
    """Rows whose masks hold a number that is no class."""
    boxes: list[tuple[BoxKind, Box]] = field(default_factory=list)
    object_labels: Counter[find_columns.Label] = field(default_factory=Counter)

    def location(self, row: int) -> Location:
        label = self.labels[row]
        name = None if label == _NO_LABEL else find_columns.class_name(label, self.dataset._classes)
        return {"split": self.name, "row": row, "path": self.dataset._pipeline.origin(row), "label": name}

    def finding(self, row: int, problem: str) -> Unreadable:
        found: Unreadable = {
            "split": self.name,
            "row": row,
            "path": self.location(row)["path"],
            "error": problem,
        }
        if self.dataset._followers:
            paths = (
                path
                for name in self.dataset._followers
                if name not in objects_in(self.dataset)
                for path in self._files(name, row)
            )
            found["targets"] = [path for path in paths if path != found["path"]]
        return found

    def _files(self, name: str, row: int) -> list[str]:
        """That of a column's value, if it is a file of its own."""
        table, stored, index, _ = self.dataset._pipeline.lineage(name, row)
        with suppress(DataError):  # which is the finding
            column = files_of(Column(table.read(stored, np.array([index]))), table.columns[stored])
            return [*map(os.fsdecode, column.paths)]
        return []


def examine(
    data: Data, column: str | None, progress: Progress, only: str | None = None
) -> tuple[Findings, Mapping[str, CheckedSplit]]:
    """Decodes every row of every split, or of `only` one. The splits are returned too, for drawing thumbnails."""
    kind, present = data.survey(only)
    splits: dict[str, CheckedSplit] = {}
    unreadable: list[Unreadable] = []
    skipped: list[Unreadable] = []
    for name, wanted in present.items():
        try:
            dataset, absent = _open_without_missing(data, wanted)
        except (DataError, FileNotFoundError) as error:  # the other splits can still be checked
            unreadable.append({"split": name, "row": None, "path": None, "error": str(error)})
            continue
        (skipped if data.missing == "skip" else unreadable).extend(absent)
        splits[name] = split = _read_split(name, dataset, column, progress)
        unreadable += [split.finding(*fault) for fault in split.faults]
    groups = _equal_images([*splits.values()])
    findings: Findings = {
        "format": kind,
        "rows": {name: len(split.dataset) for name, split in splits.items()},
        "unreadable": unreadable,
        "suspect": [
            split.finding(*flaw) for split in splits.values() for flaw in sorted(split.flaws.items())
        ],
        "duplicates": [part for group in groups for part in _by_split(group) if len(part) > 1],
        "shared": [group for group in groups if len(_by_split(group)) > 1],
        "conflicts": [group for group in groups if len({each["label"] for each in group} - {None}) > 1],
        "balance": {name: balance for name, split in splits.items() if (balance := _balance(split))},
    }
    if skipped or any(split.dataset._followers for split in splits.values()):
        lone = {each["path"]: each for each in [*skipped, *_lone_files(splits.values())]}
        findings["unpaired"] = [*lone.values()]
    if any(split.dataset._followers.keys() - objects_in(split.dataset).keys() for split in splits.values()):
        findings["unknown_values"] = [
            split.finding(*each) for split in splits.values() for each in split.unknown
        ]
    if any(objects_in(split.dataset) for split in splits.values()):
        for key in BOX_TITLES:
            findings[key] = [box for split in splits.values() for kind, box in split.boxes if kind == key]
    return findings, splits


def _open_without_missing(data: Data, split: str | None) -> tuple[Dataset, list[Unreadable]]:
    """The rows that are there, and the files that are not."""
    try:
        return replace(data, missing="error").open(split), []
    except MissingFiles as error:
        absent: list[Unreadable] = [
            {"split": None, "row": None, "path": path, "error": why} for path, why in error.problems.items()
        ]
        return replace(data, missing="skip").open(split), absent


def _lone_files(splits: Iterable[CheckedSplit]) -> list[Unreadable]:
    """Where splits share a folder, one's images and partners are the other's lone files, and are no fault."""
    datasets = [split.dataset for split in splits]
    lone = dict(each for dataset in datasets for each in unpaired(dataset))
    for dataset in datasets if lone and len(datasets) > 1 else ():
        images = set(map(dataset._pipeline.origin, range(len(dataset)))) - dict(unpaired(dataset)).keys()
        for path in filter(None, [*images, *partners_of(dataset)]):
            lone.pop(path, None)
    return [{"split": None, "row": None, "path": path, "error": error} for path, error in lone.items()]


def _read_split(name: str, dataset: Dataset, column: str | None, progress: Progress) -> CheckedSplit:
    image = find_columns.image_column(dataset.columns, column)
    label = find_columns.label_column(dataset.columns)
    split = CheckedSplit(name, dataset, image, np.zeros(len(dataset), _DIGEST), [_NO_LABEL] * len(dataset))
    source, summary = (
        find_columns.as_pixels(dataset._pipeline, image),
        partial(_summary, dataset, image, label),
    )
    with progress(f"Reading {name}", len(dataset)) as advance:
        for result in sweep(source, [*dataset.columns], summary, advance, on_fault=lambda fault: fault):
            if isinstance(result, Fault):
                split.faults.append(result)
                continue
            split.flaws |= result.flaws
            split.unknown += result.unknown
            split.digests[result.rows] = result.digests
            if result.labels:
                split.labels[result.rows[0] : result.rows[-1] + 1] = result.labels
    for column in objects_in(dataset):
        _read_boxes(split, column, progress)
    return split


def _read_boxes(split: CheckedSplit, column: str, progress: Progress) -> None:
    """A row that cannot be read has been found already."""
    if (stored := as_stored(split.dataset._pipeline, column)) is None:
        return

    def summary(piece: Piece) -> tuple[list[BadBox], list[int]]:
        objects = annotations_in(piece.columns[OBJECTS])
        labels = in_sight(objects).fields.get("labels", np.empty(0))
        return [*bad_boxes(stored, piece.samples.rows, objects, split.dataset._classes)], labels.tolist()

    with progress(f"Checking the boxes of {split.name}", len(stored)) as advance:
        for boxes, labels in sweep(stored, [OBJECTS], summary, advance, on_fault=lambda fault: ([], [])):
            split.object_labels.update(labels)
            for kind, row, number, label, corners, problem in boxes:
                box: Box = {
                    **split.location(row),
                    "label": label,
                    "column": column,
                    "object": number,
                    "box": corners,
                    "error": problem,
                }
                split.boxes.append((kind, box))


def _summary(dataset: Dataset, image: str, label: str | None, piece: Piece) -> _Read | Fault:
    digests = [*map(_digest, find_columns.values_of(piece.columns[image]))]
    labels = labels_in(label, piece) if label else None
    return _Read(piece.samples.rows, digests, labels, piece.flaws, [*_unknown_values(dataset, piece)])


def _unknown_values(dataset: Dataset, piece: Piece) -> Iterator[Fault]:
    count = len(dataset._classes or ())
    for name, mask in masks_in(dataset).items() if count else ():
        known = {*range(count), mask.fill}
        for row, pixels in zip(
            piece.samples.rows.tolist(), find_columns.values_of(piece.columns[name]), strict=True
        ):
            if unknown := [value for value in pixel_counts(pixels) if value not in known]:
                yield Fault(
                    row,
                    f"{name!r} holds {listing(unknown, 6)}, but the classes are 0 to {count - 1}. "
                    "Name more classes, renumber with values, or give the number to ignore as fill.",
                )


def _digest(pixels: Array) -> bytes:
    digest = hashlib.sha256(repr(pixels.shape).encode())
    digest.update(np.ascontiguousarray(pixels).data)
    return digest.digest()[: _DIGEST.itemsize]


def _equal_images(splits: list[CheckedSplit]) -> list[list[Location]]:
    """In the order of their first rows."""
    digests = np.concatenate([np.zeros(0, _DIGEST), *(split.digests for split in splits)])
    _, kinds, counts = np.unique(digests, return_inverse=True, return_counts=True)
    repeated = (counts[kinds] > 1) & (digests != b"")
    groups: dict[int, list[Location]] = {}
    start = 0
    for split in splits:
        for row in np.flatnonzero(repeated[start : start + len(split.digests)]).tolist():
            groups.setdefault(int(kinds[start + row]), []).append(split.location(row))
        start += len(split.digests)
    return [*groups.values()]


def _by_split(group: list[Location]) -> list[list[Location]]:
    names = dict.fromkeys(location["split"] for location in group)
    return [[location for location in group if location["split"] == name] for name in names]


def _balance(split: CheckedSplit) -> Balance | None:
    labels = Counter(split.labels)
    del labels[_NO_LABEL]
    if not (labels := labels or split.object_labels):
        return None
    counts = class_counts(labels, split.dataset.classes)
    if labels is split.object_labels:
        counts = {name: count for name, count in counts.items() if count or name not in _RESERVED}
    largest, smallest = max(counts, key=counts.__getitem__), min(counts, key=counts.__getitem__)
    uneven = counts[largest] > _UNEVEN * counts[smallest]
    return {"imbalanced": uneven, "largest": largest, "smallest": smallest, "class_counts": counts}
