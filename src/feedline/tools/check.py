"""What is wrong with a dataset on disk: unreadable rows, repeated images, bad boxes and uneven classes."""

import hashlib
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Literal, NotRequired, TypeAlias, TypedDict, get_args

import numpy as np

from feedline.batch.column import Column
from feedline.batch.objects import Annotations
from feedline.core.errors import DataError, format_list
from feedline.core.spec import Array
from feedline.engine.columns import (
    Label,
    choose_image_column,
    ensure_decoded,
    find_label_column,
    format_label,
    get_values,
)
from feedline.engine.dataset import Dataset
from feedline.engine.source import Source
from feedline.ops.fitting import find_misplaced, paths_to_files
from feedline.sources.detection.table import AnnotatedTable
from feedline.sources.folders.pairs import list_unpaired_files, list_used_files
from feedline.sources.paths import MissingFiles
from feedline.tools.data import DataArgument
from feedline.tools.scan import BadRow, Progress, RowBlock, scan, skip_row
from feedline.tools.stats import count_pixels, get_labels, name_counts
from feedline.tools.targets import (
    OBJECTS,
    clip_to_image,
    find_stored_objects,
    get_annotations,
    get_mask_targets,
    get_object_targets,
)

BoxKind: TypeAlias = Literal["empty_boxes", "outside_boxes", "repeated_boxes"]
_BoxProblems: TypeAlias = Iterator[tuple[int, BoxKind, str]]
"""For each bad box: its index among the objects of a block, its kind, and what is wrong."""

_BOX_KINDS: tuple[BoxKind, ...] = get_args(BoxKind)
_DIGEST = np.dtype("S16")
_NO_LABEL = -1  # as the hidden labels of a test set are stored
_MAX_BALANCED_RATIO = 2  # of the largest class to the smallest
_RESERVED_CLASSES = ("background", "N/A")  # as sources name the labels that no object may have


class Location(TypedDict):
    split: str
    row: int
    path: str | None
    label: str | None


class RowProblem(TypedDict):
    split: str | None
    row: int | None
    """None if the whole split cannot be opened. A missing file has neither split nor row."""
    path: str | None
    error: str
    targets: NotRequired[list[str]]
    """The files of the row's masks and aligned images."""


class BadBox(Location):
    """A box that is empty, outside its image or repeated. `label` is the object's."""

    column: str
    object: int
    """Its index among the row's objects."""
    box: list[float]
    error: str


class Balance(TypedDict):
    imbalanced: bool
    largest: str
    smallest: str
    class_counts: dict[str, int]


class Findings(TypedDict):
    """What `feedline check --json` prints."""

    format: str
    rows: dict[str, int]
    unreadable: list[RowProblem]
    suspect: list[RowProblem]
    """Rows that load with a warning."""
    unpaired: NotRequired[list[RowProblem]]
    """Only for data with targets, or with skipped files."""
    unknown_values: NotRequired[list[RowProblem]]
    """Only for data with targets that are not objects."""
    empty_boxes: NotRequired[list[BadBox]]
    outside_boxes: NotRequired[list[BadBox]]
    repeated_boxes: NotRequired[list[BadBox]]
    """These three are only for data with objects."""
    duplicates: list[list[Location]]
    shared: list[list[Location]]
    conflicts: list[list[Location]]
    """In these three, each inner list has the rows with one image."""
    balance: dict[str, Balance]


