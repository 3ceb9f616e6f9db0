"""A CSV of file and label, matched to the images in a folder."""

import re
import warnings
from array import array
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from feedline.core.errors import DataError, listing, suggestion
from feedline.core.spec import Array
from feedline.formats import sheet
from feedline.sources import label_columns
from feedline.sources.files import naming
from feedline.sources.image_lookup import Lookup
from feedline.sources.image_table import Names

_WHOLE = re.compile(r"\+?0*(\d{1,6})(?:[.,]0{1,2})?")  # under a million, as a spreadsheet may show it
_NUMBER = re.compile(r"[-+]?\d*[.,]?\d+")


def read_labels(
    path: Path, top: Path, images: Names, classes: Sequence[str] | None
) -> tuple[Array, Array, Sequence[str]]:
    """For each row of the table, its place in `images` and its label; and the classes."""
    places, codes = array("q"), array("q")
    code_of: dict[str, int] = {}
    lines: dict[str, int] = {}
    with naming(path):
        for line, place, label in _entries(sheet.text_of(path), top, images):
            places.append(place)
            codes.append(code_of.setdefault(label, len(code_of)))
            lines.setdefault(label, line)
        classes = _classes(path, lines) if classes is None else classes
        labels = _labels(lines, classes)
    return np.frombuffer(places, np.int64), labels[np.frombuffer(codes, np.int64)], classes


def _entries(text: str, top: Path, images: Names) -> Iterator[tuple[int, int, str]]:
    lookup = Lookup(top, images)
    separator, file, label, heading, width = label_columns.find(text, lookup)
    for row in sheet.rows(text, separator):
        if heading and (row.line <= heading.line or row.cells == heading.cells):  # joined tables repeat it
            continue
        name, places = row.cell(file), lookup.rows(row.cell(file))
        if not places:
            problem = f"names {name[:200]!r}, which is not an image in {top}. Add the file, or remove the row"
        elif len(places) > 1:
            problem = f"names {name!r}, which could be {listing(images[each] for each in places)}. Say which"
        elif not row.cell(label):
            problem = f"has no label for {name!r}. Give it one, or remove the row"
        elif len(row.cells) > width:
            problem = (
                f"has {len(row.cells)} cells, not {width}. Put quotes round any with {separator!r} in it"
            )
        elif "\n" in row.cell(label) or "\r" in row.cell(label):
            problem = f"ends a label of several lines, for {name!r}. Look for a stray quote"
        else:
            yield row.line, places[0], row.cell(label)
            continue
        raise DataError(f"line {row.line:,} {problem}")


def _classes(path: Path, lines: dict[str, int]) -> list[str]:
    """Whole numbers are labels as they stand, so that a class with no rows shifts nothing."""
    numbers = [_whole(label) for label in lines]
    if None not in numbers:
        return [str(number) for number in range(max(number or 0 for number in numbers) + 1)]
    if all(map(_NUMBER.fullmatch, lines)) and any(re.search("[-.,]", label) for label in lines):
        odd = next(label for label in lines if _whole(label) is None)
        raise DataError(
            f"line {lines[odd]:,} has the label {odd!r}, but class numbers are whole and start at 0. "
            f"If the labels are names, list them in classes=. Otherwise use fl.image_files and with_columns"
        )
    spellings: dict[str, str] = {}
    for label in lines:
        if (other := spellings.setdefault(" ".join(label.lower().split()), label)) != label:
            warnings.warn(
                f"{path} has the labels {other!r} and {label!r} (line {lines[label]:,}), which are taken as "
                f"two classes. Spell them alike, or pass classes= to say which there are",
                stacklevel=5,
            )
            break
    return sorted(lines)


def _labels(lines: dict[str, int], classes: Sequence[str]) -> Array:
    label_of = {name: label for label, name in enumerate(classes)}
    if not any(map(_NUMBER.fullmatch, classes)):  # then a number can only be a place in the list
        label_of |= {str(label): label for label in range(len(classes))}
    loosely = {name.lower(): label for name, label in label_of.items()}
    if len(loosely) == len(label_of):
        label_of |= loosely
    labels = []
    for text, line in lines.items():
        spellings = (text, str(_whole(text))) if _WHOLE.fullmatch(text) else (text, text.lower())
        known = [label_of[each] for each in spellings if each in label_of]
        if not known:
            raise DataError(
                f"line {line:,} has the label {text!r}, which is not in classes. "
                f"{suggestion(text, classes)} Add it to classes, or remove the row"
            )
        labels.append(known[0])
    return np.array(labels, np.int64)


def _whole(text: str) -> int | None:
    match = _WHOLE.fullmatch(text)
    return int(match[1]) if match else None
