"""The columns that come along with the images."""

import re
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from feedline.formats.grid import TEXT, Cells, flags, is_list, is_string

_NULLS = pa.csv.ConvertOptions().null_values
# With a leading zero or more digits than an int64 holds, it is an id.
_PLAIN_NUMBER = r"^[-+]?(((0|[1-9]\d{0,17})(\.\d*)?|\.\d+)([eE][-+]?\d+)?|(?i:inf))$"
_CELLS_TRIED = 100


def typed(cells: Cells) -> Cells:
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


def may_have_thousands(cells: Cells) -> bool:
    """Whether `1.200` could be twelve hundred, as it is where commas are decimal."""
    tried = cells[:_CELLS_TRIED].drop_null().to_pylist()
    return any("." in cell for cell in tried) and all(
        re.fullmatch(r"(-?[1-9]\d{0,2}(\.\d{3})*|0)?", cell) for cell in tried
    )


def has_decimal_commas(cells: Cells) -> bool:
    """Or thousands, or a list: there is no telling."""
    tried = cells[:_CELLS_TRIED].drop_null().to_pylist() if cells.type == TEXT else []
    return any("," in cell for cell in tried) and all(
        re.fullmatch(r"(-?\d+(,\d+)?)?", cell) for cell in tried
    )


def filled(cells: Cells) -> Cells:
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
