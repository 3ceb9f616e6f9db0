"""What is wrong with a dataset on disk: unreadable rows, repeated images, bad boxes and uneven classes."""

import hashlib
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, NamedTuple, NotRequired, TypeAlias, TypedDict

import numpy as np

from feedline.batch.column import Column
from feedline.batch.objects import Annotations
from feedline.core.errors import DataError, format_list
from feedline.core.spec import Array
from feedline.engine import columns
from feedline.engine.columns import class_name
from feedline.engine.dataset import Dataset
from feedline.engine.source import Source
from feedline.ops.fitting import files_of, misplaced
from feedline.sources.detection.table import AnnotatedTable
from feedline.sources.folders.pairs import partners_of, unpaired
from feedline.sources.paths import MissingFiles
from feedline.tools.data import Data
from feedline.tools.scan import (
    OBJECTS,
    Fault,
    Piece,
    Progress,
    annotations_in,
    as_stored,
    class_counts,
    labels_in,
    objects_in,
    sweep,
)
from feedline.tools.stats import in_sight, masks_in, pixel_counts

GroupKind: TypeAlias = Literal["duplicates", "shared", "conflicts"]
RowKind: TypeAlias = Literal["unreadable", "suspect", "unpaired", "unknown_values"]
BoxKind: TypeAlias = Literal["empty_boxes", "outside_boxes", "repeated_boxes"]

_ROW_TITLES: dict[RowKind, str] = {
    "unreadable": "Unreadable",
    "suspect": "Possibly damaged",
    "unpaired": "Without a partner",
    "unknown_values": "Masks with values that are no class",
}
BOX_TITLES: dict[BoxKind, str] = {
    "empty_boxes": "Empty boxes",
    "outside_boxes": "Boxes outside their image",
    "repeated_boxes": "Repeated boxes",
}
GROUP_TITLES: dict[GroupKind, str] = {
    "duplicates": "Images repeated within a split",
    "shared": "Images shared between splits",
    "conflicts": "Images with conflicting labels",
}


_Found = Iterator[tuple[int, BoxKind, str]]

_DIGEST = np.dtype("S16")
_NO_LABEL = -1  # as the hidden labels of a test set are stored
_UNEVEN = 2
_RESERVED = ("background", "N/A")  # as sources name the labels that no object may have


class Location(TypedDict):
    split: str
    row: int
    path: str | None
    label: str | None


class Unreadable(TypedDict):
    split: str | None
    row: int | None
    """None when the whole split cannot be opened. A file that is missing has neither."""
    path: str | None
    error: str
    targets: NotRequired[list[str]]
    """The files of the row's masks and aligned images."""


class Box(Location):
    """`label` is the object's."""

    column: str
    object: int
    box: list[float]
    error: str


class Balance(TypedDict):
    imbalanced: bool
    largest: str
    smallest: str
    class_counts: dict[str, int]


class Findings(TypedDict):
    format: str
    rows: dict[str, int]
    unreadable: list[Unreadable]
    suspect: list[Unreadable]
    """Rows that load with a warning."""
    unpaired: NotRequired[list[Unreadable]]
    unknown_values: NotRequired[list[Unreadable]]
    """The first only for data with targets, and the second only if those are not all objects."""
    empty_boxes: NotRequired[list[Box]]
    outside_boxes: NotRequired[list[Box]]
    repeated_boxes: NotRequired[list[Box]]
    """These three only for data with objects."""
    duplicates: list[list[Location]]
    shared: list[list[Location]]
    conflicts: list[list[Location]]
    """Each inner list has the rows with one image."""
    balance: dict[str, Balance]


def row_titles(findings: Findings) -> dict[RowKind, str]:
    return {kind: title for kind, title in _ROW_TITLES.items() if kind in findings}


def box_titles(findings: Findings) -> dict[BoxKind, str]:
    return {kind: title for kind, title in BOX_TITLES.items() if kind in findings}


def files_in_words(location: Location | Unreadable) -> str:
    targets: Any = location.get("targets", [])
    return " with ".join(filter(None, [location["path"], *targets]))


def rows_in_words(findings: Findings) -> str:
    splits = ", ".join(f"{name} ({count:,} rows)" for name, count in findings["rows"].items())
    return f"{findings['format']}: {splits or 'no split can be opened'}"


def location_in_words(location: Location | Unreadable) -> str:
    if location["split"] is None:
        return "left out"
    return (
        f"the split {location['split']}"
        if location["row"] is None
        else f"{location['split']} row {location['row']}"
    )


def balance_in_words(balance: Balance) -> str:
    most, least = (balance["class_counts"][name] for name in (balance["largest"], balance["smallest"]))
    if most == least:
        return f"every class has {most:,}"
    return f"{balance['largest']} has the most, {most:,}, and {balance['smallest']} the fewest, {least:,}"


def imbalanced(findings: Findings) -> int:
    return sum(balance["imbalanced"] for balance in findings["balance"].values())


