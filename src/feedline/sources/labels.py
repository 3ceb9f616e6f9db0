"""The one judge of labels that a source has inferred, from folders' names or from a column."""

import re
from collections.abc import Sequence

import numpy as np

from feedline.core.errors import listing, warn
from feedline.core.spec import Array
from feedline.sources.splits import SPLIT_WORDS

_FEWEST_FOR_A_SHARE, _MOST_CLASSES_FOR_EACH_ROW = 20, 0.9
_PART = re.compile(
    r"(jpeg)?images|imgs?|imagesets|annotations?|segmentations|labels|meta(data)?|(train|val|test)[-_ ]?(images|imgs)"
)
# One of these among others is a class: of vehicles, of faces, of forms that are filled in.
_PERHAPS_A_PART = {*SPLIT_WORDS, "data", "dataset", "masks", "unlabeled", "unlabelled"}
_ROW_HEADING = re.compile(r"index|idx|row|unnamed: \d+")
_COORDINATE_HEADING = re.compile(r"x|[xy]_?([012]|min|max|cent(er|re))|c[xy]|left|top|width|height|bbox")
_BOX = re.compile(r"(?<![^\s(\[])-?[\d.]+(,? +-?[\d.]+){3}")


class DoubtfulLabels(UserWarning):
    """Labels that can hardly be meant. The commands put these in their reports."""


def judge(
    source: object, labels: Array, classes: Sequence[str] | None, *, remedy: str, column: str | None = None
) -> None:
    """Warn of labels that can hardly be meant. A source leaves this out where an argument has settled them.

    Args:
        source: The file or folder, for the message.
        labels: A whole number for each row. Negative ones stand for no label.
        classes: The name of each number, if they have any.
        remedy: The sentence that ends the message, with the call that would be right.
        column: The heading of the labels, if the source chose the column.
    """
    if doubt := _doubt_of_column(column) or _doubt_of_names(classes or ()) or _doubt_of_rows(labels, classes):
        warn(DoubtfulLabels(f"The labels of {source} may be wrong: {doubt}. {remedy}"))


def _doubt_of_column(column: str | None) -> str | None:
    for heading, kind in (_ROW_HEADING, "row numbers"), (_COORDINATE_HEADING, "coordinates"):
        if column and heading.fullmatch(column.strip().lower()):
            return f"the column {column!r} is named like one of {kind}"
    return None


def _doubt_of_names(classes: Sequence[str]) -> str | None:
    parts = [name for name in classes if _PART.fullmatch(name.lower())]
    perhaps = [name for name in classes if name.lower() in _PERHAPS_A_PART]
    if parts or len(perhaps) > 1:
        return f"some classes are named like splits or parts of a dataset ({listing(parts + perhaps)})"
    if classes and all(map(_BOX.search, classes)):
        return f"they hold coordinates, as {classes[0][:80]!r} does"
    return None


def _doubt_of_rows(labels: Array, classes: Sequence[str] | None) -> str | None:
    labels = labels[labels >= 0]
    rows, used = len(labels), np.unique(labels)
    if rows > 1 and len(used) == 1:
        name = classes[used[0]] if classes and used[0] < len(classes) else int(used[0])
        return f"all {rows:,} rows have the one class {name!r}"
    if rows < _FEWEST_FOR_A_SHARE or len(used) <= _MOST_CLASSES_FOR_EACH_ROW * rows:
        return None
    if all(map(str.isdecimal, classes or ())) and (np.diff(labels) == 1).all():
        return "they count up by one, as row numbers do"
    return f"there are {len(used):,} classes for {rows:,} rows"