@dataclass
class CheckedSplit:
    """What is remembered of each row of a split."""

    name: str
    dataset: Dataset
    image_name: str
    digests: Array
    """The hash of each row's pixels. It is empty for a row that cannot be read."""
    labels: list[Label]
    unreadable: list[BadRow] = field(default_factory=list)
    warnings: dict[int, str] = field(default_factory=dict)
    unknown_values: list[BadRow] = field(default_factory=list)
    """Rows whose masks hold a number that is no class."""
    bad_boxes: list[tuple[BoxKind, BadBox]] = field(default_factory=list)
    object_labels: Counter[Label] = field(default_factory=Counter)

    def locate(self, row: int) -> Location:
        label = self.labels[row]
        name = None if label == _NO_LABEL else format_label(label, self.dataset._classes)
        return {"split": self.name, "row": row, "path": self.dataset._pipeline.origin(row), "label": name}

    def describe_problem(self, row: int, error: str) -> RowProblem:
        path = self.dataset._pipeline.origin(row)
        problem: RowProblem = {"split": self.name, "row": row, "path": path, "error": error}
        if targets := self.dataset._image_targets:
            names = [name for name in targets if name not in get_object_targets(self.dataset)]
            problem["targets"] = [
                file for name in names for file in self._list_files(name, row) if file != path
            ]
        return problem

    def _list_files(self, name: str, row: int) -> list[str]:
        """Return the file of a column's value, if it is a file of its own."""
        table, stored_name, index, _ = self.dataset._pipeline.lineage(name, row)
        with suppress(DataError):  # which is the problem being reported
            column = paths_to_files(
                Column(table.read(stored_name, np.array([index]))), table.columns[stored_name]
            )
            return [*map(os.fsdecode, column.paths)]
        return []


def check_dataset(
    data: DataArgument, column: str | None, progress: Progress, only_split: str | None = None
) -> tuple[Findings, Mapping[str, CheckedSplit]]:
    """Decode every row of every split, or of only one. Return the findings, and the splits for drawing thumbnails."""
    data_format, split_names = data.survey(only_split)
    splits: list[CheckedSplit] = []
    unreadable: list[RowProblem] = []
    skipped: list[RowProblem] = []
    for name, wanted in split_names.items():
        try:
            dataset, absent = _open_skipping_missing(data, wanted)
        except (DataError, FileNotFoundError) as error:  # the other splits can still be checked
            unreadable.append({"split": name, "row": None, "path": None, "error": str(error)})
            continue
        (skipped if data.missing == "skip" else unreadable).extend(absent)
        split = _check_images(name, dataset, column, progress)
        for objects_name in get_object_targets(dataset):
            _check_boxes(split, objects_name, progress)
        unreadable += [split.describe_problem(*bad_row) for bad_row in split.unreadable]
        splits.append(split)
    groups = _group_equal_images(splits)
    findings: Findings = {
        "format": data_format,
        "rows": {split.name: len(split.dataset) for split in splits},
        "unreadable": unreadable,
        "suspect": [
            split.describe_problem(*pair) for split in splits for pair in sorted(split.warnings.items())
        ],
        "duplicates": [part for group in groups for part in _group_by_split(group) if len(part) > 1],
        "shared": [group for group in groups if len(_group_by_split(group)) > 1],
        "conflicts": [group for group in groups if len({row["label"] for row in group} - {None}) > 1],
        "balance": {split.name: balance for split in splits if (balance := _measure_balance(split))},
    }
    datasets = [split.dataset for split in splits]
    if skipped or any(dataset._image_targets for dataset in datasets):
        by_path = {problem["path"]: problem for problem in [*skipped, *_find_unpaired(datasets)]}
        findings["unpaired"] = [*by_path.values()]
    if any(dataset._image_targets.keys() - get_object_targets(dataset).keys() for dataset in datasets):
        findings["unknown_values"] = [
            split.describe_problem(*bad_row) for split in splits for bad_row in split.unknown_values
        ]
    if any(map(get_object_targets, datasets)):
        for key in _BOX_KINDS:
            findings[key] = [box for split in splits for kind, box in split.bad_boxes if kind == key]
    return findings, {split.name: split for split in splits}


def _open_skipping_missing(data: DataArgument, split: str | None) -> tuple[Dataset, list[RowProblem]]:
    """Return the rows that are there, and the files that are not."""
    try:
        return replace(data, missing="error").open(split), []
    except MissingFiles as error:
        return replace(data, missing="skip").open(split), _describe_files(error.problems)


def _describe_files(errors: Mapping[str, str]) -> list[RowProblem]:
    return [{"split": None, "row": None, "path": path, "error": error} for path, error in errors.items()]


