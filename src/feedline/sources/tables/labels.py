"""A column's cells as labels, and the classes that they name."""

import re
import unicodedata
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow.compute as pc

from feedline.core.errors import DataError, suggestion
from feedline.core.spec import Array
from feedline.formats.grid import Cells
from feedline.sources.splits import share_classes

MOST_NUMBERED_CLASSES = 1_000_000
_NUMBER = re.compile(r"[-+]?(\d*[.,])?\d+([eE][-+]?\d+)?")
_SEVERAL_NUMBERS = r"^(\S+\s+)?(-?[\d.]+[\s,]+){3}-?[\d.]+([\s,]|$)|^-?[\d.]+(\s+-?[\d.]+)+$"
_NO_VALUE = re.compile(r"|nan|n/a|#n/a|#[a-z/0]+[!?]|-?inf(inity)?", re.IGNORECASE)


def labels_of(
    cells: Cells,
    classes: Sequence[str] | None,
    place: Callable[[int], str],
    training: Sequence[str] | None = None,
) -> tuple[Array, Sequence[str]]:
    """The label of each cell of text, and the classes. `place` names a cell's row.

    Without `classes`, a held-out split takes those of its `training` split.
    """
    distinct = cells.dictionary_encode()
    codes, texts = distinct.indices.to_numpy(), distinct.dictionary.to_pylist()

    def first(text: str) -> str:
        return place(int(np.argmax(codes == texts.index(text))))

    for text in texts:
        if _NO_VALUE.fullmatch(text) and not (text and text in (classes or ())):
            raise DataError(f"{first(text)} has no label. Give it one, or remove the row")
        if "\n" in text or "\r" in text:
            raise DataError(f"{first(text)} ends a label of several lines. Look for a stray quote")
    if classes is None:
        known = {_loose(name): name for name in training or ()}
        names = {known.get(_loose(text), text) for text in texts}
        is_by_name = names <= {*known.values()} or not (
            all(map(str.isdecimal, known)) or names.isdisjoint(known.values())
        )
        own = sorted(names) if known and is_by_name else _classes(texts, first)
        are_places = all(_whole(text) is not None for text in texts) and not any(map(str.isdecimal, known))
        classes = own if are_places else share_classes(own, training)
    return _labels(texts, classes, first)[codes], classes


def _classes(texts: list[str], first: Callable[[str], str]) -> list[str]:
    """Whole numbers are labels as they stand, so that a class with no rows shifts nothing."""
    numbers = [number for number in map(_whole, texts) if number is not None]
    if len(numbers) == len(texts):
        return [str(number) for number in range(max(numbers, default=-1) + 1)]
    # One stray word would turn the numbers into names, and so renumber them. Letters and long ids are names.
    odd = [label for label in texts if _whole(label) is None and len(label) > 1 and not label.isdecimal()]
    if odd and 2 * sum(bool(_NUMBER.fullmatch(label)) for label in texts) > len(texts):
        raise DataError(
            f"{first(odd[0])} has the label {odd[0]!r} among numbers, which must be whole and from 0. "
            f"If the labels are names, list them in classes=. If they are measurements, leave label= out of "
            "fl.from_table, and the column comes along as it is"
        )
    spellings: dict[str, str] = {}
    for label in texts:
        other = spellings.setdefault(_loose(label), label)
        if unicodedata.normalize("NFC", other) != unicodedata.normalize("NFC", label):
            raise DataError(
                f"{first(label)} has the label {label!r}, and {first(other)} has {other!r}. "
                f"Spell them alike, or list the classes that there are in classes="
            )
    return sorted(spellings.values())


def _labels(texts: list[str], classes: Sequence[str], first: Callable[[str], str]) -> Array:
    """The label for each text: by its name, else by a near spelling, else as a place in the list."""
    exactly = {name: label for label, name in enumerate(classes)}
    loosely = {_loose(name): label for name, label in exactly.items()}
    if len(loosely) < len(exactly):
        loosely = {}
    if all(_whole(name) is None for name in classes):
        loosely |= {str(label): label for label in range(len(classes))}
    labels = [exactly.get(text, loosely.get(_loose(text))) for text in texts]
    if None in labels:
        text = texts[labels.index(None)]
        raise DataError(
            f"{first(text)} has the label {text!r}, which is not in classes. "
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


def refuse_boxes(cells: Cells, place: Callable[[int], str]) -> None:
    """For a column that nobody has named as the labels."""
    distinct = cells.unique()
    for text in distinct.filter(pc.match_substring_regex(distinct, _SEVERAL_NUMBERS))[:1].to_pylist():
        raise DataError(
            f"{place(pc.index(cells, text).as_py())} has the label {text[:60]!r}, which holds a box or "
            "other numbers. Give the class a column of its own, in the file or in a frame"
        )
