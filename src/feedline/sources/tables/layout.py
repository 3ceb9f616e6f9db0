"""The separator and the headings of delimited text, as the columns that the user has named show them."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from feedline.core.errors import DataError, suggestion
from feedline.formats import grid, sheet
from feedline.formats.grid import Grid
from feedline.formats.sheet import Row
from feedline.sources.paths import RAW_EXTENSIONS

Known = Callable[[Iterable[str]], set[str]]
"""Picks out the cells that name images."""


class _Layout(NamedTuple):
    separator: str
    above: Row | None
    names: list[str]


def parsed(text: str, image: str | int, labels: Sequence[object], known: Known) -> Grid:
    heads = sheet.heads(text)
    if wanted := [key for key in (image, *labels) if isinstance(key, str)]:
        layout = _by_headings(heads, wanted)
    else:
        assert isinstance(image, int)
        if not (found := _by_images(heads, image, known)):
            raise DataError(
                f"its column {image} names no image below root. It starts {sheet.start_of(text)}. "
                "Check root, and count columns from 0"
            )
        layout = found
    table = grid.of_text(text, *layout)
    grid.refuse_stray_quotes(text, layout.separator, table)
    return table


def plain(heading: str) -> str:
    """Without what differs from one typist to the next."""
    return re.sub(r"[\s_-]+", "", heading.casefold())


def _by_headings(heads: dict[str, list[Row]], wanted: list[str]) -> _Layout:
    """The headings are the first row that has them all. A space separates only where nothing else does."""
    for separator, rows in heads.items():
        for number, row in enumerate(rows):
            if {*map(plain, wanted)} <= {*map(plain, row.cells)}:
                return _headed(separator, row, rows[number + 1 :])
    starts = [row.cells for rows in heads.values() for row in rows[:5]]
    nearest = max(starts, key=lambda cells: (len({*wanted} & {*cells}), len(cells)), default=[])
    lacking = next((name for name in wanted if plain(name) not in map(plain, nearest)), wanted[0])
    raise DataError(
        f"it has no column {lacking!r}. {suggestion(lacking, nearest)} If it has no headings, give numbers from 0"
    )


def _headed(separator: str, heading: Row, body: list[Row]) -> _Layout:
    """R and CelebA put no heading over the names of the rows."""
    is_short = separator.isspace() and {len(row.cells) for row in body} == {len(heading.cells) + 1}
    return _Layout(separator, heading, [""] * is_short + heading.cells)


def _by_images(heads: dict[str, list[Row]], image: int, known: Known) -> _Layout | None:
    """The rows start with the first image, or above it with one that is missing."""
    images = known(row.cell(image) for rows in heads.values() for row in rows)
    counts = {each: sum(row.cell(image) in images for row in rows) for each, rows in heads.items()}
    if not any(counts.values()):
        return None
    separator = max(counts, key=counts.__getitem__)
    rows = heads[separator]
    start = next(number for number, row in enumerate(rows) if row.cell(image) in images)
    first = rows[start]
    values = {cell for row in rows if row.cell(image) in images for cell in row.cells if cell}

    def is_data(row: Row) -> bool:
        cell = row.cell(image)
        looks_like_it = re.search(r"[\d/\\]", cell) or not values.isdisjoint(row.cells)
        return cell.lower().endswith(RAW_EXTENSIONS) or bool(
            looks_like_it and len(row.cells) == len(first.cells)
        )

    start = next(number for number, row in enumerate(rows) if number == start or is_data(row))
    above = rows[start - 1] if start else None
    if above and (len(above.cells) > 1 or len(first.cells) == 1):
        headed = _headed(separator, above, rows[start:])
        if len(headed.names) >= len(first.cells):
            return headed
    width = len(first.cells) if separator == " " else first.width
    return _Layout(separator, above, [f"column_{number}" for number in range(width)])