def some_of(group: list[Location], most: int) -> list[Location]:
    """The first row of each split and label, which are why the group is listed, and then the others."""
    firsts = {(location["split"], location["label"]): location["row"] for location in reversed(group)}
    return sorted(
        group, key=lambda location: firsts[location["split"], location["label"]] != location["row"]
    )[:most]


class BadBox(NamedTuple):
    kind: BoxKind
    row: int
    number: int
    """Its place among the row's objects."""
    label: str | None
    corners: list[float]
    problem: str


def bad_boxes(
    stored: Source, rows: Array, objects: Annotations, classes: Sequence[str] | None
) -> Iterator[BadBox]:
    """`objects` are these rows of what `as_stored` gives."""
    owners, numbers, labels = objects.owners, objects.numbers, objects.fields.get("labels")
    for each, kind, problem in sorted(
        [*_misplaced(objects), *_repeated(objects), *_left_out(stored, rows, objects)]
    ):
        label = None if labels is None else class_name(int(labels[each]), classes)
        corners = [round(value, 2) for value in objects.boxes[each].tolist()]
        which = f"object {numbers[each]}{f' ({label})' if label else ''}"
        place = "from ({:g}, {:g}) to ({:g}, {:g})".format(*corners)
        yield BadBox(
            kind, int(rows[owners[each]]), int(numbers[each]), label, corners, f"{which}, {place}, {problem}"
        )


def _misplaced(objects: Annotations) -> _Found:
    sides = objects.sizes[objects.owners, ::-1]
    found = misplaced(objects.boxes, sides)
    problems: list[tuple[BoxKind, Array, str]] = [
        ("empty_boxes", found.empty, "has no area, and is left out"),
        ("outside_boxes", found.outside, "is outside the image, which ends at ({}, {}), and is left out"),
        (
            "outside_boxes",
            found.overshooting,
            "reaches far past the image, which ends at ({}, {}), and is clipped",
        ),
    ]
    for kind, chosen, problem in problems:
        yield from ((each, kind, problem.format(*sides[each])) for each in np.flatnonzero(chosen).tolist())


def _repeated(objects: Annotations) -> _Found:
    labels, numbers = objects.fields.get("labels", objects.owners), objects.numbers
    keys = np.column_stack([objects.owners, labels, objects.boxes])
    _, firsts, kinds = np.unique(keys, axis=0, return_index=True, return_inverse=True)
    for each, first in enumerate(firsts[kinds.ravel()].tolist()):
        if each != first:
            yield first, "repeated_boxes", f"is repeated by object {numbers[each]}, and both are kept"


def _left_out(stored: Source, rows: Array, objects: Annotations) -> _Found:
    """The repeats that a source has removed itself."""
    for row, start in zip(rows.tolist(), objects.starts.tolist(), strict=False):
        table, _, index, _ = stored.lineage(OBJECTS, row)
        for number, place in table.repeats.get(index, ()) if isinstance(table, AnnotatedTable) else ():
            yield start + number, "repeated_boxes", f"is repeated in {place}, which is left out"


class _Read(NamedTuple):
    rows: Array
    digests: list[bytes]
    labels: list[columns.Label] | None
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
    labels: list[columns.Label]
    faults: list[Fault] = field(default_factory=list)
    flaws: dict[int, str] = field(default_factory=dict)
    unknown: list[Fault] = field(default_factory=list)
    """Rows whose masks hold a number that is no class."""
    boxes: list[tuple[BoxKind, Box]] = field(default_factory=list)
    object_labels: Counter[columns.Label] = field(default_factory=Counter)

    def location(self, row: int) -> Location:
        label = self.labels[row]
        name = None if label == _NO_LABEL else columns.class_name(label, self.dataset._classes)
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
    image = columns.image_column(dataset.columns, column)
    label = columns.label_column(dataset.columns)
    split = CheckedSplit(name, dataset, image, np.zeros(len(dataset), _DIGEST), [_NO_LABEL] * len(dataset))
    source, summary = (
        columns.as_pixels(dataset._pipeline, image),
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
    digests = [*map(_digest, columns.values_of(piece.columns[image]))]
    labels = labels_in(label, piece) if label else None
    return _Read(piece.samples.rows, digests, labels, piece.flaws, [*_unknown_values(dataset, piece)])


def _unknown_values(dataset: Dataset, piece: Piece) -> Iterator[Fault]:
    count = len(dataset._classes or ())
    for name, mask in masks_in(dataset).items() if count else ():
        known = {*range(count), mask.fill}
        for row, pixels in zip(
            piece.samples.rows.tolist(), columns.values_of(piece.columns[name]), strict=True
        ):
            if unknown := [value for value in pixel_counts(pixels) if value not in known]:
                yield Fault(
                    row,
                    f"{name!r} holds {format_list(unknown, 6)}, but the classes are 0 to {count - 1}. "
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