def _find_unpaired(datasets: Sequence[Dataset]) -> list[RowProblem]:
    """Return the images and targets that lack a partner. Splits may share a folder, so no split must use them."""
    errors = dict(pair for dataset in datasets for pair in list_unpaired_files(dataset))
    if errors and len(datasets) > 1:
        for dataset in datasets:
            images = (
                set(map(dataset._pipeline.origin, range(len(dataset))))
                - dict(list_unpaired_files(dataset)).keys()
            )
            for path in filter(None, [*images, *list_used_files(dataset)]):
                errors.pop(path, None)
    return _describe_files(errors)


def _check_images(name: str, dataset: Dataset, column: str | None, progress: Progress) -> CheckedSplit:
    """Read every column of every row, noting its image's hash, its label and whatever is wrong with it."""
    image, label = choose_image_column(dataset.columns, column), find_label_column(dataset.columns)
    split = CheckedSplit(name, dataset, image, np.zeros(len(dataset), _DIGEST), [_NO_LABEL] * len(dataset))

    def record(block: RowBlock) -> tuple[dict[int, str], list[BadRow]]:
        rows = slice(block.context.rows[0], block.context.rows[-1] + 1)  # no other thread writes to these
        split.digests[rows] = [*map(_hash_pixels, get_values(block.columns[image]))]
        if label:
            split.labels[rows] = get_labels(label, block)
        return block.warnings, [*_find_unknown_values(dataset, block)]

    source, bar = ensure_decoded(dataset._pipeline, image), progress(f"Reading {name}", len(dataset))
    for warnings, unknown_values in scan(source, [*dataset.columns], record, bar, split.unreadable.append):
        split.warnings |= warnings
        split.unknown_values += unknown_values
    return split


def _hash_pixels(pixels: Array) -> bytes:
    digest = hashlib.sha256(repr(pixels.shape).encode())
    digest.update(np.ascontiguousarray(pixels).data)
    return digest.digest()[: _DIGEST.itemsize]


def _find_unknown_values(dataset: Dataset, block: RowBlock) -> Iterator[BadRow]:
    if not (class_count := len(dataset._classes or ())):
        return
    for name, mask in get_mask_targets(dataset).items():
        known = {*range(class_count), mask.fill}
        for row, pixels in zip(block.context.rows.tolist(), get_values(block.columns[name]), strict=True):
            if unknown := [value for value in count_pixels(pixels) if value not in known]:
                yield BadRow(
                    row,
                    f"{name!r} holds {format_list(unknown, 6)}, but the classes are 0 to {class_count - 1}. "
                    "Name more classes, renumber with values, or give the number to ignore as fill.",
                )


def _check_boxes(split: CheckedSplit, column: str, progress: Progress) -> None:
    """Note the bad boxes and the labels of a column of objects. Unreadable rows have been noted already."""
    if (stored := find_stored_objects(split.dataset._pipeline, column)) is None:
        return

    def summarize(block: RowBlock) -> tuple[list[tuple[BoxKind, BadBox]], list[int]]:
        objects = get_annotations(block.columns[OBJECTS])
        labels = clip_to_image(objects).fields.get("labels", np.empty(0))
        return [*_find_bad_boxes(split, column, stored, block.context.rows, objects)], labels.tolist()

    bar = progress(f"Checking the boxes of {split.name}", len(stored))
    for bad_boxes, labels in scan(stored, [OBJECTS], summarize, bar, skip_row):
        split.bad_boxes += bad_boxes
        split.object_labels.update(labels)


