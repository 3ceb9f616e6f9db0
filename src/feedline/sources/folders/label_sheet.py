"""A CSV of file and label, matched to the images in a folder."""

import re
import unicodedata
from array import array
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from feedline.core.errors import DataError, listing, suggestion
from feedline.core.spec import Array
from feedline.formats import sheet
from feedline.sources.folders import label_columns
from feedline.sources.folders.label_columns import Lookup
from feedline.sources.folders.table import Names
from feedline.sources.paths import naming

MOST_NUMBERED_CLASSES = 1_000_000
_NUMBER = re.compile(r"[-+]?(\d*[.,])?\d+([eE][-+]?\d+)?")
_NO_VALUE = re.compile(r"nan|n/a|#n/a|#[a-z/0]+[!?]|-?inf(inity)?", re.IGNORECASE)


def read_labels(
    path: Path, top: Path, images: Names, classes: Sequence[str] | None
) -> tuple[Array, Array, Sequence[str]]:
    """For each row of the table, its place in `images` and its label; and the classes."""
    places, codes = array("i"), array("i")
    code_of: dict[str, int] = {}
    lines: dict[str, int] = {}
    with naming(path):
        for line, place, label in _entries(sheet.text_of(path), top, images):
            places.append(place)
            codes.append(code_of.setdefault(label, len(code_of)))
            lines.setdefault(label, line)
        classes = _classes(lines) if classes is None else classes
        labels = _labels(lines, classes)
    return np.frombuffer(places, np.intc), labels[np.frombuffer(codes, np.intc)], classes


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
        elif not row.cell(label) or _NO_VALUE.fullmatch(row.cell(label)):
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


def _classes(lines: dict[str, int]) -> list[str]:
    """Whole numbers are labels as they stand, so that a class with no rows shifts nothing."""
    numbers = [number for number in map(_whole, lines) if number is not None]
    if len(numbers) == len(lines):
        return [str(number) for number in range(max(numbers) + 1)]
    # One stray word would turn the numbers into names, and so renumber them. Letters and long ids are names.
    odd = [label for label in lines if _whole(label) is None and len(label) > 1 and not label.isdecimal()]
    if odd and 2 * sum(bool(_NUMBER.fullmatch(label)) for label in lines) > len(lines):
        raise DataError(
            f"line {lines[odd[0]]:,} has the label {odd[0]!r} among numbers, which must be whole and from 0. "
            f"If the labels are names, list them in classes=. Otherwise use fl.image_files and with_columns"
        )
    spellings: dict[str, str] = {}
    for label, line in lines.items():
        other = spellings.setdefault(_loose(label), label)
        if unicodedata.normalize("NFC", other) != unicodedata.normalize("NFC", label):
            raise DataError(
                f"line {line:,} has the label {label!r}, and line {lines[other]:,} has {other!r}. "
                f"Spell them alike, or list the classes that there are in classes="
            )
    return sorted(spellings.values())


def _labels(lines: dict[str, int], classes: Sequence[str]) -> Array:
    """The label for each text: by its name, else by a near spelling, else as a place in the list."""
    exactly = {name: label for label, name in enumerate(classes)}
    loosely = {_loose(name): label for name, label in exactly.items()}
    if len(loosely) < len(exactly):
        loosely = {}
    if all(_whole(name) is None for name in classes):
        loosely |= {str(label): label for label in range(len(classes))}
    labels = [exactly.get(text, loosely.get(_loose(text))) for text in lines]
    if None in labels:
        text = list(lines)[labels.index(None)]
        raise DataError(
            f"line {lines[text]:,} has the label {text!r}, which is not in classes. "
            f"{suggestion(text, classes)} Add it to classes, or remove the row"
        )
    return np.array(labels, np.int64)


def _loose(label: str) -> str:
    """What is left after the slips of typing. Single letters keep their case, as in sets of handwriting."""
    if (number := _whole(label)) is not None:
        return str(number)
    text = " ".join(unicodedata.normalize("NFKC", label).rstrip(".").split())
    return text.casefold() if len(text) > 1 else text or label


def _whole(text: str) -> int | None:
    """A class number, however a spreadsheet shows it. 1,000 and 1.000 could be either of two."""
    if not _NUMBER.fullmatch(text) or re.search(r"[.,]\d{3}$", text):
        return None
    number = float(text.replace(",", "."))
    return int(number) if number.is_integer() and 0 <= number < MOST_NUMBERED_CLASSES else None
