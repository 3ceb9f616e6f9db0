"""Tables of columns and classes."""

from collections.abc import Mapping
from itertools import chain
from typing import TYPE_CHECKING

from rich.cells import cell_len

from feedline.cli.console import out
from feedline.core.errors import printable

if TYPE_CHECKING:
    from feedline.tools.census import Census

_MOST_CLASSES = 200


def print_table(heading: str, by_split: Mapping[str, Mapping[str, str]], align: str) -> None:
    """A row for each key, and a column for each split. Rich's tables would cut a long name short."""
    keys = [*dict.fromkeys(chain.from_iterable(by_split.values()))]
    if not keys:
        return
    rows = [[heading, *by_split]]
    rows += [
        [printable(key), *(each.get(key, "-") for each in by_split.values())] for key in keys[:_MOST_CLASSES]
    ]
    first, *widths = (max(map(cell_len, cells)) for cells in zip(*rows, strict=True))
    out.print()
    for key, *cells in rows:
        padded = (f"{cell:{align}{width}}" for cell, width in zip(cells, widths, strict=True))
        out.print("  ".join([key + " " * (first - cell_len(key)), *padded]).rstrip())
    if len(keys) > _MOST_CLASSES:
        out.print(f"and {len(keys) - _MOST_CLASSES:,} more, which --json lists")


def print_shares(by_split: Mapping[str, Mapping[str, Mapping[str, float]]]) -> None:
    """A table for each mask column, of the share of its pixels that each class has."""
    for column in dict.fromkeys(chain.from_iterable(by_split.values())):
        cells = {
            split: {name: _percent(share) for name, share in shares.get(column, {}).items()}
            for split, shares in by_split.items()
        }
        print_table(f"class in {printable(column)}", cells, ">")


def print_objects(by_split: Mapping[str, Mapping[str, "Census"]]) -> None:
    """Two tables for each column of objects: their numbers and sizes, and their classes."""
    for column in dict.fromkeys(chain.from_iterable(by_split.values())):
        found = {split: each[column] for split, each in by_split.items() if column in each}
        print_table(printable(column), {split: _summary(each) for split, each in found.items()}, ">")
        counts = {split: with_commas(each["by_class"]) for split, each in found.items()}
        print_table(f"class in {printable(column)}", counts, ">")


def with_commas(counts: Mapping[str, int]) -> dict[str, str]:
    return {key: f"{count:,}" for key, count in counts.items()}


def _summary(census: "Census") -> dict[str, str]:
    sizes, per_image = with_commas(census["by_size"]), census["per_image"]
    return {
        "in all": f"{census['count']:,}",
        "small (box under 32x32)": sizes["small"],
        "medium": sizes["medium"],
        "large (from 96x96)": sizes["large"],
        "mean an image": f"{per_image['mean']:,.1f}",
        "median an image": f"{per_image['median']:,}",
        "most in an image": f"{per_image['max']:,}",
        "images with none": f"{census['images_without']:,}",
    }


def _percent(share: float) -> str:
    return "<0.01%" if 0 < share < 0.0001 else f"{share:.2%}"