def _find_bad_boxes(
    split: CheckedSplit, column: str, stored: Source, rows: Array, objects: Annotations
) -> Iterator[tuple[BoxKind, BadBox]]:
    """Yield the bad boxes among `objects`, which are these rows of `stored`."""
    owners, numbers, labels = objects.owners, objects.numbers, objects.fields.get("labels")
    problems = [
        *_find_misplaced(objects),
        *_find_repeats(objects),
        *_list_dropped_repeats(stored, rows, objects),
    ]
    for index, kind, problem in sorted(problems):
        label = None if labels is None else format_label(int(labels[index]), split.dataset._classes)
        corners = [round(value, 2) for value in objects.boxes[index].tolist()]
        which = f"object {numbers[index]} ({label})" if label else f"object {numbers[index]}"
        where = "from ({:g}, {:g}) to ({:g}, {:g})".format(*corners)
        box: BadBox = {
            **split.locate(int(rows[owners[index]])),
            "label": label,
            "column": column,
            "object": int(numbers[index]),
            "box": corners,
            "error": f"{which}, {where}, {problem}",
        }
        yield kind, box


def _find_misplaced(objects: Annotations) -> _BoxProblems:
    sides = objects.sizes[objects.owners, ::-1]
    faults = find_misplaced(objects.boxes, sides)
    for index in np.flatnonzero(faults.empty).tolist():
        yield index, "empty_boxes", "has no area, and is left out"
    for has_fault, problem in (
        (faults.outside, "is outside the image, which ends at ({}, {}), and is left out"),
        (faults.overshooting, "reaches far past the image, which ends at ({}, {}), and is clipped"),
    ):
        for index in np.flatnonzero(has_fault).tolist():
            yield index, "outside_boxes", problem.format(*sides[index])


def _find_repeats(objects: Annotations) -> _BoxProblems:
    labels, numbers = objects.fields.get("labels", objects.owners), objects.numbers
    keys = np.column_stack([objects.owners, labels, objects.boxes])
    _, firsts, group_ids = np.unique(keys, axis=0, return_index=True, return_inverse=True)
    for index, first in enumerate(firsts[group_ids.ravel()].tolist()):
        if index != first:
            yield first, "repeated_boxes", f"is repeated by object {numbers[index]}, and both are kept"


def _list_dropped_repeats(stored: Source, rows: Array, objects: Annotations) -> _BoxProblems:
    """Yield the repeats that the source has removed itself."""
    for row, start in zip(rows.tolist(), objects.starts.tolist(), strict=False):
        table, _, index, _ = stored.lineage(OBJECTS, row)
        if isinstance(table, AnnotatedTable):
            for number, where in table.repeats.get(index, ()):
                yield start + number, "repeated_boxes", f"is repeated in {where}, which is left out"


def _group_equal_images(splits: list[CheckedSplit]) -> list[list[Location]]:
    """Return the groups of rows whose pixels are equal, in the order of their first rows."""
    digests = np.concatenate([np.zeros(0, _DIGEST), *(split.digests for split in splits)])
    _, group_ids, counts = np.unique(digests, return_inverse=True, return_counts=True)
    is_repeated = (counts[group_ids] > 1) & (digests != b"")
    groups: dict[int, list[Location]] = {}
    start = 0
    for split in splits:
        for row in np.flatnonzero(is_repeated[start : start + len(split.digests)]).tolist():
            groups.setdefault(int(group_ids[start + row]), []).append(split.locate(row))
        start += len(split.digests)
    return [*groups.values()]


def _group_by_split(group: list[Location]) -> list[list[Location]]:
    names = dict.fromkeys(location["split"] for location in group)
    return [[location for location in group if location["split"] == name] for name in names]


def _measure_balance(split: CheckedSplit) -> Balance | None:
    """Count the rows of each class or, if the rows have no labels, the objects."""
    labels = Counter(split.labels)
    del labels[_NO_LABEL]
    if labels:
        counts = name_counts(labels, split.dataset.classes)
    elif split.object_labels:
        counts = name_counts(split.object_labels, split.dataset.classes)
        counts = {name: count for name, count in counts.items() if count or name not in _RESERVED_CLASSES}
    else:
        return None
    largest, smallest = max(counts, key=counts.__getitem__), min(counts, key=counts.__getitem__)
    is_imbalanced = counts[largest] > _MAX_BALANCED_RATIO * counts[smallest]
    return {"imbalanced": is_imbalanced, "largest": largest, "smallest": smallest, "class_counts": counts}
