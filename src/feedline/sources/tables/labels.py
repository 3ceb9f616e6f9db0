"""Turning a table's cells into labels, multi-hot tags, and typed values."""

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
from feedline.io.arrow import is_list, is_string
from feedline.io.tables import TEXT, ArrowArray, ArrowColumns, as_text, to_mask
from feedline.sources.splits import share_classes
from feedline.sources.tables.columns import LabelKey, find_label_columns

_MAX_NUMBERED_CLASSES = 1_000_000
_CELLS_TRIED = 100
_NULLS = pa.csv.ConvertOptions().null_values
_NO_LABEL = re.compile(r"|nan|n/a|#n/a|#[a-z/0]+[!?]|-?inf(inity)?", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?(\d*[.,])?\d+([eE][-+]?\d+)?")
_SEVERAL_NUMBERS = r"^(\S+\s+)?(-?[\d.]+[\s,]+){3}-?[\d.]+([\s,]|$)|^-?[\d.]+(\s+-?[\d.]+)+$"
# With a leading zero, or more digits than an int64 holds, a cell is an id and stays text.
_PLAIN_NUMBER = r"^[-+]?(((0|[1-9]\d{0,17})(\.\d*)?|\.\d+)([eE][-+]?\d+)?|(?i:inf))$"
_TYPES_BY_PATTERN = {_PLAIN_NUMBER: (pa.int64(), pa.float64()), "(?i)^(true|false)$": (pa.bool_(),)}


class Tags(NamedTuple):
    """Several labels a row. Those of row `i` are `labels[starts[i] : starts[i + 1]]`."""

    starts: Array
    labels: Array
    classes: Sequence[str]

    def take(self, rows: Array) -> "Tags":
        """Keep these rows, which must be in ascending order."""
        counts = np.diff(self.starts)
        is_kept = np.isin(np.arange(len(counts)), rows)
        return Tags(np.r_[0, counts[rows].cumsum()], self.labels[is_kept.repeat(counts)], self.classes)

    def to_multi_hot(self, indices: Array) -> Array:
        out = np.zeros((len(indices), len(self.classes)), np.float32)
        for position, row in enumerate(indices.tolist()):
            out[position, self.labels[self.starts[row] : self.starts[row + 1]]] = 1
        return out


def read_labels(
    table: ArrowColumns, label: LabelKey, classes: Sequence[str] | None, training: Sequence[str] | None = None
) -> tuple[Array | Tags | None, Sequence[str] | None]:
    """Return the label or tags of every row, and the classes. `training` is as in `encode_labels`."""
    if not (columns := find_label_columns(table, label)):
        return None, classes
    first = table.columns[columns[0]]
    if not isinstance(label, list) and not is_list(first.type):
        return encode_labels(as_text(first, str(label)), classes, table.describe_row, training)
    names = [table.names[column] for column in columns]
    if len(columns) == 1:
        rows, tags = _split_tags(first, names[0])
    else:  # a column of flags for each class
        is_set = np.stack(
            [_parse_flags(table.columns[column], table.names[column]) for column in columns], axis=1
        )
        rows, name_indices = np.nonzero(is_set)
        tags = pa.array(names, TEXT).take(name_indices)
        classes = classes or share_classes(names, training)
    labels, classes = encode_labels(tags, classes, lambda tag: table.describe_row(int(rows[tag])), training)
    return Tags(np.searchsorted(rows, np.arange(len(table) + 1)), labels, classes), classes


def encode_labels(
    cells: ArrowArray,
    classes: Sequence[str] | None,
    describe_row: Callable[[int], str],
    training: Sequence[str] | None,
) -> tuple[Array, Sequence[str]]:
    """Return the label of each cell, and the classes.

    Args:
        cells: A column of text.
        classes: The name of each label, or None to infer them.
        describe_row: Says where a cell is, for messages.
        training: For a held-out split, the training split's classes, whose numbering inferred classes share.
    """
    encoded = cells.dictionary_encode()
    codes, texts = encoded.indices.to_numpy(), encoded.dictionary.to_pylist()

    def describe_first(text: str) -> str:
        return describe_row(int(np.argmax(codes == texts.index(text))))

    for text in texts:
        if _NO_LABEL.fullmatch(text) and not (text and text in (classes or ())):
            raise DataError(f"{describe_first(text)} has no label. Give it one, or remove the row")
        if "\n" in text or "\r" in text:
            raise DataError(f"{describe_first(text)} ends a label of several lines. Look for a stray quote")
    if classes is None:
        known = {_normalize(name): name for name in training or ()}
        names = {known.get(_normalize(text), text) for text in texts}
        is_by_name = names <= {*known.values()} or not (
            all(map(str.isdecimal, known)) or names.isdisjoint(known.values())
        )
        inferred = sorted(names) if known and is_by_name else _infer_classes(texts, describe_first)
        are_indices = all(_parse_index(text) is not None for text in texts) and not any(
            map(str.isdecimal, known)
        )
        classes = inferred if are_indices else share_classes(inferred, training)
    return _look_up_labels(texts, classes, describe_first)[codes], classes


def refuse_boxes(cells: ArrowArray, describe_row: Callable[[int], str]) -> None:
    """Raise if a column that was only inferred to hold the labels has several numbers in a cell."""
    distinct = cells.unique()
    if len(boxes := distinct.filter(pc.match_substring_regex(distinct, _SEVERAL_NUMBERS))):
        text = boxes[0].as_py()
        raise DataError(
            f"{describe_row(pc.index(cells, text).as_py())} has the label {text[:60]!r}, which holds a box or "
            "other numbers. Give the class a column of its own, in the file or in a frame"
        )


def are_one_to_one(folders: ArrowArray, labels: ArrowArray) -> bool:
    """Whether each folder has one label, and each label one folder. Rows with a null are ignored."""
    pairs = (
        pa.table({"folder": folders, "label": labels}).drop_null().group_by(["folder", "label"]).aggregate([])
    )
    return len(pairs) == len(pairs["folder"].unique()) == len(pairs["label"].unique())


def infer_type(cells: ArrowArray) -> ArrowArray:
    """Convert a column of text to numbers or bools, if that is all that it holds."""
    values = pc.if_else(pc.is_in(cells, pa.array(_NULLS, TEXT)), pa.scalar(None, TEXT), cells)
    sample = values.drop_null()[:_CELLS_TRIED]
    for pattern, types in _TYPES_BY_PATTERN.items():
        if all(pc.all(pc.match_substring_regex(part, pattern)).as_py() for part in (sample, values)):
            for arrow_type in types:
                with suppress(pa.ArrowInvalid):
                    sample.cast(arrow_type)  # a cast that fails is slow, as it goes on to the end
                    return pc.utf8_ltrim(values, "+").cast(arrow_type)
    return cells


def has_ambiguous_numbers(cells: ArrowArray, separator: str) -> bool:
    """Whether a column of text has numbers such as `1,200`, or `1.200` in a file with semicolons.

    In those, the mark could be decimal, or could separate thousands.
    """
    sample = cells[:_CELLS_TRIED].drop_null().to_pylist()

    def are_all(pattern: str, mark: str) -> bool:
        return any(mark in cell for cell in sample) and all(re.fullmatch(pattern, cell) for cell in sample)

    return (cells.type == TEXT and are_all(r"(-?\d+(,\d+)?)?", ",")) or (
        separator == ";" and are_all(r"(-?[1-9]\d{0,2}(\.\d{3})*|0)?", ".")
    )


def fill_nulls(cells: ArrowArray) -> ArrowArray:
    """Replace nulls with NaN among numbers, as pandas does, and otherwise with an empty value."""
    kind, types = cells.type, pa.types
    if types.is_struct(kind) and kind.num_fields:
        return pa.StructArray.from_arrays([*map(fill_nulls, cells.flatten())], [field.name for field in kind])
    if types.is_fixed_size_list(kind) and not cells.null_count:
        return pa.FixedSizeListArray.from_arrays(fill_nulls(cells.flatten()), kind.list_size)
    if is_list(kind):
        ends = np.cumsum(to_mask(cells.value_lengths().fill_null(0)), dtype=np.int64)
        return pa.LargeListArray.from_arrays(np.r_[0, ends], fill_nulls(cells.flatten()))
    if is_string(kind) or types.is_null(kind) or types.is_temporal(kind):
        return cells.cast(TEXT).fill_null("")
    if types.is_decimal(kind) or (cells.null_count and (types.is_integer(kind) or types.is_boolean(kind))):
        cells = cells.cast(pa.float64(), safe=False)
    if cells.null_count and types.is_floating(cells.type):
        return pa.array(to_mask(cells))
    return cells.fill_null(b"") if types.is_binary(kind) or types.is_large_binary(kind) else cells


def _infer_classes(texts: list[str], describe_first: Callable[[str], str]) -> list[str]:
    """Sort the names into classes. Whole numbers are labels as they stand, so a class with no rows shifts nothing."""
    numbers = [number for number in map(_parse_index, texts) if number is not None]
    if len(numbers) == len(texts):
        return [str(number) for number in range(max(numbers, default=-1) + 1)]
    # One stray word would turn the numbers into names, and so renumber them. Letters and long ids are names.
    strays = [text for text in texts if _parse_index(text) is None and len(text) > 1 and not text.isdecimal()]
    if strays and 2 * sum(bool(_NUMBER.fullmatch(text)) for text in texts) > len(texts):
        raise DataError(
            f"{describe_first(strays[0])} has the label {strays[0]!r} among numbers, which must be whole and from 0. "
            "If the labels are names, list them in classes=. If they are measurements, leave label= out of "
            "fl.from_table, and the column comes along as it is"
        )
    spellings: dict[str, str] = {}
    for text in texts:
        earlier = spellings.setdefault(_normalize(text), text)
        if unicodedata.normalize("NFC", earlier) != unicodedata.normalize("NFC", text):
            raise DataError(
                f"{describe_first(text)} has the label {text!r}, and {describe_first(earlier)} has {earlier!r}. "
                "Spell them alike, or list the classes that there are in classes="
            )
    return sorted(spellings.values())


def _look_up_labels(texts: list[str], classes: Sequence[str], describe_first: Callable[[str], str]) -> Array:
    """Return the label of each text: by its name, or else by a near spelling, or else as an index into `classes`."""
    exact = {name: label for label, name in enumerate(classes)}
    loose = {_normalize(name): label for name, label in exact.items()}
    if len(loose) < len(exact):
        loose = {}
    if all(_parse_index(name) is None for name in classes):
        loose |= {str(label): label for label in range(len(classes))}
    labels = [exact.get(text, loose.get(_normalize(text))) for text in texts]
    if None in labels:
        text = texts[labels.index(None)]
        raise DataError(
            f"{describe_first(text)} has the label {text!r}, which is not in classes. "
            f"{suggest_name(text, classes)} Add it to classes, or remove the row"
        )
    return np.array(labels, np.int64)


def _normalize(label: str) -> str:
    """Remove slips of typing from a label. Single letters keep their case, as sets of handwriting need."""
    if (number := _parse_index(label)) is not None:
        return str(number)
    text = " ".join(unicodedata.normalize("NFKC", label).rstrip(".").split())
    return text.casefold() if len(text) > 1 else text or label


def _parse_index(text: str) -> int | None:
    """Parse a class number, however a spreadsheet shows it. `1,000` and `1.000` are ambiguous, and give None."""
    if not _NUMBER.fullmatch(text) or re.search(r"[.,]\d{3}$", text):
        return None
    number = float(text.replace(",", "."))
    return int(number) if number.is_integer() and 0 <= number < _MAX_NUMBERED_CLASSES else None


def _split_tags(cells: ArrowArray, header: str) -> tuple[Array, ArrowArray]:
    """Return the row of every tag, and the tags, from a column of lists or of separated words."""
    if is_list(cells.type):
        tags = as_text(cells.flatten(), header)
    else:
        cells = as_text(cells, header)
        has_separators = pc.any(pc.match_substring_regex(cells, r"[,;|\[]")).as_py()
        cells = pc.split_pattern_regex(cells, "[,;|]") if has_separators else pc.utf8_split_whitespace(cells)
        tags = pc.utf8_trim(cells.flatten(), " []'\"")  # pandas saves a list as Python writes it
    rows = np.repeat(np.arange(len(cells)), to_mask(cells.value_lengths().fill_null(0)))
    is_tag = to_mask(pc.not_equal(tags, ""))
    return rows[is_tag], tags.filter(is_tag)


def _parse_flags(cells: ArrowArray, header: str) -> Array:
    """Convert a column of 0 and 1, or of -1 and 1, to bools."""
    typed = infer_type(cells) if is_string(cells.type) else cells
    values = to_mask(typed.cast(pa.float64())) if pa.types.is_primitive(typed.type) else np.array([np.nan])
    if not (np.isin(values, (0, 1)).all() or np.isin(values, (-1, 1)).all()):
        examples = format_list(as_text(cells, header).unique().to_pylist(), 5)
        raise DataError(
            f"each of several label columns must hold 0 and 1, or -1 and 1, but {header!r} has "
            f"{examples}. Leave it out of label=, and it comes along as it is"
        )
    is_set: Array = values == 1
    return is_set
