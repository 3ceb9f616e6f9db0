"""The cells of a table as labels, tags and typed values."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from feedline.core.errors import DataError, format_list, suggest_name
from feedline.core.spec import Array
from feedline.io.tables import TEXT, ArrowArray, ArrowColumns, as_text, flags, is_list, is_string
from feedline.sources.splits import share_classes

_NULLS = pa.csv.ConvertOptions().null_values
# With a leading zero or more digits than an int64 holds, it is an id.
_PLAIN_NUMBER = r"^[-+]?(((0|[1-9]\d{0,17})(\.\d*)?|\.\d+)([eE][-+]?\d+)?|(?i:inf))$"
_CELLS_TRIED = 100

MAX_NUMBERED_CLASSES = 1_000_000
_NUMBER = re.compile(r"[-+]?(\d*[.,])?\d+([eE][-+]?\d+)?")
_SEVERAL_NUMBERS = r"^(\S+\s+)?(-?[\d.]+[\s,]+){3}-?[\d.]+([\s,]|$)|^-?[\d.]+(\s+-?[\d.]+)+$"
_NO_VALUE = re.compile(r"|nan|n/a|#n/a|#[a-z/0]+[!?]|-?inf(inity)?", re.IGNORECASE)


def typed(cells: ArrowArray) -> ArrowArray:
    """Text as numbers or bools, if that is all it holds."""
    values = pc.if_else(pc.is_in(cells, pa.array(_NULLS, TEXT)), pa.scalar(None, TEXT), cells)
    for pattern, kinds in (_PLAIN_NUMBER, (pa.int64(), pa.float64())), ("(?i)^(true|false)$", (pa.bool_(),)):
        tried = values.drop_null()[:_CELLS_TRIED], values
        if all(pc.all(pc.match_substring_regex(each, pattern)).as_py() for each in tried):
            for kind in kinds:
                with suppress(pa.ArrowInvalid):
                    tried[0].cast(kind)  # a cast that fails is slow, as it goes on to the end
                    return pc.utf8_ltrim(values, "+").cast(kind)
    return cells


def may_have_thousands(cells: ArrowArray) -> bool:
    """Whether `1.200` could be twelve hundred, as it is where commas are decimal."""
    tried = cells[:_CELLS_TRIED].drop_null().to_pylist()
    return any("." in cell for cell in tried) and all(
        re.fullmatch(r"(-?[1-9]\d{0,2}(\.\d{3})*|0)?", cell) for cell in tried
    )


def has_decimal_commas(cells: ArrowArray) -> bool:
    """Or thousands, or a list: there is no telling."""
    tried = cells[:_CELLS_TRIED].drop_null().to_pylist() if cells.type == TEXT else []
    return any("," in cell for cell in tried) and all(
        re.fullmatch(r"(-?\d+(,\d+)?)?", cell) for cell in tried
    )


def filled(cells: ArrowArray) -> ArrowArray:
    """Without nulls: they are NaN among numbers, as in pandas, and otherwise empty."""
    kind, types = cells.type, pa.types
    if types.is_struct(kind) and kind.num_fields:
        return pa.StructArray.from_arrays([*map(filled, cells.flatten())], [part.name for part in kind])
    if types.is_fixed_size_list(kind) and not cells.null_count:
        return pa.FixedSizeListArray.from_arrays(filled(cells.flatten()), kind.list_size)
    if is_list(kind):
        ends = np.cumsum(flags(cells.value_lengths().fill_null(0)), dtype=np.int64)
        return pa.LargeListArray.from_arrays(np.r_[0, ends], filled(cells.flatten()))
    if is_string(kind) or types.is_null(kind) or types.is_temporal(kind):
        return cells.cast(TEXT).fill_null("")
    if types.is_decimal(kind) or (cells.null_count and (types.is_integer(kind) or types.is_boolean(kind))):
        cells = cells.cast(pa.float64(), safe=False)
    if cells.null_count and types.is_floating(cells.type):
        return pa.array(flags(cells))
    return cells.fill_null(b"") if types.is_binary(kind) or types.is_large_binary(kind) else cells


def labels_of(
    cells: ArrowArray,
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
            f"{suggest_name(text, classes)} Add it to classes, or remove the row"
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
    return int(number) if number.is_integer() and 0 <= number < MAX_NUMBERED_CLASSES else None


def refuse_boxes(cells: ArrowArray, place: Callable[[int], str]) -> None:
    """For a column that nobody has named as the labels."""
    distinct = cells.unique()
    for text in distinct.filter(pc.match_substring_regex(distinct, _SEVERAL_NUMBERS))[:1].to_pylist():
        raise DataError(
            f"{place(pc.index(cells, text).as_py())} has the label {text[:60]!r}, which holds a box or "
            "other numbers. Give the class a column of its own, in the file or in a frame"
        )


class Tags(NamedTuple):
    """The labels of all rows, one after another. They are made multi-hot a batch at a time."""

    starts: Array
    labels: Array
    classes: Sequence[str]

    def take(self, rows: Array) -> "Tags":
        """`rows` are in order."""
        counts = np.diff(self.starts)
        is_kept = np.isin(np.arange(len(counts)), rows)
        return Tags(np.r_[0, counts[rows].cumsum()], self.labels[is_kept.repeat(counts)], self.classes)

    def multi_hot(self, indices: Array) -> Array:
        out = np.zeros((len(indices), len(self.classes)), np.float32)
        for place, row in enumerate(indices.tolist()):
            out[place, self.labels[self.starts[row] : self.starts[row + 1]]] = 1
        return out


def tags_of(
    table: ArrowColumns, columns: list[int], classes: Sequence[str] | None, training: Sequence[str] | None
) -> Tags:
    """From one column of tags, or from a column of flags for each class."""
    if len(columns) == 1:
        rows, cells = _split(table.columns[columns[0]], table.names[columns[0]])
    else:
        names = [table.names[column] for column in columns]
        rows, places = np.nonzero(np.stack([_flags(table, column) for column in columns], axis=1))
        cells, classes = pa.array(names, TEXT).take(places), classes or share_classes(names, training)
    labels, classes = labels_of(cells, classes, lambda tag: table.place(int(rows[tag])), training)
    return Tags(np.searchsorted(rows, np.arange(len(table) + 1)), labels, classes)


def _split(cells: ArrowArray, name: str) -> tuple[Array, ArrowArray]:
    """Every tag, and its row."""
    if not is_list(cells.type):
        cells = as_text(cells, name)
        has_marks = pc.any(pc.match_substring_regex(cells, r"[,;|\[]")).as_py()
        cells = pc.split_pattern_regex(cells, "[,;|]") if has_marks else pc.utf8_split_whitespace(cells)
        tags = pc.utf8_trim(cells.flatten(), " []'\"")  # pandas saves a list as Python writes it
    else:
        tags = as_text(cells.flatten(), name)
    rows = np.repeat(np.arange(len(cells)), flags(cells.value_lengths().fill_null(0)))
    is_tag = flags(pc.not_equal(tags, ""))
    return rows[is_tag], tags.filter(is_tag)


def _flags(table: ArrowColumns, column: int) -> Array:
    given = table.columns[column]
    cells = typed(given) if is_string(given.type) else given
    values = flags(cells.cast(pa.float64())) if pa.types.is_primitive(cells.type) else np.array([np.nan])
    if not (np.isin(values, (0, 1)).all() or np.isin(values, (-1, 1)).all()):
        found = format_list(as_text(given, table.names[column]).unique().to_pylist(), 5)
        raise DataError(
            f"each of several label columns must hold 0 and 1, or -1 and 1, but {table.names[column]!r} has "
            f"{found}. Leave it out of label=, and it comes along as it is"
        )
    is_set: Array = values == 1
    return is_set
