"""`feedline info`."""

from collections.abc import Mapping
from itertools import chain

from rich.cells import cell_len

from feedline.cli.console import out, print_json, progress
from feedline.cli.options import AsJson, Data
from feedline.core.errors import printable

_MOST_CLASSES = 200


def info(data: Data, as_json: AsJson = False) -> None:
    """Show a dataset's format, splits, columns and class counts. No image is decoded.

    \b
    Examples:
      feedline info data
      feedline info "shards/*.parquet" --json
    """
    from feedline.tools.info import describe

    found = describe(data, progress)
    if as_json:
        print_json(found)
        return
    splits = found["splits"]
    sizes = (f"{name} ({split['rows']:,} rows)" for name, split in splits.items())
    out.print(f"format  {found['format']}\nsplits  {', '.join(sizes)}")
    _table("column", {name: split["columns"] for name, split in splits.items()}, "<")
    counts = {
        name: {key: f"{count:,}" for key, count in split["class_counts"].items()}
        for name, split in splits.items()
    }
    _table("class", counts, ">")


def _table(heading: str, by_split: Mapping[str, Mapping[str, str]], align: str) -> None:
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
